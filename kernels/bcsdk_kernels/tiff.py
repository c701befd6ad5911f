"""TIFF LZW decompression and the horizontal predictor."""

import numpy as np
from numpy.typing import NDArray

from bcsdk_kernels import _native


def decompress_lzw(data: bytes, output: NDArray[np.generic]) -> None:
    """Fill the contiguous array `output`. Raises ValueError if `data` is corrupt or truncated."""
    _native.tiff_lzw(data, output)


def reverse_predictor(samples: NDArray[np.generic]) -> None:
    """Reverse horizontal differencing in place, in a contiguous (rows, width, channels) array."""
    _native.tiff_unpredict(samples)
