"""Reversal of PNG row filters, the decoding step that follows decompression."""

import numpy as np
from numpy.typing import NDArray

from bcsdk_kernels import _native

MAX_BAND_ROWS = 64  # the rows that the widest instruction set processes in parallel


def unfilter_rows(
    filtered: bytes, bytes_per_pixel: int, rows: NDArray[np.uint8], start_row: int
) -> None:
    """Unfilter into `rows[start_row:]`. The rows before `start_row` must already be decoded.

    Each row of `filtered` begins with a filter type byte, which is not written to `rows`.
    """
    _native.png_unfilter(filtered, bytes_per_pixel, rows, start_row)
