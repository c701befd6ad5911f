"""DICOM transfer syntaxes: lossless encodings decode identically, and corrupt ones raise."""

import io
import subprocess
import sys

import numpy as np
import pydicom
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from pydicom import encaps, uid
from pydicom.pixels.processing import apply_modality_lut, apply_voi_lut

from bcsdk.errors import InputError
from bcsdk.images import read_image, read_picture
from bcsdk.images.dicom import header
from support.images import (
    encode_dicom,
    encode_image,
    encode_jpeg_ls_dicom,
    make_dicom_dataset,
    make_noise,
    normalize_pixels,
    run_dcmtk,
)

PIXELS = make_noise((40, 33), 4095)
WINDOW = {"WindowCenter": 1000, "WindowWidth": 5000}
ORIGINALS = {
    "8 bits": encode_dicom(make_noise((41, 33))),
    "12 bits": encode_dicom(PIXELS, BitsStored=12, **WINDOW),
    "16 bits": encode_dicom(make_noise((40, 33), 65535)),
    "signed": encode_dicom(PIXELS.astype(np.int16) - 2048, BitsStored=12, **WINDOW),
    "RGB": encode_dicom(make_noise((40, 33, 3))),
    "YBR": encode_dicom(make_noise((40, 33, 3)), PhotometricInterpretation="YBR_FULL"),
}
LOSSLESS = {
    "implicit": "dcmconv +ti",
    "big-endian": "dcmconv +tb",
    "deflated": "dcmconv +td",
    "implicit, no file meta": "dcmconv -F +ti",
    "explicit, no file meta": "dcmconv -F +te",
    "big-endian, no file meta": "dcmconv -F +tb",
    "RLE": "dcmcrle",
    "lossless JPEG": "dcmcjpeg +e1",
    "lossless JPEG, predictor 6, fragments": "dcmcjpeg +el +sv 6 +fs 1",
    "JPEG-LS": "dcmcjpls",
}


def extract_frame(data):
    return b"".join(
        list(encaps.generate_fragments(pydicom.dcmread(io.BytesIO(data)).PixelData))[1:]
    )


@pytest.mark.parametrize("original", ORIGINALS)
@pytest.mark.parametrize("encoding", LOSSLESS)
def test_lossless_encoding_preserves_pixels(tmp_path, encoding, original):
    data = run_dcmtk(tmp_path, ORIGINALS[original], *LOSSLESS[encoding].split())
    assert_array_equal(pixels := read_image(data), read_image(ORIGINALS[original]), strict=True)
    assert pixels.flags.c_contiguous and pixels.flags.writeable


@pytest.mark.parametrize(
    ("original", "options"),
    [("8 bits", "+eb"), ("12 bits", "+ee"), ("RGB", "+eb +s4"), ("RGB", "+eb +cr")],
)
def test_lossy_jpeg_matches_dcmtk(tmp_path, original, options):
    data = run_dcmtk(tmp_path, ORIGINALS[original], "dcmcjpeg", *options.split())
    expected = read_image(run_dcmtk(tmp_path, data, "dcmdjpeg"))
    assert_allclose(normalize_pixels(read_image(data)), normalize_pixels(expected), atol=1.1 / 255)


@pytest.mark.parametrize("options", ["+in", "+il", "+is", "+en +md 2", "+fs 1"])
def test_jpeg_ls_matches_dcmtk(tmp_path, options):
    """The options select each interleave mode, near-lossless coding and several fragments."""
    data = run_dcmtk(tmp_path, ORIGINALS["RGB"], "dcmcjpls", *options.split())
    pixels = read_image(data)
    assert_array_equal(pixels, read_image(run_dcmtk(tmp_path, data, "dcmdjpls")), strict=True)
    assert pixels.flags.c_contiguous


def test_missing_codecs_extra_is_named(monkeypatch):
    six_bits = make_noise(max_value=63)
    frame = pytest.importorskip("imagecodecs").jpeg2k_encode(six_bits, bitspersample=6)
    files = {
        "JPEG-LS": encode_jpeg_ls_dicom(PIXELS),
        "JPEG 2000": encode_dicom(six_bits, uid.JPEG2000Lossless, frame),
    }
    monkeypatch.setitem(sys.modules, "imagecodecs", None)
    for name, data in files.items():
        with pytest.raises(InputError, match=rf"reading {name}.*pip install 'bcsdk\[codecs\]'"):
            read_image(data)


def test_rgb_jpeg_without_color_marker_is_not_converted():
    rgb = make_noise((40, 33, 3))
    frame = encode_image(rgb, "JPEG", keep_rgb=True)
    adobe_offset = frame.index(b"\xff\xee")
    unmarked = frame[:adobe_offset] + frame[adobe_offset + 16 :]
    unmarked = unmarked.replace(b"R\x11\0G\x11\0B", b"\1\x11\0\2\x11\0\3").replace(
        b"R\0G\0B", b"\1\0\2\0\3"
    )
    assert_array_equal(
        read_image(encode_dicom(rgb, uid.JPEGBaseline8Bit, unmarked)), read_image(frame)
    )


