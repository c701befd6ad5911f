"""The placement "cloud" sends an image as it is displayed, and nothing else from its file."""

import contextlib
import io
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from pydicom import dcmread, uid

from bcsdk import InputError, wire
from bcsdk.bundle.input_spec import ImageInput
from bcsdk.fog.deidentification import deidentify_image
from bcsdk.images import read_picture
from bcsdk.inputs.batch import ImageReference
from bcsdk.inputs.image_validation import to_uint8
from support.images import (
    PATIENT_NAME,
    encode_dataset,
    encode_dicom,
    encode_image,
    make_dicom_item,
    make_linear_profile,
    make_noise,
    run_dcmtk,
)

NAME_BYTES = PATIENT_NAME.encode()
PIXELS_8_BIT = make_noise((40, 33))
PIXELS_12_BIT = make_noise((40, 33), 4095)
WINDOW = {"WindowCenter": "1000.12345678901", "WindowWidth": 3000}


def create_exif(orientation):
    exif = Image.Exif()
    exif.update({274: orientation, 315: PATIENT_NAME})
    return exif


def encode_png(**options):
    (text := PngInfo()).add_text("Author", PATIENT_NAME)
    data = encode_image(PIXELS_8_BIT, "PNG", pnginfo=text, icc_profile=NAME_BYTES, **options)
    return data + NAME_BYTES


def encode_jpeg(pixels=PIXELS_8_BIT, **options):
    metadata = dict.fromkeys(["comment", "icc_profile", "xmp"], NAME_BYTES)
    data = encode_image(pixels, "JPEG", **metadata, **options)
    last_scan = data.rindex(b"\xff\xda")  # in a progressive file, this follows other scans
    return data[:last_scan] + b"\xff\xfe\0\x09" + NAME_BYTES + data[last_scan:] + NAME_BYTES


def encode_j2k(**options):
    return encode_image(PIXELS_12_BIT, "JPEG2000", comment=NAME_BYTES, **options) + NAME_BYTES


def encode_j2k_with_tile_comment():
    data = encode_j2k(no_jp2=True)
    comment = b"\xff\x64\0\x0b\0\1" + NAME_BYTES
    tile = data.index(b"\xff\x90\0\x0a")
    length = struct.pack(">I", int.from_bytes(data[tile + 6 : tile + 10]) + len(comment))
    return data[: tile + 6] + length + data[tile + 10 : tile + 12] + comment + data[tile + 12 :]


def encode_mammogram(frame=None, syntax=uid.JPEG2000Lossless, pixels=PIXELS_12_BIT, **attributes):
    private = {"StudyDate": "19991231", "InstitutionName": PATIENT_NAME, "PixelSpacing": [0.9, 0.9]}
    data = encode_dicom(pixels, syntax, frame or encode_j2k(), **private, **attributes)
    return NAME_BYTES + data[len(NAME_BYTES) :]  # in the preamble


def create_lut_sequence(entries):
    item = make_dicom_item(LUTExplanation=PATIENT_NAME)
    item.add_new("LUTDescriptor", "US", [len(entries), 100, 16])
    item.add_new("LUTData", "OW", entries.astype("<u2").tobytes())
    return [item]


FILES_SENT_COMPRESSED = {
    "PNG": encode_png(),
    "JPEG": encode_jpeg(exif=create_exif(1), restart_marker_blocks=2),
    "progressive JPEG": encode_jpeg(progressive=True),
    "RGB JPEG": encode_jpeg(make_noise((40, 33, 3)), keep_rgb=True),
    "DICOM": encode_mammogram(),
    "tiles": encode_mammogram(encode_j2k(tile_size=(32, 32), num_resolutions=2, plt=True)),
    "inverted": encode_mammogram(PhotometricInterpretation="MONOCHROME1", **WINDOW),
    "sigmoid": encode_mammogram(VOILUTFunction="SIGMOID", PresentationLUTShape="INVERSE", **WINDOW),
    "rescaled": encode_mammogram(
        RescaleSlope=2, RescaleIntercept=-900, RescaleType=PATIENT_NAME, **WINDOW
    ),
    "padded": encode_mammogram(PixelPaddingValue=0),
    "lookup tables": encode_mammogram(
        ModalityLUTSequence=create_lut_sequence(np.arange(4000)[::-1]),
        VOILUTSequence=create_lut_sequence(np.arange(3000) * 9),
    ),
    "enhanced": encode_mammogram(
        SharedFunctionalGroupsSequence=[
            make_dicom_item(FrameVOILUTSequence=[make_dicom_item(**WINDOW)])
        ]
    ),
    "full field": encode_mammogram(SeriesDescription="full mammogram images"),
    "JPEG in DICOM": encode_mammogram(encode_jpeg(), uid.JPEGBaseline8Bit, PIXELS_8_BIT),
}
FILES_SENT_DECODED = {
    "rotated JPEG": encode_jpeg(exif=create_exif(6)),
    "rotated PNG": encode_png(exif=create_exif(6)),
    "TIFF": encode_image(PIXELS_8_BIT, "TIFF", description=PATIENT_NAME),
    "uncompressed DICOM": encode_dicom(PIXELS_12_BIT, BitsStored=12, **WINDOW),
    "comment in a tile": encode_mammogram(encode_j2k_with_tile_comment()),
    "padding range": encode_mammogram(PixelPaddingValue=0, PixelPaddingRangeLimit=900),
    **{
        f"linear {name}": encode_image(PIXELS_8_BIT, name, icc_profile=make_linear_profile("gray"))
        for name in ("PNG", "JPEG")
    },
}


def deidentify_source(source):
    return deidentify_image(ImageReference(source), ImageInput(subject="mammogram", color=False))


