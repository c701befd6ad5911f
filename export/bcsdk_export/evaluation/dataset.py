"""The DATA argument of `bcsdk evaluate`: cases with labels, patient ids and subgroup columns."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from bcsdk.bundle import Manifest
from bcsdk.errors import InputError, UsageError
from bcsdk.inputs.batch import CaseBatch, ImageReference, escape_surrogates
from bcsdk.inputs.tables.binding import ColumnAliases, format_names
from bcsdk.inputs.tables.reader import read_table
from bcsdk.inputs.tables.values import MISSING_TOKENS, format_cell, normalize_name
from bcsdk.runtime.slides.options import SlideOptions, get_tile_size
from bcsdk.slides.detection import SeriesFilter, is_slide_file
from bcsdk.types import Array
from bcsdk_export.data.cbis import find_description_tables
from bcsdk_export.data.images import find_images, parse_file_name
from bcsdk_export.data.labels import (
    LABEL_NAMES,
    MALIGNANT_CLASSES,
    PATIENT_NAMES,
    parse_class_name,
)
from bcsdk_export.data.mammograms import select_row_per_file
from bcsdk_export.evaluation.subgroups import assign_subgroups

# The class index of a label "benign" or "malignant" that matches several of the bundle's classes.
COARSE_LABEL = -1

_FOLD_NAMES = ("fold", "cv_fold")
_SUBGROUP_ROLE = "column {}"  # the key of a --by column in `CaseBatch.extras`


@dataclass(frozen=True)
class EvaluationDataset:
    """Labeled cases. A case without a label has an entry in `cases.errors`."""

    cases: CaseBatch
    label_texts: list[str]  # as written in the data
    labels: Array  # indices into the bundle's classes, or COARSE_LABEL
    is_malignant: Array
    patients: list[str]  # "" if unknown
    subgroups: dict[str, list[str]]  # column -> the subgroup of each case
    folds: list[str]  # empty without a fold column
    has_slides: bool = False
    slide_options: SlideOptions = field(default_factory=SlideOptions)

    def validate_both_classes(self, errors: Mapping[int, str]) -> None:
        """Raise InputError unless the cases not in `errors` include benign and malignant ones."""
        is_malignant = np.delete(self.is_malignant, list(errors))
        if is_malignant.any() and not is_malignant.all():
            return
        name = "malignant" if is_malignant.any() else "benign"
        actual = f"only {len(is_malignant):,} {name}" if len(is_malignant) else "no valid"
        message = f"evaluation needs benign and malignant cases, but the data has {actual} cases"
        if errors:
            raise InputError(f"{message}; {len(errors):,} failed, first: {errors[min(errors)]}")
        raise InputError(f"{message}; for predictions without metrics, use `bcsdk infer`")


def read_dataset(
    path: str,
    manifest: Manifest,
    label_column: str | None,
    subgroup_columns: Sequence[str] = (),
    column_headers: Sequence[tuple[str, str]] = (),
) -> EvaluationDataset:
    """Read a table, an image manifest or an image directory as input for the bundle `manifest`.

    Raise InputError if a label is unknown, or if all cases are benign or all are malignant.
    """
    spec = manifest.inputs.image
    if spec and (os.path.isdir(path) or find_description_tables(path)):
        if label_column or column_headers:
            flag = "--label" if label_column else "--column"
            raise UsageError(f"{flag} names a table column, but {path} is an image data set")
        cases = _read_image_cases(path, manifest, subgroup_columns)
    elif os.path.isdir(path):
        raise UsageError(f"{path} is a directory, but this bundle takes a table with labels")
    else:
        cases = _read_table_cases(path, manifest, label_column, subgroup_columns, column_headers)
    slide_paths = _find_slides(cases, manifest)
    if slide_paths and os.path.isdir(path):
        series_filter = SeriesFilter()
        repeated = {row for row, name in slide_paths.items() if series_filter.is_repeated(name)}
        cases = cases.select_cases([row for row in range(len(cases)) if row not in repeated])
    parsed = _parse_labels(cases, manifest)
    if spec and spec.framing == "whole":
        cases = _merge_boxes(cases, [parsed[text][1] for text in cases.extras["label"]])
    texts = cases.extras["label"]
    patients = [
        "" if patient.casefold() in MISSING_TOKENS else patient
        for patient in cases.extras.get("patient", [""] * len(cases))
    ]
    for row, image in cases.images.items():
        patients[row] = patients[row] or parse_file_name(image)[0]
    labels, is_malignant = np.array([parsed[text] for text in texts]).reshape(-1, 2).T
    subgroups = {
        column: assign_subgroups(column, cases.extras[_SUBGROUP_ROLE.format(column)])
        for column in subgroup_columns
    }
    folds = cases.extras.get("fold", [])
    dataset = EvaluationDataset(
        cases, texts, labels, is_malignant == 1, patients, subgroups, folds, bool(slide_paths)
    )
    dataset.validate_both_classes(cases.errors)
    return dataset


def _read_table_cases(
    path: str,
    manifest: Manifest,
    label_column: str | None,
    subgroup_columns: Sequence[str],
    column_headers: Sequence[tuple[str, str]],
) -> CaseBatch:
    names = {normalize_name(header): name for name, header in column_headers}
    subgroup_roles = {
        _SUBGROUP_ROLE.format(column): (names.get(normalize_name(column), column),)
        for column in subgroup_columns
    }
    roles = {
        **subgroup_roles,
        "label": (label_column,) if label_column else LABEL_NAMES,
        "patient": PATIENT_NAMES,
        "fold": _FOLD_NAMES,
    }
    aliases = ColumnAliases(manifest.inputs, roles, ["label", *subgroup_roles], column_headers)
    batches = list(read_table(path, aliases))
    extras: dict[str, list[str]] = {role: [] for batch in batches for role in batch.extras}
    for batch in batches:
        if not batch.row_numbers:  # an entire table failed, so its case count is unknown
            raise InputError(batch.errors[0])
        for role, cells in extras.items():
            cells += batch.extras.get(role, [""] * len(batch))
        for row, text in enumerate(batch.extras["label"]):
            if not text:
                batch.errors.setdefault(row, "the label is missing")
    return replace(CaseBatch.from_batches(batches), extras=extras)


def _read_image_cases(path: str, manifest: Manifest, subgroup_columns: Sequence[str]) -> CaseBatch:
    assert manifest.inputs.image
    labeled = find_images(path, manifest.inputs.image, allow_unlabeled=True)
    labels = list(labeled.labels)
    if not (images := list(labeled.cases.images.values())):
        raise InputError(f"{path}: the directory contains no images")
    directories = [Path(os.path.relpath(image.path or "", path)).parts[:-1] for image in images]
    if not find_description_tables(path):  # a directory may be named after a class of the bundle
        classes = set(map(str.casefold, manifest.classes))
        for row, names in enumerate(directories):
            labels[row] = next((n for n in names[::-1] if n.casefold() in classes), labels[row])
    columns = {
        "folder": [escape_surrogates("/".join(names)) for names in directories],
        "magnification": [str(parse_file_name(image)[1] or "") for image in images],
    }
    extras = {"label": labels, "patient": labeled.patients}
    for column in subgroup_columns:
        if normalize_name(column) not in columns:
            raise UsageError(
                f"without a manifest, --by must be {' or '.join(columns)}; got {column!r}. For "
                f"other subgroups, pass a table with the columns path, label and {column}"
            )
        extras[_SUBGROUP_ROLE.format(column)] = columns[normalize_name(column)]
    message = f"no label; move it to a directory named {' or '.join(manifest.classes)}"
    errors = {
        row: escape_surrogates(image.format_error(message))
        for row, image in enumerate(images)
        if not labels[row]
    }
    ids: list[str | None] = [escape_surrogates(image.path or "") for image in images]
    return replace(labeled.cases, ids=ids, errors=errors, extras=extras)


def _find_slides(cases: CaseBatch, manifest: Manifest) -> dict[int, str]:
    """Return the paths, by row, that the bundle reads as whole slides."""
    if not (tile_size := get_tile_size(manifest)):
        return {}
    paths = {row: image.path for row, image in cases.images.items()}
    return {row: path for row, path in paths.items() if path and is_slide_file(path, tile_size)}


def _merge_boxes(cases: CaseBatch, is_malignant: Sequence[bool]) -> CaseBatch:
    """Reduce the valid cases to one per file, without a box, as training does."""
    valid_images = {row: image for row, image in cases.images.items() if row not in cases.errors}
    other_rows = set(range(len(cases))) - valid_images.keys()
    cases = cases.select_cases(
        sorted([*select_row_per_file(valid_images, is_malignant), *other_rows])
    )
    images = {row: ImageReference(image.source) for row, image in cases.images.items()}
    return replace(cases, images=images)


def _parse_labels(cases: CaseBatch, manifest: Manifest) -> dict[str, tuple[int, bool]]:
    """Map each distinct label text to its class index and to whether it is malignant."""
    texts = cases.extras["label"]
    parsed = {text: _parse_label(text, manifest) for text in set(texts)}
    if rows := [r for r, text in enumerate(texts) if not parsed[text] and r not in cases.errors]:
        counts = Counter(texts[row] for row in rows).most_common()
        actual = format_names([f"{format_cell(text)} ({count:,})" for text, count in counts], 5)
        raise InputError(
            f"a label must be one of the bundle's classes ({', '.join(manifest.classes)}), or "
            f"benign, malignant, B, M, 0 or 1; got {actual}, first for the case "
            f"{format_cell(cases.ids[rows[0]])}. Correct them, or leave them empty"
        )
    return {text: label or (COARSE_LABEL, False) for text, label in parsed.items()}


def _parse_label(text: str, manifest: Manifest) -> tuple[int, bool] | None:
    classes = manifest.classes
    for index, name in enumerate(classes):
        if name.casefold() in (text.casefold(), text.removesuffix(".0")):
            return index, name in manifest.malignant
    if not (known_class := parse_class_name(text)):
        return None
    is_malignant = known_class in MALIGNANT_CLASSES
    indices = [i for i, name in enumerate(classes) if (name in manifest.malignant) == is_malignant]
    indices = [i for i in indices if parse_class_name(classes[i]) == known_class] or indices
    return indices[0] if len(indices) == 1 else COARSE_LABEL, is_malignant
