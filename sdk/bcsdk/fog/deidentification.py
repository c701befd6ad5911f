"""Remove all metadata from a whole image, for the placement "cloud".

Compressed data is sent unchanged, in a file rebuilt from an allowlist of the segments that
determine the pixels. A file that the allowlist does not cover, or that may hide pixels, is decoded
and sent as it is displayed.
"""

import contextlib
import re
import struct
from collections.abc import Iterator

import numpy as np

from bcsdk import wire
from bcsdk.bundle import ImageInput
from bcsdk.errors import ErrorCode, InputError
from bcsdk.images import ImageSource, Picture, read_picture
from bcsdk.images.reader import detect_format, open_source
from bcsdk.inputs.batch import ImageReference
from bcsdk.inputs.image_validation import composite_background, to_uint8, validate_image
from bcsdk.types import Array

_PNG_ALLOWED_CHUNKS = (b"IHDR", b"PLTE", b"IDAT")
_PNG_DECODED_CHUNKS = (b"eXIf", b"acTL", b"tRNS")  # rotated, animated or transparent
_PNG_COLOR_TYPE_OFFSET = 25
_PNG_ALPHA_BIT = 4
_PNG_IEND_CHUNK = b"\0\0\0\0IEND\xaeB`\x82"

# Frame, table, scan and restart markers, of JPEG and of JPEG-LS.
_JPEG_ALLOWED_MARKERS = {*range(0xC0, 0xD0), 0xDA, 0xDB, 0xDC, 0xDD, 0xF7, 0xF8} - {0xC8}
_JPEG_MARKER_PATTERN = re.compile(rb"\xff[\x80-\xcf\xd8-\xfe]")  # cannot occur in coded data
_JPEG_START_OF_SCAN = 0xDA
_JFIF_SEGMENT = b"\xff\xe0\0\x10JFIF\0\1\1\0\0\1\0\1\0\0"
_ADOBE_SEGMENT_PREFIX = b"\xff\xee\0\x0eAdobe\0\x64\0\0\0\0"  # the color transform follows
_END_OF_IMAGE = b"\xff\xd9"  # in JPEG and in JPEG 2000

_J2K_SIGNATURE = b"\xff\x4f\xff\x51"
_J2K_ALLOWED_MARKERS = {*range(0x50, 0x64)}
_J2K_COMMENT = 0x64
_J2K_START_OF_TILE = 0x90
_J2K_START_OF_DATA = 0x93


class _UnsupportedLayoutError(Exception):
    """The file cannot be rebuilt from the allowlist."""


def deidentify_image(
    image: ImageReference, spec: ImageInput, reasons: list[str] | None = None
) -> dict[str, Array]:
    """Return the request tensors of one image, and append the node's findings to `reasons`.

    Raise InputError if the image must stay on the node, or if it is decoded and invalid.
    """
    validate_may_leave_node(image)
    tensors = {}
    if not isinstance(image.source, np.ndarray | Picture):
        with (
            contextlib.suppress(_UnsupportedLayoutError, struct.error, IndexError, OSError),
            open_source(image.source) as file,
        ):
            tensors[wire.IMAGE] = wire.to_bytes_tensor(
                [_strip_metadata(detect_format(file), file.read())]
            )
    box = image.box
    if not tensors or (box and not (min(box) >= 0 and min(box[2:]) > 0 and max(box) < 1 << 31)):
        decoded = read_picture(image.source)
        # The server will have neither the header nor 16 bits.
        validate_image(decoded, box, spec, reasons)
        pixels = to_uint8(composite_background(decoded, spec))
        tensors = {wire.PIXELS: pixels[None]}
        if decoded.is_crop and spec.framing == "crop":  # a box tells the server that it is a crop
            box = box or (0, 0, pixels.shape[1], len(pixels))
    return tensors | ({wire.BOX: np.array([box], np.int32)} if box else {})


def validate_may_leave_node(image: ImageReference) -> None:
    """Raise InputError if the header says that the pixels identify the patient."""
    if _is_identifying(image.source):
        raise InputError(
            "the DICOM's pixels identify the patient (BurnedInAnnotation or "
            "RecognizableVisualFeatures is YES), so it is not sent to the server; predict it "
            "with the full bundle",
            ErrorCode.PRIVACY_RESTRICTED,
        )


def _is_identifying(source: ImageSource) -> bool:
    if isinstance(source, np.ndarray | Picture):
        return isinstance(source, Picture) and source.is_identifying
    # A read error is left for decoding to report.
    with contextlib.suppress(OSError), open_source(source) as file:
        if detect_format(file) == "dicom":
            from bcsdk.images.codecs.backends.warning_filter import suppress_decoder_output
            from bcsdk.images.dicom.header import DicomHeader
            from bcsdk.images.dicom.suitability import is_identifying

            with suppress_decoder_output("DICOM", "invalid header or pixel data"):
                return is_identifying(DicomHeader(file))
    return False


