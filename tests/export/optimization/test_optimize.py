import dataclasses

import numpy as np
import pytest

import bcsdk
from bcsdk.bundle.input_spec import Column, InputSpec, TableInput
from bcsdk.inputs.batch import ImageReference
from bcsdk.stages import LinearEstimator, Sinkhorn
from bcsdk_export.bundling.outlier_detection import serialize_array
from bcsdk_export.data.cohort import load_cohort
from bcsdk_export.networks import backbones, onnx_export
from bcsdk_export.optimization import profile, sampling
from bcsdk_export.optimization.acceptance import compare_profiles
from support.cli import run_cli
from support.ensemble import IMAGE_SPEC, make_graph, write_ensemble
from support.fast_fixtures import make_sampling_options
from support.tissue import make_tissue_image, save_image


@pytest.fixture
def run_optimize_command(monkeypatch):
    """A function that runs `bcsdk optimize` in this process, with fixed times."""
    options = make_sampling_options()
    monkeypatch.setattr(sampling, "SamplingOptions", lambda *_: options)
    return lambda *argv: run_cli("optimize", "--student=none", *argv, in_process=True)


def test_command_writes_fast_profile(run_optimize_command, exact_bundle, ensemble_data, tmp_path):
    path = tmp_path / "fast.bcsdk"
    completed = run_optimize_command(exact_bundle, ensemble_data, "-o", path, "--threads", 1)
    assert completed.returncode == 0
    assert "Running the gate on 160 reserved images" in completed.stderr
    note = bcsdk.load(path, profile="fast").manifest.card.notes[-1]
    assert completed.stdout == f"{note}\nWrote {path} with a fast profile.\n"


def test_failed_gate_runs_once_and_adds_nothing(
    run_optimize_command, fast_bundle, ensemble_data, tmp_path, monkeypatch
):
    calls = []

    def compare_inverted(exact, fast, *args):
        calls.append(1)
        return compare_profiles(exact, dataclasses.replace(fast, labels=1 - fast.labels), *args)

    monkeypatch.setattr(profile, "compare_profiles", compare_inverted)
    path = tmp_path / "output.bcsdk"
    completed = run_optimize_command(fast_bundle, ensemble_data, "-o", path)
    assert (completed.returncode, len(calls)) == (1, 1)
    assert "The gate failed" in completed.stdout
    manifest = bcsdk.load(path).manifest
    assert manifest.fast is None and "gate" not in manifest.card.training
    assert not [name for name in manifest.files if name.startswith("fast/")]
    with pytest.raises(bcsdk.UsageError, match="no fast profile"):
        bcsdk.load(path, profile="fast")


def test_profile_keeps_only_tested_downscale_levels(exact_bundle, run_optimizer, tmp_path):
    path = tmp_path / "output.bcsdk"
    assert run_optimizer(exact_bundle, path, decode=300, light_fp32=10, heavy_fp32=50)
    model = bcsdk.load(path, profile="fast")
    assert model.manifest.fast.downscale_levels == {"jpeg": 1}
    save_image(make_tissue_image(0.5, 1, 256, 256), large_path := tmp_path / "large.jpg")
    _, image = model.executor.cascade_runner.decoder.decode_and_prepare(ImageReference(large_path))
    assert image.downscale_levels == 1
    outlier = np.random.default_rng(0).integers(0, [60, 255, 90], (64, 64, 3), np.uint8)
    save_image(outlier, outlier_path := tmp_path / "outlier.jpg")
    expected = bcsdk.load(exact_bundle).predict(outlier_path)
    assert model.predict(outlier_path).probabilities == expected.probabilities


