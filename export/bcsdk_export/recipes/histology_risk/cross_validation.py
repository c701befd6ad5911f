"""Cross-validates the risk model and logistic regression, with and without `biophx`."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import OneHotEncoder

from bcsdk.types import Array
from bcsdk_export.common.progress import track_progress
from bcsdk_export.data.bcsc import BIOPSY_COLUMN, RiskRecords
from bcsdk_export.data.labels import BINARY_CLASSES
from bcsdk_export.data.tables import compute_digest
from bcsdk_export.metrics.classification import CardMetrics, GroundTruth
from bcsdk_export.recipes.histology_risk.missing_values import neutralize_missingness
from bcsdk_export.recipes.histology_risk.risk_model import (
    RiskConfig,
    RiskModel,
    assign_record_folds,
    fit_risk_model,
)
from bcsdk_export.training.job import Job

# At a prevalence of 10%, metrics at a threshold of 0.5 are uninformative.
_METRICS = ("auc", "brier")
_BASELINE = "logistic regression"
_ROW_NAMES = {  # in the model card, by `RiskConfig.variant`
    (False, False): "risk",
    (False, True): "risk, telling blanks",
    (True, False): f"risk with {BIOPSY_COLUMN}, neutral blanks",
    (True, True): f"risk with {BIOPSY_COLUMN}",
}


@dataclass(frozen=True)
class RiskResult:
    """The configured variant's model and held-out predictions, and every variant's metrics."""

    model: RiskModel
    records: RiskRecords  # with the model's columns only
    held_out: Array  # each row's probability, from a model trained without its predictors
    metrics: dict[str, CardMetrics]


def train_risk_model(job: Job[Any], table: RiskRecords, config: RiskConfig) -> RiskResult:
    """Cross-validate each variant, the configured one first, and fit that one on all records."""
    digest = compute_digest(table.rows, table.labels, table.weights)
    checkpoints = job.open_checkpoints(digest, config)
    without_biopsy = table.select_columns([n for n in table.column_names if n != BIOPSY_COLUMN])
    metrics: dict[str, CardMetrics] = {}
    others = [] if job.is_ablation else [key for key in _ROW_NAMES if key != config.variant]
    for variant in (config.variant, *others):
        uses_biopsy, is_informative = variant
        if uses_biopsy and BIOPSY_COLUMN not in table.column_names:
            continue
        name = _ROW_NAMES[variant]
        records = table if uses_biopsy else without_biopsy
        folds = assign_record_folds(records, config.folds, job.seed)
        stack, linear = outputs = np.empty((2, len(folds), 2))  # two views of `outputs`
        for fold in track_progress(range(config.folds), f"cross-validating {name}"):
            train = _reweight_records(records.take(folds != fold), is_informative)
            rows = records.rows[folds == fold]
            compute = functools.partial(_run_fold, train, rows, config, job.seed)
            outputs[:, folds == fold] = checkpoints.get_or_compute(f"{name}-{fold}", compute)
        groups = records.get_group_keys()
        truth = GroundTruth(
            records.labels, BINARY_CLASSES, BINARY_CLASSES[1:], groups, records.weights
        )
        metrics[name] = truth.compute_card_metrics(stack)
        metrics[f"{name}, {_BASELINE}"] = truth.compute_card_metrics(linear)
        if variant == config.variant:
            metrics[f"{name} less {_BASELINE}"] = truth.compute_card_difference(stack, linear)
            if len(complete := np.flatnonzero(~np.isnan(records.rows).any(axis=1))):
                row = truth.take(complete).compute_card_metrics(stack[complete])
                metrics[f"{name}, no cell unknown"] = row
            train = _reweight_records(records, is_informative)
            fit = functools.partial(fit_risk_model, train, config, job.seed)
            configured = checkpoints.get_or_compute("final", fit), records, stack[:, 1]
    metrics = {f"table: {name}": {m: row[m] for m in _METRICS} for name, row in metrics.items()}
    return RiskResult(*configured, metrics)


def _reweight_records(records: RiskRecords, is_informative: bool) -> RiskRecords:
    return records if is_informative else neutralize_missingness(records)


def _run_fold(train: RiskRecords, rows: Array, config: RiskConfig, seed: int) -> Array:
    """Return the probabilities of `rows` from the stack, and from logistic regression."""
    encoder = OneHotEncoder(handle_unknown="ignore")  # a missing value is its own category
    linear = LogisticRegression(solver="newton-cholesky")
    linear.fit(encoder.fit_transform(train.rows), train.labels, train.weights)
    stack = fit_risk_model(train, config, seed)
    return np.stack([stack.predict_proba(rows), linear.predict_proba(encoder.transform(rows))])
