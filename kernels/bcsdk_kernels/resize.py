"""Bilinear resizing with identical rounding on every CPU."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bcsdk_kernels import _native
from bcsdk_kernels.images import validate_image_array


def resize_bilinear(image: ArrayLike, height: int, width: int) -> NDArray[np.uint8]:
    """Resize a uint8 image. Matches OpenCV's INTER_LINEAR_EXACT, which is slower in color."""
    pixels = validate_image_array(
        image, (np.uint8,), (2, 3), "(height, width) or with 1 to 4 channels"
    )
    result = np.empty((height, width, *pixels.shape[2:]), np.uint8)
    _native.resize(pixels, result)
    return result
