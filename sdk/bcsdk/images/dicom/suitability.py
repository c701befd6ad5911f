"""Identify the object in a DICOM file, and whether it is valid input for a mammography model.

Messages use only text from the tables here and in pydicom, never from the file.
"""

import re

from pydicom import uid

from bcsdk.errors import ErrorCode, InputError
from bcsdk.images.decoded import WHOLE_SLIDE_MESSAGE, CorruptImageError
from bcsdk.images.dicom.header import (
    PIXEL_DATA_TAG,
    DicomHeader,
    PixelLayout,
    find_number,
    get_values,
)
from bcsdk.images.dicom.views import (
    find_non_patient_subject,
    find_special_views,
    has_breast_evidence,
    has_other_anatomy,
)

_UNSPECIFIED_MODALITIES = "", "OT", "SC"
_RADIOGRAPHY_MODALITIES = "CR", "DX", "RG"
_MODALITY_NAMES = {
    "CT": "computed tomography",
    "MR": "magnetic resonance",
    "US": "ultrasound",
    "IVUS": "intravascular ultrasound",
    "NM": "nuclear medicine",
    "PT": "positron emission tomography",
    "CR": "computed radiography",
    "DX": "digital radiography",
    "RG": "radiography",
    "PX": "panoramic X-ray",
    "IO": "intra-oral radiography",
    "RF": "fluoroscopy",
    "XA": "angiography",
    "BMD": "bone densitometry",
    "SM": "slide microscopy",
    "GM": "microscopy",
    "ES": "endoscopy",
    "XC": "photography",
    "OP": "ophthalmic photography",
    "OCT": "optical coherence tomography",
    "TG": "thermography",
    "SEG": "segmentation",
    "DOC": "document",
    "RTIMAGE": "radiotherapy image",
    "RTDOSE": "radiotherapy dose",
}
# Words in the names of SOP classes that are not mammography. General X-ray is not listed, because
# anonymized mammograms can have that class.
_OTHER_CLASS_KEYWORDS = "CT", "MR", "Ultrasound", "US", "Nuclear", "Positron", "PET", "VL", "RT"
_MAMMOGRAPHY_ATTRIBUTES = "ImageLaterality", "ViewPosition", "ViewCodeSequence", "PartialView"
_CROP_PATTERN = re.compile(r"(?<![A-Z])(?<!NOT.|NON.)CROP(PED|S)?(?![A-Z])")
# The smallest detectors are 18 x 24 cm and 1,914 pixels wide; lesion crops are a few centimeters.
_MIN_FULL_FIELD_MM = 150
_MIN_FULL_FIELD_PIXELS = 1900
_MIN_TAGGED_FULL_FIELD_PIXELS = 1024


def validate_single_image(header: DicomHeader) -> None:
    """Raise InputError unless the object is one 2D image with integer pixels."""
    class_name = _get_class_name(header)
    if header.pixel_element is None or not header.pixel_element.length:
        if class_name and "Image" not in class_name and "Rows" not in header.dataset:
            raise InputError(
                f"the DICOM object ({class_name}) has no pixel data; expected an image",
                ErrorCode.UNSUITABLE_IMAGE,
            )
        raise CorruptImageError("DICOM", "it has no pixel data")
    if header.sop_class == uid.VLWholeSlideMicroscopyImageStorage:
        raise InputError(WHOLE_SLIDE_MESSAGE, ErrorCode.UNSUPPORTED_FORMAT)
    frame_count = int(header.get_number("NumberOfFrames") or 1)
    is_synthesized_2d = frame_count == 1 and _is_synthesized_2d(header)
    if header.sop_class == uid.BreastTomosynthesisImageStorage and not is_synthesized_2d:
        raise InputError(
            "the DICOM is multi-frame tomosynthesis; expected a single 2D image",
            ErrorCode.UNSUITABLE_IMAGE,
        )
    if frame_count > 1:
        raise InputError(
            f"the DICOM is multi-frame ({frame_count} frames: tomosynthesis, a volume or a video); "
            "expected a single 2D image",
            ErrorCode.UNSUITABLE_IMAGE,
        )
    if header.pixel_element.tag != PIXEL_DATA_TAG:
        raise InputError(
            "the DICOM has floating-point pixels; expected integers of up to 16 bits",
            ErrorCode.UNSUPPORTED_FORMAT,
        )


