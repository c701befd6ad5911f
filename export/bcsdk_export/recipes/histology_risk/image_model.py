"""The image model of the fusion with its held-out predictions, newly trained or from a bundle."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from msgspec.structs import replace

from bcsdk.bundle.archive import Bundle
from bcsdk.bundle.manifest import Manifest
from bcsdk.engines.base import RuntimeOptions
from bcsdk.errors import InputError, UsageError
from bcsdk.images import read_image
from bcsdk.runtime.model import create_local_model
from bcsdk.stages import FileStage
from bcsdk.stages.graph import select_stages
from bcsdk.types import Array
from bcsdk_export.bundling.builder import BundleBuilder, TrainingResult
from bcsdk_export.bundling.patient_file import read_manifest_with_patients
from bcsdk_export.common.threads import get_thread_limit
from bcsdk_export.converters.members import PrecompiledMember
from bcsdk_export.data.images import ImageSet, load_images
from bcsdk_export.data.labels import BINARY_CLASSES, raise_data_errors
from bcsdk_export.data.splits import Fold, create_folds
from bcsdk_export.metrics.classification import GroundTruth

_PARITY_CASE_COUNT = 16


@dataclass(frozen=True)
class ImageModel:
    """An image model, and the cases on which its fusion is fitted."""

    result: TrainingResult
    truth: GroundTruth
    held_out: Array  # the held-out probability of malignancy, for each case in `folds`
    folds: list[Fold]
    prevalence: float  # at which the model was calibrated


def load_image_model(
    bundle_path: str, data_path: str, magnifications: tuple[int, ...], fold_count: int, seed: int
) -> ImageModel:
    """Load a bundle's model, with folds of the images that have held-out predictions from it."""
    with Bundle(bundle_path) as bundle:
        manifest = read_manifest_with_patients(bundle)
        builder = _create_builder(bundle)
        assert manifest.inputs.image
        data = load_images(data_path, manifest.inputs.image, magnifications=magnifications)
        hashes = manifest.card.training.get("patients", {})
        held_out, is_new = _get_stored_predictions(data, hashes)
        rows = np.flatnonzero(is_new | ~np.isnan(held_out))
        labels = data.truth.labels
        if min(len(set(data.groups[rows][labels[rows] == label])) for label in (0, 1)) < fold_count:
            raise InputError(
                f"too few patients: the fusion needs {fold_count} of each class that are new to "
                f"{bundle_path} or whose held-out predictions it stores, and {len(rows)} of "
                f"{len(labels)} images qualify; add other patients' images, or unset image_bundle"
            )
        if is_new.any():
            model = create_local_model(bundle, RuntimeOptions(get_thread_limit()))
            batches = list(model.predict_batches([data.get_cases(np.flatnonzero(is_new))]))
            raise_data_errors([message for batch in batches for message in batch.errors.values()])
            held_out[is_new] = np.concatenate([batch.malignant_probabilities for batch in batches])
        self_test = [
            {"image": read_image(bundle.read_file(case.image))}
            for case in manifest.self_test
            if case.image
        ]
    note = f"The image model is {manifest.name} {bundle.digest[:12]}, unchanged."
    if not hashes or hashes.get("searched_only"):
        note += (
            " It lists no patients: the fusion's metrics are valid only if these were new to it."
        )
    card = replace(manifest.card, notes=(note, *manifest.card.notes))
    return ImageModel(
        TrainingResult(builder, card, data.sample_cases(_PARITY_CASE_COUNT), self_test),
        data.truth,
        held_out,
        create_folds(labels, data.groups, rows, fold_count, seed),
        hashes.get("prevalence", float(labels[rows].mean())),
    )


def _get_stored_predictions(data: ImageSet, hashes: dict[str, Any]) -> tuple[Array, Array]:
    """Return the card's held-out probabilities (NaN where absent), and a mask of new patients.

    Test set patients are in neither: the fast profile's acceptance test needs them unused.
    """
    if not hashes:
        return np.full(len(data.images), np.nan), np.ones(len(data.images), bool)
    stored = data.get_held_out_probabilities(hashes)
    listed = [data.find_listed_rows(hashes, role) for role in ("trained", "reserved")]
    known_rows = np.concatenate([*listed, np.flatnonzero(~np.isnan(stored))])
    return stored, ~np.isin(data.groups, data.groups[known_rows])


def _create_builder(bundle: Bundle) -> BundleBuilder:
    manifest = bundle.manifest
    if mismatch := _find_mismatch(manifest):
        raise UsageError(
            f"image_bundle must be like the histology recipe's; {bundle.origin} {mismatch}"
        )
    builder = BundleBuilder(manifest.name, manifest.classes, manifest.malignant, manifest.inputs)
    builder.decisions[manifest.resolve_rule()] = manifest.get_decision()
    builder.add_stages(*select_stages(manifest.stages, manifest.get_decision().value_names))
    for stage in builder.stages:
        if isinstance(stage, FileStage):
            keeps_points = stage.name in manifest.card.keeps_training_points
            content = bundle.read_file(stage.file)
            builder.members[stage.file] = PrecompiledMember(stage, content, keeps_points)
    return builder


def _find_mismatch(manifest: Manifest) -> str | None:
    image = manifest.inputs.image
    if not image or image.subject == "mammogram" or manifest.inputs.table:
        return "does not take a histology image as its only input"
    if manifest.card.untrained:
        return "is untrained"
    if manifest.classes != BINARY_CLASSES:
        return f"has the classes {', '.join(manifest.classes)}"
    if manifest.get_decision().max_spread is not None:
        return "sets max_spread, a review rule that the fusion would lose"
    return None
