"""Parse a DICOM file up to its pixel data. Empty attributes are treated as absent."""

import contextlib
import io
import math
import re
from dataclasses import dataclass
from typing import Any, BinaryIO

from pydicom import Dataset, Sequence, uid
from pydicom.errors import BytesLengthException
from pydicom.filereader import read_dataset, read_partial, read_preamble
from pydicom.multival import MultiValue

from bcsdk.errors import ErrorCode, InputError
from bcsdk.images.decoded import (
    MAX_FILE_BYTES,
    CorruptImageError,
    validate_dimensions,
    validate_file_size,
)

PIXEL_DATA_TAG = 0x7FE00010
_FLOAT_PIXEL_DATA_TAGS = 0x7FE00008, 0x7FE00009
_THOUSANDS_PATTERN = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")  # the comma in 2,048 is ambiguous
# By PhotometricInterpretation.
_CHANNEL_COUNTS = {
    **dict.fromkeys(["MONOCHROME1", "MONOCHROME2", "PALETTE COLOR"], 1),
    **dict.fromkeys(["RGB", "YBR_FULL", "YBR_FULL_422", "YBR_ICT", "YBR_RCT"], 3),
}


@dataclass(frozen=True)
class PixelLayout:
    """The validated attributes of the Image Pixel module."""

    height: int
    width: int
    channel_count: int
    color_space: str  # PhotometricInterpretation
    bits_allocated: int
    bits_stored: int
    is_signed: bool

    @property
    def is_monochrome(self) -> bool:
        """Whether `color_space` is MONOCHROME1 or MONOCHROME2."""
        return self.color_space.startswith("MONOCHROME")


@dataclass(frozen=True)
class PixelElement:
    """The pixel data element. `offset` is the position of its value in `DicomHeader.stream`."""

    tag: int
    vr: str | None
    offset: int
    length: int


class DicomHeader:
    """The attributes that precede the pixel data, which stays unread in `stream`.

    Use it inside `suppress_decoder_output`, because pydicom's diagnostics can quote the header.
    """

    def __init__(self, stream: BinaryIO) -> None:
        self.stream = stream
        self.pixel_element: PixelElement | None = None
        if not read_preamble(stream, force=True) and stream.read(4) != b"DICM":
            stream.seek(0)
        meta_offset = stream.tell()
        file_meta = read_dataset(stream, False, True, stop_when=lambda tag, *_: tag.group != 2)
        self.transfer_syntax = str(file_meta.get("TransferSyntaxUID") or "")
        self.dataset: Dataset
        if self.transfer_syntax == uid.DeflatedExplicitVRLittleEndian:
            self.stream = _inflate_stream(stream)  # pydicom would inflate without a size limit
            self.dataset = read_dataset(self.stream, False, True, stop_when=self._stop_at_pixels)
        else:
            stream.seek(meta_offset if meta_offset == 4 else 0)
            if meta_offset == 4:  # pydicom cannot parse the DICM prefix without a preamble
                self.stream = io.BytesIO(stream.read())
            self.dataset = read_partial(self.stream, self._stop_at_pixels, force=True)
        self.byte_order = ">" if self.dataset.original_encoding[1] is False else "<"
        self.sop_class = uid.UID(
            self.get_text("SOPClassUID") or file_meta.get("MediaStorageSOPClassUID") or ""
        )

    def get_text(self, keyword: str) -> str:
        """Return the attribute in upper case, for comparison only: never put it in a message."""
        return "\\".join(str(value).strip().upper() for value in get_values(self.dataset, keyword))

    def get_number(self, keyword: str) -> float | None:
        """Return the attribute's first value, or None if it is absent."""
        return get_number(self.dataset, keyword)

    def get_functional_group(self, keyword: str) -> Dataset:
        """Return an enhanced object's functional group `keyword`, or else the top-level dataset."""
        groups = (
            group
            for sequence in ("PerFrameFunctionalGroupsSequence", "SharedFunctionalGroupsSequence")
            for frame in get_values(self.dataset, sequence)[:1]
            for group in get_values(frame, keyword)
        )
        return next(groups, self.dataset)

    def parse_layout(self) -> PixelLayout:
        """Validate the pixel attributes and the size limits. Raise InputError if either fails."""
        height, width, bits_allocated = map(
            self._get_required_integer, ["Rows", "Columns", "BitsAllocated"]
        )
        samples_per_pixel = self.get_number("SamplesPerPixel")
        validate_dimensions(width, height)
        if bits_allocated not in (1, 8, 16):
            raise InputError(
                f"the DICOM has {bits_allocated}-bit pixels; expected 1, 8 or 16 bits",
                ErrorCode.UNSUPPORTED_FORMAT,
            )
        bits_stored = int(self.get_number("BitsStored") or bits_allocated)
        channel_count = int(samples_per_pixel or 1)
        color_space = self.get_text("PhotometricInterpretation")
        if color_space not in _CHANNEL_COUNTS:
            raise InputError(
                "the DICOM's PhotometricInterpretation is missing or not supported; expected one "
                f"of {', '.join(_CHANNEL_COUNTS)}",
                ErrorCode.UNSUPPORTED_FORMAT,
            )
        if channel_count != _CHANNEL_COUNTS[color_space] or not 0 < bits_stored <= bits_allocated:
            raise CorruptImageError(
                "DICOM", "SamplesPerPixel or BitsStored contradicts the other pixel attributes"
            )
        is_signed = self.get_number("PixelRepresentation") == 1
        return PixelLayout(
            height, width, channel_count, color_space, bits_allocated, bits_stored, is_signed
        )

    def _stop_at_pixels(self, tag: int, vr: str | None, length: int) -> bool:
        if tag == PIXEL_DATA_TAG or tag in _FLOAT_PIXEL_DATA_TAGS:
            self.pixel_element = PixelElement(tag, vr, self.stream.tell(), length)
        return self.pixel_element is not None

    def _get_required_integer(self, keyword: str) -> int:
        if (value := self.get_number(keyword)) is None:
            raise CorruptImageError("DICOM", f"{keyword} is missing")
        return int(value)


