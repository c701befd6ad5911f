"""Decode binary and ASCII PGM and PPM.

Pillow truncates 16-bit PPM to 8 bits, and OpenCV ignores maxval, so neither is used.
"""

import re
from typing import BinaryIO

import numpy as np

from bcsdk.images.decoded import (
    CorruptImageError,
    Picture,
    Reduction,
    normalize_channels,
    scale_to_full_range,
    to_native_byte_order,
    validate_dimensions,
)
from bcsdk.images.memory import reserve_decoding_memory

_HEADER = re.compile(rb"P([2356])" + rb"(?:\s|#[^\r\n]*+)++(\d{1,10})" * 3 + rb"\s")


def decode_stream(stream: BinaryIO, reduction: Reduction | None) -> Picture:
    """Decode a PGM or PPM file at full resolution, scaled by its maxval."""
    data = stream.read()
    header = _HEADER.match(data)
    if not header or not 0 < int(header[4]) < 2**16:
        raise CorruptImageError("PGM or PPM", "invalid header")
    variant, width, height, max_value = map(int, header.groups())
    validate_dimensions(width, height)
    format_name, channel_count = ("PGM", 1) if variant in (2, 5) else ("PPM", 3)
    copy_count = 0 if max_value in (255, 65535) else 1
    reserve_decoding_memory(
        width,
        height,
        channel_count,
        max_value.bit_length(),
        copy_count=copy_count if variant >= 5 else 8,  # text is parsed to int64
        buffer_bytes=len(data) if variant >= 5 else 2 * len(data),
    )
    try:
        if variant >= 5:
            dtype = ">u2" if max_value > 255 else "u1"
            stored = np.frombuffer(data, dtype, height * width * channel_count, header.end())
            samples = to_native_byte_order(stored.copy())
        else:
            samples = np.fromstring(data[header.end() :], np.int64, sep=" ")
        samples = samples.reshape(height, width, channel_count)
    except ValueError:
        raise CorruptImageError(format_name, "the data does not match its dimensions") from None
    if samples.min() < 0 or samples.max() > max_value:
        raise CorruptImageError(format_name, f"a sample is outside 0 to maxval={max_value}")
    return Picture(normalize_channels(scale_to_full_range(samples, max_value)))
