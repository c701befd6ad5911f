"""Computation of every metric, curve and test in an evaluation report."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import numpy as np

from bcsdk.types import Array
from bcsdk_export.data.labels import BINARY_CLASSES
from bcsdk_export.metrics.classification import BootstrapSamples, GroundTruth, MetricEstimate
from bcsdk_export.metrics.curves import Curve, compute_curves
from bcsdk_export.metrics.predictions import EvaluationData, Prediction
from bcsdk_export.metrics.significance import run_delong_test, run_fold_tests, run_mcnemar_test

_FOLD_METRIC_NAMES = ("accuracy", "auc", "sensitivity", "specificity")
_MAX_FOLD_COUNT = 10

type _MetricSamples = Mapping[str, BootstrapSamples]


@dataclass(frozen=True)
class MetricSummary:
    """The metrics of one model on a set of cases."""

    case_count: int
    patient_count: int
    malignant_count: int
    metrics: dict[str, MetricEstimate]


@dataclass(frozen=True)
class PairedComparison:
    """The primary model against a baseline, on the cases that both predicted."""

    difference: MetricSummary  # primary minus baseline
    agreement: float  # the fraction of cases with equal labels
    p_values: dict[str, float]


@dataclass(frozen=True)
class EvaluationReport:
    """The results of an evaluation. The names of all fields but `data` are JSON keys."""

    data: EvaluationData
    models: dict[str, MetricSummary]  # the first is the primary model
    per_patient: MetricSummary | None
    classes: dict[str, MetricSummary]  # one versus rest
    macro: dict[str, MetricEstimate]
    confusion: list[list[float]]  # one row per true class
    subgroups: dict[str, dict[str, MetricSummary]]
    comparisons: dict[str, PairedComparison]
    folds: dict[str, dict[str, list[float]]]  # model -> metric -> its value in each fold
    dropout: dict[str, dict[int, MetricSummary]]
    curves: dict[str, Curve]

    @property
    def primary(self) -> MetricSummary:
        """The metrics of the primary model."""
        return next(iter(self.models.values()))

    def to_json(self) -> str:
        """Encode the report, with the primary model's metrics at the top level. NaN is null."""
        data = self.data
        record = {
            "title": data.title,
            "about": data.metadata,
            **_to_json_value(self.primary),
            "failed": len(data.failures),
            "failures": [{"id": case_id, "error": str(error)} for case_id, error in data.failures],
            "warnings": data.warnings,
            "notes": data.notes,
            "resamples": data.truth.resample_count,
            **{name: _to_json_value(value) for name, value in vars(self).items() if name != "data"},
            "transport_plan": None if data.transport_plan is None else data.transport_plan.tolist(),
            "fitness_curve": list(map(float, data.fitness_curve)),
            "tables": [table._asdict() for table in data.tables],
        }
        record["macro"] = _flatten_metrics(self.macro)
        for name, model in record["models"].items():
            model["role"] = data.predictions[name].role
        return msgspec.json.encode(record).decode()


def _to_json_value(value: Any) -> Any:
    if isinstance(value, MetricSummary):
        return {
            "cases": value.case_count,
            "patients": value.patient_count,
            "malignant": value.malignant_count,
            **_flatten_metrics(value.metrics),
        }
    if isinstance(value, PairedComparison):
        value = vars(value)
    return {k: _to_json_value(v) for k, v in value.items()} if isinstance(value, dict) else value


def _flatten_metrics(metrics: Mapping[str, MetricEstimate]) -> dict[str, Any]:
    intervals = {name: (m.low, m.high) if m.low < m.high else None for name, m in metrics.items()}
    return {name: metric.estimate for name, metric in metrics.items()} | {"intervals": intervals}