def get_values(dataset: Dataset, keyword: str) -> list[Any]:
    """Return an attribute's non-empty values, or a sequence's items."""
    value = dataset.get(keyword)
    items = value if isinstance(value, MultiValue | Sequence | list) else [value]
    return [item for item in items if item not in (None, "", b"")]


def get_number(dataset: Dataset, keyword: str) -> float | None:
    """Return an attribute's first value, or None. Raise CorruptImageError if it is not finite.

    A decimal comma, NUL padding and a wrong VR are accepted.
    """
    try:
        value = next(iter(get_values(dataset, keyword)), "")
    except ValueError:  # pydicom has left the element unparsed
        value = dataset.get_item(keyword).value
    text = value.decode("latin-1") if isinstance(value, bytes) else str(value)
    if not (text := text.partition("\\")[0].strip(" \t\r\n\0")):
        return None
    with contextlib.suppress(ValueError):
        number = float(text if _THOUSANDS_PATTERN.fullmatch(text) else text.replace(",", "."))
        if math.isfinite(number):
            return number
    raise CorruptImageError("DICOM", f"{keyword} is not a number")


def find_number(dataset: Dataset, keyword: str) -> float | None:
    """Return an optional attribute's first value, or None if it is absent or not a number."""
    with contextlib.suppress(CorruptImageError, BytesLengthException):
        return get_number(dataset, keyword)
    return None


def _inflate_stream(stream: BinaryIO) -> BinaryIO:
    from isal import isal_zlib

    decompressor = isal_zlib.decompressobj(-isal_zlib.MAX_WBITS)
    inflated = io.BytesIO()
    # Deflate expands data by at most about 1000x, which bounds the output of each chunk.
    while not decompressor.eof and (chunk := stream.read(2**14)):
        inflated.write(decompressor.decompress(chunk))
        if inflated.tell() > MAX_FILE_BYTES:
            validate_file_size(inflated.tell())
    if not decompressor.eof:
        raise CorruptImageError("DICOM", "unexpected end of data")
    inflated.seek(0)
    return inflated
