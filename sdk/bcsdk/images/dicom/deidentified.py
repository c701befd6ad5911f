"""The de-identified form of a compressed grayscale DICOM, which a fog node sends to its server.

It consists of the codestream and `DisplayParameters`. That struct has no string field, so it cannot
carry a name, an id, a date or a UID.
"""

import io
import struct
from typing import Annotated, BinaryIO

import msgspec
import numpy as np
from pydicom import Dataset, FileMetaDataset, dcmwrite, encaps, uid

from bcsdk.images import dicom
from bcsdk.images.codecs.backends.warning_filter import suppress_decoder_output
from bcsdk.images.decoded import Picture, Reduction
from bcsdk.images.dicom.codecs import read_single_frame
from bcsdk.images.dicom.grayscale import find_first_lut, get_voi_function, is_inverted
from bcsdk.images.dicom.header import DicomHeader, PixelLayout, find_number, get_number, get_values
from bcsdk.images.dicom.shutter import compute_shutter_mask
from bcsdk.images.dicom.suitability import (
    find_rejection_reason,
    find_review_causes,
    is_crop,
    is_full_field,
    validate_single_image,
)

_PREFIX = struct.Struct(">5sI")  # the signature, and the length of the encoded DisplayParameters
_SIGNATURE = b"\x89BARE"
_MAX_PARAMETER_BYTES = 1 << 20
_JPEG_SYNTAX_PREFIX = "1.2.840.10008.1.2.4."
_VOI_FUNCTIONS = ("LINEAR", "LINEAR_EXACT", "SIGMOID")
_PADDING_KEYWORDS = "PixelPaddingValue", "PixelPaddingRangeLimit"
_RESCALE_KEYWORDS = "RescaleSlope", "RescaleIntercept"
_WINDOW_KEYWORDS = "WindowCenter", "WindowWidth"
_OVERLAY_GROUPS = range(0x6000, 0x6020, 2)
_OVERLAY_BITS_ELEMENT = 0x0100  # OverlayBitsAllocated exceeds 1 if the overlay is in the pixels

type UInt16 = Annotated[int, msgspec.Meta(ge=0, lt=1 << 16)]
type NumberPair = tuple[float | None, float | None]
type Lut = tuple[tuple[int, int, int], bytes]  # LUTDescriptor, and little-endian uint16 entries


class DisplayParameters(msgspec.Struct, frozen=True, array_like=True):
    """The attributes needed to render a codestream. The field order is part of the wire format."""

    syntax_suffix: UInt16  # the last component of the transfer syntax UID
    height: UInt16
    width: UInt16
    bit_depths: tuple[UInt16, UInt16]  # BitsAllocated and BitsStored
    is_signed: bool
    is_inverted: bool
    padding: NumberPair
    rescale: NumberPair
    modality_lut: Lut | None
    window: NumberPair
    voi_function_index: UInt16
    voi_lut: Lut | None
    is_full_field: bool


def split_dicom(data: bytes) -> tuple[DisplayParameters, bytes] | None:
    """Return a DICOM file's display parameters and codestream.

    Return None if the image is in color, is not in a JPEG-family transfer syntax, or has hidden
    pixels, or if its header has a finding that `DisplayParameters` cannot carry.
    """
    with suppress_decoder_output("DICOM", "invalid header or pixel data"):
        header = DicomHeader(io.BytesIO(data))
        validate_single_image(header)
        layout = header.parse_layout()
        is_supported = (
            header.transfer_syntax.startswith(_JPEG_SYNTAX_PREFIX) and layout.is_monochrome
        )
        if (
            not is_supported
            or header.pixel_element is None
            or find_rejection_reason(header)
            or find_review_causes(header)
            or is_crop(header)
            or _has_hidden_pixels(header, layout)
        ):
            return None
        modality_group = header.get_functional_group("PixelValueTransformationSequence")
        voi_group = header.get_functional_group("FrameVOILUTSequence")
        function = get_voi_function(voi_group)
        parameters = DisplayParameters(
            syntax_suffix=int(header.transfer_syntax.removeprefix(_JPEG_SYNTAX_PREFIX)),
            height=layout.height,
            width=layout.width,
            bit_depths=(layout.bits_allocated, layout.bits_stored),
            is_signed=layout.is_signed,
            is_inverted=is_inverted(header, layout),
            padding=_get_number_pair(header.dataset, _PADDING_KEYWORDS),
            rescale=_get_number_pair(modality_group, _RESCALE_KEYWORDS),
            modality_lut=_extract_lut(modality_group, "ModalityLUTSequence"),
            window=_get_number_pair(voi_group, _WINDOW_KEYWORDS),
            voi_function_index=_VOI_FUNCTIONS.index(function) if function in _VOI_FUNCTIONS else 0,
            voi_lut=_extract_lut(voi_group, "VOILUTSequence"),
            is_full_field=is_full_field(header, layout),
        )
        return parameters, read_single_frame(header, header.pixel_element)