@pytest.mark.parametrize("skipped_bytes", [128, 132])
def test_preamble_is_optional(skipped_bytes):
    assert_array_equal(
        read_image(ORIGINALS["12 bits"][skipped_bytes:]), read_image(ORIGINALS["12 bits"])
    )


def test_tiff_header_in_preamble_is_ignored():
    data = ORIGINALS["12 bits"]
    assert_array_equal(read_image(b"II*\0" + data[4:]), read_image(data))


def test_1_bit_pixels_are_unpacked():
    mask = make_noise(max_value=1)
    data = encode_dicom(
        mask, BitsAllocated=1, BitsStored=1, PixelData=pydicom.pixels.pack_bits(mask)
    )
    assert_array_equal(read_image(data), mask * 255)


@pytest.mark.parametrize("container", ["j2k", "jp2"])
@pytest.mark.parametrize("signed", ["unsigned", "signed", "signed in the header alone"])
@pytest.mark.parametrize(("bits_stored", "precision"), [(12, 12), (12, 16), (16, 12), (6, 6)])
def test_jpeg2000_matches_uncompressed_at_any_precision(bits_stored, precision, signed, container):
    imagecodecs = pytest.importorskip("imagecodecs")
    max_value = 2 ** min(bits_stored, precision) - 1
    pixels = encoded_values = make_noise((40, 33), max_value)
    if signed != "unsigned":
        pixels = encoded_values = pixels.astype(f"i{pixels.itemsize}") - (max_value + 1) // 2
    if signed == "signed in the header alone":
        encoded_values = pixels.view(f"u{pixels.itemsize}") & (2**precision - 1)
    frame = imagecodecs.jpeg2k_encode(
        encoded_values, reversible=True, bitspersample=precision, codecformat=container
    )
    attributes = {
        "BitsStored": bits_stored,
        "WindowCenter": max_value // 4,
        "WindowWidth": max_value,
    }
    expected = read_image(encode_dicom(pixels, **attributes))
    assert_array_equal(
        read_image(encode_dicom(pixels, uid.JPEG2000Lossless, frame, **attributes)), expected
    )


@pytest.mark.parametrize("pixels", [PIXELS, make_noise((40, 33, 3))], ids=["grayscale", "rgb"])
def test_htj2k_matches_uncompressed(pixels):
    frame = pytest.importorskip("imagecodecs").htj2k_encode(pixels, reversible=True)
    data = encode_dicom(pixels, uid.HTJ2KLossless, frame)
    assert_array_equal(read_image(data), read_image(encode_dicom(pixels)))


def test_lossy_overshoot_is_clipped_not_wrapped():
    pixels = np.array([[0, 4095, 4100]], np.uint16)
    data = encode_dicom(pixels, uid.JPEG2000, encode_image(pixels, "JPEG2000"), BitsStored=12)
    assert read_image(data).tolist() == [[0, 65535, 65535]]


@pytest.mark.parametrize("ending", [b"", b"\xff\xd9"], ids=["no end marker", "end marker"])
@pytest.mark.parametrize("options", [{}, {"tile_size": (16, 16)}], ids=["one tile", "tiles"])
def test_truncated_jpeg2000_raises(options, ending):
    frame = encode_image(PIXELS, "JPEG2000", no_jp2=True, **options)
    for size in [*range(2, len(frame) - 2, 97), frame.rindex(b"\xff\x90\x00\x0a")]:
        with pytest.raises(InputError, match="truncated or corrupt"):
            read_image(encode_dicom(PIXELS, uid.JPEG2000Lossless, frame[:size] + ending))


