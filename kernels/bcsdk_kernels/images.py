"""Validation of the arrays that the image kernels accept."""

import numpy as np
from numpy.typing import ArrayLike, NDArray


def validate_image_array(
    image: ArrayLike, dtypes: tuple[type, ...], ndims: tuple[int, ...], shape_description: str
) -> NDArray[np.generic]:
    """Return `image` C-contiguous, aligned and in native byte order, copying only if necessary."""
    pixels = np.asarray(image)
    dtype = pixels.dtype
    if dtype.type not in dtypes:
        names = " or ".join(np.dtype(allowed).name for allowed in dtypes)
        raise TypeError(f"image dtype must be {names}; got {dtype}. Scale and convert it first")
    if pixels.ndim not in ndims or pixels.size == 0:
        raise ValueError(
            f"image must be {shape_description} and not empty; got shape {pixels.shape}"
        )
    flags = pixels.flags
    if flags.c_contiguous and flags.aligned and dtype.isnative:
        return pixels
    return np.array(pixels, dtype.type, order="C")
