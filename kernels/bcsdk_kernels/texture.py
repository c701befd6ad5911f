"""Local binary patterns."""

import math
import operator

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bcsdk_kernels import _native
from bcsdk_kernels.cpu import resolve_thread_count
from bcsdk_kernels.images import validate_image_array

METHODS = ("default", "ror", "uniform", "nri_uniform")  # in the order of the BCSDK_LBP constants
MAX_POINTS = 24
MAX_HISTOGRAM_SIZE = 1 << 24

_CODE_DTYPE_BY_BYTES = {1: np.uint8, 2: np.uint16, 4: np.uint32}


def lbp(
    image: ArrayLike,
    points: int = 8,
    radius: float = 1,
    method: str = "uniform",
    *,
    threads: int | None = None,
) -> NDArray[np.unsignedinteger]:
    """Compute the local binary pattern code of each pixel.

    Methods and codes match scikit-image. A sample equal to its center sets its bit, and pixels
    outside the image are 0.

    Args:
        image: uint8 or uint16, with shape (height, width).
        points: The number of samples on the circle, from 1 to 24.
        radius: The radius of the circle, in pixels.
        method: "default", "ror", "uniform" or "nri_uniform".
        threads: The maximum thread count. The default is `available_threads()`.

    Returns:
        Shape (height, width), in the smallest of uint8, uint16 and uint32 that fits the codes.

    Raises:
        TypeError: `image` has an unsupported dtype, or `points` is not an integer.
        ValueError: `image` has the wrong shape, or another argument is out of range.
    """
    pixels = _validate_grayscale_image(image)
    pattern = _validate_pattern(points, radius, method)
    _, code_bytes = _native.lbp_codes(*pattern)
    codes: NDArray[np.unsignedinteger] = np.empty(pixels.shape, _CODE_DTYPE_BY_BYTES[code_bytes])
    _native.lbp(pixels, *pattern, codes, resolve_thread_count(threads))
    return codes


def lbp_histogram(
    image: ArrayLike,
    points: int = 8,
    radius: float = 1,
    method: str = "uniform",
    grid: tuple[int, int] = (1, 1),
    *,
    threads: int | None = None,
) -> NDArray[np.int64]:
    """Count the codes of `lbp` in each cell of a grid, without storing them.

    Args:
        image: uint8 or uint16, with shape (height, width).
        points: The number of samples on the circle, from 1 to 24.
        radius: The radius of the circle, in pixels.
        method: "default", "ror", "uniform" or "nri_uniform".
        grid: The number of cells, as (rows, columns). Each cell must contain a pixel.
        threads: The maximum thread count. The default is `available_threads()`.

    Returns:
        Counts with shape (rows, columns, bins).

    Raises:
        TypeError: `image` has an unsupported dtype, or `points` is not an integer.
        ValueError: `image` has the wrong shape, another argument is out of range, or the result
            would have more than 2**24 elements.
    """
    pixels = _validate_grayscale_image(image)
    pattern = _validate_pattern(points, radius, method)
    if np.shape(grid) != (2,):
        raise ValueError(f"grid must be (rows, columns); got {grid!r}")
    row_count, column_count = map(operator.index, grid)
    if not (1 <= row_count <= pixels.shape[0] and 1 <= column_count <= pixels.shape[1]):
        raise ValueError(f"grid must be from (1, 1) to the image shape {pixels.shape}; got {grid}")
    bin_count, _ = _native.lbp_codes(*pattern)
    if row_count * column_count * bin_count > MAX_HISTOGRAM_SIZE:
        raise ValueError(
            f"histogram size must be at most {MAX_HISTOGRAM_SIZE:,}; got {row_count} x "
            f"{column_count} cells of {bin_count:,} bins. "
            "Use fewer cells, fewer points or a uniform method"
        )
    counts = np.zeros((row_count, column_count, bin_count), np.int64)
    _native.lbp_histogram(pixels, *pattern, counts, resolve_thread_count(threads))
    return counts


def _validate_grayscale_image(image: ArrayLike) -> NDArray[np.generic]:
    return validate_image_array(image, (np.uint8, np.uint16), (2,), "grayscale, (height, width),")


def _validate_pattern(points: int, radius: float, method: str) -> tuple[int, float, int]:
    """Return the fields of a bcsdk_lbp_pattern."""
    if not 1 <= operator.index(points) <= MAX_POINTS:
        raise ValueError(f"points must be from 1 to {MAX_POINTS}; got {points}")
    if not 0 < radius < math.inf:
        raise ValueError(f"radius must be positive and finite; got {radius}")
    if method not in METHODS:
        raise ValueError(f"method must be one of {', '.join(METHODS)}; got {method!r}")
    return int(points), float(radius), METHODS.index(method)
