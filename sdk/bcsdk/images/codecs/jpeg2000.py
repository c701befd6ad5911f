"""Decode JPEG 2000 and HTJ2K codestreams with the OpenJPEG library inside OpenCV.

OpenCV is the only OpenJPEG wrapper that releases the GIL, rejects truncated tiles and returns
samples at their stored precision. With the codecs extra, OpenJPH decodes lossless HTJ2K faster.
"""

import contextlib
import os
import struct
from collections import Counter

import cv2
import numpy as np

from bcsdk.errors import ErrorCode, InputError
from bcsdk.images.codecs.backends import opencv
from bcsdk.images.codecs.backends.optional import import_imagecodecs
from bcsdk.images.decoded import CorruptImageError, Pixels
from bcsdk.system.parallel import get_concurrency

_START_OF_CODESTREAM = b"\xff\x4f\xff\x51"
_START_OF_TILE = b"\xff\x90\x00\x0a"
_END_OF_CODESTREAM = b"\xff\xd9"
_CODING_STYLE_MARKER = b"\xff\x52"
# From the marker: the wavelet level count, the code-block style and whether it is reversible.
_CODING_STYLE_SEGMENT = struct.Struct(">9xB2xB?")
_HIGH_THROUGHPUT_STYLE = 0x40
_MAX_OPENJPH_THREADS = 2  # it uses one, which is 2.5 times as fast as one of OpenJPEG's
_SIZE_SEGMENT = struct.Struct(">8x8IH")
_TILE_PART_HEADER = struct.Struct(">4xHIxB")
_SIGNED_BIT = 0x80


class Codestream:
    """A codestream with a validated header. A JP2 container is ignored: DICOM defines the colors.

    Attributes:
        shape: (height, width, channel count).
        precision: Bits per sample.
        offset: The value that decoding adds to each sample to make signed data unsigned.
    """

    def __init__(self, data: bytes) -> None:
        start = data.find(_START_OF_CODESTREAM)
        if not 0 <= start <= len(data) - _SIZE_SEGMENT.size - 3:
            raise CorruptImageError("JPEG 2000", "missing header")
        self._data = bytearray(memoryview(data)[start:])
        right, bottom, left, top, *grid, channel_count = _SIZE_SEGMENT.unpack_from(self._data)
        tile_width, tile_height, grid_left, grid_top = grid
        tile_count = len(range(grid_left, right, tile_width)) * len(
            range(grid_top, bottom, tile_height)
        )
        if _count_complete_tiles(self._data) != tile_count:  # OpenJPEG would leave the rest black
            raise CorruptImageError("JPEG 2000", "unexpected end of data")
        self.shape = bottom - top, right - left, channel_count
        self._size_segment_end = _SIZE_SEGMENT.size + 3 * channel_count
        depth = self._data[_SIZE_SEGMENT.size]
        self.precision = (depth & ~_SIGNED_BIT) + 1
        self.offset = 1 << (self.precision - 1) if depth & _SIGNED_BIT else 0
        # Each channel has three bytes: depth, horizontal subsampling and vertical subsampling.
        channels = slice(_SIZE_SEGMENT.size, self._size_segment_end)
        if self.precision > 16 or self._data[channels] != bytes([depth, 1, 1]) * channel_count:
            raise InputError(
                "JPEG 2000 with subsampled channels, mixed bit depths or over 16 bits is not "
                "supported; decompress the file",
                ErrorCode.UNSUPPORTED_FORMAT,
            )
        # OpenCV rejects signed samples. Unsigned ones are coded identically, plus `offset`.
        self._data[channels] = bytes([depth & ~_SIGNED_BIT, 1, 1]) * channel_count
        self._is_opencv_compatible = self.precision >= 8 and not (left or top)

    def decode_samples(self, max_levels: int = 0) -> tuple[Pixels, int]:
        """Return the samples and the number of wavelet levels skipped, at most `max_levels`.

        Only grayscale is downscaled. With OpenJPEG that uses Pillow, as OpenCV cannot skip levels.
        """
        # Use OpenCV's thread count, which is the model's, unless cases are running concurrently.
        thread_count = cv2.getNumThreads() if get_concurrency() == 1 else 1
        # Neither wrapper exposes this setting. OpenJPEG reads the variable for each image.
        os.environ["OPJ_NUM_THREADS"] = str(thread_count if thread_count > 1 else 0)
        if not self._is_opencv_compatible:
            imagecodecs = import_imagecodecs("JPEG 2000 of under 8 bits or with an image offset")
            return np.asarray(imagecodecs.jpeg2k_decode(self._data)), 0
        level_count, block_style, is_reversible = self._read_coding_style()
        levels = min(max_levels, level_count) if self.shape[2] == 1 else 0
        # On failure, each decoder falls through to the last one, which reports the cause. The two
        # libraries round the irreversible transform differently, so that always uses OpenJPEG.
        is_lossless_htj2k = block_style & _HIGH_THROUGHPUT_STYLE and is_reversible
        if is_lossless_htj2k and (levels or thread_count <= _MAX_OPENJPH_THREADS):
            with contextlib.suppress(ImportError, RuntimeError, ValueError):
                from imagecodecs import htj2k_decode

                return htj2k_decode(self._data, planar=False, skipres=levels), levels
        if levels:
            from bcsdk.images.codecs.backends.pillow import decode_downscaled_jpeg2000

            with contextlib.suppress(OSError, ValueError, SyntaxError):
                samples = decode_downscaled_jpeg2000(self._data, levels)
                return samples >> (8 * samples.itemsize - self.precision), levels
        return opencv.decode_samples(self._data, "JPEG 2000"), 0

    def _read_coding_style(self) -> tuple[int, int, bool]:
        segment = _CODING_STYLE_SEGMENT
        offset = self._data.find(_CODING_STYLE_MARKER, self._size_segment_end, -segment.size)
        return segment.unpack_from(self._data, offset) if offset > 0 else (0, 0, False)


def _count_complete_tiles(data: bytearray) -> int:
    """Count the tiles that have all their tile-parts. Return 0 if the end marker is missing."""
    offset = 2
    while offset < len(data) and not data.startswith(_START_OF_TILE, offset):
        offset += 2 + int.from_bytes(data[offset + 2 : offset + 4])
    part_counts = Counter[int]()
    declared_counts = Counter[int]()
    while data.startswith(_START_OF_TILE, offset) and offset + _TILE_PART_HEADER.size <= len(data):
        tile_index, length, declared_count = _TILE_PART_HEADER.unpack_from(data, offset)
        part_counts[tile_index] += 1
        declared_counts[tile_index] = max(declared_counts[tile_index], declared_count)
        # A length of 0 extends to the end marker, which cannot occur inside coded data.
        offset = offset + length if length else max(data.rfind(_END_OF_CODESTREAM), offset + 1)
    tile_count = sum(count >= declared_counts[index] for index, count in part_counts.items())
    return tile_count if data.startswith(_END_OF_CODESTREAM, offset) else 0
