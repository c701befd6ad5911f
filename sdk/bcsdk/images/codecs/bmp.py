"""Decode BMP: the usual uncompressed layouts directly, and the others with Pillow."""

import struct
from typing import BinaryIO, NamedTuple

import numpy as np

from bcsdk.images.decoded import (
    CorruptImageError,
    Picture,
    Pixels,
    Reduction,
    split_rows,
    validate_dimensions,
)
from bcsdk.images.display import create_picture
from bcsdk.images.memory import reserve_decoding_memory

_FILE_HEADER_BYTES = 14
_HEADER = struct.Struct("<10xIIii2xHI12xI4x")
_INFO_HEADER_SIZES = 40, 108, 124  # versions 3, 4 and 5
_MIN_COLOR_COUNT = 3  # two colors may be a bilevel image
_MAX_COLOR_COUNT = 256
_GRAYSCALE_PALETTE = np.arange(_MAX_COLOR_COUNT) * 0x010101


class _BmpHeader(NamedTuple):
    pixel_offset: int
    info_header_bytes: int
    width: int
    height: int  # negative if the top row is stored first
    bit_count: int
    compression: int
    color_count: int  # 0 means 256

    @property
    def palette_offset(self) -> int:
        return _FILE_HEADER_BYTES + self.info_header_bytes

    @property
    def palette_bytes(self) -> int:
        return 4 * (self.color_count or _MAX_COLOR_COUNT) if self.bit_count == 8 else 0


def decode_stream(stream: BinaryIO, reduction: Reduction | None) -> Picture:
    """Decode a BMP file at full resolution."""
    if header := _read_uncompressed_header(stream):
        return Picture(_read_pixels(stream, header))
    from PIL.BmpImagePlugin import BmpImageFile

    from bcsdk.images.codecs.backends.pillow import extract_samples, reserve_pillow_memory
    from bcsdk.images.codecs.backends.warning_filter import suppress_decoder_output

    stream.seek(0)
    with suppress_decoder_output("BMP", "decoding failed"):
        image = BmpImageFile(stream)
        validate_dimensions(*image.size)
        reserve_pillow_memory(image)
        return create_picture(extract_samples(image))


def _read_uncompressed_header(stream: BinaryIO) -> _BmpHeader | None:
    """Return the header if the pixels are uncompressed BGR, BGRX or 8-bit indices."""
    header = _BmpHeader(*_HEADER.unpack(stream.read(_HEADER.size).ljust(_HEADER.size, b"\0")))
    has_palette = 4 * _MIN_COLOR_COUNT <= header.palette_bytes <= 4 * _MAX_COLOR_COUNT
    is_supported = (
        (has_palette or header.bit_count in (24, 32))
        and not header.compression
        and header.info_header_bytes in _INFO_HEADER_SIZES
        and header.pixel_offset >= header.palette_offset + header.palette_bytes
    )
    return header if is_supported else None


def _read_pixels(stream: BinaryIO, header: _BmpHeader) -> Pixels:
    """Read in bands of rows, which stay in the CPU cache while they are converted and flipped."""
    width, height, pixel_bytes = header.width, abs(header.height), header.bit_count // 8
    validate_dimensions(width, height)
    palette = None
    is_grayscale = False
    if header.palette_bytes:
        stream.seek(header.palette_offset)
        colors = np.frombuffer(_read_exactly(stream, header.palette_bytes), "<i4") & 0xFFFFFF
        is_grayscale = np.array_equal(colors, _GRAYSCALE_PALETTE[: len(colors)])
        palette = np.zeros(_MAX_COLOR_COUNT, np.int32)  # an index past the palette is black
        palette[: len(colors)] = colors
    reserve_decoding_memory(width, height, 1 if is_grayscale else 3, 8)
    pixels: Pixels = np.empty((height, width) if is_grayscale else (height, width, 3), np.uint8)
    stored_order = pixels if header.height < 0 else pixels[::-1]
    row_bytes = -(-width * pixel_bytes // 4) * 4
    for rows in split_rows(pixels):
        band = stored_order[rows]
        stream.seek(header.pixel_offset + rows.start * row_bytes)
        data = _read_exactly(stream, (len(band) - 1) * row_bytes + width * pixel_bytes)
        shape = len(band), width, pixel_bytes
        stored: Pixels = np.ndarray(shape, np.uint8, data, strides=(row_bytes, pixel_bytes, 1))
        band[:] = stored[..., 0] if is_grayscale else _convert_to_rgb(stored, palette)
    return pixels


def _read_exactly(stream: BinaryIO, size_bytes: int) -> bytes:
    if len(data := stream.read(size_bytes)) < size_bytes:
        raise CorruptImageError("BMP", "unexpected end of data")
    return data


def _convert_to_rgb(stored: Pixels, palette: Pixels | None) -> Pixels:
    import cv2  # NumPy would copy one byte at a time

    if palette is not None:
        stored = cv2.LUT(stored, palette).reshape(len(stored), -1, 1).view(np.uint8)
    return cv2.cvtColor(stored, cv2.COLOR_BGR2RGB if stored.shape[2] == 3 else cv2.COLOR_BGRA2RGB)
