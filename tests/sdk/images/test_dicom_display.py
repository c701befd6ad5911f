"""DICOM rendering, compared with DCMTK, pydicom and values computed from the standard."""

import cv2
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pydicom import uid
from pydicom.pixels.processing import apply_windowing

from bcsdk.errors import InputError
from bcsdk.images import Reduction, read_image, read_picture
from support.images import (
    encode_dataset,
    encode_dicom,
    encode_image,
    make_dicom_dataset,
    make_dicom_item,
    make_linear_profile,
    make_noise,
    normalize_pixels,
    run_dcmtk,
)

PIXELS = make_noise(max_value=4095)
SIGNED = PIXELS.astype(np.int16) - 2048
WINDOW = {"WindowCenter": [1500, 90], "WindowWidth": [2000, 9]}
RESCALE = {"RescaleSlope": 1.5, "RescaleIntercept": -700}
MONOCHROME1 = {"PhotometricInterpretation": "MONOCHROME1"}
INVERSE = {"PresentationLUTShape": "INVERSE"}


def make_lut_sequence(first_value, bit_count=16, entry_count=3000, vr="OW"):
    entries = (np.linspace(0, 1, entry_count) ** 2 * (2**bit_count - 1)).astype(
        "<u2" if bit_count > 8 else "B"
    )
    dataset = make_dicom_item()
    dataset.add_new(
        "LUTDescriptor",
        "SS" if first_value < 0 else "US",
        [entry_count % 2**16, first_value, bit_count],
    )
    dataset.add_new("LUTData", vr, entries.tobytes() if vr == "OW" else entries.tolist())
    return [dataset]


CASES = {
    "no window": (PIXELS, {}, "+Wm"),
    "no window, signed": (SIGNED, RESCALE, "+Wm"),
    "window": (PIXELS, WINDOW, "+Wi 1"),
    "rescale, then window": (SIGNED, WINDOW | RESCALE, "+Wi 1"),
    "negative slope": (PIXELS, WINDOW | {"RescaleSlope": -1, "RescaleIntercept": 4000}, "+Wi 1"),
    "width of one": (PIXELS, {"WindowCenter": 2000, "WindowWidth": 1}, "+Wi 1"),
    "sigmoid": (PIXELS, WINDOW | {"VOILUTFunction": "SIGMOID"}, "+Wi 1"),
    "MONOCHROME1": (PIXELS, WINDOW | MONOCHROME1, "+Wi 1"),
    "MONOCHROME1 and INVERSE": (PIXELS, WINDOW | RESCALE | MONOCHROME1 | INVERSE, "+Wi 1"),
    "INVERSE alone": (PIXELS, WINDOW | INVERSE, "+Wi 1"),
    "VOI LUT before a window": (
        PIXELS,
        WINDOW | {"VOILUTSequence": make_lut_sequence(500, 12)},
        "+Wl 1",
    ),
    "VOI LUT of numbers": (
        PIXELS,
        MONOCHROME1 | {"VOILUTSequence": make_lut_sequence(9, vr="US")},
        "+Wl 1",
    ),
    "VOI LUT of bytes": (PIXELS, {"VOILUTSequence": make_lut_sequence(0, 8)}, "+Wl 1"),
    "VOI LUT of 65536": (
        PIXELS,
        {"VOILUTSequence": make_lut_sequence(0, entry_count=2**16)},
        "+Wl 1",
    ),
    "VOI LUT, signed": (SIGNED, {"VOILUTSequence": make_lut_sequence(-1000)}, "+Wl 1"),
    "modality LUT": (PIXELS, WINDOW | {"ModalityLUTSequence": make_lut_sequence(100, 12)}, "+Wi 1"),
    "high bit": (PIXELS << 4 | 5, WINDOW | {"HighBit": 15}, "+Wi 1"),
    "overlay in spare bits": (PIXELS | 0x8000, WINDOW, "+Wi 1"),
}


