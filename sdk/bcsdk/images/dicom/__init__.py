"""Decode DICOM. pydicom parses the header; this package decodes and renders the pixel data."""

from typing import BinaryIO

from msgspec import structs

from bcsdk.errors import ErrorCode, InputError
from bcsdk.images.codecs.backends.warning_filter import install_log_filter, suppress_decoder_output
from bcsdk.images.decoded import Picture, Pixels, Reduction
from bcsdk.images.dicom.codecs import DecodedSamples, decode_pixel_data
from bcsdk.images.dicom.color import render_color
from bcsdk.images.dicom.grayscale import render_grayscale
from bcsdk.images.dicom.header import DicomHeader
from bcsdk.images.dicom.shutter import compute_shutter_mask
from bcsdk.images.dicom.suitability import (
    find_rejection_reason,
    find_review_causes,
    is_crop,
    is_full_field,
    is_identifying,
    validate_single_image,
)
from bcsdk.images.display import create_picture

install_log_filter("pydicom")


def decode_stream(stream: BinaryIO, reduction: Reduction | None) -> Picture:
    """Decode a single-frame DICOM file to its displayed pixels."""
    # pydicom converts each value on first access, so it can warn or raise at any step.
    with suppress_decoder_output("DICOM", "invalid header or pixel data"):
        header = DicomHeader(stream)
        validate_single_image(header)
        layout = header.parse_layout()
        samples = decode_pixel_data(header, layout, reduction)
        hidden = compute_shutter_mask(header, layout)
        if hidden is not None:
            hidden = _erase_hidden_codes(samples, hidden)
        render = render_grayscale if layout.is_monochrome else render_color
        image = create_picture(
            render(samples, header, layout), icc_profile=header.dataset.get("ICCProfile")
        )
        if hidden is not None:
            image.pixels[hidden] = 0
        rejection_reason = find_rejection_reason(header)
        return structs.replace(
            image,
            objection=rejection_reason,
            full_field=not rejection_reason and is_full_field(header, layout),
            codec="jpeg2000" if samples.downscale_levels else "",
            downscale_levels=samples.downscale_levels,
            is_crop=is_crop(header),
            is_identifying=is_identifying(header),
            special_views=find_review_causes(header),
        )


def _erase_hidden_codes(samples: DecodedSamples, hidden: Pixels) -> Pixels:
    """Overwrite hidden pixels with a visible one, so that they do not affect the displayed range.

    Return `hidden` at the scale of `samples`.
    """
    step = 1 << samples.downscale_levels
    hidden = hidden[::step, ::step]
    if hidden.all():
        raise InputError("the DICOM's display shutter hides every pixel", ErrorCode.BLANK_IMAGE)
    samples.codes[hidden] = samples.codes[divmod(int(hidden.argmin()), hidden.shape[1])]
    return hidden
