"""The checks of an image's bit depth, background and color profile."""

import io

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal
from scipy import ndimage

from bcsdk import InputError
from bcsdk.bundle.input_spec import ImageInput
from bcsdk.images import read_picture
from bcsdk.inputs.image_validation import validate_image
from bcsdk_export.synthetic import generate_breast, generate_lesion
from support.images import encode_image, make_linear_profile, make_noise

MAMMOGRAM = ImageInput(subject="mammogram", color=False)
BREAST = generate_breast(256, 256, 0)
LESION = generate_lesion(256, 256, 0)
LABEL = np.pad(np.full((20, 60), 65535, np.uint16), ((10, 226), (180, 16)))


def validate_source(source, spec=MAMMOGRAM, reasons=None):
    return validate_image(read_picture(source), None, spec, reasons)


def widen_pixels(pixels, bit_depth):
    """Return uint16 pixels of `bit_depth` bits, with noise in the added bits."""
    noise = make_noise(pixels.shape, 2 ** (bit_depth - 8) - 1) * (pixels > 0)
    return pixels.astype(np.uint16) << (bit_depth - 8) | noise


UNSCALED_IMAGES = {
    "offset": widen_pixels(LESION, 12) + 32768,
    "offset, 14 bits": widen_pixels(BREAST, 14) + 32768,
    "offset, black background": (widen_pixels(BREAST, 12) + 32768) * (BREAST > 0),
    "inverted": ~widen_pixels(BREAST, 12),
    "label": widen_pixels(BREAST, 12) | LABEL,
    "label, 14 bits": widen_pixels(BREAST, 14) | LABEL,
    "blurred label": np.maximum(widen_pixels(LESION, 12), ndimage.gaussian_filter(LABEL, 1)),
    "white border": np.pad(widen_pixels(BREAST, 12), 40, constant_values=65535),
}


@pytest.mark.parametrize("name", UNSCALED_IMAGES)
def test_unscaled_data_is_rejected(name):
    with pytest.raises(InputError, match=r"as if it held 1\d-bit data") as raised:
        validate_source(UNSCALED_IMAGES[name])
    assert raised.value.code == "unsuitable_image"


@pytest.mark.parametrize(
    "pixels",
    [BREAST, LESION, LESION // 4 + 100, np.pad(BREAST, 400), BREAST // 2],
    ids=["breast", "lesion", "low contrast", "small breast", "dark"],
)
def test_scaled_data_is_accepted(pixels):
    assert_array_equal(validate_source(pixels * np.uint16(257)), pixels)


def test_transparent_background_is_black_only_for_mammograms():
    spec = ImageInput(subject="mammogram", color=False, framing="whole")
    alpha = (BREAST > 0) * np.uint8(255)
    with_alpha = np.dstack([np.where(alpha, BREAST, 99), alpha])
    for source in (
        with_alpha,
        encode_image(with_alpha, "PNG"),
        encode_image(BREAST, "PNG", transparency=0),
    ):
        assert_array_equal(validate_source(source, spec), BREAST)
        actual = validate_source(source, ImageInput(subject="any", color=False))
        assert_array_equal(actual, BREAST | ~alpha)


def test_profile_that_cannot_be_applied_needs_review():
    pixels = LESION * np.uint16(257)
    tifffile.imwrite(file := io.BytesIO(), pixels, iccprofile=make_linear_profile("gray"))
    validate_source(file.getvalue(), reasons=(reasons := []))
    assert reasons == ["the image's color profile is not sRGB"]
