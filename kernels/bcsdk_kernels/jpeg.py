"""Decoding of baseline, lossless and 12-bit JPEG.

For the last two, no permissively licensed library with wheels handles corrupt input safely: GDCM
aborts or crashes on some corrupt headers, and both GDCM and imagecodecs return fabricated pixels
for a truncated frame.
"""

import numpy as np
from numpy.typing import NDArray

from bcsdk_kernels import _native


def decode_jpeg(data: bytes, height: int, width: int, channel_count: int) -> NDArray[np.uint16]:
    """Decode the stored samples, with shape (height, width, channel_count).

    Raises ValueError if `data` is corrupt or its frame has other dimensions.
    """
    return _native.jpeg_decode(data, height, width, channel_count)


def decode_baseline_jpeg(
    data: bytes, height: int, width: int, channel_count: int
) -> NDArray[np.uint8]:
    """Decode 8-bit sequential JPEG to the grayscale or RGB pixels that libjpeg gives.

    Raises ValueError if `data` is corrupt or irregular, has several scans, is CMYK, or is sampled
    other than 4:4:4, 4:2:2 or 4:2:0. libjpeg may still be able to decode it.
    """
    return _native.jpeg_decode_baseline(data, height, width, channel_count)
