"""Conversion of one case per lesion to one case per whole mammogram."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from bcsdk.inputs.batch import ImageReference
from bcsdk_export.data.labels import MALIGNANT_CLASSES
from bcsdk_export.data.tables import LabeledCases

CBIS_CASE_NAME = re.compile(
    r"(?:Mass|Calc)-(?:Training|Test)_(?P<view>P_\d+_(?:LEFT|RIGHT)_(?:CC|MLO))(?P<lesion>_\d+)?"
)


def get_cbis_view(path: str) -> str | None:
    """Return the patient, side and view, if `path` names a whole image of CBIS-DDSM."""
    return match["view"] if (match := _match_whole_image(path)) else None


def select_row_per_file(
    images: Mapping[int, ImageReference], is_malignant: Sequence[bool]
) -> list[int]:
    """Select one row for each file and its copies: a malignant row, if they have any."""
    originals = _find_cbis_copies(image.path or "" for image in images.values())
    rows: dict[str | None, int] = {}
    for row, image in images.items():
        path = originals.get(image.path or "", image.path)
        if path not in rows or is_malignant[row]:
            rows[path] = row
    return list(rows.values())


def remove_boxes(labeled: LabeledCases) -> LabeledCases:
    """Return one case per file, without a box. It is malignant if any of the file's rows is."""
    is_malignant = [label in MALIGNANT_CLASSES for label in labeled.labels]
    rows = select_row_per_file(labeled.cases.images, is_malignant)
    return LabeledCases.from_images(
        [ImageReference(labeled.cases.images[row].source) for row in rows],
        [labeled.labels[row] for row in rows],
        [labeled.patients[row] for row in rows],
    )


def _find_cbis_copies(paths: Iterable[str]) -> dict[str, str]:
    """Map both copies of a mammogram in CBIS-DDSM's mass and calcification sets to one path."""
    cases_by_view: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for path in paths:
        if match := _match_whole_image(path):
            cases_by_view[match["view"]][path] = match[0]
    # Several files of one case are derived images, such as augmentations, and stay separate.
    return {
        path: min(cases)
        for cases in cases_by_view.values()
        if len(set(cases.values())) == len(cases)
        for path in cases
    }


def _match_whole_image(path: str) -> re.Match[str] | None:
    matches = list(CBIS_CASE_NAME.finditer(path))
    return matches[-1] if matches and not matches[-1]["lesion"] else None
