"""Decode the pixel data of each transfer syntax.

pydicom's decoder plugins are not used: the one that runs depends on what is installed, they size
their output from the compressed stream without a limit, and some fill in missing data.
"""

import functools
import io
import struct
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from pydicom import encaps, uid

from bcsdk.errors import ErrorCode, InputError
from bcsdk.images.codecs.backends.optional import import_imagecodecs
from bcsdk.images.decoded import CorruptImageError, Pixels, Reduction, to_native_byte_order
from bcsdk.images.dicom.header import DicomHeader, PixelElement, PixelLayout
from bcsdk.images.memory import reserve_decoding_memory

_UNDEFINED_LENGTH = 0xFFFFFFFF
_JPEG_END_OF_IMAGE = b"\xff\xd9"
_SIZE_MISMATCH = "the pixel data does not match its dimensions"
_LOSSY_SYNTAXES = {
    *(uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit, uid.JPEGLSNearLossless),
    *(uid.JPEG2000, uid.JPEG2000MC, uid.HTJ2K),
}


@dataclass(frozen=True)
class DecodedSamples:
    """A decoder's output, and the parameters that map each code to a DICOM stored value.

    Sign extension, masking and shifts apply to a table of all codes, never to the image.
    """

    codes: Pixels  # unsigned and writable
    precision: int  # the encoding's bits per sample, which can differ from BitsStored
    is_lossy: bool = False
    low_bit: int = 0
    offset: int = 0  # the decoder added this to every sample
    is_rgb: bool = False  # the decoder converted to RGB, whatever the header specifies
    downscale_levels: int = 0

    def build_value_table(self, layout: PixelLayout) -> Pixels:
        """Return the stored value for every code that the dtype of `codes` can represent."""
        values = (np.arange(1 << 8 * self.codes.itemsize) - self.offset) >> self.low_bit
        bit_count = min(self.precision, layout.bits_stored)
        if self.is_lossy:
            # Ringing can exceed BitsStored. Clip it, because masking would turn white into black.
            min_value = -(1 << (bit_count - 1)) if layout.is_signed else 0
            values = truncate_bits(values, self.precision, layout.is_signed)
            return values.clip(min_value, min_value + (1 << bit_count) - 1)
        return truncate_bits(values, bit_count, layout.is_signed)


def truncate_bits(values: Pixels, bit_count: int, is_signed: bool) -> Pixels:
    """Return the low `bit_count` bits of each value, as two's complement if `is_signed`."""
    bias = 1 << (bit_count - 1) if is_signed else 0
    truncated: Pixels = ((values + bias) & ((1 << bit_count) - 1)) - bias
    return truncated


def decode_pixel_data(
    header: DicomHeader, layout: PixelLayout, reduction: Reduction | None
) -> DecodedSamples:
    """Decode the only frame. Raise InputError if its transfer syntax is not supported."""
    assert header.pixel_element is not None
    syntax = header.transfer_syntax
    _reserve_memory(header, layout)
    if syntax in ("", *uid.UncompressedTransferSyntaxes):
        samples = _decode_uncompressed(header, header.pixel_element, layout)
        return _apply_high_bit(samples, header, layout)
    if (decode_frame := _FRAME_DECODERS.get(syntax)) is None:
        syntax_uid = uid.UID(syntax)
        name = syntax_uid.name if syntax_uid.keyword else "private or unknown"
        raise InputError(
            f"the DICOM's transfer syntax ({name}) is not supported; decompress it",
            ErrorCode.UNSUPPORTED_FORMAT,
        )
    # Palette images are not downscaled, because averaging indices does not average their colors.
    if reduction and decode_frame is _decode_jpeg2000 and layout.is_monochrome:
        max_levels = reduction.select_levels("jpeg2000", layout.height, layout.width)
        decode_frame = functools.partial(_decode_jpeg2000, max_levels=max_levels)
    samples = decode_frame(read_single_frame(header, header.pixel_element), layout)
    if syntax == uid.RLELossless:
        return _apply_high_bit(samples, header, layout)
    return replace(
        samples,
        codes=np.require(samples.codes, requirements=["C", "W"]),
        is_lossy=syntax in _LOSSY_SYNTAXES or samples.downscale_levels > 0,
    )


