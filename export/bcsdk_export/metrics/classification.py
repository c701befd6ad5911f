"""Classification metrics, with 95% confidence intervals from a bootstrap over patients.

Model cards and `bcsdk evaluate` both compute their metrics here.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from bcsdk.bundle import Decision, OperatingPoint
from bcsdk.runtime.decision import DecisionPolicy
from bcsdk.types import Array
from bcsdk_kernels import Bootstrap, bootstrap, resample_sums

STANDARD_THRESHOLD = 0.5
CALIBRATION_BIN_COUNT = 10

type CardMetrics = dict[str, tuple[float | None, ...]]  # metric name -> (estimate, low, high)

_CARD_METRIC_NAMES = ("accuracy", "auc", "sensitivity", "specificity", "brier")
_TAIL_PROBABILITY = 0.025
# Masks over the four cells `first + 2 * second` of a table of two boolean variables.
_FIRST_IS_TRUE, _SECOND_IS_TRUE = np.array([[0, 1, 0, 1], [0, 0, 1, 1]], bool)
_ALL_CELLS = np.ones(4, bool)
# Large data sets get fewer resamples: their intervals, and the Monte Carlo error of the interval
# bounds, both shrink with the case count.
_MIN_RESAMPLE_COUNT = 250
_MAX_RESAMPLE_COUNT = 1000
_TARGET_DRAW_COUNT = 25_000_000  # cases x resamples


class MetricEstimate(NamedTuple):
    """A point estimate and its 95% interval. All three are NaN if the metric is undefined."""

    estimate: float
    low: float
    high: float


@dataclass(frozen=True)
class BootstrapSamples:
    """The values of a metric: first on the original cases, then on each resample."""

    values: Array
    patient_count: int = 0  # for a proportion of exactly 0 or 1, the patients in its denominator

    def __sub__(self, other: BootstrapSamples) -> BootstrapSamples:
        return BootstrapSamples(self.values - other.values)

    @property
    def estimate(self) -> float:
        """The value on the original cases."""
        return float(self.values[0])

    def to_metric_estimate(self) -> MetricEstimate:
        """Return the estimate with its percentile interval."""
        estimate = self.estimate
        if np.isnan(estimate):
            return MetricEstimate(np.nan, np.nan, np.nan)
        if self.patient_count:  # all resamples are equal, so use the exact binomial bound
            bound = _TAIL_PROBABILITY ** (1 / self.patient_count)
            low, high = (bound, 1.0) if estimate else (0.0, 1 - bound)
        else:
            low, high = compute_interval(self.values).tolist()
        return MetricEstimate(estimate, min(low, estimate), max(high, estimate))


@dataclass(frozen=True)
class ContingencyTable:
    """The total case weight in each cell, for the original cases and for each resample."""

    sums: Array  # (1 + resamples, cells)
    case_cells: Array  # the cell index of each case
    patient_indices: Array

    def sum_cells(self, mask: Array) -> Array:
        """Return the weight of the cells in `mask`, for each row of `sums`."""
        return np.asarray(self.sums[:, mask].sum(axis=1))

    def compute_proportion(self, event: Array, condition: Array) -> BootstrapSamples:
        """Estimate P(event | condition). Both arguments are masks over the cells."""
        values = _divide_or_nan(self.sum_cells(event & condition), self.sum_cells(condition))
        if values[0] not in (0, 1):
            return BootstrapSamples(values)
        patients = np.unique(self.patient_indices[condition[self.case_cells]])
        return BootstrapSamples(values, len(patients))


@dataclass(frozen=True)
class GroundTruth:
    """The true labels of some cases, against which predictions are measured."""

    labels: Array  # indices into `classes`
    classes: Sequence[str]
    malignant: Sequence[str]
    groups: Array | None = None  # the patient of each case; None if every case is its own patient
    weights: Array | None = None
    resampled: bool = True  # False computes point estimates only

    @property
    def is_malignant(self) -> Array:
        """Whether each case is truly malignant."""
        return self.is_malignant_label(self.labels)

    @cached_property
    def patient_indices(self) -> Array:
        """The patient of each case, numbered consecutively from 0."""
        if self.groups is None:
            return np.arange(len(self.labels))
        return np.unique(self.groups, return_inverse=True)[1]

    @property
    def case_weights(self) -> Array:
        """`weights`, or 1 for each case."""
        return np.ones(len(self.labels)) if self.weights is None else self.weights

    @property
    def resample_count(self) -> int:
        """The number of bootstrap resamples."""
        count = max(_TARGET_DRAW_COUNT // len(self.labels), _MIN_RESAMPLE_COUNT)
        return min(count, _MAX_RESAMPLE_COUNT) if self.resampled else 0

    def is_malignant_label(self, labels: Array) -> Array:
        """Return whether each class index in `labels` is a malignant class."""
        return np.asarray(np.isin(self.classes, self.malignant)[labels])

    def take(self, rows: Array) -> Self:
        """Select cases by index or by mask."""
        return replace(
            self,
            labels=self.labels[rows],
            groups=None if self.groups is None else self.groups[rows],
            weights=None if self.weights is None else self.weights[rows],
        )

    def classify_cases(self, probabilities: Array) -> tuple[Array, Array]:
        """Return the labels at STANDARD_THRESHOLD and the probabilities of malignancy.

        `probabilities` has shape (cases, classes). The decision code is the runtime's.
        """
        point = OperatingPoint(STANDARD_THRESHOLD, (STANDARD_THRESHOLD, STANDARD_THRESHOLD))
        decision = Decision(probabilities="", operating_points={"": point})
        policy = DecisionPolicy(decision, self.classes, self.malignant)
        labels, malignancy, *_ = policy.classify_values({decision.probabilities: probabilities})
        return labels, malignancy

    def compute_card_metrics(self, probabilities: Array) -> CardMetrics:
        """Compute the metrics that a model card lists."""
        return to_card_metrics(self.compute_metrics(*self.classify_cases(probabilities)))

    def compute_card_difference(self, probabilities: Array, baseline: Array) -> CardMetrics:
        """Compute the card metrics of `probabilities` minus those of `baseline`, as pairs."""
        first = self.compute_metrics(*self.classify_cases(probabilities))
        second = self.compute_metrics(*self.classify_cases(baseline))
        return to_card_metrics({name: first[name] - second[name] for name in first})

    def compute_metrics(
        self, labels: Array, malignancy: Array, review: Array | None = None
    ) -> dict[str, BootstrapSamples]:
        """Compute all metrics. Accuracy is multiclass; the others are malignant versus benign."""
        predicted = self.is_malignant_label(labels)
        metrics = self.compute_binary_metrics(self.is_malignant, predicted, malignancy)
        if len(self.classes) > 2 or review is not None:
            cells = (labels == self.labels) + 2 * (0 if review is None else review)
            table = self.build_contingency_table(cells, 4)
            correct, reviewed = _FIRST_IS_TRUE, _SECOND_IS_TRUE
            metrics["accuracy"] = table.compute_proportion(correct, _ALL_CELLS)
            if review is not None:
                metrics["review_share"] = table.compute_proportion(reviewed, _ALL_CELLS)
                metrics["accuracy_unreviewed"] = table.compute_proportion(correct, ~reviewed)
        return metrics

    def compute_binary_metrics(
        self, is_positive: Array, is_predicted: Array, scores: Array
    ) -> dict[str, BootstrapSamples]:
        """Compute the metrics of a binary problem from true and predicted positives and scores."""
        table = self.build_contingency_table(is_positive + 2 * is_predicted, 4)
        positive, predicted = _FIRST_IS_TRUE, _SECOND_IS_TRUE
        tn, fn, fp, tp = table.sums.T
        mcc_denominator = np.sqrt((tp + fp) * (tp + fn) * (tn + fp) * (tn + fn))
        sweep = self.sweep_thresholds(is_positive, scores, [])
        bins = assign_calibration_bins(scores)
        residuals = self._resample_cell_sums(bins, scores - is_positive, CALIBRATION_BIN_COUNT)
        return {
            "accuracy": table.compute_proportion(positive == predicted, _ALL_CELLS),
            "sensitivity": table.compute_proportion(predicted, positive),
            "specificity": table.compute_proportion(~predicted, ~positive),
            "precision": table.compute_proportion(positive, predicted),
            "npv": table.compute_proportion(~positive, ~predicted),
            "f1": BootstrapSamples(_divide_or_nan(2 * tp, 2 * tp + fp + fn)),
            "mcc": BootstrapSamples(_divide_or_nan(tp * tn - fp * fn, mcc_denominator)),
            "auc": BootstrapSamples(sweep.auc),
            "pr_auc": BootstrapSamples(np.where(np.isnan(sweep.auc), np.nan, sweep.pr_auc)),
            "brier": BootstrapSamples(sweep.brier),
            "calibration_error": BootstrapSamples(
                _divide_or_nan(np.abs(residuals).sum(axis=1), table.sum_cells(_ALL_CELLS))
            ),
        }

    def build_contingency_table(self, case_cells: Array, cell_count: int) -> ContingencyTable:
        """Sum the case weights in each cell, given the cell index of each case."""
        sums = self._resample_cell_sums(case_cells, 1.0, cell_count)
        return ContingencyTable(sums, case_cells, self.patient_indices)

    def sweep_thresholds(
        self, is_positive: Array, scores: Array, thresholds: ArrayLike
    ) -> Bootstrap:
        """Bootstrap the ranking metrics, and the rates at each of `thresholds`."""
        return bootstrap(
            is_positive,
            scores.clip(0, 1),  # an engine's rounding can leave [0, 1]
            weights=self.weights,
            thresholds=np.minimum(thresholds, np.nextafter(1, 0)),
            **self._bootstrap_options,
        )

    def _resample_cell_sums(self, cells: Array, values: Array | float, cell_count: int) -> Array:
        weighted_values = values * self.case_weights
        return resample_sums(cells, weighted_values, cell_count, **self._bootstrap_options)

    @property
    def _bootstrap_options(self) -> dict[str, Any]:
        """Equal for all metrics of these cases, so that row i is always the same resample."""
        resamples = self.resample_count
        return {"groups": self.groups, "resamples": resamples, "original": True, "threads": 1}


def compute_interval(samples: Array) -> Array:
    """Return the bounds of the 95% percentile interval along the first axis, ignoring NaN."""
    return np.nanquantile(samples, [_TAIL_PROBABILITY, 1 - _TAIL_PROBABILITY], axis=0)


def assign_calibration_bins(scores: Array) -> Array:
    """Return the bin index of each score. Bins have equal width and include their upper edge."""
    return np.searchsorted(np.linspace(0, 1, CALIBRATION_BIN_COUNT + 1)[1:-1], scores)


def to_card_metrics(samples: dict[str, BootstrapSamples]) -> CardMetrics:
    """Select and round the metrics of a model card. An undefined metric becomes `(None,)`."""
    metrics = {name: samples[name].to_metric_estimate() for name in _CARD_METRIC_NAMES}
    return {
        name: (None,) if np.isnan(metric.estimate) else tuple(round(value, 4) for value in metric)
        for name, metric in metrics.items()
    }


def _divide_or_nan(numerator: Array, denominator: Array) -> Array:
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.where(denominator > 0, numerator / denominator, np.nan)