def assert_no_metadata(tensors):
    body, _ = wire.encode_request(tensors, wire.RequestParameters())  # packing would hide a name
    for text in NAME_BYTES, b"DICM", b"Exif", b"1.2.840", b"2.25.1", b"19991231", b"MONOCHROME":
        assert text not in body


def assert_sent_compressed(data):
    tensors = deidentify_source(data)
    assert_no_metadata(tensors)
    (sent,) = tensors[wire.IMAGE]
    actual = read_picture(sent)
    expected = read_picture(data)
    assert_array_equal(actual.pixels, expected.pixels, strict=True)
    assert actual.full_field == expected.full_field
    assert len(sent) < len(data)


@pytest.mark.parametrize("name", FILES_SENT_COMPRESSED)
def test_supported_file_is_sent_compressed_without_metadata(name):
    assert_sent_compressed(FILES_SENT_COMPRESSED[name])


@pytest.mark.parametrize("command", ["dcmcjpeg +e1", "dcmcjpeg +ee", "dcmcjpls"])
def test_dcmtk_output_is_sent_compressed(tmp_path, command):
    data = run_dcmtk(tmp_path, FILES_SENT_DECODED["uncompressed DICOM"], *command.split())
    assert_sent_compressed(data)


@pytest.mark.parametrize("name", FILES_SENT_DECODED)
def test_other_file_is_sent_as_pixels(name):
    data = FILES_SENT_DECODED[name]
    tensors = deidentify_source(data)
    assert_no_metadata(tensors)
    assert_array_equal(tensors[wire.PIXELS][0], to_uint8(read_picture(data).pixels))


def encode_with_embedded_overlay(pixels):
    frame = encode_image(pixels, "JPEG2000")
    dataset = dcmread(io.BytesIO(encode_mammogram(frame, BitsStored=12)))
    dataset.add_new((0x6000, 0x0100), "US", 16)
    return encode_dataset(dataset)


@pytest.mark.parametrize("method", ["shutter", "overlay", "alpha", "palette"])
def test_hidden_pixels_do_not_affect_request(method):
    def encode_request(seed):
        is_hidden = np.indices(PIXELS_8_BIT.shape)[0] < 8
        label = make_noise(is_hidden.shape, 15, seed) * is_hidden
        pixels = np.where(is_hidden, label, PIXELS_8_BIT | 16)
        match method:
            case "shutter":
                shutter = {"ShutterShape": "RECTANGULAR", "ShutterUpperHorizontalEdge": 9}
                data = encode_mammogram(encode_image(pixels, "JPEG2000"), pixels=pixels, **shutter)
            case "overlay":
                data = encode_with_embedded_overlay(PIXELS_12_BIT | label.astype(np.uint16) << 12)
            case "alpha":
                data = encode_image(np.dstack([pixels, ~is_hidden * np.uint8(255)]), "PNG")
            case "palette":
                image = Image.fromarray(pixels).convert("P")
                data = encode_image(image, "PNG", transparency=bytes(16))
        return wire.encode_request(deidentify_source(data), wire.RequestParameters())

    assert encode_request(1) == encode_request(2)


@pytest.mark.parametrize("keyword", ["BurnedInAnnotation", "RecognizableVisualFeatures"])
def test_identifying_image_is_not_sent(keyword):
    assert_sent_compressed(encode_mammogram(**{keyword: "NO"}))
    uncompressed = encode_dicom(PIXELS_12_BIT, **{keyword: "YES"})
    for source in (encode_mammogram(**{keyword: "YES"}), uncompressed, read_picture(uncompressed)):
        with pytest.raises(InputError, match=keyword) as raised:
            deidentify_source(source)
        assert raised.value.code == "privacy_restricted"


def test_header_findings_survive_deidentification():
    spec = ImageInput(subject="mammogram", color=False, framing="crop")
    deidentify_image(ImageReference(encode_mammogram(PartialView="YES")), spec, reasons := [])
    assert reasons == ["the image is not a standard screening view: partial"]
    tensors = deidentify_image(ImageReference(encode_mammogram(SeriesDescription="cropped")), spec)
    assert tensors[wire.BOX].tolist() == [[0, 0, 33, 40]]


def test_unsuitable_modality_is_rejected_on_node():
    with pytest.raises(InputError, match="computed tomography"):
        deidentify_source(encode_mammogram(Modality="CT"))


@settings(max_examples=300)
@given(
    st.sampled_from(list(FILES_SENT_COMPRESSED)),
    st.booleans(),
    st.floats(0, 1),
    st.binary(max_size=3),
)
def test_corrupt_file_raises_only_input_error(name, is_deidentified, position, junk):
    data = FILES_SENT_COMPRESSED[name]
    if is_deidentified:
        (data,) = deidentify_source(data)[wire.IMAGE]
    offset = int(position**3 * len(data))  # mostly in the headers
    data = data[:offset] + junk + data[offset + len(junk) :] if junk else data[:offset]
    with contextlib.suppress(InputError):
        read_picture(data) if is_deidentified else deidentify_source(data)


def test_real_mammograms_keep_codestream_and_lose_header_text(real_data):
    paths = list((real_data / "dicom" / "mammograms").glob("1001*.dcm"))
    assert len(paths) == 2
    for path in paths:
        (sent,) = deidentify_source(path)[wire.IMAGE]
        header = dcmread(path)
        assert 0 < len(header.PixelData) - len(sent) + 200 < 1000
        texts = [str(e.value).encode() for e in header if e.VR in ("UI", "LO", "CS", "DA", "PN")]
        assert not [text for text in texts if len(text) > 5 and text in sent]
