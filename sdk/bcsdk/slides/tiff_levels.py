"""Reads the JPEG tiles of a TIFF level directly, several times faster than through OpenSlide."""

import contextlib
import math
import os
from typing import BinaryIO

import numpy as np
import simplejpeg
from PIL import TiffImagePlugin as tiff

from bcsdk.errors import InputError
from bcsdk.images.codecs.backends.warning_filter import suppress_decoder_output
from bcsdk.images.codecs.tiff_directories import TiffDirectory, read_directories
from bcsdk.types import Array, Box
from bcsdk_kernels.jpeg import decode_baseline_jpeg

_JPEG_COMPRESSION = 7
_MAX_TILE_SIDE = 4096
_MAX_BYTES_PER_SAMPLE = 8  # of a compressed tile
_START_OF_IMAGE = b"\xff\xd8"
# A tile need not state its color space, so an Adobe segment passes on the TIFF's photometric
# interpretation: 2 is RGB, and 6 is YCbCr.
_ADOBE_SEGMENTS = {
    photometric: b"\xff\xee\0\x0eAdobe\0\x64\0\0\0\0" + transform
    for photometric, transform in ((2, b"\0"), (6, b"\1"))
}


class DamagedRegionError(Exception):
    """A region of a slide has a stored tile that cannot be read or decoded."""


def read_tiff_directories(path: str) -> list[TiffDirectory]:
    """Return the tiled images of a TIFF file, or none if its structure is unsupported."""
    with (
        contextlib.suppress(InputError, OSError),
        open(path, "rb") as file,
        suppress_decoder_output("TIFF", "invalid directory"),
    ):
        directories = read_directories(file, (tiff.TILEOFFSETS, tiff.TILEBYTECOUNTS))
        return [directory for directory in directories if directory.is_tiled]
    return []


class JpegLevel:
    """One level of `file`, whose tiles are JPEG images. It is thread-safe.

    Raises ValueError if `directory` has any other layout.
    """

    def __init__(self, file: BinaryIO, directory: TiffDirectory) -> None:
        tags = directory.tags
        self._file = file
        self._width, self._height = directory.size
        self._tile_width: int = tags[tiff.TILEWIDTH]
        self._tile_height: int = tags.get(tiff.TILELENGTH, 0)
        color_segment = _ADOBE_SEGMENTS.get(tags.get(tiff.PHOTOMETRIC_INTERPRETATION, 0))
        if (
            tags.get(tiff.COMPRESSION) != _JPEG_COMPRESSION
            or color_segment is None
            or not all(0 < side <= _MAX_TILE_SIDE for side in (self._tile_width, self._tile_height))
        ):
            raise ValueError("the level does not consist of color JPEG tiles")
        shape = -(-self._height // self._tile_height), -(-self._width // self._tile_width)
        self._offsets = np.reshape(tags.get(tiff.TILEOFFSETS, ()), shape)
        self._byte_counts = np.reshape(tags.get(tiff.TILEBYTECOUNTS, ()), shape)
        self._prefix = _START_OF_IMAGE + color_segment + tags.get(tiff.JPEGTABLES, b"")[2:-2]

    def read_region(self, box: Box) -> Array | None:
        """Return the RGB pixels of `box`, which lies inside the level.

        Return None if the file omits one of its tiles: what that shows depends on the vendor.
        """
        left, top, width, height = box
        tile_width = self._tile_width
        tile_height = self._tile_height
        rows = slice(top // tile_height, -(-(top + height) // tile_height))
        columns = slice(left // tile_width, -(-(left + width) // tile_width))
        byte_counts = self._byte_counts[rows, columns]
        if not byte_counts.all():
            return None
        offsets = self._offsets[rows, columns]
        row_count, column_count = offsets.shape
        pixels = np.empty((row_count, tile_height, column_count, tile_width, 3), np.uint8)
        for row, column in np.ndindex(offsets.shape):
            location = offsets.item(row, column), byte_counts.item(row, column)
            pixels[row, :, column] = self._decode_tile(*location)
        region = pixels.reshape(row_count * tile_height, column_count * tile_width, 3)
        return region[top % tile_height :, left % tile_width :][:height, :width]

    def _decode_tile(self, offset: int, byte_count: int) -> Array:
        shape = self._tile_height, self._tile_width, 3
        try:
            byte_count = min(byte_count, _MAX_BYTES_PER_SAMPLE * math.prod(shape))
            data = os.pread(self._file.fileno(), byte_count, offset)
            data = self._prefix + data.removeprefix(_START_OF_IMAGE)
            with contextlib.suppress(ValueError):
                return decode_baseline_jpeg(data, *shape)
            # The buffer bounds the size that a corrupt header can claim.
            pixels: Array = simplejpeg.decode_jpeg(data, buffer=np.empty(shape, np.uint8))
        except OSError, OverflowError, TypeError, ValueError:
            raise DamagedRegionError from None
        if pixels.shape != shape:
            raise DamagedRegionError
        return pixels