def test_risk_record_is_fused_at_every_exit(
    ensemble_data, run_optimizer, held_out_images, tmp_path
):
    parameters = {"image_prior": 0.5, "risk_prior": 0.5, "up": 0.5, "down": 0.2}
    table = TableInput(columns=(Column(name="age", codes=(1, 2, 9)),), allow_missing=True)
    path = write_ensemble(
        tmp_path / "risk.bcsdk",
        ensemble_data,
        inputs=InputSpec(IMAGE_SPEC, table),
        extra_stages=(
            LinearEstimator(inputs=("table",), outputs=("risk",), file="risk.npy"),
            Sinkhorn(inputs=("sum", "risk"), outputs=("both",), **parameters),
        ),
        decision={
            "probabilities": "both",
            "members": {"image": "sum", "risk": "risk"},
            "biopsy": "image",
        },
        files={"risk.npy": serialize_array(np.array([[0, 0.5], [0, -2]]))},
    )
    assert run_optimizer(path, path)
    cases = [{"image": image, "age": age} for image in held_out_images[:20] for age in (None, 1, 9)]
    models = (bcsdk.load(path, profile=name) for name in ("fast", "exact"))
    fast, exact = (list(model.predict_many([*cases, {"age": 9}])) for model in models)
    assert [r.label for r in fast] == [r.label for r in exact]
    assert [r.members["risk"] for r in fast] == [r.members["risk"] for r in exact]
    assert any(r.members["image"] is None for r in fast[:-1])
    assert (fast[-1].probability, fast[-1].reasons) == (exact[-1].probability, exact[-1].reasons)


def test_student_runs_first_or_alone(
    exact_bundle, ensemble_data, run_optimizer, held_out_images, tmp_path, monkeypatch
):
    backbone = backbones.load_backbone("test_efficientnet", pretrained=False)
    monkeypatch.setattr(backbones, "load_backbone", lambda name: backbone)
    monkeypatch.setattr(onnx_export, "to_onnx", lambda *_: make_graph(7))
    path = tmp_path / "cascade.bcsdk"
    assert run_optimizer(exact_bundle, path, student="x", student_backbone=1)
    results = list(bcsdk.load(path, profile="fast").predict_many(held_out_images))
    assert all(r.members["student"] is not None for r in results)
    assert any(r.members["light"] is None and r.members["heavy"] is None for r in results)

    student_path = tmp_path / "student.bcsdk"
    argv = path, ensemble_data, "-o", student_path, "--student=x", "--student-only"
    assert run_cli("optimize", *argv, in_process=True).returncode == 0
    assert run_cli("inspect", student_path, "--check", in_process=True).returncode == 0
    model = bcsdk.load(student_path)
    assert [name for name in model.manifest.files if name.endswith("onnx")] == ["fast/student.onnx"]
    labels = load_cohort([str(ensemble_data)], model.manifest).image_set.truth.labels[100:]
    predicted = [model.classes.index(r.label) for r in model.predict_many(held_out_images)]
    accuracy = model.manifest.card.metrics["student, reserved"]["accuracy"][0]
    assert accuracy == pytest.approx(np.mean(predicted == labels), abs=1e-4)
    assert accuracy > 0.8


def test_invalid_input_is_rejected_without_output(
    run_optimize_command, exact_bundle, ensemble_data, tmp_path
):
    small_test_set = write_ensemble(tmp_path / "small.bcsdk", ensemble_data, trained_count=210)
    save_image(make_tissue_image(0, 5000), tmp_path / "others" / "a.png")
    output = tmp_path / "output.bcsdk"
    for *argv, message in [
        (small_test_set, ensemble_data, "at least 59 images"),
        ("wdbc", ensemble_data, "takes no images"),
        (exact_bundle, tmp_path / "others", "data that it was trained on"),
        (exact_bundle, ensemble_data, "--rule=vote", "sum, product"),
        (exact_bundle, ensemble_data, "--student-only", "needs a student"),
        (exact_bundle, ensemble_data, "--minutes=inf", "--minutes"),
        (exact_bundle, tmp_path / "missing", "no such file"),
    ]:
        completed = run_optimize_command(*argv, "-o", output)
        assert completed.returncode == 2 and message in completed.stderr
    assert not output.exists()
