"""Decode PNG: ISA-L inflates the data in half the time of zlib, and a SIMD kernel unfilters it.

The file streams through both in bands of rows, because the page faults of whole-image copies would
cost as much as the decoding.
"""

import io
import itertools
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np
from isal import igzip_lib, isal_zlib

from bcsdk.errors import ErrorCode, InputError
from bcsdk.images.decoded import (
    CorruptImageError,
    Picture,
    Pixels,
    Reduction,
    apply_lookup_table,
    scale_to_full_range,
    to_native_byte_order,
    validate_dimensions,
)
from bcsdk.images.display import create_picture
from bcsdk.images.memory import reserve_decoding_memory
from bcsdk_kernels.png import MAX_BAND_ROWS, unfilter_rows

_SIGNATURE_BYTES = 8
_BUFFER_BYTES = 1 << 16
_MAX_PROFILE_BYTES = 1 << 24
_IHDR = struct.Struct(">IIBBBBB")
_GRAYSCALE = 0
_RGB = 2
_PALETTE = 3
# By color type. Types 4 and 6 are grayscale and RGB with alpha.
_CHANNEL_COUNTS = {_GRAYSCALE: 1, _RGB: 3, _PALETTE: 1, 4: 2, 6: 4}
_BIT_DEPTHS = {_GRAYSCALE: (1, 2, 4, 8, 16), _PALETTE: (1, 2, 4, 8)}
# First column, first row, column step and row step of each interlacing pass.
_ADAM7_PASSES = [
    (0, 0, 8, 8),
    (4, 0, 8, 8),
    (0, 4, 4, 8),
    (2, 0, 4, 4),
    (0, 2, 2, 4),
    (1, 0, 2, 2),
    (0, 1, 1, 2),
]
_PARSED_CHUNK_TYPES = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"eXIf", b"acTL", b"iCCP")
_SIZE_MISMATCH = "the data does not match its dimensions"


@dataclass(frozen=True)
class _PngHeader:
    width: int
    height: int
    bit_depth: int
    color_type: int
    is_interlaced: bool

    def count_bytes(self, pixel_count: int) -> int:
        return (pixel_count * self.bit_depth * _CHANNEL_COUNTS[self.color_type] + 7) // 8


class _Inflater:
    """Decompresses an iterator of zlib buffers incrementally."""

    def __init__(self, buffers: Iterator[memoryview]) -> None:
        self._buffers = buffers
        self._decompressor = igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_ZLIB)

    def read_exactly(self, size: int) -> bytes:
        if len(data := self._read_up_to(size)) < size:
            raise CorruptImageError("PNG", _SIZE_MISMATCH)
        return data

    def verify_end(self) -> None:
        """Verify the zlib checksum, and consume the remaining chunks to verify theirs."""
        if self._read_up_to(1) or not self._decompressor.eof:
            raise CorruptImageError("PNG", _SIZE_MISMATCH)
        for _ in self._buffers:
            pass

    def _read_up_to(self, size: int) -> bytes:
        parts = []
        while size and not self._decompressor.eof:
            buffer = next(self._buffers, None) if self._decompressor.needs_input else b""
            try:
                parts.append(self._decompressor.decompress(buffer or b"", size))
            except isal_zlib.error:  # type: ignore[misc]  # the stub does not declare it a class
                raise CorruptImageError("PNG", "invalid zlib data") from None
            if buffer is None and not parts[-1]:
                break
            size -= len(parts[-1])
        return b"".join(parts)


def decode_stream(stream: BinaryIO, reduction: Reduction | None) -> Picture:
    """Decode a PNG file at full resolution, with its transparency, orientation and profile."""
    chunks: dict[bytes, bytes] = {}
    buffers = _iter_image_data(stream, chunks)
    first_buffer = next(buffers, memoryview(b""))  # fills `chunks` with those before IDAT
    header = _parse_header(chunks.get(b"IHDR", b""))
    if int.from_bytes(chunks.get(b"acTL", b"")[:4]) > 1:
        raise InputError(
            "the file is an animated PNG; save a single frame", ErrorCode.UNSUPPORTED_FORMAT
        )
    _reserve_memory(header, chunks, len(first_buffer.obj))  # type: ignore[arg-type]
    inflater = _Inflater(itertools.chain([first_buffer], buffers))
    samples = _decode_samples(header, inflater)
    inflater.verify_end()
    transparency = chunks.get(b"tRNS", b"")
    if header.color_type == _PALETTE:
        samples = _apply_palette(samples[..., 0], chunks.get(b"PLTE", b""), transparency)
    else:
        white = 2**header.bit_depth - 1
        if header.color_type in (_GRAYSCALE, _RGB) and len(transparency) == 2 * samples.shape[2]:
            # tRNS specifies one fully transparent color.
            is_opaque = (samples != np.frombuffer(transparency, ">u2")).any(axis=2)
            samples = np.dstack([samples, is_opaque * samples.dtype.type(white)])
        samples = scale_to_full_range(samples, white)
    orientation = _read_orientation(chunks)  # the chunk may follow the image data
    return create_picture(samples, orientation, inflate_icc_profile(chunks.get(b"iCCP", b"")))


