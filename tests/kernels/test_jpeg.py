"""The baseline JPEG kernel against libjpeg-turbo."""

import cv2
import numpy as np
import pytest
import simplejpeg
from PIL import Image

from bcsdk.images import read_image
from bcsdk_kernels.jpeg import decode_baseline_jpeg
from support.images import encode_image, make_noise

JFIF_SEGMENT = b"\xff\xe0\x00\x10JFIF\0\1\1\0\0\1\0\1\0\0"
ADOBE_SEGMENT = b"\xff\xee\x00\x0eAdobe\x00\x64\0\0\0\0"  # without its last byte, the transform


def decode_with_libjpeg(data):
    is_grayscale = simplejpeg.decode_jpeg_header(data)[2] == "Gray"
    return simplejpeg.decode_jpeg(data, "GRAY" if is_grayscale else "RGB", strict=True)


def assert_matches_libjpeg(data):
    expected = decode_with_libjpeg(data)
    np.testing.assert_array_equal(
        decode_baseline_jpeg(data, *expected.shape), expected, strict=True
    )


@pytest.mark.parametrize("sampling", ["grayscale", "4:4:4", "4:2:2", "4:2:0"])
def test_random_images_match_libjpeg(isa, sampling):
    rng = np.random.default_rng(0)
    for trial in range(120):
        height, width = rng.integers([1, 5], [50, 300]).tolist()
        source_shape = rng.integers(1, [height + 1, width + 1]).tolist()  # from flat to noise
        image = Image.fromarray(
            cv2.resize(make_noise((*source_shape, 3), seed=trial), (width, height))
        )
        if trial % 5 == 0:  # the sharpest edges, which the inverse transform overshoots
            image = image.point(lambda level: 255 * (level > 127))
        options = {
            "quality": int(rng.choice([1, 20, 75, 90, 100])),
            "optimize": trial % 2,
            "restart_marker_blocks": int(rng.choice([0, 0, 1, 7, 40])),
        }
        if sampling == "grayscale":
            assert_matches_libjpeg(encode_image(image.convert("L"), "JPEG", **options))
        else:
            assert_matches_libjpeg(encode_image(image, "JPEG", subsampling=sampling, **options))


@pytest.mark.parametrize("keep_rgb", [False, True])
@pytest.mark.parametrize(
    "prefix", [b"", JFIF_SEGMENT, ADOBE_SEGMENT + b"\0", ADOBE_SEGMENT + b"\1"]
)
def test_color_space_is_detected_as_in_libjpeg(isa, keep_rgb, prefix):
    data = encode_image(make_noise((24, 37, 3)), "JPEG", keep_rgb=keep_rgb)
    assert_matches_libjpeg(data[:2] + prefix + data[data.index(b"\xff\xdb") :])


def test_real_images_match_libjpeg(real_data):
    for name in ("breakhis", "bach", "cbis-crops"):
        for path in sorted((real_data / name).rglob("*.jpg"))[::10]:
            assert_matches_libjpeg(path.read_bytes())


@pytest.mark.parametrize(
    ("width", "options"),
    [(31, {"progressive": True}), (4, {"subsampling": "4:2:0"})],
)
def test_other_encodings_fall_back_to_libjpeg(width, options):
    data = encode_image(make_noise((24, width, 3)), "JPEG", **options)
    with pytest.raises(ValueError, match=r"baseline|sampling"):
        decode_baseline_jpeg(data, 24, width, 3)
    np.testing.assert_array_equal(read_image(data), decode_with_libjpeg(data))


def test_corrupt_scan_is_rejected_or_matches_libjpeg(isa):
    rng = np.random.default_rng(0)
    data = encode_image(cv2.resize(make_noise((9, 9, 3)), (40, 40)), "JPEG", quality=95)
    decoded_count = 0
    for offset in rng.integers(data.index(b"\xff\xda") + 14, len(data), 500).tolist():
        corrupt = data[:offset] + rng.bytes(1) + data[offset + 1 :]
        try:
            actual = decode_baseline_jpeg(corrupt, 40, 40, 3)
        except ValueError:
            continue
        decoded_count += 1
        np.testing.assert_array_equal(actual, decode_with_libjpeg(corrupt))
    assert 50 < decoded_count < 450
