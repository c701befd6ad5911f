import csv

import cv2
import numpy as np
import pytest
from msgspec.structs import replace
from scipy import stats
from scipy.special import expit
from sklearn import metrics

import bcsdk
from bcsdk.bundle.input_spec import Column, TableInput
from bcsdk.bundle.manifest import Decision, ModelCard, OperatingPoint
from bcsdk.cli.main import main
from bcsdk.stages import Select, Sinkhorn
from bcsdk_export.data.patient_hashes import hash_table_patients
from bcsdk_export.evaluation.recalibration import compute_conformal_threshold
from bcsdk_kernels import fusion_plan
from support.bundles import write_image_bundle


def make_site_columns(count, seed):
    """Return input columns for the identity bundle that are overconfident and biased to benign."""
    rng = np.random.default_rng(seed)
    log_odds = rng.normal(0, 2, count)
    predicted = expit(2 * log_odds - 2)
    labels = rng.random(count) < expit(log_odds)
    return {"p0": 1 - predicted, "p1": predicted, "label": labels.astype(int)}


@pytest.mark.parametrize(("case_counts", "min_rate"), [(1, 0.097), (np.arange(49) % 6 + 1, 0.085)])
def test_conformal_threshold_controls_rate_on_new_patients(case_counts, min_rate):
    rng = np.random.default_rng(0)
    patients = np.arange(49).repeat(case_counts)
    scores = rng.normal(0, 0.8, (3000, 49))[:, patients]
    scores += rng.normal(0, 0.6, scores.shape)
    # The scores are uniform, so a threshold equals the fraction of new scores below it.
    thresholds = [compute_conformal_threshold(row, patients, 0.1) for row in stats.norm.cdf(scores)]
    assert min_rate < np.mean(thresholds) < 0.102


def test_targets_hold_for_new_patients(run_evaluate, write_identity_bundle, write_table, tmp_path):
    site_data = write_table(**make_site_columns(3000, 0))
    new_data = write_table("new.csv", **make_site_columns(8000, 1))
    original = write_identity_bundle()
    output = tmp_path / "new"
    targets = "--sensitivity", 0.9, "--error-rate", 0.03
    cross_fitted = run_evaluate(original, site_data, "--recalibrate", "-o", output, *targets)
    assert main(["inspect", str(output), "--check"]) == 0
    report = run_evaluate(
        output, new_data, "--against", original, "--cases", tmp_path / "cases.csv"
    )
    before = report["models"][str(original)]
    assert before["sensitivity"] < 0.7 and before["calibration_error"] > 0.1
    for actual in (cross_fitted, report):
        assert actual["sensitivity"] == pytest.approx(0.9, abs=0.02)
        assert actual["calibration_error"] < 0.03
    cases = list(csv.DictReader((tmp_path / "cases.csv").read_text().splitlines()))
    for label in "01":
        errors = [c["correct"] == c["review"] == "false" for c in cases if c["truth"] == label]
        assert np.mean(errors) == pytest.approx(0.03, abs=0.01)
    assert not report["warnings"]
    assert "measured in sample" in run_evaluate(output, site_data)["warnings"][0]


def test_metrics_are_cross_fitted(run_evaluate, write_identity_bundle, write_table, tmp_path):
    """One malignant case scores 0.2. Only a threshold that was fitted on it lies below that."""
    scores = np.repeat([0.05, 0.2, 0.9], [40, 1, 29])
    data = write_table(p0=1 - scores, p1=scores, label=(scores > 0.1).astype(int))
    report = run_evaluate(write_identity_bundle(), data, "--recalibrate", "-o", tmp_path / "new")
    assert report["sensitivity"] == pytest.approx(29 / 30)
    assert run_evaluate(tmp_path / "new", data)["sensitivity"] == 1
    run_evaluate(tmp_path / "new", data, "--recalibrate", "-o", tmp_path / "newer")
    assert main(["inspect", str(tmp_path / "newer"), "--check"]) == 0


