"""Image sources, and behavior common to all formats."""

import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from pydicom import uid

from bcsdk.errors import InputError
from bcsdk.images import MAX_FILE_BYTES, is_image_name, read_image, read_picture
from support.images import (
    encode_dataset,
    encode_dicom,
    encode_image,
    encode_jpeg_ls_dicom,
    make_dicom_dataset,
    make_noise,
)

RGB = make_noise((24, 31, 3))
GRAYSCALE_16_BIT = make_noise(max_value=65535)


def encode_compressed_dicom(syntax):
    dataset = make_dicom_dataset(GRAYSCALE_16_BIT)
    dataset.compress(syntax)
    return encode_dataset(dataset)


FILES = {
    **{
        format_name: encode_image(RGB, format_name)
        for format_name in ("PNG", "JPEG", "TIFF", "BMP", "PPM", "WEBP")
    },
    "TIFF, LZW": encode_image(RGB, "TIFF", compression="tiff_lzw"),
    "TIFF, 16-bit LZW": encode_image(GRAYSCALE_16_BIT, "TIFF", compression="tiff_lzw"),
    "DICOM": encode_dicom(GRAYSCALE_16_BIT, WindowCenter=30000, WindowWidth=50000),
    "DICOM, deflated": encode_dicom(GRAYSCALE_16_BIT, uid.DeflatedExplicitVRLittleEndian),
    "DICOM, RLE": encode_compressed_dicom(uid.RLELossless),
    "DICOM, JPEG-LS": encode_jpeg_ls_dicom(GRAYSCALE_16_BIT),
    "DICOM, JPEG 2000": encode_dicom(
        GRAYSCALE_16_BIT,
        uid.JPEG2000Lossless,
        encode_image(GRAYSCALE_16_BIT, "JPEG2000", no_jp2=True),
    ),
}


@pytest.mark.parametrize("name", FILES)
def test_truncated_file_raises_or_decodes_completely(name):
    data, expected = FILES[name], read_image(FILES[name])
    error_count = 0
    for size in (sizes := range(0, len(data), 17)):
        try:
            assert_array_equal(read_image(data[:size]), expected)
        except InputError:
            error_count += 1
    assert error_count > 0.95 * len(sizes)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", FILES)
def test_random_corruption_raises_only_input_error(name):
    rng = np.random.default_rng(0)
    for _ in range(int(os.environ.get("BCSDK_FUZZ_ROUNDS", 100))):
        data = np.frombuffer(FILES[name], np.uint8).copy()
        data[rng.integers(-200, 800, 3)] = rng.integers(0, 256, 3)
        with suppress(InputError):
            assert read_image(data.tobytes()).dtype in (np.uint8, np.uint16)


def test_concurrent_decoding_matches_sequential():
    files = list(FILES.values())
    expected = [read_image(data).tobytes() for data in files]
    with ThreadPoolExecutor(6) as pool:
        assert [pixels.tobytes() for pixels in pool.map(read_image, files * 8)] == expected * 8


def test_format_is_detected_from_content(tmp_path):
    (path := tmp_path / "really a png.jpg").write_bytes(data := FILES["PNG"])
    for source in path, str(path), data, bytearray(data), memoryview(data):
        image = read_picture(source)
        assert_array_equal(image.pixels, RGB)
        assert (image.objection, image.full_field) == (None, False)


def test_hash_covers_pixels_and_header_findings_but_not_encoding():
    def compute_hash(data):
        return read_picture(data).compute_hash()

    expected = compute_hash(encode_dicom(GRAYSCALE_16_BIT))
    assert {compute_hash(FILES[f"DICOM, {name}"]) for name in ("RLE", "JPEG 2000")} == {expected}
    assert compute_hash(encode_dicom(GRAYSCALE_16_BIT, PatientID="other")) == expected
    assert compute_hash(encode_dicom(GRAYSCALE_16_BIT, PartialView="YES")) != expected
    assert compute_hash(FILES["DICOM"]) != expected  # it has a window


def test_array_is_normalized_like_file():
    opaque = np.dstack([RGB, np.full(RGB.shape[:2], 255, np.uint8)])
    cases = [
        (opaque, RGB),
        (np.asfortranarray(RGB), RGB),
        (GRAYSCALE_16_BIT[..., None].astype(">u2"), GRAYSCALE_16_BIT),
    ]
    for array, expected in cases:
        assert_array_equal(pixels := read_image(array), expected, strict=True)
        assert pixels.flags.c_contiguous


def test_input_array_is_not_modified():
    array = make_noise((5, 5, 4))
    read_image(array)
    assert_array_equal(array, make_noise((5, 5, 4)))


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (np.zeros((4, 4)), "got float64"),
        (np.zeros((4, 4), np.int16), "got int16"),
        (np.zeros((3, 8, 8), np.uint8), r"got shape \(3, 8, 8\)"),
        (np.zeros(4, np.uint8), "got shape"),
        (np.zeros((0, 4), np.uint8), "no pixels"),
        (np.broadcast_to(np.uint8(0), (10**5, 10**5)), "over the limit"),
        (7, "got int"),
        (b"", "empty"),
        (b"id,radius\n1,2\n", "not a PNG, JPEG"),
        (b"BMI,age\n" * 9, "not a PNG, JPEG"),
        ("no such file.png", "no such file or directory"),
        ("a\0b", "cannot open"),
        (".", "got a directory"),
    ],
)
def test_invalid_source_raises(source, cause):
    with pytest.raises(InputError, match=cause):
        read_image(source)


def test_corrupt_image_error_survives_pickling():
    with pytest.raises(InputError, match="PNG file is truncated or corrupt") as raised:
        read_image(FILES["PNG"][:100])
    restored = pickle.loads(pickle.dumps(raised.value))
    assert (str(restored), restored.code) == (str(raised.value), "corrupt_file")


def test_named_pipe_raises_without_blocking(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(InputError, match="device or pipe"):
        read_image(tmp_path / "pipe")


def test_oversized_file_raises(tmp_path):
    (path := tmp_path / "huge.png").write_bytes(FILES["PNG"])
    os.truncate(path, MAX_FILE_BYTES + 1)
    with pytest.raises(InputError, match="over the limit of 512 MiB"):
        read_image(path)


def test_real_whole_slide_raises(real_data):
    with pytest.raises(InputError, match="whole-slide"):
        read_image(real_data / "wsi" / "CMU-1-Small-Region.svs")


def test_is_image_name_filters_by_suffix():
    image_names = (
        "a.png",
        "A.JPG",
        "x/b.TiFf",
        "1-1.dcm",
        "IM000001",
        "a.b/c",
        "1.2.840.113619.2.55",
    )
    other_names = "notes.txt", "manifest.csv", ".DS_Store", "._a.png", "DICOMDIR", "Thumbs.db", ""
    assert all(map(is_image_name, image_names))
    assert not any(map(is_image_name, other_names))


@pytest.mark.parametrize("name", ["PNG", "JPEG"])
def test_png_and_jpeg_skip_heavy_imports(name):
    script = (
        "import sys, bcsdk.images; bcsdk.images.read_image(sys.stdin.buffer.read());"
        "assert not {'cv2', 'PIL', 'pydicom'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], input=FILES[name], check=True)