def encode_deidentified(parameters: DisplayParameters, codestream: bytes) -> bytes:
    """Return the bytes that `decode_stream` reads."""
    encoded = msgspec.msgpack.encode(parameters)
    return _PREFIX.pack(_SIGNATURE, len(encoded)) + encoded + codestream


def decode_stream(stream: BinaryIO, reduction: Reduction | None) -> Picture:
    """Rebuild a DICOM file and decode that, so that the pixels equal the original's."""
    with suppress_decoder_output("DICOM", "invalid display parameters"):
        _, length = _PREFIX.unpack(stream.read(_PREFIX.size))
        encoded = stream.read(min(length, _MAX_PARAMETER_BYTES))
        parameters = msgspec.msgpack.decode(encoded, type=DisplayParameters)
        dcmwrite(file := io.BytesIO(), _build_dataset(parameters, stream.read()))
    file.seek(0)
    return msgspec.structs.replace(
        dicom.decode_stream(file, reduction), full_field=parameters.is_full_field
    )


def _has_hidden_pixels(header: DicomHeader, layout: PixelLayout) -> bool:
    """Return whether a shutter, a padding range or spare bits may hide part of the codestream."""
    padding_value, padding_limit = _get_number_pair(header.dataset, _PADDING_KEYWORDS)
    return (
        padding_limit not in (None, padding_value)
        or any(
            header.dataset[group, _OVERLAY_BITS_ELEMENT].value != 1
            for group in _OVERLAY_GROUPS
            if (group, _OVERLAY_BITS_ELEMENT) in header.dataset
        )
        or compute_shutter_mask(header, layout) is not None
    )


def _get_number_pair(dataset: Dataset, keywords: tuple[str, str]) -> NumberPair:
    parse_number = find_number if keywords == _WINDOW_KEYWORDS else get_number
    return parse_number(dataset, keywords[0]), parse_number(dataset, keywords[1])


def _extract_lut(dataset: Dataset, keyword: str) -> Lut | None:
    if not (lut := find_first_lut(dataset, keyword)):
        return None
    entry_count, first_value, bit_count = map(int, lut.LUTDescriptor)
    if not isinstance(entries := lut.LUTData, bytes):
        entries = np.array(get_values(lut, "LUTData")).astype("<u2").tobytes()
    return (entry_count, first_value, bit_count), entries


def _build_dataset(parameters: DisplayParameters, codestream: bytes) -> Dataset:
    dataset = Dataset()
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.UID(
        f"{_JPEG_SYNTAX_PREFIX}{parameters.syntax_suffix}"
    )
    attributes = {
        "Rows": parameters.height,
        "Columns": parameters.width,
        "SamplesPerPixel": 1,
        "BitsAllocated": parameters.bit_depths[0],
        "BitsStored": parameters.bit_depths[1],
        "PixelRepresentation": int(parameters.is_signed),
        "PhotometricInterpretation": "MONOCHROME1" if parameters.is_inverted else "MONOCHROME2",
        "VOILUTFunction": _VOI_FUNCTIONS[parameters.voi_function_index],
    }
    dataset.update(attributes)  # type: ignore[arg-type]  # keywords are documented as keys
    keywords = *_PADDING_KEYWORDS, *_RESCALE_KEYWORDS, *_WINDOW_KEYWORDS
    values = *parameters.padding, *parameters.rescale, *parameters.window
    for keyword, value in zip(keywords, values, strict=True):
        if value is not None:
            dataset.add_new(keyword, "FD", value)  # the standard VR, DS, would round it
    luts = {"ModalityLUTSequence": parameters.modality_lut, "VOILUTSequence": parameters.voi_lut}
    for keyword, lut in luts.items():
        if lut:
            item = Dataset()
            item.add_new("LUTDescriptor", "SL", list(lut[0]))
            item.add_new("LUTData", "OW", lut[1])
            dataset.add_new(keyword, "SQ", [item])
    dataset.add_new("PixelData", "OB", encaps.encapsulate([codestream]))
    return dataset