@pytest.mark.parametrize("syntax", [uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian])
@pytest.mark.parametrize("name", CASES)
def test_grayscale_matches_dcmtk(tmp_path, name, syntax):
    pixels, attributes, options = CASES[name]
    data = encode_dicom(pixels, syntax, BitsStored=12, **attributes)
    rendered = run_dcmtk(tmp_path, data, "dcmj2pnm", "+on2", *options.split())
    expected = cv2.imdecode(np.frombuffer(rendered, np.uint8), cv2.IMREAD_UNCHANGED)
    # DCMTK rounds rescaled values to integers, and widens 8-bit entries by a shift.
    tolerance = 1 / 255 if name == "VOI LUT of bytes" else 5e-4
    assert_allclose(normalize_pixels(read_image(data)), normalize_pixels(expected), atol=tolerance)


@pytest.mark.parametrize("function", ["LINEAR", "LINEAR_EXACT", "SIGMOID"])
def test_window_functions_match_pydicom(function):
    pixels = make_noise(max_value=65535) % 40
    dataset = make_dicom_dataset(pixels, WindowCenter=20, WindowWidth=9, VOILUTFunction=function)
    assert_allclose(
        read_image(encode_dataset(dataset)), apply_windowing(pixels, dataset), atol=0.51
    )


def render_row(*stored_values, dtype=np.uint16, **attributes):
    return read_image(encode_dicom(np.array([stored_values], dtype), **attributes))[0].tolist()


@pytest.mark.parametrize("shape", [{}, INVERSE])
def test_monochrome1_is_inverted_once_after_windowing(shape):
    window = {"WindowCenter": 102, "WindowWidth": 4}
    assert render_row(0, 101, 102, 900, **window, **MONOCHROME1, **shape) == [
        65535,
        43690,
        21845,
        0,
    ]


def test_padding_is_black_and_excluded_from_range():
    assert render_row(4000, 10, 11, 13, PixelPaddingValue=4000) == [0, 0, 21845, 65535]
    assert render_row(0, 10, 11, 13, PixelPaddingValue=0, **MONOCHROME1) == [0, 65535, 43690, 0]
    padded = {"PixelPaddingValue": -2000, "PixelPaddingRangeLimit": -1990}
    assert render_row(-2000, -1995, -1, 0, 2, dtype=np.int16, **padded) == [0, 0, 0, 21845, 65535]


def test_signed_padding_value_may_be_encoded_as_unsigned():
    dataset = make_dicom_dataset(np.array([[-2000, 0, 1, 3]], np.int16))
    dataset.add_new("PixelPaddingValue", "US", 2**16 - 2000)
    assert read_image(encode_dataset(dataset)).tolist() == [[0, 0, 21845, 65535]]


def test_8_bit_values_without_window_are_unchanged():
    assert render_row(10, 20, 200, dtype=np.uint8) == [10, 20, 200]


@pytest.mark.parametrize("function", ["LINEAR", "SIGMOID"])
@pytest.mark.parametrize("padding", [None, 0])
def test_window_outside_pixel_range_raises(function, padding):
    window = {"WindowCenter": -900, "WindowWidth": 100, "VOILUTFunction": function}
    with pytest.raises(InputError, match="window or LUT lies outside"):
        render_row(0, 10, 20, 30, PixelPaddingValue=padding, **window)


@pytest.mark.parametrize("attributes", [{}, WINDOW, {"PixelPaddingValue": 900}])
def test_constant_image_raises(attributes):
    with pytest.raises(InputError, match="constant"):
        render_row(900, 900, 900, **attributes)


@pytest.mark.parametrize(
    "attributes",
    [
        {"ModalityLUTSequence": [], "VOILUTSequence": []},
        {"ModalityLUTSequence": [make_dicom_item()], "VOILUTSequence": [make_dicom_item()]},
        dict.fromkeys(["RescaleSlope", "RescaleIntercept", "NumberOfFrames"], ""),
        dict.fromkeys(["WindowCenter", "WindowWidth", "VOILUTFunction", "Modality"], ""),
        {"WindowCenter": 100, "WindowWidth": ""},
        {"WindowCenter": 0, "WindowWidth": 0},
        {"PixelPaddingValue": [], "PresentationLUTShape": "", "PixelSpacing": ""},
    ],
    ids=lambda attributes: ",".join(attributes),
)
def test_empty_attributes_are_read_as_absent(attributes):
    assert_array_equal(
        read_image(encode_dicom(PIXELS, **attributes)), read_image(encode_dicom(PIXELS))
    )


