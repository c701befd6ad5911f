"""The lossless and 12-bit JPEG kernel, compared with libjpeg-turbo and DCMTK."""

import struct

import pytest
from numpy.testing import assert_allclose, assert_array_equal

from bcsdk.errors import InputError
from bcsdk.images import read_image
from bcsdk_kernels.jpeg import decode_jpeg
from support.images import encode_dicom, make_noise, run_dcmtk

imagecodecs = pytest.importorskip("imagecodecs")


def encode_lossless(pixels, bit_depth, **options):
    return imagecodecs.jpeg8_encode(pixels, lossless=True, bitspersample=bit_depth, **options)


@pytest.mark.parametrize("predictor", range(1, 8))
@pytest.mark.parametrize("bit_depth", [2, 7, 10, 12, 16])
def test_lossless_predictor_round_trips(bit_depth, predictor):
    for shape in (1, 1, 1), (1, 9, 1), (9, 1, 1), (17, 23, 1), (17, 23, 3):
        pixels = make_noise(shape, 2**bit_depth - 1)
        pixels[-1, -2:] = 0
        pixels[-1, -1] = 2 ** (bit_depth - 1)  # at 16 bits, this difference has its own code
        color_options = {"colorspace": "RGB", "outcolorspace": "RGB"} if shape[2] == 3 else {}
        assert_array_equal(
            decode_jpeg(
                encode_lossless(pixels, bit_depth, predictor=predictor, **color_options), *shape
            ),
            pixels,
        )


def test_point_transform_matches_dcmtk(tmp_path):
    data = run_dcmtk(
        tmp_path,
        encode_dicom(make_noise(max_value=4095), BitsStored=12),
        "dcmcjpeg",
        "+el",
        "+pt",
        "2",
    )
    assert_array_equal(read_image(data), read_image(run_dcmtk(tmp_path, data, "dcmdjpeg")))


@pytest.mark.parametrize("level", [5, 60, 100])
def test_12_bit_lossy_matches_libjpeg_within_one(level):
    for shape in (1, 1), (8, 8), (41, 67):
        data = imagecodecs.jpeg8_encode(make_noise(shape, 4095), level, bitspersample=12)
        expected = imagecodecs.jpeg8_decode(data).astype(int)
        assert_allclose(decode_jpeg(data, *shape, 1)[..., 0], expected.reshape(shape), atol=1)


@pytest.mark.parametrize("is_lossy", [False, True])
def test_restart_markers_are_validated(is_lossy):
    """Neither encoder writes restart markers, so the test joins copies of one strip with them."""
    strip = make_noise((8, 16), 4095)
    data = imagecodecs.jpeg8_encode(strip, lossless=not is_lossy, bitspersample=12)
    scan_offset = data.index(b"\xff\xda")
    header = data[:scan_offset].replace(
        struct.pack(">BHH", 12, 8, 16), struct.pack(">BHH", 12, 80, 16)
    )
    header += (
        struct.pack(">HHH", 0xFFDD, 4, 2 if is_lossy else strip.size)
        + data[scan_offset : scan_offset + 10]
    )
    end_markers = [0xD0 + number % 8 for number in range(9)] + [0xD9]
    restarted = header + b"".join(
        data[scan_offset + 10 : -2] + bytes([0xFF, end]) for end in end_markers
    )
    assert_allclose(
        decode_jpeg(restarted, 80, 16, 1)[..., 0],
        imagecodecs.jpeg8_decode(restarted),
        atol=1 if is_lossy else 0,
    )
    with pytest.raises(ValueError, match="restart marker is missing"):
        decode_jpeg(restarted.replace(b"\xff\xd3", b"\xff\xd4"), 80, 16, 1)


def test_12_bit_lossy_color_is_rejected():
    data = imagecodecs.jpeg8_encode(make_noise((16, 16, 3), 4095), bitspersample=12)
    with pytest.raises(InputError, match="12-bit JPEG is supported only if"):
        read_image(data)


@pytest.mark.parametrize("is_lossy", [False, True])
def test_truncation_at_any_offset_raises(is_lossy):
    data = imagecodecs.jpeg8_encode(
        make_noise((9, 9), 4095), lossless=not is_lossy, bitspersample=12
    )
    scan_header_end = data.index(b"\xff\xda") + 9
    for size in range(len(data) - 3):
        with pytest.raises(ValueError, match=r"truncated|invalid|missing"):
            decode_jpeg(data[:size] + (b"\xff\xd9" if size > scan_header_end else b""), 9, 9, 1)
