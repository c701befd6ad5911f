"""Grayscale morphology with a non-flat structuring element, compiled by Numba.

These are the dilation and erosion of the attention ensemble's morphological attention. The element
is anchored at (height // 2, width // 2) and never mirrored, and pixels outside the image are
ignored.
"""

import numpy as np
from numpy.typing import ArrayLike

from bcsdk_kernels.cpu import resolve_thread_count
from bcsdk_kernels.floats import FloatArray
from bcsdk_kernels.jit import jit, run_in_chunks

_MIN_TERMS_PER_THREAD = 1 << 23


def dilate_nonflat(
    image: ArrayLike, element: ArrayLike, *, threads: int | None = None
) -> FloatArray:
    """Compute `max(image + element)` in the neighborhood of each pixel.

    Args:
        image: Finite values, with shape (..., height, width).
        element: Heights, with shape (..., rows, columns); -inf excludes a position. Its leading
            axes broadcast to those of `image`.
        threads: The maximum thread count. The default is `available_threads()`.

    Returns:
        An array with the shape of `image`: float32 if that represents its dtype exactly, and
        otherwise float64.

    Raises:
        TypeError: `image` or `element` does not contain real numbers.
        ValueError: A shape is invalid, `image` is not finite, or `element` has NaN or +inf.
    """
    return _filter_image(image, element, threads, is_dilation=True)


def erode_nonflat(
    image: ArrayLike, element: ArrayLike, *, threads: int | None = None
) -> FloatArray:
    """Compute `min(image - element)` in the neighborhood of each pixel.

    Args:
        image: Finite values, with shape (..., height, width).
        element: Heights, with shape (..., rows, columns); -inf excludes a position. Its leading
            axes broadcast to those of `image`.
        threads: The maximum thread count. The default is `available_threads()`.

    Returns:
        An array with the shape of `image`: float32 if that represents its dtype exactly, and
        otherwise float64.

    Raises:
        TypeError: `image` or `element` does not contain real numbers.
        ValueError: A shape is invalid, `image` is not finite, or `element` has NaN or +inf.
    """
    return _filter_image(image, element, threads, is_dilation=False)


def _filter_image(
    image: ArrayLike, element: ArrayLike, threads: int | None, *, is_dilation: bool
) -> FloatArray:
    pixels = np.asarray(image)
    heights = np.asarray(element)
    for name, array in (("image", pixels), ("element", heights)):
        if array.dtype.kind not in "biuf":
            raise TypeError(f"{name} must contain real numbers; got dtype {array.dtype}")
        if array.ndim < 2 or array.size == 0:
            raise ValueError(
                f"{name} must be (..., height, width) and not empty; got shape {array.shape}"
            )
    dtype = np.float32 if np.can_cast(pixels.dtype, np.float32) else np.float64
    planes = np.require(pixels, dtype, ("C", "A")).reshape(-1, *pixels.shape[-2:])
    elements = _broadcast_element(heights.astype(dtype), pixels.shape)
    result = np.empty(planes.shape, dtype)

    def filter_chunk(rows: slice) -> None:
        if not _filter_rows(planes, elements, is_dilation, rows.start, rows.stop, result):
            raise ValueError(
                "image must be finite; got NaN or infinity. Replace those values first"
            )

    grain_size = _MIN_TERMS_PER_THREAD // (planes.shape[2] * elements[0].size)
    run_in_chunks(
        filter_chunk, planes.shape[0] * planes.shape[1], grain_size, resolve_thread_count(threads)
    )
    return result.reshape(pixels.shape)


def _broadcast_element(heights: FloatArray, image_shape: tuple[int, ...]) -> FloatArray:
    """Return one structuring element per image plane."""
    if not (heights < np.inf).all():
        raise ValueError("element values must be finite or -inf; got NaN or +inf")
    elements = np.empty(image_shape[:-2] + heights.shape[-2:], heights.dtype)
    try:
        elements[...] = heights
    except ValueError:
        raise ValueError(
            f"the leading axes of element must broadcast to those of image, {image_shape[:-2]}; "
            f"got {heights.shape[:-2]}"
        ) from None
    return elements.reshape(-1, *heights.shape[-2:])


@jit
def _filter_rows(
    planes: FloatArray,
    elements: FloatArray,
    is_dilation: bool,
    begin: int,
    end: int,
    result: FloatArray,
) -> bool:
    """Fill rows [begin, end), numbered across all planes. Return whether the input was finite."""
    _, height, width = planes.shape
    _, element_height, element_width = elements.shape
    # erode(image) = -dilate(-image)
    sign = planes.dtype.type(1 if is_dilation else -1)
    ring_buffer = np.full((element_height, width + element_width), -np.inf, planes.dtype)
    maxima = np.empty(width, planes.dtype)
    is_finite = True
    next_row = 0
    for index in range(begin, end):
        plane, y = divmod(index, height)
        top = y - element_height // 2
        if index == begin or y == 0:
            next_row = max(top, 0)
        while next_row < min(top + element_height, height):
            source = planes[plane, next_row]
            padded = ring_buffer[next_row % element_height, element_width // 2 :]
            for x in range(width):
                is_finite &= abs(source[x]) < np.inf
                padded[x] = sign * source[x]
            next_row += 1
        maxima[:] = -np.inf
        for i in range(max(-top, 0), min(element_height, height - top)):
            for j in range(element_width):
                offset = elements[plane, i, j]
                shifted = ring_buffer[(top + i) % element_height, j:]
                for x in range(width):
                    value = shifted[x] + offset
                    maxima[x] = value if value > maxima[x] else maxima[x]
        target = result[plane, y]
        for x in range(width):
            target[x] = sign * maxima[x]
    return is_finite