def test_window_is_read_from_functional_groups():
    nested = encode_dicom(
        PIXELS,
        SharedFunctionalGroupsSequence=[
            make_dicom_item(PixelValueTransformationSequence=[make_dicom_item(**RESCALE)])
        ],
        PerFrameFunctionalGroupsSequence=[
            make_dicom_item(FrameVOILUTSequence=[make_dicom_item(**WINDOW)])
        ],
    )
    assert_array_equal(read_image(nested), read_image(encode_dicom(PIXELS, **WINDOW, **RESCALE)))


@pytest.mark.parametrize("bit_count", [10, 12, 14])
@pytest.mark.parametrize("attributes", [{}, MONOCHROME1])
def test_lut_that_declares_16_bits_is_scaled_by_its_entries(bit_count, attributes):
    attributes = attributes | {"VOILUTSequence": make_lut_sequence(0, bit_count)}
    expected = read_image(encode_dicom(PIXELS, **attributes))
    attributes["VOILUTSequence"][0].LUTDescriptor = [3000, 0, 16]
    assert_array_equal(read_image(encode_dicom(PIXELS, **attributes)), expected)


@pytest.mark.parametrize(
    ("text", "expected_center"),
    [
        *[(text, 1500.5) for text in (b"1500,5", b"1500,5\\90,5", b"1500.5\0\0", b"1500.5\\?")],
        *[(text, None) for text in (b"AUTO", b"NaN", b"inf", b"1,500", b"1.500,5", b"\0\0")],
    ],
)
def test_nonstandard_window_is_read_or_ignored(text, expected_center):
    data = encode_dicom(PIXELS, WindowCenter="123456789012", WindowWidth=2000)
    actual = read_image(data.replace(b"123456789012", text.ljust(12)))
    expected = read_image(encode_dicom(PIXELS, WindowCenter=expected_center, WindowWidth=2000))
    assert_array_equal(actual, expected)


@pytest.mark.parametrize("attributes", [{}, MONOCHROME1, {"PixelPaddingValue": 1500}])
@pytest.mark.parametrize(
    ("region", "value"),
    [(np.s_[7, 9], 65535), (np.s_[7, 9], 2600), (np.s_[7, 9], 0), (np.s_[:20, :20], 65535)],
    ids=["hot", "warm", "dead", "label"],
)
def test_outliers_do_not_affect_range_without_window(region, value, attributes):
    pixels = make_noise((300, 300), 1000) + 1000
    expected = read_image(encode_dicom(pixels, **attributes))
    pixels[region] = value
    actual = read_image(encode_dicom(pixels, **attributes))
    actual[region] = expected[region]
    assert_array_equal(actual, expected)


def test_bright_tail_is_not_clipped_without_window():
    pixels = make_noise((300, 300), 1000)
    pixels[1, :40] = np.linspace(1000, 4000, 40)  # a calcification
    assert_allclose(normalize_pixels(read_image(encode_dicom(pixels))), pixels / 4000, atol=1e-4)


RECTANGLE = {
    "ShutterShape": "RECTANGULAR",
    "ShutterLeftVerticalEdge": 3,
    "ShutterRightVerticalEdge": 25,
    "ShutterUpperHorizontalEdge": 5,
    "ShutterLowerHorizontalEdge": 24,
}
CIRCLE = {"CenterOfCircularShutter": [10, 18], "RadiusOfCircularShutter": 9}
ROWS, COLUMNS = np.indices(PIXELS.shape) + 1
IN_RECTANGLE = (COLUMNS >= 3) & (COLUMNS <= 25) & (ROWS >= 5)
IN_CIRCLE = np.hypot(ROWS - 10, COLUMNS - 18) <= 9
SHUTTERS = {
    "rectangle": (RECTANGLE, IN_RECTANGLE),
    "white rectangle": (RECTANGLE | {"ShutterPresentationValue": 65535}, IN_RECTANGLE),
    "circle": (CIRCLE | {"ShutterShape": "CIRCULAR"}, IN_CIRCLE),
    "both": (
        RECTANGLE | CIRCLE | {"ShutterShape": ["RECTANGULAR", "CIRCULAR"]},
        IN_RECTANGLE & IN_CIRCLE,
    ),
    "polygon": (
        {"ShutterShape": "POLYGONAL", "VerticesOfThePolygonalShutter": [1, 5, 1, 25, 21, 5]},
        (COLUMNS >= 5) & (ROWS + COLUMNS <= 26),
    ),
    "functional group": (
        {
            "SharedFunctionalGroupsSequence": [
                make_dicom_item(FrameDisplayShutterSequence=[make_dicom_item(**RECTANGLE)])
            ]
        },
        IN_RECTANGLE,
    ),
    "zero edges": (dict.fromkeys(RECTANGLE, 0) | {"ShutterShape": "RECTANGULAR"}, ROWS > 0),
    "no parameters": ({"ShutterShape": ["RECTANGULAR", "CIRCULAR", "POLYGONAL"]}, ROWS > 0),
}


