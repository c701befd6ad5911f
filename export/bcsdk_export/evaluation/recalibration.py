"""Refitting of a bundle's calibration, thresholds and review band on a site's own cases."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from msgspec.structs import replace

from bcsdk.bundle import Bundle, Manifest, OperatingPoint
from bcsdk.engines.base import RuntimeOptions
from bcsdk.errors import InputError
from bcsdk.runtime.model import create_local_model
from bcsdk.runtime.self_test import run_self_test
from bcsdk.runtime.self_test_cases import get_self_test_cases
from bcsdk.stages import Sinkhorn
from bcsdk.stages.graph import StageValues, select_stages
from bcsdk.types import Array
from bcsdk_export.bundling.patient_file import RECALIBRATION_KEY
from bcsdk_export.bundling.writer import create_in_memory_bundle, remove_fast_profile, save_bundle
from bcsdk_export.evaluation.analysis import assign_folds
from bcsdk_export.evaluation.inference import BundlePredictions, classify_values, recompute_output
from bcsdk_export.metrics.classification import CardMetrics, GroundTruth
from bcsdk_export.metrics.predictions import Prediction
from bcsdk_export.training.calibration import OperatingTargets, fit_logistic, fit_operating_points

# These strings are stored in model cards. A second recalibration finds the entries of the first by
# them, so they must not change.
_NOTE_PREFIX = "Recalibrated"
_OLD_METRICS_PREFIX = "before recalibration: "
_NEW_METRICS_NAME = "recalibrated, cross-fitted"

_THRESHOLD_MARGIN = 1e-6  # exceeds float32 rounding, which matters when a vote ties many scores


@dataclass(frozen=True)
class RecalibrationTargets:
    """The minimum sensitivity, and the maximum rate of unreviewed errors in each class."""

    sensitivity: float
    error_rate: float

    def __str__(self) -> str:
        return (
            f"a sensitivity of at least {self.sensitivity * 100:g}%, with at most "
            f"{self.error_rate * 100:g}% of the malignant cases and of the benign cases "
            "misclassified without review"
        )


def compute_conformal_threshold(scores: Array, patients: Array, rate: float) -> float:
    """Return a threshold below which, in expectation, at most `rate` of new scores fall.

    This is conformal risk control with the patient as the unit, assuming the worst-case loss of 1
    for the new patient. With one case per patient it is the split conformal quantile.
    """
    _, inverse, case_counts = np.unique(patients, return_inverse=True, return_counts=True)
    order = np.argsort(scores)
    losses = (1 / case_counts[inverse])[order].cumsum()
    index = losses[:-1].searchsorted(rate * (len(case_counts) + 1) - 1 + 1e-9, side="right")
    threshold = float(scores[order[index]])
    return max(threshold - _THRESHOLD_MARGIN, threshold / 2, 0.0)


class Recalibrator:
    """Fits a new calibration stage and operating points to predictions of the exact profile.

    The constructor raises InputError if there are too few patients for `targets`.
    """

    def __init__(
        self, predictions: BundlePredictions, truth: GroundTruth, targets: RecalibrationTargets
    ) -> None:
        self._predictions = predictions
        self._truth = truth
        self._targets = targets
        decision = predictions.decision
        # In a fusion with a risk record, the image model is recalibrated before the fusion. A
        # record alone then keeps its probability, and the image's is on the threshold's scale.
        self._raw_output = (
            decision.members[decision.biopsy] if decision.biopsy else decision.probabilities
        )
        self._has_output = ~np.isnan(predictions.values[self._raw_output][:, 0])
        self._validate_patient_counts()

    def cross_fit(self) -> Prediction:
        """Predict each case with a recalibration that was fitted on the other folds."""
        original = self._predictions
        folds = assign_folds(self._truth)
        probabilities, labels, review = map(
            np.copy, (original.probabilities, original.labels, original.review)
        )
        for fold in np.unique(folds):
            mask = folds == fold
            manifest, values = self._fit_manifest(self._has_output & ~mask)
            decision = manifest.decisions[original.rule]
            fold_labels, fold_review = classify_values(manifest, decision, values)
            probabilities[mask] = values[decision.probabilities][mask]
            labels[mask] = fold_labels[mask]
            review[mask] = (fold_review | original.is_outlier)[mask]
        return Prediction(probabilities, "whole", labels, review)

    def build_manifest(self, metrics: CardMetrics, note: str, record: dict[str, Any]) -> Manifest:
        """Fit on all cases, and add `metrics`, `note` and `record` to the model card."""
        manifest = self._fit_manifest(self._has_output)[0]
        card = manifest.card
        training = card.training | {RECALIBRATION_KEY: record}
        if "patients" in training:  # the held-out probabilities are on the old scale
            training["patients"] = training["patients"] | {"held_out": {}}
        old_metrics = {
            _OLD_METRICS_PREFIX + name.removeprefix(_OLD_METRICS_PREFIX): row
            for name, row in card.metrics.items()
        }
        old_notes = [text for text in card.notes if not text.startswith(_NOTE_PREFIX)]
        card = replace(
            card,
            metrics={_NEW_METRICS_NAME: metrics} | old_metrics,
            notes=(f"{_NOTE_PREFIX} {note}", *old_notes),
            training=training,
        )
        return replace(
            manifest, version=manifest.version.removesuffix("+site") + "+site", card=card
        )

    def _validate_patient_counts(self) -> None:
        truth = self._truth.take(self._has_output)
        targets = self._targets
        for name, mask, rate in (
            ("malignant", truth.is_malignant, min(targets.error_rate, 1 - targets.sensitivity)),
            ("benign", ~truth.is_malignant, targets.error_rate),
        ):
            count = len(np.unique(truth.patient_indices[mask]))
            if count < (min_count := max(math.ceil(1 / rate - 1 - 1e-9), 2)):
                min_rate = math.ceil(1000 / (count + 1)) / 1000
                alternative = f", or pass --error-rate {min_rate:g}"
                if name == "malignant":
                    alternative += f" and --sensitivity {1 - min_rate:g}"
                raise InputError(
                    f"too few patients: an error rate of {rate * 100:.3g}% needs {min_count} "
                    f"{name} patients, but the data has {count}; add more"
                    f"{alternative if count > 1 else ''}"
                )

    def _fit_manifest(self, mask: Array) -> tuple[Manifest, StageValues]:
        """Fit on the cases in `mask`. Return the new manifest, and its values for all cases."""
        original = self._predictions
        truth = self._truth.take(mask)
        decision = original.decision
        raw = self._raw_output
        calibrated = f"{raw} at site"
        while any(calibrated in stage.outputs for stage in original.manifest.stages):
            calibrated += "'"
        stages = []
        for stage in select_stages(original.manifest.stages, decision.value_names):
            if decision.biopsy and raw in stage.inputs:
                inputs = tuple(calibrated if name == raw else name for name in stage.inputs)
                stage = replace(stage, inputs=inputs)
                if isinstance(stage, Sinkhorn):
                    stage = replace(stage, image_prior=float(truth.is_malignant.mean()))
            stages.append(stage)
            if raw in stage.outputs:
                probabilities = original.values[raw][mask, None]
                stages.append(fit_logistic(probabilities, truth.labels, (raw,), calibrated))
        if decision.biopsy:
            provided = list(decision.members.values())
            decision = replace(decision, members=decision.members | {decision.biopsy: calibrated})
        else:
            provided = [raw]
            decision = replace(decision, probabilities=calibrated)
        values = original.values | {
            output: recompute_output(stages, output, original.values, provided)
            for output in {calibrated, decision.probabilities}
        }
        final, unfused = (
            truth.classify_cases(values[name][mask])[1]
            for name in (decision.probabilities, calibrated)
        )
        points = _fit_conformal_points(truth, final, np.maximum(final, unfused), self._targets)
        decisions = {original.rule: replace(decision, operating_points=points)}
        return replace(original.manifest, stages=(*stages,), decisions=decisions, fast=None), values


def _fit_conformal_points(
    truth: GroundTruth, malignancy: Array, decision_scores: Array, targets: RecalibrationTargets
) -> dict[str, OperatingPoint]:
    """Fit the thresholds to `decision_scores`, and the review band to `malignancy`."""
    positive = truth.is_malignant
    patients = truth.patient_indices
    if positive.all() or not positive.any():
        raise InputError("too few patients of one class have an image; add more")
    max_threshold = compute_conformal_threshold(
        decision_scores[positive], patients[positive], 1 - targets.sensitivity
    )
    rate = targets.error_rate
    low = compute_conformal_threshold(malignancy[positive], patients[positive], rate)
    high = 1 - compute_conformal_threshold(1 - malignancy[~positive], patients[~positive], rate)
    points = fit_operating_points(decision_scores, positive, OperatingTargets())
    thresholds = {name: point.threshold for name, point in points.items()}
    for name in ("standard", "screening"):  # a threshold that meets the target is not raised
        thresholds[name] = min(thresholds[name], max_threshold)
    return {name: OperatingPoint(t, (min(low, t), max(high, t))) for name, t in thresholds.items()}


def write_recalibrated_bundle(
    source: Bundle, manifest: Manifest, options: RuntimeOptions, output_path: str
) -> None:
    """Write `manifest` with the files of `source` that it still uses, and a new self-test.

    This device computes the new expected outputs, so it must first pass the original self-test.
    """
    original = source.manifest
    manifest = remove_fast_profile(manifest)
    if original.self_test:
        run_self_test(source, options)
    unused = {name for stage in original.stages for name in stage.files}
    unused -= {name for stage in manifest.stages for name in stage.files}
    files = {name: source.read_file(name) for name in original.files if name not in unused}
    (rule,) = manifest.decisions
    with create_in_memory_bundle(manifest, files) as bundle:
        results = create_local_model(bundle, options).predict_many(get_self_test_cases(bundle))
        cases = tuple(
            replace(case, expected={rule: tuple((result.probabilities or {}).values())})
            for case, result in zip(original.self_test, results, strict=True)
        )
    save_bundle(replace(manifest, self_test=cases), files, output_path)
