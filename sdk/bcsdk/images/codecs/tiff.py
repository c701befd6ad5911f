"""Decode TIFF.

Grayscale and RGB strips or tiles of 8 or 16 bits that are uncompressed, LZW or deflate are decoded
here, which is faster than libtiff. The rest goes through libtiff: with OpenCV above 8 bits where
possible, because Pillow truncates 16-bit color to 8 bits; otherwise with Pillow, because OpenCV
ignores corruption in 8-bit files.
"""

import io
from typing import BinaryIO

import numpy as np
from isal import igzip_lib
from PIL import TiffImagePlugin as tiff

from bcsdk.errors import ErrorCode, InputError
from bcsdk.images.codecs.backends.pillow import extract_samples, reserve_pillow_memory
from bcsdk.images.codecs.backends.warning_filter import suppress_decoder_output
from bcsdk.images.codecs.tiff_directories import (
    Tags,
    find_main_directory,
    read_with_first_directory,
)
from bcsdk.images.decoded import (
    MAX_FILE_BYTES,
    CorruptImageError,
    Picture,
    Pixels,
    Reduction,
    scale_to_full_range,
    to_native_byte_order,
    validate_dimensions,
)
from bcsdk.images.display import create_picture
from bcsdk.images.exif import ORIENTATION_TAG
from bcsdk.images.memory import reserve_decoding_memory
from bcsdk_kernels.tiff import decompress_lzw, reverse_predictor

# PhotometricInterpretation
_WHITE_IS_ZERO = 0
_BLACK_IS_ZERO = 1
_RGB = 2
# ExtraSamples
_UNSPECIFIED_SAMPLE = 0
_PREMULTIPLIED_ALPHA = 1
# Compression. Deflate has two codes.
_UNCOMPRESSED = 1
_LZW = 5
_BLOCK_COMPRESSIONS = _UNCOMPRESSED, _LZW, 8, 32946
_OPENCV_COMPRESSIONS = *_BLOCK_COMPRESSIONS, 32773  # PackBits
# Predictor
_NO_PREDICTOR = 1
_HORIZONTAL_PREDICTOR = 2
# SampleFormat
_UNSUPPORTED_SAMPLE_FORMATS = {2: "signed", 3: "floating-point"}
_DEFAULT_TAGS: Tags = {
    tiff.COMPRESSION: _UNCOMPRESSED,
    tiff.PREDICTOR: _NO_PREDICTOR,
    tiff.SAMPLESPERPIXEL: 1,
}


def decode_stream(stream: BinaryIO, reduction: Reduction | None) -> Picture:
    """Decode a TIFF file's only full-resolution image, with its orientation and ICC profile."""
    with suppress_decoder_output("TIFF", "decoding failed"):
        byte_order = "<" if stream.read(2) == b"II" else ">"
        stream.seek(0)
        directory = find_main_directory(stream)
        tags = _DEFAULT_TAGS | directory.tags
        validate_dimensions(*directory.size)
        bit_depth = _get_bit_depth(tags)
        if bit_depth in (8, 16) and _can_decode_blocks(tags):
            _reserve_block_memory(tags, bit_depth)
            samples = _decode_blocks(stream, tags, f"{byte_order}u{bit_depth // 8}")
            return _interpret_samples(samples, tags, tags.get(ORIENTATION_TAG))
        # OpenCV and Pillow read the first directory, and apply the orientation themselves.
        data = read_with_first_directory(stream, directory)
        if bit_depth in (10, 12, 14, 16) and _is_opencv_compatible(tags):
            return _interpret_samples(_decode_with_opencv(data, tags, bit_depth), tags)
        samples = _decode_with_pillow(io.BytesIO(data), tags, bit_depth)
        return create_picture(samples, icc_profile=tags.get(tiff.ICCPROFILE))


def _get_bit_depth(tags: Tags) -> int:
    bit_depth: int = max(tags.get(tiff.BITSPERSAMPLE, (1,)))
    sample_format = _UNSUPPORTED_SAMPLE_FORMATS.get(tags.get(tiff.SAMPLEFORMAT, (1,))[0])
    if sample_format or bit_depth > 16:
        raise InputError(
            f"the TIFF has {bit_depth}-bit {sample_format or 'integer'} pixels, which have no "
            "defined black and white levels; save it with unsigned pixels of 8 or 16 bits",
            ErrorCode.UNSUPPORTED_FORMAT,
        )
    return bit_depth


def _count_color_channels(tags: Tags) -> int:
    return 3 if tags.get(tiff.PHOTOMETRIC_INTERPRETATION) == _RGB else 1


def _is_planar(tags: Tags) -> bool:
    return tags.get(tiff.PLANAR_CONFIGURATION) == 2