def _reserve_memory(header: _PngHeader, chunks: dict[bytes, bytes], chunk_bytes: int) -> None:
    is_palette = header.color_type == _PALETTE
    channel_count = 3 if is_palette else _CHANNEL_COUNTS[header.color_type]
    copy_count = 0.5 if header.is_interlaced or is_palette else 0
    if b"tRNS" in chunks or header.bit_depth < 8:
        copy_count += 2
    reserve_decoding_memory(
        header.width,
        header.height,
        channel_count + 1 if b"tRNS" in chunks else channel_count,
        header.bit_depth,
        copy_count=copy_count,
        buffer_bytes=chunk_bytes,
        orientation=_read_orientation(chunks),
        icc_profile=inflate_icc_profile(chunks.get(b"iCCP", b"")),
    )


def _read_orientation(chunks: dict[bytes, bytes]) -> object:
    if b"eXIf" not in chunks:
        return None
    from bcsdk.images.exif import read_orientation

    return read_orientation(chunks[b"eXIf"])


def inflate_icc_profile(chunk_body: bytes) -> bytes:
    """Return the profile in an iCCP chunk. It is empty or truncated if the chunk is invalid."""
    compressed = chunk_body.partition(b"\0")[2][1:]  # follows a name and a compression method
    try:
        return compressed and isal_zlib.decompressobj().decompress(compressed, _MAX_PROFILE_BYTES)
    except isal_zlib.error:  # type: ignore[misc]
        return b""


def _iter_image_data(stream: BinaryIO, chunks: dict[bytes, bytes]) -> Iterator[memoryview]:
    """Yield the IDAT data in buffers, and store the other parsed chunks in `chunks` by type."""
    file_bytes = stream.seek(0, io.SEEK_END)
    offset = stream.seek(_SIGNATURE_BYTES)
    while offset + 12 <= file_bytes:
        length = int.from_bytes(stream.read(4))
        if (chunk_type := stream.read(4)) == b"IEND":
            return
        if not chunk_type.isalpha():
            raise CorruptImageError("PNG", "invalid chunk type")
        if (offset := offset + 12 + length) > file_bytes:
            break
        if chunk_type not in _PARSED_CHUNK_TYPES:
            stream.seek(offset)
            continue
        body = stream.read(length)
        is_intact = isal_zlib.crc32(body, isal_zlib.crc32(chunk_type)).to_bytes(4) == stream.read(4)
        if not is_intact and chunk_type != b"iCCP":  # viewers ignore a corrupt profile
            raise CorruptImageError("PNG", f"checksum mismatch in the {chunk_type.decode()} chunk")
        if chunk_type == b"IDAT":
            for start in range(0, length, _BUFFER_BYTES):
                yield memoryview(body)[start : start + _BUFFER_BYTES]
        else:
            chunks.setdefault(chunk_type, body)
    raise CorruptImageError("PNG", "unexpected end of data")


def _parse_header(body: bytes) -> _PngHeader:
    if len(body) != _IHDR.size:
        raise CorruptImageError("PNG", "missing header")
    width, height, bit_depth, color_type, compression, filtering, interlacing = _IHDR.unpack(body)
    validate_dimensions(width, height)
    is_defined = color_type in _CHANNEL_COUNTS and bit_depth in _BIT_DEPTHS.get(color_type, (8, 16))
    if not is_defined or compression or filtering or interlacing > 1:
        raise CorruptImageError("PNG", "invalid header")
    return _PngHeader(width, height, bit_depth, color_type, bool(interlacing))


def _decode_samples(header: _PngHeader, inflater: _Inflater) -> Pixels:
    """Return samples of shape (height, width, channel count) at the stored bit depth."""
    if not header.is_interlaced:
        return _decode_pass(header, inflater, header.height, header.width)
    shape = header.height, header.width, _CHANNEL_COUNTS[header.color_type]
    samples = np.empty(shape, np.uint16 if header.bit_depth == 16 else np.uint8)
    for left, top, column_step, row_step in _ADAM7_PASSES:
        if (view := samples[top::row_step, left::column_step]).size:
            view[:] = _decode_pass(header, inflater, *view.shape[:2])
    return samples


def _decode_pass(header: _PngHeader, inflater: _Inflater, height: int, width: int) -> Pixels:
    row_bytes = header.count_bytes(width)
    samples: Pixels = np.empty((height, row_bytes), np.uint8)
    rows_per_read = MAX_BAND_ROWS * (1 + _BUFFER_BYTES // (MAX_BAND_ROWS * row_bytes))
    for start_row in range(0, height, rows_per_read):
        filtered = inflater.read_exactly(min(rows_per_read, height - start_row) * (1 + row_bytes))
        try:
            unfilter_rows(filtered, header.count_bytes(1), samples, start_row)
        except ValueError as error:
            raise CorruptImageError("PNG", error) from None
    if header.bit_depth == 16:
        samples = to_native_byte_order(samples.view(">u2"))
    elif header.bit_depth < 8:
        shifts = np.arange(0, 8, header.bit_depth, dtype=np.uint8)[::-1]
        shifted = (samples[..., None] >> shifts).reshape(height, -1)
        samples = shifted[:, :width] % 2**header.bit_depth
    return samples.reshape(height, width, -1)


def _apply_palette(indices: Pixels, palette: bytes, transparency: bytes) -> Pixels:
    color_count = len(palette) // 3
    if int(indices.max()) >= color_count:
        raise CorruptImageError("PNG", f"an index is outside the palette of {color_count} colors")
    colors = np.frombuffer(palette, np.uint8, 3 * color_count).reshape(color_count, 3)
    alpha = np.frombuffer(transparency.ljust(color_count, b"\xff"), np.uint8, color_count)
    return apply_lookup_table(np.column_stack([colors, alpha]) if transparency else colors, indices)