@pytest.mark.parametrize(("trained_count", "expected_count"), [(50, 150), (200, 200)])
def test_training_patients_are_excluded_unless_there_are_no_others(
    run_evaluate, write_identity_bundle, write_table, tmp_path, trained_count, expected_count
):
    columns = make_site_columns(200, 0)
    hashes = hash_table_patients(np.c_[columns["p0"], columns["p1"]][:trained_count], [], "salt")
    card = ModelCard(intended_use="", training_data="", training={"patients": hashes})
    bundle = write_identity_bundle(card=card)
    report = run_evaluate(bundle, write_table(**columns), "--recalibrate", "-o", tmp_path / "new")
    assert report["cases"] == expected_count
    note = bcsdk.load(tmp_path / "new").manifest.card.notes[0]
    assert ("its own training patients" in note) == (trained_count == 200)


def test_reversed_labels_write_no_bundle(
    run_evaluate, write_identity_bundle, write_table, tmp_path
):
    columns = make_site_columns(200, 0)
    data = write_table(**columns | {"label": 1 - columns["label"]})
    output = tmp_path / "new"
    stderr = run_evaluate(write_identity_bundle(), data, "--recalibrate", "-o", output, status=2)
    assert "are the labels reversed" in stderr and not output.exists()


def write_fusion_bundle(directory):
    """Write a bundle that fuses an image model with the risk given by the columns p0 and p1."""
    base = bcsdk.load(write_image_bundle(directory / "image.bcsdk")).manifest
    parameters = {"image_prior": 0.3, "risk_prior": 0.3, "up": 0.5, "down": 0.2}
    decision = Decision(
        probabilities="fused",
        operating_points={"standard": OperatingPoint(0.5, (0.45, 0.55))},
        members={"image": "net", "risk": "risk"},
        biopsy="image",
    )
    table = TableInput(columns=(Column(name="p0"), Column(name="p1")), allow_missing=True)
    return write_image_bundle(
        directory / "fused.bcsdk",
        inputs=replace(base.inputs, table=table),
        stages=(
            *base.stages,
            Select(inputs=("table",), outputs=("risk",), columns=(0, 1)),
            Sinkhorn(inputs=("net", "risk"), outputs=("fused",), **parameters),
        ),
        decisions={"fused": decision},
    )


def test_fusion_with_risk_records_is_evaluated_and_recalibrated(
    run_evaluate, write_table, tmp_path
):
    rng = np.random.default_rng(0)
    labels = np.arange(60) % 2
    paths = [tmp_path / f"{index}.png" for index in range(60)]
    for path, label in zip(paths, labels, strict=True):
        color = [150, 60, 75 + 30 * label + rng.normal(0, 20)]
        cv2.imwrite(str(path), rng.normal(color, 9, (16, 16, 3)).astype(np.uint8))
    risk = np.where(np.arange(60) < 50, rng.beta(2 + labels, 3), np.nan)
    data = write_table(path=paths, p0=1 - risk, p1=risk, label=labels)
    bundle = write_fusion_bundle(tmp_path)

    report = run_evaluate(bundle, data, "--report", tmp_path / "report.html")
    image = np.array([result.probability for result in bcsdk.load(bundle).predict_many(paths)])
    expected_plan = fusion_plan(image[:50], risk[:50]).mean(axis=0)
    assert report["transport_plan"] == pytest.approx(expected_plan, abs=1e-6)
    assert report["models"]["risk"]["cases"] == 50
    without_risk = report["dropout"]["risk records"]
    without_image = report["dropout"]["images"]
    assert without_risk["0"]["accuracy"] == without_image["0"]["accuracy"] == report["accuracy"]
    assert without_risk["100"]["auc"] == pytest.approx(metrics.roc_auc_score(labels, image))
    expected_auc = metrics.roc_auc_score(labels, np.append(risk[:50], image[50:]))
    assert without_image["100"]["auc"] == pytest.approx(expected_auc)
    html = (tmp_path / "report.html").read_text()
    assert "transport plan" in html and "dropout" in html

    run_evaluate(bundle, data, "--recalibrate", "-o", tmp_path / "new", "--sensitivity", 0.9)
    assert run_evaluate(tmp_path / "new", data)["sensitivity"] >= 28 / 30 > report["sensitivity"]
    assert bcsdk.load(tmp_path / "new").predict({"p0": 0.8, "p1": 0.2}).probability == 0.2
