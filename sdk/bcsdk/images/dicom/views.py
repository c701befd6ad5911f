"""Classify what a mammography header says was imaged, and how (PS3.3 C.8.11.7).

Names come from the tables here, never from the file. A code is matched by its value alone, because
files designate SNOMED RT as SRT, SNM3 or 99SDM.
"""

import re

from pydicom import Dataset

from bcsdk.images.dicom.header import DicomHeader, find_number, get_values

# Each code is listed in SNOMED CT and in SNOMED RT.
_BREAST_VIEW_CODES = {  # PS3.16 CID 4014
    *("399162004", "R-10242", "399368009", "R-10226", "399260004", "R-10224"),
    *("399352003", "R-10228", "399099002", "R-10230", "399196006", "R-10244"),
    *("399192008", "R-1024A", "399101009", "R-1024B", "399188001", "R-102D0"),
    *("441555000", "R-40AAA"),
}
_SPECIMEN_CODES = {"127457009", "G-8310"}
_PHANTOM_CODES = {"113681", "706342009", "R-FE0C7"}  # the first is DICOM's own
_BREAST_REGION_CODES = {"76752008", "T-04000", "73056007", "T-04020", "80248007", "T-04030"}
_MODIFIER_CODES = {  # PS3.16 CID 4015
    "magnification": {"399163009", "R-102D6"},
    "spot compression": {"399055006", "R-102D7"},
    "implant displaced": {"399209000", "R-102D5"},
    "cleavage": {"399161006", "R-102D2"},
    "axillary tail": {"399011000", "R-102D1"},
    "axillary tissue": {"442580003", "R-40AB2"},
    "tangential": {"399110001", "R-102C2"},
    "anterior compression": {"441752004", "P2-00161"},
    "infra-mammary fold": {"442593008", "R-40ABE"},
    "nipple in profile": {"442581004", "R-40AB3"},
    "rolled inferior": {"414493004", "R-102CA"},
    "rolled lateral": {"399197002", "R-102D3"},
    "rolled medial": {"399226006", "R-102D4"},
    "rolled superior": {"415670009", "R-102C9"},
}
_MIN_MAGNIFICATION_FACTOR = 1.3  # contact views have about 1.05, and magnification stands 1.5 to 2

# Searched in upper-case text, in which an underscore has become a space.
_VIEW_POSITION = "(?:X?CC[LM]?|MLO|ML|LMO|LM|FB|SIO|ISO)"
_TERM_PATTERNS = {
    "magnification": rf"\b(MAG|MAGNIF\w*|[LR]?S?MS?{_VIEW_POSITION})\b",
    "spot compression": rf"\b(SPOT|[LR]?M?SM?{_VIEW_POSITION})\b",
    "implant displaced": rf"\b(IMPLANT DISPLACED|[LR]?{_VIEW_POSITION} ?ID)\b",
    "biopsy": r"\b(STEREO|(PRE|POST)(FIRE|BIOPSY|MARKER)|BIOPSY|TOMO SCOUT)",
    "contrast-enhanced": r"\b((PRE|POST) CONTRAST|(LOW|HIGH) ENERGY|ADDITION|SUBTRACTION|CESM)\b",
    "specimen": r"\bSPECIMEN",
    "phantom": r"\b(PHANTOM|FLAT ?FIELD)",
    "tomosynthesis projection or slice": r"\bTOMO\w* (PROJ|RECON)",
    "chest": r"\b(CHEST(?! WALL)|THORAX|CXR)\b",
}
_DESCRIPTION_KEYWORDS = (
    *("ImageType", "ViewPosition", "SeriesDescription", "ProtocolName", "PaddleDescription"),
    "BodyPartExamined",
)
_BREAST_PATTERN = "BREAST|MAMM|BRUST|SEIN"
_RADIOGRAPHY_VIEW_POSITIONS = "AP", "PA", "LL", "RL", "RLD", "LLD", "RLO", "LLO"


def has_breast_evidence(header: DicomHeader) -> bool:
    """Return whether the body part, the anatomic region or the view is that of a mammogram."""
    if body_part := header.get_text("BodyPartExamined"):
        return bool(re.search(_BREAST_PATTERN, body_part))
    return bool(
        _get_codes(header.dataset, "AnatomicRegionSequence") & _BREAST_REGION_CODES
        or _get_codes(header.dataset, "ViewCodeSequence") & _BREAST_VIEW_CODES
        or re.fullmatch(f"[LR]?{_VIEW_POSITION}", header.get_text("ViewPosition"))
    )


def has_other_anatomy(header: DicomHeader) -> bool:
    """Return whether the header specifies a body part, region or view, but not a mammogram's."""
    is_specified = (
        header.get_text("BodyPartExamined")
        or _get_codes(header.dataset, "AnatomicRegionSequence")
        or header.get_text("ViewPosition") in _RADIOGRAPHY_VIEW_POSITIONS
    )
    return bool(is_specified) and not has_breast_evidence(header)


def find_non_patient_subject(header: DicomHeader) -> str | None:
    """Return what was imaged if a coded attribute says that it was not a patient."""
    codes = _get_codes(header.dataset, "ViewCodeSequence", "AnatomicRegionSequence")
    terms = " ".join(map(header.get_text, ("ImageType", "ViewPosition", "BodyPartExamined")))
    if codes & _SPECIMEN_CODES or "SPECIMEN" in terms:
        return "a specimen radiograph"
    is_quality_control = "YES" in map(
        header.get_text, ("QualityControlImage", "QualityControlSubject")
    )
    if codes & _PHANTOM_CODES or "PHANTOM" in terms or is_quality_control:
        return "a phantom or other quality control image"
    return None


def find_special_views(header: DicomHeader) -> list[str]:
    """Return the names of the ways in which the image is not a standard screening view."""
    dataset = header.dataset
    views = get_values(dataset, "ViewCodeSequence")
    modifiers = [
        modifier
        for item in (dataset, *views)
        for modifier in get_values(item, "ViewModifierCodeSequence")
    ]
    codes = {_get_code(item) for item in (*views, *modifiers)}
    # The meanings identify the codes of private schemes.
    meanings = [str(item.get("CodeMeaning")).upper() for item in (*views, *modifiers)]
    text = "\\".join([*map(header.get_text, _DESCRIPTION_KEYWORDS), *meanings]).replace("_", " ")
    factor = find_number(dataset, "EstimatedRadiographicMagnificationFactor") or 1
    conditions = {
        "magnification": factor >= _MIN_MAGNIFICATION_FACTOR,
        "partial": header.get_text("PartialView") == "YES"
        or _get_codes(dataset, "PartialViewCodeSequence"),
        "implant": header.get_text("BreastImplantPresent") == "YES",
        "biopsy": get_values(dataset, "BiopsyTargetSequence"),
        "contrast-enhanced": header.get_text("ContrastBolusAgent") not in ("", "NO", "NONE")
        or _get_codes(dataset, "ContrastBolusAgentSequence"),
    }
    names = [
        *(name for name, modifier_codes in _MODIFIER_CODES.items() if codes & modifier_codes),
        *(name for name, pattern in _TERM_PATTERNS.items() if re.search(pattern, text)),
        *(name for name, is_met in conditions.items() if is_met),
    ]
    return [*dict.fromkeys(names)]


def _get_code(item: Dataset) -> str:
    return str(item.get("CodeValue") or "").strip().upper()


def _get_codes(dataset: Dataset, *keywords: str) -> set[str]:
    return {_get_code(item) for keyword in keywords for item in get_values(dataset, keyword)} - {""}
