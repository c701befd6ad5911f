"""Review reasons and warnings, and their stable codes.

Bundles and results store a reason as text, so each code has a fixed prefix.
"""

import enum
import functools


class ReasonCode(enum.StrEnum):
    """Why a case needs review. A code keeps its value and meaning in later versions."""

    BORDERLINE = enum.auto()
    MEMBERS_DISAGREE = enum.auto()
    RISK_LOWERS = enum.auto()
    RISK_RAISES = enum.auto()
    NO_IMAGE = enum.auto()
    VALUE_OUTLIER = enum.auto()
    FEATURE_OUTLIER = enum.auto()
    STAIN_OUTLIER = enum.auto()
    SIZE_OUTLIER = enum.auto()
    DRIFT = enum.auto()
    SPECIAL_VIEW = enum.auto()
    COLOR_PROFILE = enum.auto()
    LITTLE_TISSUE = enum.auto()
    OUTLIER_TILES = enum.auto()
    DAMAGED_TILES = enum.auto()
    NARROW_REGION = enum.auto()
    LOW_RESOLUTION = enum.auto()
    OTHER = enum.auto()


class WarningCode(enum.StrEnum):
    """A limitation of every prediction of a model, which does not set `review`."""

    NO_TRAINING_CHECK = enum.auto()


_REASON_TEXTS = {
    ReasonCode.BORDERLINE: "borderline: the probability is in the review band",
    ReasonCode.MEMBERS_DISAGREE: "the members disagree",
    ReasonCode.RISK_LOWERS: "the image is malignant and the risk record points to benign",
    ReasonCode.RISK_RAISES: "the image is benign and the risk record raises it to malignant",
    ReasonCode.NO_IMAGE: "no image: a risk score is not a diagnosis",
    ReasonCode.VALUE_OUTLIER: "far outside the training range",
    ReasonCode.FEATURE_OUTLIER: "the image is unlike the training data",
    ReasonCode.STAIN_OUTLIER: "the stain's colours are unlike the training data",
    ReasonCode.SIZE_OUTLIER: "the size is unlike the training images",
    ReasonCode.DRIFT: "many recent cases are unlike the training data",
    ReasonCode.SPECIAL_VIEW: "the image is not a standard screening view",
    ReasonCode.COLOR_PROFILE: "the image's color profile is not sRGB",
    ReasonCode.LITTLE_TISSUE: "the slide has too little tissue",
    ReasonCode.OUTLIER_TILES: "many tiles are unlike the training data",
    ReasonCode.DAMAGED_TILES: "part of the slide is damaged",
    ReasonCode.NARROW_REGION: "a long region of positive tiles is too narrow to decide the label",
    ReasonCode.LOW_RESOLUTION: "the slide's resolution is coarser than the model's",
}
WARNING_TEXTS = {WarningCode.NO_TRAINING_CHECK: "not checked against training data"}


def format_reason(code: ReasonCode, detail: str = "") -> str:
    """Return the text of a reason with `code`, followed by `detail` if there is one."""
    return f"{_REASON_TEXTS[code]}: {detail}" if detail else _REASON_TEXTS[code]


@functools.lru_cache(maxsize=1024)
def get_reason_code(reason: str) -> str:
    """Return the value of the code whose text `reason` starts with, or else "other"."""
    matches = (code for code, text in _REASON_TEXTS.items() if reason.startswith(text))
    return next(matches, ReasonCode.OTHER).value