def _is_grayscale_or_rgb(tags: Tags) -> bool:
    color_space = tags.get(tiff.PHOTOMETRIC_INTERPRETATION)
    extra_count = tags[tiff.SAMPLESPERPIXEL] - _count_color_channels(tags)
    return color_space in (_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB) and extra_count in (0, 1)


def _can_decode_blocks(tags: Tags) -> bool:
    return (
        _is_grayscale_or_rgb(tags)
        and tags[tiff.COMPRESSION] in _BLOCK_COMPRESSIONS
        and tags[tiff.PREDICTOR] in (_NO_PREDICTOR, _HORIZONTAL_PREDICTOR)
        and tags.get(tiff.FILLORDER, 1) == 1
        and len(set(tags[tiff.BITSPERSAMPLE])) == 1
    )


def _is_opencv_compatible(tags: Tags) -> bool:
    """OpenCV misreads planar data, and drops the alpha channel of grayscale."""
    channel_count = tags[tiff.SAMPLESPERPIXEL]
    is_interleaved_color = channel_count > 2 and not _is_planar(tags)
    return _is_grayscale_or_rgb(tags) and (channel_count == 1 or is_interleaved_color)


def _reserve_memory(
    tags: Tags, width: int, bit_depth: int, copy_count: int, buffer_bytes: int
) -> None:
    reserve_decoding_memory(
        width,
        tags[tiff.IMAGELENGTH],
        tags[tiff.SAMPLESPERPIXEL],
        bit_depth,
        copy_count=copy_count,
        buffer_bytes=buffer_bytes,
        orientation=tags.get(ORIENTATION_TAG),
        icc_profile=tags.get(tiff.ICCPROFILE),
    )


def _reserve_block_memory(tags: Tags, bit_depth: int) -> None:
    height = tags[tiff.IMAGELENGTH]
    width = tags[tiff.IMAGEWIDTH]
    tile_width = tags.get(tiff.TILEWIDTH) or width
    padding_width = -width % tile_width
    validate_dimensions(width + padding_width, height)
    # Joining the tiles, joining the planes and removing the padding each make a copy.
    copy_count = [tile_width < width, _is_planar(tags), padding_width > 0].count(True)
    buffer_bytes = 0
    if tags[tiff.COMPRESSION] != _UNCOMPRESSED:
        buffer_bytes = max(tags.get(tiff.TILEBYTECOUNTS) or tags[tiff.STRIPBYTECOUNTS])
        buffer_bytes = min(buffer_bytes, MAX_FILE_BYTES)
    if tags[tiff.COMPRESSION] not in (_UNCOMPRESSED, _LZW):  # inflating grows a separate buffer
        block_height = min(
            tags.get(tiff.TILELENGTH) or tags.get(tiff.ROWSPERSTRIP) or height, height
        )
        block_bytes = block_height * tile_width * tags[tiff.SAMPLESPERPIXEL] * bit_depth // 8
        buffer_bytes += block_bytes * 3 // 2
    _reserve_memory(tags, width + padding_width, bit_depth, copy_count, buffer_bytes)