class _PredictionScorer:
    """Computes and caches the metrics of one model on subsets of the cases that it predicted."""

    def __init__(self, truth: GroundTruth, prediction: Prediction) -> None:
        self.truth = truth
        self.review = prediction.review
        labels, self.malignancy = truth.classify_cases(prediction.probabilities)
        self.labels = labels if prediction.labels is None else prediction.labels
        self.has_prediction: Array = ~np.isnan(self.malignancy)
        self._cache: dict[tuple[bool, bytes], _MetricSamples] = {}

    def compute_metrics(self, mask: Array, resampled: bool = True) -> _MetricSamples:
        mask = mask & self.has_prediction
        if (key := (resampled, mask.tobytes())) not in self._cache:
            truth = replace(self.truth.take(mask), resampled=resampled)
            review = None if self.review is None else self.review[mask]
            self._cache[key] = truth.compute_metrics(
                self.labels[mask], self.malignancy[mask], review
            )
        return self._cache[key]

    def summarize_cases(self, mask: Array | None = None) -> MetricSummary:
        mask = self.has_prediction if mask is None else mask & self.has_prediction
        return _create_summary(self.truth.take(mask), self.compute_metrics(mask))

    def compute_fold_metrics(self, folds: Array, mask: Array) -> dict[str, list[float]]:
        fold_masks = [mask & self.has_prediction & (folds == fold) for fold in np.unique(folds)]
        return {
            name: [
                self.compute_metrics(rows, resampled=False)[name].estimate if rows.any() else np.nan
                for rows in fold_masks
            ]
            for name in _FOLD_METRIC_NAMES
        }


def compute_report(data: EvaluationData) -> EvaluationReport:
    """Compute the report. A model without a prediction for any case is omitted."""
    truth = data.truth
    scorers = {name: _PredictionScorer(truth, p) for name, p in data.predictions.items()}
    scorers = {name: scorer for name, scorer in scorers.items() if scorer.has_prediction.any()}
    primary_name, primary = next(iter(scorers.items()))
    baselines = [name for name in scorers if data.predictions[name].role == "baseline"]
    folds = assign_folds(truth) if data.folds is None else data.folds
    probabilities = data.predictions[primary_name].probabilities
    class_metrics = {
        index: truth.compute_binary_metrics(
            truth.labels == index, primary.labels == index, probabilities[:, index]
        )
        for index in np.unique(truth.labels).tolist()
    }
    class_count = len(truth.classes)
    cells = truth.labels * class_count + primary.labels
    confusion = np.bincount(cells, truth.case_weights, class_count**2).astype(float)
    return EvaluationReport(
        data,
        models={name: scorer.summarize_cases() for name, scorer in scorers.items()},
        per_patient=_summarize_patients(primary) if data.per_patient else None,
        classes={
            truth.classes[index]: _create_summary(truth.take(truth.labels == index), samples)
            for index, samples in class_metrics.items()
        },
        macro=_compute_macro_average(list(class_metrics.values())),
        confusion=confusion.reshape(class_count, class_count).tolist(),
        subgroups={
            column: _summarize_subgroups(primary, names) for column, names in data.subgroups.items()
        },
        comparisons={name: _compare_scorers(primary, scorers[name], folds) for name in baselines},
        folds={
            name: scorers[name].compute_fold_metrics(folds, primary.has_prediction)
            for name in (primary_name, *baselines)
        },
        dropout={
            modality: {
                percentage: _PredictionScorer(truth, prediction).summarize_cases()
                for percentage, prediction in predictions.items()
            }
            for modality, predictions in data.dropout.items()
        },
        curves=compute_curves(truth, primary.malignancy),
    )


def compare_predictions(
    truth: GroundTruth, primary: Prediction, baseline: Prediction, folds: Array
) -> PairedComparison:
    """Compare `primary`, which must cover every case, with `baseline`."""
    return _compare_scorers(
        _PredictionScorer(truth, primary), _PredictionScorer(truth, baseline), folds
    )