@pytest.mark.parametrize("ending", [b"", b"\xff\xd9"], ids=["no end marker", "end marker"])
@pytest.mark.parametrize("command", ["dcmcjpeg +e1", "dcmcjpeg +ee", "dcmcjpls", "dcmcrle"])
def test_truncated_frame_raises(tmp_path, command, ending):
    data = run_dcmtk(tmp_path, ORIGINALS["12 bits"], *command.split())
    syntax, frame = (
        pydicom.dcmread(io.BytesIO(data)).file_meta.TransferSyntaxUID,
        extract_frame(data),
    )
    with pytest.raises(InputError, match="truncated or corrupt"):
        read_image(encode_dicom(PIXELS, syntax, frame[: len(frame) * 3 // 4] + ending))


@pytest.mark.parametrize("row_count", [20, 41])
def test_pixel_data_size_mismatch_raises(row_count):
    frame = encode_image(PIXELS, "JPEG2000")
    for data in (
        encode_dicom(PIXELS, Rows=row_count),
        encode_dicom(PIXELS, uid.JPEG2000, frame, Rows=row_count),
    ):
        with pytest.raises(InputError, match="does not match its dimensions"):
            read_image(data)


def test_size_limits_are_checked_before_decoding(monkeypatch):
    with pytest.raises(InputError, match="60000x60000, over the limit"):
        read_image(encode_dicom(PIXELS, Rows=60000, Columns=60000))
    for module in header, sys.modules["bcsdk.images.decoded"]:
        monkeypatch.setattr(module, "MAX_FILE_BYTES", 10**5)
    with pytest.raises(InputError, match="over the limit"):
        read_image(encode_dicom(np.eye(1000, dtype=np.uint8), uid.DeflatedExplicitVRLittleEndian))


def test_unsupported_transfer_syntax_is_named():
    with pytest.raises(InputError, match="MPEG2 Main Profile"):
        read_image(encode_dicom(PIXELS, uid.MPEG2MPML, b"video"))


@pytest.mark.filterwarnings("ignore")
def test_public_test_files_match_pydicom_or_dcmtk(real_data, tmp_path, monkeypatch):
    expected_errors = {
        "emri": "multi-frame",
        "parametric": "floating-point",
        "rtplan": "no pixel data",
    }
    paths = sorted((real_data / "dicom" / "encodings").glob("*.dcm"))
    assert len(paths) > 30
    for path in paths:
        if cause := expected_errors.get(path.stem.split("_")[0]):
            with pytest.raises(InputError, match=cause):
                read_image(path)
            continue
        reference = pydicom.dcmread(path)
        syntax = reference.file_meta.TransferSyntaxUID
        is_dcmtk_compatible = path.stem != "JLSL_08_07_0_1F"  # DCMTK rejects this 7-bit stream
        if is_dcmtk_compatible and syntax in (
            *uid.JPEGTransferSyntaxes,
            *uid.JPEGLSTransferSyntaxes,
        ):
            program = "dcmdjpls" if syntax in uid.JPEGLSTransferSyntaxes else "dcmdjpeg"
            reference = pydicom.dcmread(io.BytesIO(run_dcmtk(tmp_path, path.read_bytes(), program)))
        if syntax == uid.HTJ2KLossless:
            expected = np.asarray(Image.open(io.BytesIO(extract_frame(path.read_bytes()))))
        elif not is_dcmtk_compatible:
            imagecodecs = pytest.importorskip("imagecodecs")
            expected = imagecodecs.jpegls_decode(extract_frame(path.read_bytes()))
        elif reference.PhotometricInterpretation == "PALETTE COLOR":
            expected = pydicom.pixels.apply_color_lut(reference.pixel_array, reference)
        else:
            expected = apply_voi_lut(
                apply_modality_lut(reference.pixel_array, reference), reference
            )
        with monkeypatch.context() as patch:  # the base install reads everything but JPEG-LS
            if syntax not in uid.JPEGLSTransferSyntaxes:
                patch.setitem(sys.modules, "imagecodecs", None)
            actual = read_image(path)
        # pydicom leaves the range and the inversion to the caller.
        sign = -1 if reference.PhotometricInterpretation == "MONOCHROME1" else 1
        assert sign * np.corrcoef(actual.ravel(), expected.ravel())[0, 1] > 0.9999, path


def test_real_mammograms_are_accepted(real_data):
    paths = sorted((real_data / "dicom" / "mammograms").glob("*.dcm"))
    assert len(paths) == 5
    for path in paths:
        image = read_picture(path)
        assert image.objection is None
        assert image.full_field == (not path.name.startswith("Calc"))
        if image.full_field:  # the background is darker than the breast
            assert np.median(image.pixels[::8, ::8]) < image.pixels[::8, ::8].mean()


PEAK_MEMORY_SCRIPT = """
import re, sys, bcsdk.images
bcsdk.images.read_image(sys.argv[1])
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


@pytest.mark.parametrize("syntax", [uid.ExplicitVRLittleEndian, uid.JPEG2000Lossless])
def test_26_megapixel_mammogram_peaks_under_250_mb(tmp_path, syntax):
    pixels = np.zeros((5355, 4915), np.uint16)
    pixels[:512, :512] = make_noise((512, 512), 4095)
    frame = encode_image(pixels, "JPEG2000") if syntax.is_compressed else None
    make_dicom_dataset(pixels, syntax, frame, **WINDOW).save_as(
        tmp_path / "big", enforce_file_format=True
    )
    peak_kib = int(
        subprocess.check_output([sys.executable, "-c", PEAK_MEMORY_SCRIPT, tmp_path / "big"])
    )
    assert peak_kib < 250 * 1024