def _decode_blocks(stream: BinaryIO, tags: Tags, dtype: str) -> Pixels:
    """Return samples of shape (height, width, channel count). A strip is a full-width tile."""
    height = tags[tiff.IMAGELENGTH]
    width = tags[tiff.IMAGEWIDTH]
    plane_count = tags[tiff.SAMPLESPERPIXEL] if _is_planar(tags) else 1
    tile_width: int = tags.get(tiff.TILEWIDTH) or width
    column_count = -(-width // tile_width)
    tile_columns: Pixels = np.empty(
        (plane_count, column_count, height, tile_width, tags[tiff.SAMPLESPERPIXEL] // plane_count),
        dtype,
    )
    _read_blocks_into(tile_columns, stream, tags)
    rows = to_native_byte_order(tile_columns.reshape(-1, *tile_columns.shape[3:]))
    if tags[tiff.PREDICTOR] == _HORIZONTAL_PREDICTOR and tags[tiff.COMPRESSION] != _UNCOMPRESSED:
        reverse_predictor(rows)
    planes = [
        np.hstack(plane) if column_count > 1 else plane[0]
        for plane in rows.reshape(tile_columns.shape)
    ]
    return np.ascontiguousarray((np.dstack(planes) if plane_count > 1 else planes[0])[:, :width])


def _read_blocks_into(tile_columns: Pixels, stream: BinaryIO, tags: Tags) -> None:
    """Fill `tile_columns`, whose axes are plane, tile column, row, pixel and channel."""
    height = tile_columns.shape[2]
    row_bytes = tile_columns.strides[2]
    is_tiled = tiff.TILEWIDTH in tags
    block_height = tags[tiff.TILELENGTH] if is_tiled else tags.get(tiff.ROWSPERSTRIP) or height
    offsets = tags[tiff.TILEOFFSETS if is_tiled else tiff.STRIPOFFSETS]
    compression = tags[tiff.COMPRESSION]
    contiguous = range(offsets[0], offsets[0] + height * row_bytes, block_height * row_bytes)
    has_raw_strips = compression == _UNCOMPRESSED and not is_tiled and len(tile_columns) == 1
    if has_raw_strips and len(offsets) == len(contiguous) and offsets == tuple(contiguous):
        block_height = height  # read all strips in one call
        offsets = offsets[:1]
    blocks = (
        column[top : top + block_height]
        for plane in tile_columns.reshape(*tile_columns.shape[:3], -1).view(np.uint8)
        for top in range(0, height, block_height)
        for column in plane
    )
    file_bytes = stream.seek(0, io.SEEK_END)
    for index, (block, offset) in enumerate(zip(blocks, offsets, strict=True)):
        stream.seek(offset)
        if compression == _UNCOMPRESSED:
            if stream.readinto(block) != block.size:  # type: ignore[attr-defined]
                raise CorruptImageError("TIFF", "unexpected end of data")
            continue
        size_bytes = tags[tiff.TILEBYTECOUNTS if is_tiled else tiff.STRIPBYTECOUNTS][index]
        if not 0 < size_bytes <= file_bytes - offset:
            raise CorruptImageError("TIFF", "unexpected end of data")
        if compression == _LZW:
            decompress_lzw(stream.read(size_bytes), block)
        else:
            _inflate_block(
                stream.read(size_bytes), block, min(block_height * row_bytes, MAX_FILE_BYTES)
            )


def _inflate_block(data: bytes, block: Pixels, max_bytes: int) -> None:
    """Fill `block`. The last blocks may be padded to `max_bytes` before their checksum."""
    decompressor = igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_ZLIB)
    inflated = decompressor.decompress(data, max_bytes + 1)
    if len(inflated) < block.size or not decompressor.eof:
        raise CorruptImageError("TIFF", "the data does not match its dimensions")
    block.reshape(-1)[:] = np.frombuffer(inflated, np.uint8, block.size)


def _decode_with_pillow(stream: BinaryIO, tags: Tags, bit_depth: int) -> Pixels:
    # Pillow reads every uncompressed plane as 8-bit BlackIsZero data.
    has_raw_planes = _is_planar(tags) and tags[tiff.COMPRESSION] == _UNCOMPRESSED
    if has_raw_planes and (
        bit_depth != 8 or tags[tiff.PHOTOMETRIC_INTERPRETATION] == _WHITE_IS_ZERO
    ):
        raise _create_layout_error(tags, bit_depth)
    try:
        image = tiff.TiffImageFile(stream)
    except SyntaxError:
        raise _create_layout_error(tags, bit_depth) from None
    # The file is held twice. Pillow rotates its own image, which needs no more than an array would.
    file_bytes = stream.seek(0, io.SEEK_END)
    reserve_pillow_memory(
        image, 2 * file_bytes, tags.get(ORIENTATION_TAG), tags.get(tiff.ICCPROFILE)
    )
    return extract_samples(image)


def _decode_with_opencv(data: bytearray, tags: Tags, bit_depth: int) -> Pixels:
    if tags[tiff.COMPRESSION] not in _OPENCV_COMPRESSIONS:
        raise _create_layout_error(tags, bit_depth)
    from bcsdk.images.codecs.backends import opencv

    _reserve_memory(tags, tags[tiff.IMAGEWIDTH], bit_depth, 2, len(data))
    samples = opencv.decode_samples(data, "TIFF")
    # OpenCV pads 10, 12 and 14 bits with zeros, which leaves white below 65535.
    return (
        scale_to_full_range(samples >> (16 - bit_depth), 2**bit_depth - 1)
        if bit_depth < 16
        else samples
    )


def _interpret_samples(samples: Pixels, tags: Tags, orientation: object = None) -> Picture:
    """Apply PhotometricInterpretation and ExtraSamples."""
    samples = np.atleast_3d(samples)
    colors = samples[..., : _count_color_channels(tags)]
    if tags[tiff.PHOTOMETRIC_INTERPRETATION] == _WHITE_IS_ZERO:
        np.invert(colors, out=colors)
    extra_type = (*tags.get(tiff.EXTRASAMPLES, ()), None)[0]
    if extra_type == _UNSPECIFIED_SAMPLE:
        samples = np.ascontiguousarray(colors)
    return create_picture(
        samples,
        orientation,
        tags.get(tiff.ICCPROFILE),
        is_premultiplied=extra_type == _PREMULTIPLIED_ALPHA,
    )


def _create_layout_error(tags: Tags, bit_depth: int) -> InputError:
    return InputError(
        f"this TIFF layout ({int(tags[tiff.SAMPLESPERPIXEL])} channels of {bit_depth} bits, "
        f"compression {int(tags[tiff.COMPRESSION])}) is not supported; save it as PNG",
        ErrorCode.UNSUPPORTED_FORMAT,
    )
