"""Grayscale morphology with flat footprints.

Results equal OpenCV's: the footprint is anchored at (height // 2, width // 2) and never mirrored,
and pixels outside the image are ignored.
"""

import operator

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bcsdk_kernels import _native
from bcsdk_kernels.cpu import resolve_thread_count
from bcsdk_kernels.images import validate_image_array

MAX_FOOTPRINT_SIDE = 4096

_ERODE, _DILATE, _OPENING, _CLOSING, _GRADIENT, _TOP_HAT = range(6)  # as in bcsdk/morphology.h
_IMAGE_DTYPES = (np.uint8, np.uint16, np.float32)


def disk(radius: int) -> NDArray[np.uint8]:
    """Create a disk-shaped footprint.

    Args:
        radius: The maximum distance from the center, in pixels.

    Returns:
        A square array of 0 and 1, with side `2 * radius + 1`.

    Raises:
        ValueError: `radius` is not from 0 to 2047.
    """
    if not 0 <= operator.index(radius) < MAX_FOOTPRINT_SIDE // 2:
        raise ValueError(f"radius must be from 0 to {MAX_FOOTPRINT_SIDE // 2 - 1}; got {radius}")
    return _native.create_disk(operator.index(radius))


def erode[T: np.generic](
    image: NDArray[T], footprint: ArrayLike, *, threads: int | None = None
) -> NDArray[T]:
    """Compute the minimum under `footprint` at each pixel.

    Args:
        image: uint8, uint16 or float32, with shape (height, width) or (height, width, channels).
        footprint: A 2-D array whose nonzero elements define the neighborhood.
        threads: The maximum thread count. The default is `available_threads()`.

    Returns:
        An array with the shape and dtype of `image`.

    Raises:
        TypeError: `image` or `footprint` has an unsupported dtype.
        ValueError: A shape is invalid, `image` is not finite, or `footprint` is all zeros.
    """
    return _apply_operation(_ERODE, image, footprint, threads)


def dilate[T: np.generic](
    image: NDArray[T], footprint: ArrayLike, *, threads: int | None = None
) -> NDArray[T]:
    """Compute the maximum under `footprint` at each pixel.

    Args:
        image: uint8, uint16 or float32, with shape (height, width) or (height, width, channels).
        footprint: A 2-D array whose nonzero elements define the neighborhood.
        threads: The maximum thread count. The default is `available_threads()`.

    Returns:
        An array with the shape and dtype of `image`.

    Raises:
        TypeError: `image` or `footprint` has an unsupported dtype.
        ValueError: A shape is invalid, `image` is not finite, or `footprint` is all zeros.
    """
    return _apply_operation(_DILATE, image, footprint, threads)


def opening[T: np.generic](
    image: NDArray[T], footprint: ArrayLike, *, threads: int | None = None
) -> NDArray[T]:
    """Dilate the erosion, which removes bright details smaller than `footprint`.

    Args:
        image: uint8, uint16 or float32, with shape (height, width) or (height, width, channels).
        footprint: A 2-D array whose nonzero elements define the neighborhood.
        threads: The maximum thread count. The default is `available_threads()`.

    Returns:
        An array with the shape and dtype of `image`.

    Raises:
        TypeError: `image` or `footprint` has an unsupported dtype.
        ValueError: A shape is invalid, `image` is not finite, or `footprint` is all zeros.
    """
    return _apply_operation(_OPENING, image, footprint, threads)


def closing[T: np.generic](
    image: NDArray[T], footprint: ArrayLike, *, threads: int | None = None
) -> NDArray[T]:
    """Erode the dilation, which fills dark details smaller than `footprint`.

    Args:
        image: uint8, uint16 or float32, with shape (height, width) or (height, width, channels).
        footprint: A 2-D array whose nonzero elements define the neighborhood.
        threads: The maximum thread count. The default is `available_threads()`.

    Returns:
        An array with the shape and dtype of `image`.

    Raises:
        TypeError: `image` or `footprint` has an unsupported dtype.
        ValueError: A shape is invalid, `image` is not finite, or `footprint` is all zeros.
    """
    return _apply_operation(_CLOSING, image, footprint, threads)


def gradient[T: np.generic](
    image: NDArray[T], footprint: ArrayLike, *, threads: int | None = None
) -> NDArray[T]:
    """Subtract the erosion from the dilation, which extracts edges.

    Args:
        image: uint8, uint16 or float32, with shape (height, width) or (height, width, channels).
        footprint: A 2-D array whose nonzero elements define the neighborhood.
        threads: The maximum thread count. The default is `available_threads()`.

    Returns:
        An array with the shape and dtype of `image`.

    Raises:
        TypeError: `image` or `footprint` has an unsupported dtype.
        ValueError: A shape is invalid, `image` is not finite, or `footprint` is all zeros.
    """
    return _apply_operation(_GRADIENT, image, footprint, threads)


def top_hat[T: np.generic](
    image: NDArray[T], footprint: ArrayLike, *, threads: int | None = None
) -> NDArray[T]:
    """Subtract the opening from `image`, which extracts bright details smaller than `footprint`.

    Args:
        image: uint8, uint16 or float32, with shape (height, width) or (height, width, channels).
        footprint: A 2-D array whose nonzero elements define the neighborhood.
        threads: The maximum thread count. The default is `available_threads()`.

    Returns:
        An array with the shape and dtype of `image`.

    Raises:
        TypeError: `image` or `footprint` has an unsupported dtype.
        ValueError: A shape is invalid, `image` is not finite, or `footprint` is all zeros.
    """
    return _apply_operation(_TOP_HAT, image, footprint, threads)


def _apply_operation[T: np.generic](
    operation: int, image: NDArray[T], footprint: ArrayLike, threads: int | None
) -> NDArray[T]:
    pixels = validate_image_array(
        image, _IMAGE_DTYPES, (2, 3), "(height, width) or (height, width, channels)"
    )
    result: NDArray[T] = np.empty(pixels.shape, pixels.dtype.type)
    _native.morphology(
        operation, pixels, _validate_footprint(footprint), result, resolve_thread_count(threads)
    )
    return result


def _validate_footprint(footprint: ArrayLike) -> NDArray[np.generic]:
    """Return `footprint` as a contiguous array with one byte per element."""
    elements = np.asarray(footprint)
    if elements.ndim != 2 or elements.size == 0 or max(elements.shape) > MAX_FOOTPRINT_SIDE:
        raise ValueError(
            f"footprint must be a 2-D array with sides from 1 to {MAX_FOOTPRINT_SIDE}, "
            f"such as disk(3); got shape {elements.shape}"
        )
    if elements.dtype.kind not in "biuf":
        raise TypeError(f"footprint must contain booleans or numbers; got dtype {elements.dtype}")
    if elements.dtype.kind == "f" and not ((elements == 0) | (elements == 1)).all():
        raise ValueError(
            "a floating-point footprint must contain only 0 and 1. "
            "For a non-flat structuring element, use erode_nonflat or dilate_nonflat"
        )
    return np.ascontiguousarray(elements if elements.itemsize == 1 else elements != 0)
