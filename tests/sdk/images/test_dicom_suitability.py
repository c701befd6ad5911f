"""DICOM errors and rejection reasons, which must not contain text from the header."""

import logging
import threading
import traceback
import warnings

import numpy as np
import pytest
from pydicom import uid
from pydicom.sr.codedict import codes
from pydicom.sr.coding import snomed_mapping

from bcsdk.errors import InputError
from bcsdk.images import read_image, read_picture
from bcsdk.images.codecs.backends.warning_filter import suppress_decoder_output
from support.images import PATIENT_NAME, encode_dicom, make_dicom_item, make_noise

PIXELS = make_noise(max_value=4095)
SECONDARY_CAPTURE = {"SOPClassUID": uid.SecondaryCaptureImageStorage}
TOMOSYNTHESIS = {"SOPClassUID": uid.BreastTomosynthesisImageStorage}
RADIOGRAPH = {"SOPClassUID": uid.ComputedRadiographyImageStorage, "Modality": "CR"}


def make_code_item(code, scheme="SCT", **attributes):
    value = code.value if scheme == "SCT" else snomed_mapping["SCT"][code.value]
    return make_dicom_item(
        CodeValue=value, CodingSchemeDesignator=scheme, CodeMeaning=PATIENT_NAME, **attributes
    )


@pytest.mark.parametrize(
    "attributes",
    [
        {},
        {"Modality": None},
        {"Modality": None, "SOPClassUID": uid.DigitalXRayImageStorageForPresentation},
        {"Modality": "OT", **SECONDARY_CAPTURE},
        {"Modality": "RG", **SECONDARY_CAPTURE},
        {"Modality": "CR", "BodyPartExamined": "BREAST"},
        {"PresentationIntentType": "FOR PRESENTATION", "NumberOfFrames": 1},
        {"ImageType": ["DERIVED", "PRIMARY", "TOMOSYNTHESIS", "GENERATED_2D"], **TOMOSYNTHESIS},
        {"ImageType": ["DERIVED", "PRIMARY", "TOMO_2D", "LEFT"]},
        {"ViewPosition": "MLO", **RADIOGRAPH},
        {"AnatomicRegionSequence": [make_code_item(codes.cid4013.Breast, "SRT")], **RADIOGRAPH},
    ],
)
def test_mammogram_has_no_objection(attributes):
    assert read_picture(encode_dicom(PIXELS, **attributes)).objection is None


@pytest.mark.parametrize(
    ("attributes", "expected_text"),
    [
        ({"Modality": "CT"}, "CT"),
        ({"Modality": "MR", "BodyPartExamined": "BREAST"}, "MR"),
        ({"Modality": "US", **SECONDARY_CAPTURE}, "ultrasound"),
        ({"Modality": "DX", "BodyPartExamined": "CHEST"}, "DX"),
        ({"Modality": None, "SOPClassUID": uid.CTImageStorage}, "CT Image"),
        ({"Modality": "ECG"}, "not MG"),
        ({"PresentationIntentType": "FOR PROCESSING"}, "FOR PROCESSING"),
        ({"SOPClassUID": uid.DigitalMammographyXRayImageStorageForProcessing}, "FOR PROCESSING"),
        ({"ImageType": ["ORIGINAL", "PRIMARY", "TOMO_PROJ"]}, "tomosynthesis"),
        ({"SOPClassUID": uid.BreastProjectionXRayImageStorageForPresentation}, "tomosynthesis"),
        ({"QualityControlImage": "YES"}, "phantom"),
        ({"BodyPartExamined": "PHANTOM"}, "phantom"),
        ({"ViewCodeSequence": [make_code_item(codes.DCM.Phantom)]}, "phantom"),
        ({"ViewPosition": "SPECIMEN"}, "specimen"),
        (RADIOGRAPH, "CR"),
        ({"Modality": "OT", "BodyPartExamined": "CHEST", **SECONDARY_CAPTURE}, "body part"),
        ({"Modality": None, "ViewPosition": "PA", **SECONDARY_CAPTURE}, "body part"),
        ({"Modality": "DX", "ViewPosition": "PA", **SECONDARY_CAPTURE}, "DX"),
    ],
)
def test_objection_does_not_prevent_decoding(attributes, expected_text):
    image = read_picture(encode_dicom(PIXELS, **attributes))
    assert expected_text in image.objection
    np.testing.assert_array_equal(image.pixels, read_image(encode_dicom(PIXELS)))


@pytest.mark.parametrize("scheme", ["SCT", "SRT", "SNM3"])
def test_every_view_code_is_classified(scheme):
    for code in codes.cid4014.concepts.values():
        views = [make_code_item(code, scheme)]
        image = read_picture(encode_dicom(PIXELS, ViewCodeSequence=views, **RADIOGRAPH))
        if "specimen" in code.meaning:
            assert "specimen" in image.objection
        else:
            assert (image.objection, image.special_views) == (None, ())