@pytest.mark.parametrize("is_inverted", [False, True])
@pytest.mark.parametrize("name", SHUTTERS)
def test_shuttered_pixels_are_black_and_excluded_from_range(name, is_inverted):
    attributes, is_visible = SHUTTERS[name]
    pixels = np.where(is_visible, PIXELS, 65535)
    actual = read_image(encode_dicom(pixels, **attributes, **(MONOCHROME1 if is_inverted else {})))
    expected = (PIXELS.astype(float) - PIXELS[is_visible].min()) / np.ptp(PIXELS[is_visible])
    assert_allclose(normalize_pixels(actual), abs(is_inverted - expected) * is_visible, atol=1e-4)


def test_bitmap_shutter_hides_overlay_pixels():
    dataset = make_dicom_dataset(
        np.full((24, 31), 9, np.uint8) + np.eye(24, 31, dtype=np.uint8),
        ShutterShape="BITMAP",
        ShutterOverlayGroup=0x6002,
    )
    for element, vr, value in [
        (0x0010, "US", 2),
        (0x0011, "US", 8),
        (0x0050, "SS", [3, 28]),
        (0x0100, "US", 1),
        (0x3000, "OW", b"\xff\x01"),
    ]:
        dataset.add_new((0x6002, element), vr, value)
    hidden = np.argwhere(read_image(encode_dataset(dataset)) == 0)
    assert hidden.tolist() == [[2, 27], [2, 28], [2, 29], [2, 30], [3, 27]]


def test_shutter_applies_to_downscaled_image():
    frame = encode_image(PIXELS, "JPEG2000", no_jp2=True, num_resolutions=2)
    data = encode_dicom(PIXELS, uid.JPEG2000Lossless, frame, **RECTANGLE)
    image = read_picture(data, Reduction(4, {"jpeg2000": 1}))
    assert image.downscale_levels == 1
    assert not image.pixels[~IN_RECTANGLE[::2, ::2]].any()


def test_icc_profile_is_applied_as_in_png():
    pixels, profile = make_noise((24, 31, 3)), make_linear_profile()
    expected = read_image(encode_image(pixels, "PNG", icc_profile=profile))
    assert_array_equal(read_image(encode_dicom(pixels, ICCProfile=profile)), expected)


def make_color_cases():
    rgb, color_space_keyword = make_noise((24, 32, 3)), "PhotometricInterpretation"
    palette = {color_space_keyword: "PALETTE COLOR"}
    for seed, name in enumerate(["Red", "Green", "Blue"]):
        palette[f"{name}PaletteColorLookupTableDescriptor"] = [256, 0, 16]
        palette[f"{name}PaletteColorLookupTableData"] = make_noise(256, 65535, seed).tobytes()
    return {
        "RGB": encode_dicom(rgb),
        "12-bit RGB": encode_dicom(make_noise((24, 32, 3), 4095), BitsStored=12),
        "planar": encode_dicom(rgb, PlanarConfiguration=1),
        "YBR": encode_dicom(rgb, **{color_space_keyword: "YBR_FULL"}),
        "YBR 4:2:2": encode_dicom(
            rgb, PixelData=rgb[:16].tobytes(), **{color_space_keyword: "YBR_FULL_422"}
        ),
        "palette": encode_dicom(make_noise(), **palette),
    }


@pytest.mark.parametrize("name", make_color_cases())
def test_color_matches_dcmtk(tmp_path, name):
    data = make_color_cases()[name]
    expected = read_image(run_dcmtk(tmp_path, data, "dcmj2pnm", "+on"))
    # DCMTK converts YBR with truncated integer tables.
    assert_allclose(normalize_pixels(read_image(data)), normalize_pixels(expected), atol=3.1 / 255)
