"""Use an imported model's training data for checks and metadata. The data is not stored."""

import dataclasses

import numpy as np
from msgspec.structs import replace
from sklearn.metrics import roc_auc_score

from bcsdk.errors import InputError
from bcsdk.inputs.batch import CaseBatch
from bcsdk.inputs.image_validation import MIN_SIDE
from bcsdk.runtime.pipeline import ExactRunner, Pipeline
from bcsdk.stages import PillowResize, Resize
from bcsdk.types import Array
from bcsdk_export.bundling.builder import BundleBuilder, TrainingResult
from bcsdk_export.bundling.size_check import add_size_check, compute_side_range
from bcsdk_export.data.cohort import UNLABELED, load_cohort
from bcsdk_export.data.labels import MALIGNANT_CLASSES, sample_stratified_rows
from bcsdk_export.data.patient_hashes import hash_table_patients
from bcsdk_export.data.splits import DataSplit
from bcsdk_export.data.tables import compute_digest, read_labeled_table
from bcsdk_export.importers.boosters import ImportedBooster
from bcsdk_export.importers.classes import validate_class_order
from bcsdk_export.importers.columns import create_table_input
from bcsdk_export.importers.spec import SpecError

_MAX_CHECKED_IMAGES = 32
_MAX_CHECKED_ROWS = 2000
_MIN_PATIENT_COUNT = 3
# Without training data, the longer side in pixels that is plausible for each framing.
_MAX_CROP_SIDE = 1000
_MAX_WHOLE_SIDE = 8000


def apply_training_data(result: TrainingResult, data_path: str) -> TrainingResult:
    """Add patient hashes, column ranges and real parity cases, and validate the class order."""
    builder = result.builder
    image_set = None
    if builder.inputs.image:
        cohort = load_cohort([data_path], builder.build_manifest(result.card))
        image_set = cohort.image_set
        if len(set(image_set.groups)) < _MIN_PATIENT_COUNT:
            raise InputError(
                f"{data_path} must contain images of at least {_MIN_PATIENT_COUNT} patients"
            )
        all_rows = np.arange(len(image_set.images))
        patient_hashes = image_set.hash_patients(DataSplit(all_rows, all_rows[:0], []))
        rows = sample_stratified_rows(image_set.truth.labels, _MAX_CHECKED_IMAGES)
        cases = cohort.get_cases(rows, 0)
        is_labeled = image_set.truth.labels[rows] != UNLABELED
        is_malignant = image_set.truth.is_malignant[rows]
    else:
        data = read_labeled_table(data_path, builder.inputs, allow_unlabeled=True)
        table = builder.inputs.table
        values = data.cases.table
        assert table is not None and values is not None
        _validate_missing_values(builder, values, data_path)
        table = create_table_input(table.columns, table.allow_missing, values)
        builder.inputs = replace(builder.inputs, table=table)
        patient_hashes = hash_table_patients(values, data.patients, compute_digest(values))
        rows = sample_stratified_rows(labels := np.array(data.labels), _MAX_CHECKED_ROWS)
        cases = data.cases.select_cases(rows.tolist())
        is_labeled = labels[rows] != ""
        is_malignant = np.isin(labels[rows], MALIGNANT_CLASSES)
    notes = _evaluate_members(
        result, cases.select_cases(np.flatnonzero(is_labeled).tolist()), is_malignant[is_labeled]
    )
    card = replace(
        result.card,
        notes=(*result.card.notes, *notes),
        training=result.card.training | ({"patients": patient_hashes} if patient_hashes else {}),
    )
    return dataclasses.replace(result, card=card, parity_cases=cases, images=image_set)


def add_mammogram_size_check(result: TrainingResult) -> None:
    """Flag mammograms by the training images' sizes, or else by those that the framing allows."""
    builder = result.builder
    spec = builder.inputs.image
    if spec is None or spec.subject != "mammogram":
        return
    if result.images:
        side_range = compute_side_range(result.images.sizes)
        builder.inputs = replace(builder.inputs, image=replace(spec, side_range=side_range))
    else:
        input_side = max(
            max(stage.height, stage.width)
            for stage in builder.stages
            if isinstance(stage, Resize | PillowResize)
        )
        is_crop = spec.framing == "crop"
        max_side = max(_MAX_CROP_SIDE if is_crop else _MAX_WHOLE_SIDE, input_side)
        side_range = MIN_SIDE if is_crop else input_side, max_side
    flags = add_size_check(builder, *side_range)
    for rule, decision in builder.decisions.items():
        builder.decisions[rule] = replace(decision, flags=decision.flags | flags)


def _validate_missing_values(builder: BundleBuilder, values: Array, data_path: str) -> None:
    """Raise SpecError if a member was trained with missing values, but `values` has none."""
    if not np.isnan(values).any() and any(
        isinstance(member, ImportedBooster) and member.may_have_sentinel
        for member in builder.members.values()
    ):
        raise SpecError(
            "table.missing",
            f"is missing: the model was trained with missing values, and {data_path} has no empty "
            "cell",
        )


def _evaluate_members(result: TrainingResult, cases: CaseBatch, is_malignant: Array) -> list[str]:
    """Return a note with each member's AUC. A low AUC on training data indicates a wrong spec."""
    if len(set(is_malignant.tolist())) < 2:
        return []
    runner = ExactRunner(result.builder.build_manifest(result.card), result.builder.build_reference)
    predictions = Pipeline(runner).predict_batch(cases)
    if predictions.errors:
        raise InputError(f"the model fails on training data: {min(predictions.errors.values())}")
    notes = []
    for name, probabilities in zip(
        predictions.metadata.members, predictions.member_probabilities.T, strict=True
    ):
        is_valid = np.isfinite(probabilities)
        if len(set(is_malignant[is_valid].tolist())) == 2:
            auc = roc_auc_score(is_malignant[is_valid], probabilities[is_valid])
            validate_class_order(auc, f"the training data of {name}")
            notes.append(
                f"On {is_valid.sum()} of its training cases, {name} has an AUC of {auc:.3f}. This "
                "checks the spec, and does not estimate performance on new cases."
            )
    return notes