def assign_folds(truth: GroundTruth) -> Array:
    """Assign the patients to 2 to 10 folds, stratified by malignancy. Return each case's fold."""
    is_positive = np.bincount(truth.patient_indices, truth.is_malignant) > 0
    fold_count = np.clip(min(is_positive.sum(), (~is_positive).sum()), 2, _MAX_FOLD_COUNT)
    order = np.lexsort([np.random.default_rng(0).random(len(is_positive)), is_positive])
    return np.asarray((np.argsort(order) % fold_count)[truth.patient_indices])


def _create_summary(truth: GroundTruth, samples: _MetricSamples) -> MetricSummary:
    return MetricSummary(
        case_count=len(truth.labels),
        patient_count=int(truth.patient_indices.max()) + 1,
        malignant_count=int(truth.is_malignant.sum()),
        metrics={name: values.to_metric_estimate() for name, values in samples.items()},
    )


def _compute_macro_average(classes: Sequence[_MetricSamples]) -> dict[str, MetricEstimate]:
    values = {name: np.array([samples[name].values for samples in classes]) for name in classes[0]}
    # A class that is never predicted has no precision. It counts as 0, as in scikit-learn.
    values["precision"] = np.nan_to_num(values["precision"])
    return {
        name: BootstrapSamples(v.mean(axis=0)).to_metric_estimate() for name, v in values.items()
    }


def _summarize_patients(scorer: _PredictionScorer) -> MetricSummary | None:
    """Compute per-patient metrics, or return None if every patient has one case.

    A patient is malignant if any of their cases is, and predicted malignant if at least half are.
    """
    truth = scorer.truth
    case_counts = np.bincount(truth.patient_indices)
    if case_counts.max() == 1:
        return None
    positive_fraction, predicted_fraction, malignancy = (
        np.bincount(truth.patient_indices, values) / case_counts
        for values in (
            truth.is_malignant,
            truth.is_malignant_label(scorer.labels),
            scorer.malignancy,
        )
    )
    patients = GroundTruth((positive_fraction > 0).astype(int), BINARY_CLASSES, BINARY_CLASSES[1:])
    labels = (predicted_fraction >= 0.5).astype(int)
    return _create_summary(patients, patients.compute_metrics(labels, malignancy))


def _summarize_subgroups(
    scorer: _PredictionScorer, names: Sequence[str]
) -> dict[str, MetricSummary]:
    indices = {name: index for index, name in enumerate(sorted(set(names), key=_get_sort_key))}
    case_indices = np.array([indices[name] for name in names])
    return {name: scorer.summarize_cases(case_indices == index) for name, index in indices.items()}


def _get_sort_key(name: str) -> tuple[float, str]:
    """Sort the names that begin with a number first, by that number."""
    try:
        return float(np.nan_to_num(float(name.partition(" ")[0]), nan=np.inf)), name
    except ValueError:
        return np.inf, name


def _compare_scorers(
    primary: _PredictionScorer, baseline: _PredictionScorer, folds: Array
) -> PairedComparison:
    mask = baseline.has_prediction
    truth = primary.truth.take(mask)
    labels = primary.labels[mask], baseline.labels[mask]
    p_values = {
        "delong": run_delong_test(truth, primary.malignancy[mask], baseline.malignancy[mask]),
        "mcnemar": run_mcnemar_test(truth, *labels),
    }
    fold_metrics = [scorer.compute_fold_metrics(folds, mask) for scorer in (primary, baseline)]
    for name in ("accuracy", "auc"):
        results = run_fold_tests(*(np.array(metrics[name]) for metrics in fold_metrics))
        p_values |= zip((f"wilcoxon_{name}", f"t_{name}"), results, strict=True)
    first, second = (scorer.compute_metrics(mask) for scorer in (primary, baseline))
    differences = {name: first[name] - second[name] for name in first if name in second}
    agreement = float(np.average(np.equal(*labels), weights=truth.case_weights))
    return PairedComparison(_create_summary(truth, differences), agreement, p_values)