@pytest.mark.parametrize("scheme", ["SCT", "SRT", "SNM3"])
def test_every_view_modifier_is_named(scheme):
    for code in codes.cid4015.concepts.values():
        modifiers = [make_code_item(code, scheme)]
        views = [make_code_item(codes.cid4014.CranioCaudal, ViewModifierCodeSequence=modifiers)]
        image = read_picture(encode_dicom(PIXELS, ViewCodeSequence=views))
        assert (image.objection, image.special_views) == (None, (code.meaning.lower(),))


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({"EstimatedRadiographicMagnificationFactor": 1.8}, "magnification"),
        ({"ViewPosition": "LMCC"}, "magnification"),
        ({"PaddleDescription": f"10CM SPOT {PATIENT_NAME}"}, "spot compression"),
        ({"SeriesDescription": "R MLOID"}, "implant displaced"),
        ({"PartialView": "YES"}, "partial"),
        ({"BreastImplantPresent": "YES"}, "implant"),
        *[
            ({"ImageType": ["ORIGINAL", "PRIMARY", term]}, "biopsy")
            for term in ("STEREO_SCOUT", "PREFIRE_PLUS", "POSTFIRE", "POSTBIOPSY", "POSTMARKER")
        ],
        *[
            ({"ImageType": ["DERIVED", "PRIMARY", *terms]}, "contrast-enhanced")
            for terms in (["POST_CONTRAST"], ["", "SUBTRACTION"], ["", "", "LOW_ENERGY"])
        ],
        ({"ContrastBolusAgent": "Iodine"}, "contrast-enhanced"),
        ({"ProtocolName": "ACR Phantom"}, "phantom"),
        ({"BodyPartExamined": "HAND"}, "another body part"),
        ({"Modality": "DX", **SECONDARY_CAPTURE}, "a radiograph of an unspecified body part"),
    ],
)
def test_special_view_is_named(attributes, expected):
    assert read_picture(encode_dicom(PIXELS, **attributes)).special_views == (expected,)


@pytest.mark.parametrize("view", ["CC", "MLO", "ML", "LM", "LMO", "XCCL", "XCCM", "SIO", "ISO"])
@pytest.mark.parametrize("side", ["L", "R"])
def test_screening_view_is_not_special(side, view):
    data = encode_dicom(
        PIXELS,
        ImageType=["DERIVED", "PRIMARY", "TOMOSYNTHESIS", "GENERATED_2D"],
        ViewPosition=view,
        SeriesDescription=f"{side}{view} screening image",
        BodyPartExamined="BREAST",
        EstimatedRadiographicMagnificationFactor=1.073,
        ContrastBolusAgent="None",
        **dict.fromkeys(["PartialView", "BreastImplantPresent", "QualityControlImage"], "NO"),
    )
    image = read_picture(data)
    assert (image.objection, image.special_views) == (None, ())


@pytest.mark.parametrize(
    ("attributes", "cause"),
    [
        ({"NumberOfFrames": 2, "Rows": 12}, "multi-frame"),
        (TOMOSYNTHESIS, "tomosynthesis"),
        ({"SOPClassUID": uid.VLWholeSlideMicroscopyImageStorage}, "whole-slide"),
        ({"PixelData": None}, "no pixel data"),
        ({"PixelData": None, "Rows": None, "SOPClassUID": uid.RTPlanStorage}, r"\(RT Plan\)"),
        ({"PixelData": None, "FloatPixelData": bytes(8)}, "floating-point"),
        ({"BitsAllocated": 32}, "32-bit"),
        ({"Columns": None}, "Columns is missing"),
        ({"SamplesPerPixel": 3}, "contradicts the other pixel attributes"),
    ],
)
def test_unsupported_object_raises(attributes, cause):
    with pytest.raises(InputError, match=cause):
        read_image(encode_dicom(PIXELS, **attributes))


@pytest.mark.parametrize(
    ("side", "attributes", "expected"),
    [
        (1100, {}, True),
        (300, {}, False),
        (1100, SECONDARY_CAPTURE, False),
        (1100, {"ViewPosition": "MLO", **SECONDARY_CAPTURE}, True),
        (2000, SECONDARY_CAPTURE, True),
        (2000, {"SeriesDescription": "cropped images"}, False),
        (2000, {"SeriesDescription": "uncropped"}, True),
        (300, {"SeriesDescription": "full mammogram images"}, True),
        (300, {"ImagerPixelSpacing": [0.7, 0.7]}, True),
        (1100, {"PixelSpacing": [0.05, 0.05]}, False),
        (2000, {"Modality": "CT"}, False),
    ],
)
def test_full_field_is_inferred_from_header(side, attributes, expected):
    assert (
        read_picture(encode_dicom(np.eye(side, dtype=np.uint8), **attributes)).full_field
        is expected
    )


@pytest.mark.parametrize(
    ("keyword", "value"),
    [
        ("SpecificCharacterSet", "ISO_IR 6"),
        ("SOPClassUID", "1.2.3.44"),
        *[(keyword, "ABCDEFGH") for keyword in ("Modality", "PhotometricInterpretation")],
        *[(keyword, "12345678") for keyword in ("WindowCenter", "NumberOfFrames", "PixelSpacing")],
    ],
)
def test_header_text_is_absent_from_messages_warnings_and_logs(keyword, value, caplog, recwarn):
    data = encode_dicom(PIXELS, **{keyword: value}).replace(
        value.encode(), f"{PATIENT_NAME}^".encode()
    )
    with caplog.at_level(logging.DEBUG), caplog.at_level(logging.DEBUG, "pydicom"):
        try:
            output = repr(read_picture(data))
        except InputError as error:
            output = "".join(traceback.format_exception(error))
    output += caplog.text + "".join(str(warning.message) for warning in recwarn)
    assert PATIENT_NAME.lower() not in output.lower()


def test_other_threads_keep_their_warnings_and_logs(caplog, recwarn):
    def emit_diagnostics(text):
        warnings.warn(text, stacklevel=1)
        logging.getLogger("pydicom").warning(text)

    read_image(encode_dicom(PIXELS))
    with suppress_decoder_output("DICOM", "unused"):
        emit_diagnostics("decoding")
        thread = threading.Thread(target=emit_diagnostics, args=["other thread"])
        thread.start()
        thread.join()
    emit_diagnostics("after")
    assert (
        [str(warning.message) for warning in recwarn]
        == caplog.messages
        == ["other thread", "after"]
    )
