"""Class names, their spellings in data sets, and validation of labels."""

from collections.abc import Sequence

import numpy as np

from bcsdk.errors import InputError
from bcsdk.inputs.tables.values import normalize_name
from bcsdk.types import Array

LABEL_NAMES = ("label", "diagnosis", "class", "pathology")
PATIENT_NAMES = ("patient", "patient_id", "subject", "subject_id")

_SPELLINGS = {
    "normal": ("normal",),
    "benign": ("benign", "b", "0", "negative", "benignwithoutcallback"),
    "in_situ": ("insitu",),
    "invasive": ("invasive",),
    "malignant": ("malignant", "m", "1", "positive", "cancer"),
}
_CLASS_BY_SPELLING = {text: name for name, spellings in _SPELLINGS.items() for text in spellings}
KNOWN_CLASSES = tuple(_SPELLINGS)
BINARY_CLASSES = ("benign", "malignant")
MALIGNANT_CLASSES = ("in_situ", "invasive", "malignant")

_MAX_LISTED_ERRORS = 10


def parse_class_name(text: str) -> str | None:
    """Return the one of KNOWN_CLASSES that `text` spells, or None."""
    text = text.removesuffix(".0")
    key = normalize_name(text)
    # Normalization drops punctuation, but "-1" and ".1" are not "1", and "malignant?" is no label.
    return None if "?" in text or (key.isdigit() and key != text) else _CLASS_BY_SPELLING.get(key)


def encode_labels(
    names: Sequence[str], binary: bool
) -> tuple[Array, tuple[str, ...], tuple[str, ...]]:
    """Return the class index of each case, the classes present, and the malignant classes.

    `binary` merges the classes into benign and malignant.
    """
    if binary:
        names = [to_binary_class(name) for name in names]
    classes = tuple(name for name in KNOWN_CLASSES if name in set(names))
    malignant = tuple(name for name in classes if name in MALIGNANT_CLASSES)
    if not malignant or malignant == classes:
        raise InputError(
            "training needs both benign and malignant cases; the data has only "
            f"{', '.join(classes) or 'no cases'}"
        )
    return np.array([classes.index(name) for name in names]), classes, malignant


def to_binary_class(name: str) -> str:
    """Map one of KNOWN_CLASSES to "benign" or "malignant"."""
    return "malignant" if name in MALIGNANT_CLASSES else "benign"


def sample_stratified_rows(labels: Array, count: int) -> Array:
    """Select up to `count` row indices, evenly spaced over the rows sorted by class."""
    order = np.argsort(labels, kind="stable")
    return order.take(np.unique(np.linspace(0, len(order) - 1, count, dtype=int)))


def raise_data_errors(errors: Sequence[str]) -> None:
    """Raise one InputError that lists the first of `errors`, if there are any."""
    if errors:
        lines = list(errors[:_MAX_LISTED_ERRORS])
        if omitted_count := len(errors) - len(lines):
            lines.append(f"and {omitted_count} more")
        heading = "the data has invalid cases; correct or remove these and retry:"
        raise InputError("\n  ".join([heading, *lines]))


def validate_duplicate_labels(
    names: Sequence[str], contents: Sequence[bytes], labels: Array, classes: Sequence[str]
) -> None:
    """Raise InputError if cases with equal `contents` have different labels.

    A negative label marks an unlabeled case, which is ignored.
    """
    first_rows: dict[bytes, int] = {}
    errors = []
    for row in np.flatnonzero(labels >= 0).tolist():
        first_row = first_rows.setdefault(contents[row], row)
        if labels[first_row] != labels[row]:
            errors.append(
                f"{names[row]} is labeled {classes[labels[row]]}, but is identical to "
                f"{names[first_row]}, which is labeled {classes[labels[first_row]]}"
            )
    raise_data_errors(errors)
