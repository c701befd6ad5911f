"""Validates an image against a bundle's `ImageInput`, and converts it to the stages' format.

The checks of the pixels are in kernels/native/src/image_checks.cpp and image_framing.cpp.
"""

from collections.abc import Iterator, Mapping

import numpy as np

from bcsdk.bundle.input_spec import MIN_SLIDE_TILES_PER_SIDE, ImageInput
from bcsdk.errors import ErrorCode, InputError
from bcsdk.images import Picture, read_picture
from bcsdk.images.decoded import WHOLE_SLIDE_MESSAGE
from bcsdk.images.reader import is_tiled_tiff
from bcsdk.inputs.batch import ImageReference
from bcsdk.reasons import ReasonCode, format_reason
from bcsdk.stages.base import call_kernel
from bcsdk.types import Array, Box
from bcsdk_kernels import stages as kernels

MIN_SIDE = kernels.MIN_IMAGE_SIDE
_MAX_COORDINATE = 2**63 - 1
_TYPICAL_TILE_SIZE = 256  # for a bundle that leaves it to its resize stage


def iter_validated_images(
    images: Mapping[int, ImageReference],
    spec: ImageInput,
    reasons: dict[int, list[str]] | None = None,
) -> Iterator[tuple[int, Array | str]]:
    """Yield each index with its pixels or error message. Consecutive boxes share one decoding.

    Review reasons are added to `reasons`, by index.
    """
    previous: ImageReference | None = None
    image: Picture | None = None
    for index, reference in images.items():
        try:
            if image is None or not reference.is_same_file(previous):
                previous = reference
                image = None  # frees the last image, and stays None if decoding fails
                image = read_picture(reference.source)
            validate_not_slide(reference, image, spec)
            case_reasons: list[str] = []
            pixels = validate_image(image, reference.box, spec, case_reasons)
            if case_reasons and reasons is not None:
                reasons[index] = [*reasons.get(index, ()), *case_reasons]
            yield index, pixels
        except InputError as error:
            yield index, error.message


def validate_image(
    image: Picture, box: Box | None, spec: ImageInput, reasons: list[str] | None = None
) -> Array:
    """Return the uint8 pixels of `box` and its margin. Raise InputError unless they match `spec`.

    Review reasons are appended to `reasons`.
    """
    if spec.subject == "mammogram" and image.objection:
        raise InputError(image.objection, ErrorCode.UNSUITABLE_IMAGE)
    pixels = composite_background(image, spec)
    x, y, width, height = call_kernel(
        kernels.check_image,
        pixels,
        box and [max(min(value, _MAX_COORDINATE), -_MAX_COORDINATE) for value in box],
        _get_header(image),
        spec.color,
        spec.subject == "histology",
        kernels.FRAMINGS.index(spec.framing),
        min(spec.side_range[1], _MAX_COORDINATE) if spec.side_range else 0,
        spec.box_margin,
    )
    if reasons is not None:
        if spec.subject == "mammogram" and image.special_views:
            reasons.append(format_reason(ReasonCode.SPECIAL_VIEW, ", ".join(image.special_views)))
        if image.has_unapplied_profile:
            reasons.append(format_reason(ReasonCode.COLOR_PROFILE))
    pixels = pixels[y : y + height, x : x + width]
    if pixels.dtype == np.uint8 and spec.color == (pixels.ndim == 3):
        return np.ascontiguousarray(pixels)
    return kernels.convert_image(pixels, not spec.color)


def composite_background(image: Picture, spec: ImageInput) -> Array:
    """Return the pixels over the subject's background: black for a mammogram, otherwise white."""
    return image.composite_over_black() if spec.subject == "mammogram" else image.pixels


def to_uint8(pixels: Array) -> Array:
    """Scale 16-bit pixels to 8 bits. 8-bit pixels are returned as they are."""
    return pixels if pixels.dtype == np.uint8 else kernels.convert_image(pixels, False)


def detect_whole_mammogram(image: Picture, max_crop_side: int | None = None) -> str | None:
    """Return the evidence that `image` is a whole mammogram, or None.

    Weaker evidence suffices if it is larger than `max_crop_side`, the largest training crop.
    """
    header = _get_header(image)
    return kernels.detect_whole_mammogram(image.pixels, header, max_crop_side or 0) or None


def validate_not_slide(reference: ImageReference, image: Picture, spec: ImageInput) -> None:
    """Raise InputError for a slide without a pyramid, which the model would shrink to one tile."""
    if not spec.mpp or reference.box:
        return
    min_side = MIN_SLIDE_TILES_PER_SIDE * (spec.tile_size or _TYPICAL_TILE_SIZE)
    if image.long_side >= min_side and is_tiled_tiff(reference.source):
        raise InputError(WHOLE_SLIDE_MESSAGE, ErrorCode.UNSUPPORTED_FORMAT)


def _get_header(image: Picture) -> tuple[bool, bool, int]:
    return image.is_crop, image.full_field, image.downscale_levels
