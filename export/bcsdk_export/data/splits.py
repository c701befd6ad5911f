"""Stratified splits in which all cases of a patient are in the same subset."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bcsdk.errors import InputError
from bcsdk.types import Array

type Fold = tuple[Array, Array]  # the training rows and the validation rows

# The test set and a validation set are each one of this many folds.
_HOLDOUT_FOLD_COUNT = 5
_MAX_ATTEMPTS = 20


@dataclass(frozen=True)
class DataSplit:
    """Row indices. `folds` partition `development`, and nothing is ever fitted on `test`."""

    development: Array
    test: Array
    folds: list[Fold]


def plan_split(
    labels: Array, groups: Array, classes: Sequence[str], fold_count: int, seed: int
) -> DataSplit:
    """Hold out 20% of the patients as the test set, and split the others into folds."""
    min_count = math.ceil(fold_count * _HOLDOUT_FOLD_COUNT / (_HOLDOUT_FOLD_COUNT - 1))
    purpose = f"{fold_count} folds and a 20% test set"
    validate_patient_counts(labels, groups, classes, min_count, purpose)
    rows = np.arange(len(labels))
    development, test = create_folds(labels, groups, rows, _HOLDOUT_FOLD_COUNT, seed)[0]
    return DataSplit(development, test, create_folds(labels, groups, development, fold_count, seed))


def create_folds(
    labels: Array, groups: Array, rows: Array, fold_count: int, seed: int
) -> list[Fold]:
    """Split `rows` so that no group spans two folds and every training set has every class."""
    # Imported here because `bcsdk evaluate` uses this module without scikit-learn.
    from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold

    labels = labels[rows]
    groups = groups[rows]
    group_count = len(np.unique(groups))
    if group_count >= fold_count and np.bincount(labels).max() >= fold_count:
        # With one case per group, StratifiedKFold is equivalent and runs in linear time.
        has_groups = group_count < len(rows)
        splitter_type = StratifiedGroupKFold if has_groups else StratifiedKFold
        for attempt in range(_MAX_ATTEMPTS):
            random_state = (seed + attempt * 7919) % 2**32
            splitter = splitter_type(fold_count, shuffle=True, random_state=random_state)
            folds = list(splitter.split(rows, labels, groups if has_groups else None))
            if all(len(fold[1]) and set(labels[fold[0]]) == set(labels) for fold in folds):
                return [(rows[training], rows[validation]) for training, validation in folds]
    raise InputError(
        f"{group_count} patients are too few for {fold_count} folds; set fewer folds in --config"
    )


def split_validation(labels: Array, groups: Array, rows: Array, seed: int) -> Fold:
    """Hold out 20% of the patients in `rows`, or more if a class has fewer than 5 patients."""
    min_count = min(len(set(groups[rows][labels[rows] == label])) for label in set(labels[rows]))
    return create_folds(labels, groups, rows, min(max(min_count, 2), _HOLDOUT_FOLD_COUNT), seed)[0]


def validate_patient_counts(
    labels: Array, groups: Array, classes: Sequence[str], min_count: int, purpose: str
) -> None:
    """Raise InputError, naming `purpose`, if a class has fewer than `min_count` patients."""
    for label, name in enumerate(classes):
        if (count := len(np.unique(groups[labels == label]))) < min_count:
            raise InputError(
                f"too few patients: {purpose} need {min_count} of each class, and {name} has "
                f"{count}; add data, or set fewer folds in --config"
            )
