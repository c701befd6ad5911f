"""Converts a trained model, checks the conversion, and only then writes the bundle."""

import io
import os

import cv2
from msgspec.structs import replace

from bcsdk.bundle.archive import Bundle
from bcsdk.bundle.manifest import Manifest, SelfTestCase
from bcsdk.bundle.writer import write_bundle
from bcsdk.engines.base import RuntimeOptions
from bcsdk.runtime.model import create_local_model
from bcsdk.stages.graph import select_stages
from bcsdk.system.files import atomic_write
from bcsdk.types import Array
from bcsdk_export.bundling.builder import TrainingResult
from bcsdk_export.bundling.parity import check_parity
from bcsdk_export.bundling.patient_file import (
    extract_patient_lists,
    read_manifest_with_patients,
    write_patient_file,
)
from bcsdk_export.common.threads import get_thread_limit

# Identifies the fast profile's notes in the cards of existing bundles, so it must not change.
FAST_NOTE_PREFIX = "The fast profile"


def export_bundle(result: TrainingResult, path: str | os.PathLike[str]) -> Bundle:
    """Write the bundle to `path`, and return it open.

    Raises:
        BundleError: The bundle's outputs differ from the trained model's. Nothing is written.
    """
    # Imported here, because `bcsdk evaluate` uses this module without ONNX and scikit-learn.
    from bcsdk_export.bundling.balanced import add_balanced_profile
    from bcsdk_export.bundling.outlier_detection import add_outlier_detection, has_outlier_detection

    builder = result.builder
    files = {name: member.serialize() for name, member in builder.members.items()}
    stage_names = tuple(
        stage.name
        for stage in builder.stages
        if (member := builder.get_member(stage)) and member.keeps_training_points
    )
    manifest = builder.build_manifest(replace(result.card, keeps_training_points=stage_names))
    with create_in_memory_bundle(manifest, files) as bundle:
        parity = {} if result.card.untrained else check_parity(builder, bundle, result.parity_cases)
        predictions = {rule: _predict_self_test(bundle, rule, result) for rule in builder.decisions}
    if result.images and not has_outlier_detection(manifest):
        manifest = add_outlier_detection(manifest, files, result.images)
    self_test = []
    for index, case in enumerate(result.self_test_cases):
        row = {name: float(value) for name, value in case.items() if name != "image"}
        image_name = f"self-test/{index}.png" if "image" in case else None
        if image_name:
            files[image_name] = _encode_png(case["image"])
        expected = {rule: probabilities[index] for rule, probabilities in predictions.items()}
        self_test.append(SelfTestCase(image=image_name, row=row, expected=expected))
    card = replace(manifest.card, training={**manifest.card.training, "largest_difference": parity})
    manifest = replace(manifest, card=card, self_test=tuple(self_test))
    real_cases = result.parity_cases if result.images else None
    save_bundle(add_balanced_profile(manifest, files, real_cases), files, path)
    return Bundle(os.path.abspath(path), verify_signature=False)


def read_derived_manifest(bundle: Bundle) -> Manifest:
    """Return the manifest, with its patient lists, from which to derive an optimized bundle."""
    manifest = read_manifest_with_patients(bundle)
    # `bench --peers` looks up the trained members by the digest that training produced.
    training = {"trained_as": bundle.digest} | manifest.card.training
    return replace(manifest, card=replace(manifest.card, training=training))


def save_bundle(manifest: Manifest, files: dict[str, bytes], path: str | os.PathLike[str]) -> None:
    """Write a bundle to `path`, and the patient hashes of its card to a file beside it."""
    manifest, patient_lists = extract_patient_lists(manifest)
    with atomic_write(path) as file:
        write_bundle(file, manifest, files)
        # Last, so that an existing bundle keeps its patient file if this one cannot be written.
        file.flush()
        write_patient_file(patient_lists, path)


def create_in_memory_bundle(manifest: Manifest, files: dict[str, bytes]) -> Bundle:
    """Return an open bundle that is backed by a buffer."""
    buffer = io.BytesIO()
    write_bundle(buffer, manifest, files)
    return Bundle(buffer, verify_signature=False)


def remove_fast_profile(manifest: Manifest) -> Manifest:
    """Return `manifest` without its fast profile, and without stages that no decision needs."""
    outputs = [name for decision in manifest.decisions.values() for name in decision.value_names]
    card = replace(
        manifest.card,
        notes=tuple(note for note in manifest.card.notes if not note.startswith(FAST_NOTE_PREFIX)),
        training={key: value for key, value in manifest.card.training.items() if key != "gate"},
    )
    stages = tuple(select_stages(manifest.stages, outputs))
    return replace(manifest, stages=stages, card=card, fast=None)


def _predict_self_test(
    bundle: Bundle, rule: str, result: TrainingResult
) -> list[tuple[float, ...]]:
    model = create_local_model(bundle, RuntimeOptions(get_thread_limit(), "onnxruntime"), rule=rule)
    return [
        tuple((model.predict(model.manifest.inputs.to_case(case)).probabilities or {}).values())
        for case in result.self_test_cases
    ]


def _encode_png(image: Array) -> bytes:
    return cv2.imencode(".png", image[..., ::-1] if image.ndim == 3 else image)[1].tobytes()
