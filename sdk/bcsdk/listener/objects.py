"""Inspects a received DICOM object: whether to skip it, and whether it repeats another."""

import contextlib
import hashlib
import io
from typing import NamedTuple

from bcsdk.errors import ErrorCode, ErrorMessage, InputError
from bcsdk.images import ImageSource, read_picture
from bcsdk.images.codecs.backends.warning_filter import suppress_decoder_output
from bcsdk.images.decoded import CorruptImageError
from bcsdk.images.dicom.header import DicomHeader
from bcsdk.images.dicom.suitability import find_rejection_reason, validate_single_image


class ObjectSummary(NamedTuple):
    """What the header says. Both fields are empty if it is invalid; the result reports that."""

    uid: str = ""
    skip_reason: ErrorMessage | None = None


def summarize_object(data: bytes, requires_mammogram: bool) -> ObjectSummary:
    """Read the header of `data`, whose pixel data may be truncated."""
    with contextlib.suppress(InputError), suppress_decoder_output("DICOM", "invalid header"):
        header = DicomHeader(io.BytesIO(data))
        uid = header.get_text("SOPInstanceUID")
        return ObjectSummary(uid, _find_skip_reason(header, requires_mammogram))
    return ObjectSummary()


def hash_encoded_pixels(data: bytes) -> str:
    """Return the SHA-256 of the pixel data element, or of all of `data` if it has none."""
    with contextlib.suppress(InputError), suppress_decoder_output("DICOM", "invalid header"):
        header = DicomHeader(io.BytesIO(data))
        if element := header.pixel_element:
            header.stream.seek(element.offset)
            data = header.stream.read(element.length)
    return hashlib.sha256(data).hexdigest()


def hash_displayed_pixels(image: ImageSource) -> str | None:
    """Return a hash that is equal in every lossless transfer syntax, or None if decoding fails."""
    try:
        return read_picture(image).compute_hash()
    except InputError:
        return None


def _find_skip_reason(header: DicomHeader, requires_mammogram: bool) -> ErrorMessage | None:
    """Return why the object is not input for the model. A corrupt image fails instead."""
    try:
        validate_single_image(header)
        reason = find_rejection_reason(header) if requires_mammogram else None
    except CorruptImageError:
        is_image = header.pixel_element is not None or "Image" in header.sop_class.name
        reason = None if is_image else "the DICOM object has no pixel data; expected an image"
    except InputError as error:
        return error.message
    return ErrorMessage(reason, ErrorCode.UNSUITABLE_IMAGE) if reason else None