def read_single_frame(header: DicomHeader, element: PixelElement) -> bytes:
    """Return the joined fragments of encapsulated pixel data that has exactly one frame."""
    header.stream.seek(element.offset)
    # Reads from a BytesIO are bounded by its size, so a corrupt length cannot allocate gigabytes.
    data = io.BytesIO(header.stream.read())
    if len(encaps.parse_basic_offsets(data)) > 1:
        raise InputError(
            "the DICOM is multi-frame; expected a single 2D image", ErrorCode.UNSUITABLE_IMAGE
        )
    return b"".join(encaps.generate_fragments(data))


def _reserve_memory(header: DicomHeader, layout: PixelLayout) -> None:
    syntax = header.transfer_syntax
    sample_bytes = 2 if layout.bits_allocated > 8 else 1
    buffer_bytes = 0
    if syntax in ("", *uid.UncompressedTransferSyntaxes):
        is_planar = layout.channel_count == 3 and header.get_number("PlanarConfiguration") == 1
        copy_count = 1.0 if is_planar or layout.color_space == "YBR_FULL_422" else 0
    else:
        buffer_bytes = 3 * header.stream.seek(0, io.SEEK_END)  # the file, fragments and codestream
        # OpenJPEG decodes to 32 bits. The others have at most 16, or two planes of bytes.
        temporary_bytes = 4 if syntax in uid.JPEG2000TransferSyntaxes else 2
        is_direct = syntax in uid.JPEGTransferSyntaxes and sample_bytes == 2
        is_direct |= syntax in (uid.JPEGBaseline8Bit, *uid.JPEGLSTransferSyntaxes)
        copy_count = 0 if is_direct else temporary_bytes / sample_bytes
    if header.get_functional_group("FrameDisplayShutterSequence").get("ShutterShape"):
        copy_count = max(copy_count, 2 / sample_bytes)  # two masks
    is_palette = layout.color_space == "PALETTE COLOR"
    reserve_decoding_memory(
        layout.width,
        layout.height,
        3 if is_palette else layout.channel_count,
        16 if is_palette else layout.bits_allocated,
        copy_count=copy_count,
        buffer_bytes=buffer_bytes,
        icc_profile=header.dataset.get("ICCProfile"),
    )


def _apply_high_bit(
    samples: DecodedSamples, header: DicomHeader, layout: PixelLayout
) -> DecodedSamples:
    low_bit = int(header.get_number("HighBit") or 0) + 1 - layout.bits_stored
    is_valid = 0 < low_bit <= layout.bits_allocated - layout.bits_stored
    return replace(samples, low_bit=low_bit) if is_valid else samples


def _decode_uncompressed(
    header: DicomHeader, element: PixelElement, layout: PixelLayout
) -> DecodedSamples:
    if element.length == _UNDEFINED_LENGTH:
        raise CorruptImageError(
            "DICOM", "the pixel data is encapsulated, but the transfer syntax is uncompressed"
        )
    is_subsampled = layout.color_space == "YBR_FULL_422"
    sample_count = layout.height * layout.width * (2 if is_subsampled else layout.channel_count)
    size_bytes = (sample_count * layout.bits_allocated + 7) // 8
    # Padding is allowed, but not enough for a second frame. One byte is always padded to two.
    if not size_bytes <= element.length <= max(2 * size_bytes - 1, 2):
        raise CorruptImageError("DICOM", _SIZE_MISMATCH)
    data = np.empty(size_bytes + size_bytes % 2, np.uint8)
    header.stream.seek(element.offset)
    if header.stream.readinto(data) < size_bytes:  # type: ignore[attr-defined]
        raise CorruptImageError("DICOM", "unexpected end of data")
    if header.byte_order == ">" and (layout.bits_allocated == 16 or element.vr == "OW"):
        to_native_byte_order(data.view(">u2"))
    codes: Pixels = data.view("<u2") if layout.bits_allocated == 16 else data[:size_bytes]
    if layout.bits_allocated == 1:
        codes = np.unpackbits(codes, count=sample_count, bitorder="little")
    if is_subsampled:  # each pair of pixels is stored as Y1, Y2, Cb, Cr
        codes = codes.reshape(-1, 4).take([0, 2, 3, 1, 2, 3], axis=1)
    elif layout.channel_count == 3 and header.get_number("PlanarConfiguration") == 1:
        codes = np.stack(np.split(codes, 3), axis=1)
    return DecodedSamples(_reshape_codes(codes, layout), layout.bits_allocated)


