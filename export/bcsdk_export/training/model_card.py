"""Computes the metrics of a model card from a recipe's held-out predictions."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np

from bcsdk.types import Array
from bcsdk_export.bundling.builder import HeldOutPredictions, TrainingResult
from bcsdk_export.data.splits import DataSplit, Fold
from bcsdk_export.metrics.classification import (
    BootstrapSamples,
    CardMetrics,
    GroundTruth,
    to_card_metrics,
)
from bcsdk_export.metrics.predictions import EvaluationData, Prediction, Role

# Row names in stored model cards.
PROBE_BASELINE = "linear probe"
INITIAL_BASELINE = "before the first epoch"
TEST_SET_SUFFIX = ", reserved"


def assign_roles(
    models: Mapping[str, Array], rules: Collection[str] = (), baselines: Collection[str] = ()
) -> dict[str, Prediction]:
    """Tag each model's probabilities. The first is the bundle's; any not listed is a member."""
    roles: dict[str, Role] = dict.fromkeys(rules, "rule")
    roles |= dict.fromkeys(baselines, "baseline")
    roles[next(iter(models))] = "whole"
    return {name: Prediction(values, roles.get(name, "member")) for name, values in models.items()}


def get_fold_indices(folds: Sequence[Fold], rows: Array) -> Array:
    """Return the index of the fold that holds out each of `rows`."""
    return np.asarray(np.argmax([np.isin(rows, validation) for _, validation in folds], axis=0))


def split_predictions(
    predictions: Mapping[str, Prediction], truth: GroundTruth, split: DataSplit, **fields: Any
) -> HeldOutPredictions:
    """Divide predictions between the folds and the test set. `fields` apply to the folds' data."""

    def select_rows(rows: Array) -> EvaluationData:
        selected = {
            name: replace(prediction, probabilities=prediction.probabilities[rows])
            for name, prediction in predictions.items()
        }
        return EvaluationData("", truth.take(rows), selected)

    folds = get_fold_indices(split.folds, split.development)
    development = replace(select_rows(split.development), folds=folds, **fields)
    return HeldOutPredictions((development,), select_rows(split.test) if len(split.test) else None)


def compute_card_metrics(
    truth: GroundTruth, prediction: Prediction, baseline: Prediction | None = None
) -> CardMetrics:
    """Return the metrics of `prediction`, or their paired differences from `baseline`."""

    def compute_samples(model: Prediction) -> dict[str, BootstrapSamples]:
        labels, malignancy = truth.classify_cases(model.probabilities)
        return truth.compute_metrics(labels if model.labels is None else model.labels, malignancy)

    samples = compute_samples(prediction)
    if baseline is not None:
        samples = {name: samples[name] - other for name, other in compute_samples(baseline).items()}
    return to_card_metrics(samples)


def average_metrics(repeats: Sequence[CardMetrics]) -> CardMetrics:
    """Return the mean of each estimate and each interval bound over `repeats`."""
    if len(repeats) == 1:
        return repeats[0]
    return {
        name: tuple(np.mean([np.array(row[name]) for row in repeats], axis=0).round(4).tolist())
        for name in repeats[0]
    }


def add_card_metrics(result: TrainingResult) -> TrainingResult:
    """Return `result` with the metrics of its held-out predictions in its card."""
    if (held_out := result.held_out) is None:
        return result
    repeats = [_compute_metric_rows(data) for data in held_out.repeats]
    table = {name: average_metrics([rows[name] for rows in repeats]) for name in repeats[0]}
    if test_set := held_out.test_set:
        for name, prediction in test_set.predictions.items():
            if prediction.role in ("whole", "baseline"):
                table[name + TEST_SET_SUFFIX] = compute_card_metrics(test_set.truth, prediction)
    metrics = result.card.metrics | {held_out.prefix + name: row for name, row in table.items()}
    return replace(result, card=msgspec.structs.replace(result.card, metrics=metrics))


def _compute_metric_rows(data: EvaluationData) -> dict[str, CardMetrics]:
    primary_name, primary = next(iter(data.predictions.items()))
    table = {name: compute_card_metrics(data.truth, p) for name, p in data.predictions.items()}
    for name, baseline in data.predictions.items():
        if baseline.role == "baseline":
            row_name = f"{primary_name} less {name}"
            table[row_name] = compute_card_metrics(data.truth, primary, baseline)
    for modality, predictions in data.dropout.items():
        for percent, prediction in predictions.items():
            dropped = f"{percent}% of {modality}" if percent else "0%"
            table[f"bundle, {dropped} dropped"] = compute_card_metrics(data.truth, prediction)
    return table


def select_best_model(
    names: Sequence[str], models: Mapping[str, Array], truth: GroundTruth, split: DataSplit
) -> str:
    """Return the one of `names` with the highest cross-validated AUC."""
    rows = split.development
    truth = truth.take(rows)
    return max(names, key=lambda name: truth.compute_card_metrics(models[name][rows])["auc"])
