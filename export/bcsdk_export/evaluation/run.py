"""One run of a bundle on labeled cases, and its conversion to report data."""

import csv
import io
from collections.abc import Container, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from bcsdk.bundle import Manifest
from bcsdk.runtime.model import CLASSES_ASSUMED_WARNING, Model
from bcsdk.system.spreadsheets import escape_formula
from bcsdk.types import Array
from bcsdk_export.bundling.patient_file import RECALIBRATION_KEY, is_patient_list_missing
from bcsdk_export.data.labels import BINARY_CLASSES
from bcsdk_export.evaluation.dataset import COARSE_LABEL, EvaluationDataset
from bcsdk_export.evaluation.inference import BundlePredictions, collect_predictions
from bcsdk_export.evaluation.patients import PatientIdentities, identify_patients
from bcsdk_export.evaluation.subgroups import MAX_SUBGROUP_COUNT
from bcsdk_export.evaluation.text_report import MIN_RELIABLE_PATIENT_COUNT
from bcsdk_export.metrics.classification import GroundTruth
from bcsdk_export.metrics.predictions import EvaluationData, Prediction

_CSV_HEADER = ("id", "patient", "truth", "label", "probability", "correct", "review", "error")


@dataclass(frozen=True)
class EvaluationRun:
    """`predictions` and `patients` cover `rows`: the cases of `dataset` that did not fail."""

    dataset: EvaluationDataset
    rows: Array
    errors: dict[int, str]
    predictions: BundlePredictions
    patients: PatientIdentities
    is_binary: bool = False  # whether the classes are merged into benign and malignant

    @classmethod
    def from_model(
        cls, model: Model, dataset: EvaluationDataset, baseline: Model | None = None
    ) -> Self:
        """Run `model` on `dataset`.

        The classes are merged if some labels are coarse, or if `baseline` has different classes.
        """
        predictions, errors = collect_predictions(model, dataset.cases, dataset.slide_options)
        dataset.validate_both_classes(errors)
        rows = np.delete(np.arange(len(dataset.cases)), list(errors))
        patients = identify_patients(dataset, rows, model.manifest.inputs, model.options.threads)
        class_sets = {(m.classes, m.manifest.malignant) for m in (model, baseline or model)}
        is_binary = len(class_sets) > 1 or COARSE_LABEL in dataset.labels[rows]
        return cls(dataset, rows, errors, predictions.take(rows), patients, is_binary)

    @property
    def truth(self) -> GroundTruth:
        """The ground truth of `rows`."""
        if self.is_binary:
            labels = self.dataset.is_malignant[self.rows].astype(int)
            return GroundTruth(labels, BINARY_CLASSES, BINARY_CLASSES[1:], self.patients.groups)
        manifest = self.predictions.manifest
        labels = self.dataset.labels[self.rows]
        return GroundTruth(labels, manifest.classes, manifest.malignant, self.patients.groups)

    def take(self, mask: Array) -> Self:
        """Select cases by a mask over `rows`."""
        return replace(
            self,
            rows=self.rows[mask],
            predictions=self.predictions.take(mask),
            patients=self.patients.take(mask),
        )

    def map_classes(self, prediction: Prediction, manifest: Manifest | None = None) -> Prediction:
        """Convert a prediction of the bundle `manifest` (default: this one) to `truth.classes`."""
        if not self.is_binary:
            return prediction
        manifest = manifest or self.predictions.manifest
        malignant = np.isin(manifest.classes, manifest.malignant)
        return replace(
            prediction,
            probabilities=prediction.probabilities @ np.stack([~malignant, malignant], axis=1),
            labels=None if prediction.labels is None else malignant[prediction.labels].astype(int),
        )

    def to_evaluation_data(self, title: str) -> EvaluationData:
        """Collect the report data of the bundle, its members and its other rules."""
        dataset = self.dataset
        manifest = self.predictions.manifest
        rows = self.rows.tolist()
        models = {self.predictions.rule: self.map_classes(self.predictions.to_prediction("whole"))}
        for name, prediction in self.predictions.iter_components():
            models[make_unique_name(name, models)] = self.map_classes(prediction)
        subgroups = {
            column: [names[row] for row in rows] for column, names in dataset.subgroups.items()
        }
        is_trained = self.match_training_patients(manifest)
        if is_trained.any() and not is_trained.all():
            names = np.where(is_trained, "trained on", "new").tolist()
            subgroups["training overlap"] = names
        folds = [dataset.folds[row] for row in rows] if dataset.folds else []
        return EvaluationData(
            title,
            self.truth,
            models,
            notes=list(self._iter_notes()),
            warnings=[*self.iter_leakage_warnings(manifest, "The bundle"), *self._iter_warnings()],
            failures=[
                (dataset.cases.ids[row] or "", error) for row, error in sorted(self.errors.items())
            ],
            subgroups=subgroups,
            folds=np.array(folds) if 2 <= len(set(folds)) <= MAX_SUBGROUP_COUNT else None,
            per_patient=any(self.patients.ids),
            fitness_curve=manifest.card.training.get("search", {}).get("fitness_curve", ()),
            transport_plan=self.predictions.compute_transport_plan(),
            dropout={
                modality: {percentage: self.map_classes(p) for percentage, p in predictions.items()}
                for modality, predictions in self.predictions.simulate_dropout().items()
            },
        )

    def match_training_patients(self, manifest: Manifest) -> Array:
        """Return whether the bundle `manifest` was trained on the patient of each case."""
        hashes = _get_training_hashes(manifest)
        return self.patients.match_hashes(hashes) if hashes else np.zeros(len(self.rows), bool)

    def iter_leakage_warnings(self, manifest: Manifest, name: str) -> Iterator[str]:
        """Warn of cases on whose patients the bundle was trained, optimized or recalibrated."""
        if is_patient_list_missing(manifest):
            yield f"{name}'s patient file is missing, so these cases may include training patients."
        hashes = manifest.card.training.get("patients")
        if hashes and (count := self.patients.match_hashes(hashes).sum()):
            yield (
                f"{name} was optimized on the patients of {count:,} of these cases, so its fast "
                "profile and its outlier detection are measured in sample."
                if hashes.get("searched_only")
                else f"{name} was trained on the patients of {count:,} of these {len(self.rows):,} "
                "cases, matched by id or content. It will perform worse on new patients."
            )
        hashes = manifest.card.training.get(RECALIBRATION_KEY, {}).get("patients")
        if hashes and (count := self.patients.match_hashes(hashes).sum()):
            yield (
                f"{name} was recalibrated on the patients of at least {count:,} of these cases, so "
                "its threshold, review band and calibration are measured in sample."
            )

    def detect_reversed_labels(self) -> str | None:
        """Return a warning if benign cases score higher on average than malignant cases."""
        truth = self.truth
        positive = truth.is_malignant
        prediction = self.map_classes(self.predictions.to_prediction("whole"))
        malignancy = truth.classify_cases(prediction.probabilities)[1]
        if malignancy[positive].mean() >= malignancy[~positive].mean():
            return None
        text = str(self.dataset.label_texts[self.rows[positive.argmax()]])
        hint = f" The label {text!r} was read as malignant: are the labels reversed?"
        return f"Benign cases score higher than malignant cases.{hint if text[0].isdigit() else ''}"

    def to_csv(self, prediction: Prediction) -> bytes:
        """Encode one row for each case of `dataset`, including failed and excluded cases."""
        truth = self.truth
        dataset = self.dataset
        assert prediction.labels is not None and prediction.review is not None
        malignancy = truth.classify_cases(prediction.probabilities)[1]
        columns = self.rows, prediction.labels, malignancy, prediction.labels == truth.labels
        results = {
            row: [truth.classes[label], f"{score:.6f}", *(str(f).lower() for f in flags), ""]
            for row, label, score, *flags in zip(
                *(column.tolist() for column in (*columns, prediction.review)), strict=True
            )
        }
        buffer = io.StringIO()
        writer = csv.writer(buffer)
        writer.writerow(_CSV_HEADER)
        for row, case_id in enumerate(dataset.cases.ids):
            result = results.get(row) or ["", "", "", "", self.errors.get(row, "left out")]
            cells = [case_id or "", dataset.patients[row], dataset.label_texts[row], *result]
            writer.writerow(map(escape_formula, cells))
        return buffer.getvalue().encode(errors="backslashreplace")

    def _iter_warnings(self) -> Iterator[str]:
        if self.predictions.manifest.card.classes_assumed:
            yield f"Here class_1 counts as malignant: {CLASSES_ASSUMED_WARNING}."
        truth = self.truth
        for name, mask in (("malignant", truth.is_malignant), ("benign", ~truth.is_malignant)):
            if (count := len(np.unique(truth.patient_indices[mask]))) < MIN_RELIABLE_PATIENT_COUNT:
                yield f"With so few {name} patients ({count}), the intervals are too narrow."
        if warning := self.detect_reversed_labels():
            yield warning

    def _iter_notes(self) -> Iterator[str]:
        if not _get_training_hashes(self.predictions.manifest):
            yield "The bundle lists no training patients, so it may have been trained on these."
        if missing_count := self.patients.ids.count(""):
            yield (
                f"{missing_count:,} cases have no patient id, and each counts as one patient. If "
                "some share a patient, the intervals are too narrow: add a column named patient."
            )
        if self.is_binary and len(self.predictions.manifest.classes) > 2:
            yield "The bundle's classes are merged into benign and malignant."
        if self.dataset.has_slides:
            yield "Each whole slide is one case, so members and other rules have no metrics."
        elif not self.predictions.values:
            yield "The fast profile may skip members. For their metrics, pass --profile exact."


def make_unique_name(name: str, existing_names: Container[str]) -> str:
    """Append apostrophes to `name` until it is not in `existing_names`."""
    while name in existing_names:
        name += "'"
    return name


def _get_training_hashes(manifest: Manifest) -> dict[str, Any]:
    """Return {} if the card lists no patients, or only those that `bcsdk optimize` searched on."""
    hashes = manifest.card.training.get("patients", {})
    return {} if hashes.get("searched_only") else hashes