def _decode_rle(data: bytes, layout: PixelLayout) -> DecodedSamples:
    from PIL import Image

    segment_count, *offsets = struct.unpack_from("<16I", data)
    sample_bytes = layout.bits_allocated // 8
    pixel_count = layout.height * layout.width
    if not segment_count or segment_count != layout.channel_count * sample_bytes:
        raise CorruptImageError("DICOM", _SIZE_MISMATCH)
    codes = np.empty((pixel_count, layout.channel_count, sample_bytes), np.uint8)
    for index, (start, end) in enumerate(
        zip(offsets, [*offsets[1:segment_count], None], strict=False)
    ):
        # Each segment is one byte of every pixel, most significant first, in TIFF's PackBits.
        plane = Image.frombytes("L", (pixel_count, 1), data[start:end], "packbits", "L")
        codes[:, index // sample_bytes, -1 - index % sample_bytes] = np.asarray(plane)[0]
    return DecodedSamples(
        _reshape_codes(codes.view(f"<u{sample_bytes}"), layout), layout.bits_allocated
    )


def _decode_jpeg(data: bytes, layout: PixelLayout) -> DecodedSamples:
    from bcsdk.images.codecs import jpeg

    frame = jpeg.parse_frame_header(data)
    _validate_shape((frame.height, frame.width, frame.channel_count), layout)
    # Without a color space marker, libjpeg assumes YCbCr. It never converts lossless data.
    skip_conversion = frame.is_lossless or (
        layout.color_space == "RGB" and not jpeg.has_color_space_marker(data)
    )
    if layout.channel_count == 3 and skip_conversion:
        data = jpeg.disable_color_transform(data)
    codes = jpeg.decode_samples(data, frame)
    return DecodedSamples(codes, frame.precision, is_rgb=not skip_conversion)


def _decode_jpeg_ls(data: bytes, layout: PixelLayout) -> DecodedSamples:
    from bcsdk.images.codecs.jpeg import parse_frame_header

    frame = parse_frame_header(data)
    _validate_shape((frame.height, frame.width, frame.channel_count), layout)
    if _JPEG_END_OF_IMAGE not in data:  # CharLS is slow to detect this
        raise CorruptImageError("DICOM", "unexpected end of JPEG-LS data")
    return DecodedSamples(import_imagecodecs("JPEG-LS").jpegls_decode(data), frame.precision)


def _decode_jpeg2000(data: bytes, layout: PixelLayout, max_levels: int = 0) -> DecodedSamples:
    from bcsdk.images.codecs.jpeg2000 import Codestream

    codestream = Codestream(data)
    _validate_shape(codestream.shape, layout)
    codes, levels = codestream.decode_samples(max_levels)
    return DecodedSamples(
        codes, codestream.precision, offset=codestream.offset, downscale_levels=levels
    )


def _reshape_codes(codes: Pixels, layout: PixelLayout) -> Pixels:
    return codes.reshape(layout.height, layout.width, *([3] if layout.channel_count == 3 else []))


def _validate_shape(shape: tuple[int, int, int], layout: PixelLayout) -> None:
    if shape != (layout.height, layout.width, layout.channel_count):
        raise CorruptImageError("DICOM", _SIZE_MISMATCH)


_FRAME_DECODERS: dict[str, Callable[[bytes, PixelLayout], DecodedSamples]] = {
    uid.RLELossless: _decode_rle,
    **dict.fromkeys(uid.JPEGTransferSyntaxes, _decode_jpeg),
    **dict.fromkeys(uid.JPEGLSTransferSyntaxes, _decode_jpeg_ls),
    **dict.fromkeys(uid.JPEG2000TransferSyntaxes, _decode_jpeg2000),
}
