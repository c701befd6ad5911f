"""Stacked generalization: each level is trained on the out-of-fold outputs of the level below."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bcsdk.types import Array
from bcsdk_export.data.splits import Fold

# Takes the inputs and the row indices of the training cases, and returns a model that has
# `predict(inputs)`. The inputs of the first level are also the row indices.
type LevelTrainer = Callable[[Array, Array], Any]


def predict_out_of_fold(levels: Sequence[LevelTrainer], folds: Sequence[Fold]) -> list[Array]:
    """Return the first level's inputs, then each level's outputs, all indexed by row.

    Each output is from a model trained without its fold. Rows in no fold are NaN.
    """
    rows = np.concatenate([validation for _, validation in folds])
    values = [np.arange(rows.max() + 1)]
    for fit_level in levels:
        inputs = values[-1]
        outputs = np.concatenate(
            [fit_level(inputs[train], train).predict(inputs[test]) for train, test in folds]
        )
        values.append(np.full((len(inputs), *outputs.shape[1:]), np.nan))
        values[-1][rows] = outputs
    return values


def fit_stack(levels: Sequence[LevelTrainer], folds: Sequence[Fold]) -> list[Any]:
    """Return each level's model, trained on the out-of-fold inputs of all rows of `folds`."""
    rows = np.sort(np.concatenate([validation for _, validation in folds]))
    values = predict_out_of_fold(levels[:-1], folds)
    return [fit_level(inputs[rows], rows) for fit_level, inputs in zip(levels, values, strict=True)]


def run_stack(stack: Sequence[Any], rows: Array) -> list[Array]:
    """Return each level's outputs for `rows`."""
    values = [rows]
    for model in stack:
        values.append(model.predict(values[-1]))
    return values[1:]