def _strip_metadata(format_name: str | None, data: bytes) -> bytes:
    match format_name:
        case "png":
            return b"".join(_filter_png_chunks(data))
        case "jpeg":
            from bcsdk.images.codecs.jpeg import read_icc_profile

            _validate_color_profile(read_icc_profile(data))
            return b"".join(_filter_jpeg_segments(data))
        case "dicom":
            from bcsdk.images.dicom.deidentified import encode_deidentified, split_dicom

            with contextlib.suppress(InputError):  # decoding will report the error
                if parts := split_dicom(data):
                    parameters, codestream = parts
                    is_jpeg = codestream.startswith(b"\xff\xd8")
                    filter_segments = _filter_jpeg_segments if is_jpeg else _filter_j2k_segments
                    return encode_deidentified(parameters, b"".join(filter_segments(codestream)))
    raise _UnsupportedLayoutError


def _validate_color_profile(profile: bytes) -> None:
    """A profile is metadata, so the node has to apply one that changes the pixels."""
    if profile:
        from bcsdk.images.icc import is_far_from_srgb

        if is_far_from_srgb(profile):
            raise _UnsupportedLayoutError


def _filter_png_chunks(data: bytes) -> Iterator[bytes]:
    if data[_PNG_COLOR_TYPE_OFFSET] & _PNG_ALPHA_BIT:
        raise _UnsupportedLayoutError
    yield data[:8]
    offset = 8
    while (header := struct.unpack_from(">I4s", data, offset))[1] != b"IEND":
        length, chunk_type = header
        if chunk_type in _PNG_DECODED_CHUNKS or not chunk_type.isalpha():
            raise _UnsupportedLayoutError
        if chunk_type == b"iCCP":
            from bcsdk.images.codecs.png import inflate_icc_profile

            _validate_color_profile(inflate_icc_profile(data[offset + 8 : offset + 8 + length]))
        if chunk_type in _PNG_ALLOWED_CHUNKS:
            yield data[offset : offset + 12 + length]
        offset += 12 + length
    yield _PNG_IEND_CHUNK


def _filter_jpeg_segments(data: bytes) -> Iterator[bytes]:
    yield data[:2]
    offset = 2
    while not data.startswith(_END_OF_IMAGE, offset):
        prefix, marker, length = struct.unpack_from(">BBH", data, offset)
        end = offset + (1 if marker == 0xFF else 2 + length)  # 0xFF is a fill byte
        payload = data[offset + 4 : end]
        if prefix != 0xFF or (marker == 0xE1 and _has_exif_orientation(payload)):
            raise _UnsupportedLayoutError
        if marker == _JPEG_START_OF_SCAN:
            if not (next_marker := _JPEG_MARKER_PATTERN.search(data, end)):
                raise _UnsupportedLayoutError
            end = next_marker.start()
        if marker in _JPEG_ALLOWED_MARKERS:
            yield data[offset:end]
        elif marker == 0xE0 and payload.startswith(b"JFIF\0"):  # these two set the color space
            yield _JFIF_SEGMENT
        elif marker == 0xEE and payload.startswith(b"Adobe"):
            yield _ADOBE_SEGMENT_PREFIX + bytes([payload[11]])
        offset = end
    yield _END_OF_IMAGE


def _has_exif_orientation(payload: bytes) -> bool:
    if not payload.startswith(b"Exif\0\0"):
        return False
    from bcsdk.images.exif import read_orientation

    return read_orientation(payload) not in (None, 1)


def _filter_j2k_segments(data: bytes) -> Iterator[bytes]:
    """Yield the JPEG 2000 codestream without its JP2 container and main header comments."""
    if (offset := data.find(_J2K_SIGNATURE)) < 0:
        raise _UnsupportedLayoutError
    yield data[offset : offset + 2]
    offset += 2
    while (header := struct.unpack_from(">xBH", data, offset))[0] != _J2K_START_OF_TILE:
        marker, length = header
        if marker in _J2K_ALLOWED_MARKERS:
            yield data[offset : offset + 2 + length]
        elif marker != _J2K_COMMENT:
            raise _UnsupportedLayoutError
        offset += 2 + length
    while not data.startswith(_END_OF_IMAGE, offset):
        marker, length = struct.unpack_from(">xB4xI", data, offset)
        header_end = offset + 12
        while data[header_end + 1] in _J2K_ALLOWED_MARKERS:
            header_end += 2 + int.from_bytes(data[header_end + 2 : header_end + 4])
        # A length of 0 extends to the end marker, which cannot occur in coded data.
        end = offset + length if length else data.find(_END_OF_IMAGE, header_end)
        # Removing a comment from a tile header would invalidate the lengths in other segments.
        if (
            marker != _J2K_START_OF_TILE
            or data[header_end + 1] != _J2K_START_OF_DATA
            or end <= header_end
        ):
            raise _UnsupportedLayoutError
        yield data[offset:end]
        offset = end
    yield _END_OF_IMAGE