def find_rejection_reason(header: DicomHeader) -> str | None:
    """Return why a mammography model must reject the image, or None if it may accept it."""
    modality = header.get_text("Modality")
    class_name = _get_class_name(header)
    is_other_anatomy = has_other_anatomy(header)
    if subject := find_non_patient_subject(header):
        return f"the DICOM is {subject}, not a mammogram"
    is_unspecified_capture = "Secondary Capture" in class_name and not is_other_anatomy
    if modality in _RADIOGRAPHY_MODALITIES and (
        is_unspecified_capture or has_breast_evidence(header)
    ):
        modality = "MG"  # digitized film and imaging plates
    if modality in _MODALITY_NAMES:
        return f"the DICOM is {modality} ({_MODALITY_NAMES[modality]}), not a mammogram"
    if modality not in ("MG", *_UNSPECIFIED_MODALITIES):
        return "the DICOM's Modality is not MG, so it is not a mammogram"
    if modality != "MG" and any(word in _OTHER_CLASS_KEYWORDS for word in class_name.split()):
        return f"the DICOM's SOP class is {class_name}, not a mammogram"
    if modality != "MG" and is_other_anatomy:
        return "the DICOM's body part or view is not a mammogram's, as in a chest radiograph"
    if "PROCESSING" in header.get_text("PresentationIntentType") or "For Processing" in class_name:
        return "the DICOM is raw detector data (FOR PROCESSING); use the FOR PRESENTATION image"
    is_tomosynthesis = (
        re.search("TOMO|PROJECTION", header.get_text("ImageType"))
        or "Breast Projection" in class_name
    )
    if is_tomosynthesis and not _is_synthesized_2d(header):
        return "the DICOM is a slice or projection from tomosynthesis, not a 2D mammogram"
    return None


def find_review_causes(header: DicomHeader) -> tuple[str, ...]:
    """Return why a mammography model's result for an accepted image needs review."""
    causes = find_special_views(header)
    if has_other_anatomy(header):
        causes.append("another body part")
    elif header.get_text("Modality") in _RADIOGRAPHY_MODALITIES and not has_breast_evidence(header):
        causes.append("a radiograph of an unspecified body part")
    return tuple(causes)


def is_identifying(header: DicomHeader) -> bool:
    """Return whether the header says that the pixels identify the patient."""
    return "YES" in map(header.get_text, ("BurnedInAnnotation", "RecognizableVisualFeatures"))


def is_crop(header: DicomHeader) -> bool:
    """Return whether SeriesDescription states that the image is a crop, as in CBIS-DDSM."""
    return bool(_CROP_PATTERN.search(header.get_text("SeriesDescription")))


def is_full_field(header: DicomHeader, layout: PixelLayout) -> bool:
    """Return whether the header identifies a whole mammogram rather than a crop."""
    if is_crop(header):
        return False
    if "FULL MAMMOGRAM" in header.get_text("SeriesDescription"):
        return True
    short_side = min(layout.height, layout.width)
    spacing_mm = (
        find_number(header.dataset, "ImagerPixelSpacing")
        or find_number(header.dataset, "PixelSpacing")
        or 1
    )
    if 0 < spacing_mm < 1:  # converters write 1 if the spacing is unknown
        return short_side * spacing_mm >= _MIN_FULL_FIELD_MM
    is_tagged = "Mammography" in _get_class_name(header) or any(
        get_values(header.dataset, keyword) for keyword in _MAMMOGRAPHY_ATTRIBUTES
    )
    return short_side >= (_MIN_TAGGED_FULL_FIELD_PIXELS if is_tagged else _MIN_FULL_FIELD_PIXELS)


def _is_synthesized_2d(header: DicomHeader) -> bool:
    return bool(re.search("GENERATED_2D|TOMO_2D", header.get_text("ImageType")))


def _get_class_name(header: DicomHeader) -> str:
    """Return the SOP class's standard name, or an empty string for an unknown class."""
    return header.sop_class.name.replace(" Storage", "") if header.sop_class.keyword else ""
