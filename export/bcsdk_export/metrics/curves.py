"""ROC, precision-recall, calibration and decision curves, with pointwise 95% intervals."""

from dataclasses import dataclass

import numpy as np

from bcsdk.types import Array
from bcsdk_export.metrics.classification import (
    CALIBRATION_BIN_COUNT,
    GroundTruth,
    assign_calibration_bins,
    compute_interval,
)

_GRID = np.linspace(0, 1, 201)
_RISK_THRESHOLDS = np.arange(1, 100) / 100


@dataclass(frozen=True)
class Curve:
    """The points of a curve, and the bounds of the interval of `y` at each."""

    x: list[float]
    y: list[float]
    low: list[float]
    high: list[float]


def compute_curves(truth: GroundTruth, malignancy: Array) -> dict[str, Curve]:
    """Compute the four curves. `truth` must contain both benign and malignant cases."""
    positive = truth.is_malignant
    quantiles = [
        np.quantile(malignancy[mask], _GRID, method="lower") for mask in (positive, ~positive)
    ]
    thresholds = np.unique(np.clip(quantiles, 0, 1))[::-1]
    sweep = truth.sweep_thresholds(positive, malignancy, np.append(_RISK_THRESHOLDS, thresholds))
    is_valid = ~np.isnan(sweep.auc)  # a resample may lack one of the classes
    tpr = sweep.sensitivity[is_valid, len(_RISK_THRESHOLDS) :]
    fpr = 1 - sweep.specificity[is_valid, len(_RISK_THRESHOLDS) :]
    roc = [np.interp(_GRID, [0, *x], [0, *y]) for x, y in zip(fpr, tpr, strict=True)]

    negatives, positives = truth.build_contingency_table(positive, 2).sums[is_valid].T[..., None]
    true_positives = tpr * positives
    precision = true_positives / np.maximum(true_positives + fpr * negatives, np.finfo(float).tiny)
    # Each recall takes the precision of the first threshold that reaches it, as average precision
    # does.
    indices = np.array([recall[:-1].searchsorted(_GRID.clip(1e-9) - 1e-12) for recall in tpr])
    return {
        "roc": _create_curve(_GRID, np.array(roc)),
        "precision_recall": _create_curve(_GRID, np.take_along_axis(precision, indices, 1)),
        "calibration": _compute_calibration_curve(truth, malignancy),
        "net_benefit": _create_curve(
            _RISK_THRESHOLDS, sweep.net_benefit[:, : len(_RISK_THRESHOLDS)]
        ),
    }


def _create_curve(x: Array, y_samples: Array) -> Curve:
    return Curve(*np.array([x, y_samples[0], *compute_interval(y_samples)]).tolist())


def _compute_calibration_curve(truth: GroundTruth, malignancy: Array) -> Curve:
    """Compute the malignant fraction against the mean probability, for each non-empty bin."""
    bins = assign_calibration_bins(malignancy)
    cells = np.arange(2 * CALIBRATION_BIN_COUNT)
    table = truth.build_contingency_table(2 * bins + truth.is_malignant, len(cells))
    points = [
        (
            np.average(malignancy[bins == index], weights=truth.case_weights[bins == index]),
            *table.compute_proportion(cells % 2 == 1, cells // 2 == index).to_metric_estimate(),
        )
        for index in np.unique(bins[truth.case_weights > 0])
    ]
    return Curve(*np.array(points).T.tolist())
