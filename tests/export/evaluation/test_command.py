import csv
import subprocess
import sys
from html.parser import HTMLParser

import cv2
import numpy as np
import pytest
from sklearn import metrics

import bcsdk
from bcsdk.bundle.input_spec import ImageInput, InputSpec
from bcsdk.bundle.manifest import ModelCard
from bcsdk_export.data.patient_hashes import hash_table_patients
from bcsdk_export.data.wdbc import COLUMNS
from bcsdk_export.synthetic import generate_breast
from support.bundles import write_image_bundle
from support.ensemble import write_dataset, write_ensemble
from support.tables import WDBC
from support.tissue import make_tissue_image, save_image

PROBABILITIES = {"p0": [0.9, 0.2, 0.7, 0.1], "p1": [0.1, 0.8, 0.3, 0.9]}


@pytest.fixture
def wdbc_table(write_table):
    columns = dict(zip(COLUMNS, WDBC.data.T, strict=True))
    return write_table(**columns, diagnosis=np.where(WDBC.target == 0, "M", "B"))


def make_card(**fields):
    return ModelCard(intended_use="", training_data="", **fields)


def test_metrics_match_predict_results(run_evaluate, wdbc_table):
    report = run_evaluate("wdbc", wdbc_table, "--operating-point=screening", "--by=radius_mean")
    results = list(bcsdk.load("wdbc", operating_point="screening").predict_many(WDBC.data))
    is_malignant = WDBC.target == 0
    predicted = [result.label == "malignant" for result in results]
    assert report["cases"] == 569
    assert report["accuracy"] == pytest.approx(metrics.accuracy_score(is_malignant, predicted))
    assert report["review_share"] == pytest.approx(np.mean([result.review for result in results]))
    for name in ("forest", "svm"):
        expected = metrics.roc_auc_score(is_malignant, [result.members[name] for result in results])
        assert report["models"][name]["auc"] == pytest.approx(expected)
    subgroups = report["subgroups"]["radius_mean"].values()
    assert [subgroup["cases"] for subgroup in subgroups] == [143, 142, 142, 142]


def test_evaluate_imports_no_training_library(wdbc_table, tmp_path):
    script = """
import sys
from bcsdk.cli.main import main
assert not main(["evaluate", "wdbc", "data.csv", "--recalibrate", "-onew", "--report=a.html"])
libraries = {"torch", "sklearn", "onnx", "treelite", "pandas", "lightgbm", "threadpoolctl"}
assert not sys.modules.keys() & libraries
"""
    completed = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert completed.returncode == 0, completed.stderr
    assert "cross-fitted" in completed.stdout and "Sensitivity" in completed.stdout


def test_outputs_list_failed_cases_and_escape_names(
    run_evaluate, write_identity_bundle, write_table, tmp_path
):
    markup = "<script>alert(1)</script>"
    formula = '=HYPERLINK("x")'
    data = write_table(
        id=["a", "@b", "c", "d", markup, formula],
        p0=[*PROBABILITIES["p0"], "lots", 0.5],
        p1=[*PROBABILITIES["p1"], 0.5, 0.5],
        label=["B", "M", "M", "M", "M", ""],
        patient=["+1+1", "q", "q", "r", "s", "t"],
        **{"<b>site": ["<img src=x>", "y", "y", "y", "y", "y"]},
    )
    argv = (
        "--by",
        "<b>site",
        "--report",
        tmp_path / "report.html",
        "--cases",
        tmp_path / "cases.csv",
    )
    report = run_evaluate(write_identity_bundle(), data, *argv, status=1)
    assert (report["cases"], report["patients"], report["failed"]) == (4, 3, 2)
    assert [failure["id"] for failure in report["failures"]] == [markup, formula]
    assert "row 7: the label is missing" in report["failures"][1]["error"]
    rows = list(csv.reader((tmp_path / "cases.csv").read_text().splitlines()))
    assert rows[1] == ["a", "'+1+1", "B", "benign", "0.100000", "true", "false", ""]
    assert [row[0] for row in rows[2:]] == ["'@b", "c", "d", markup, "'" + formula]
    assert rows[3][5] == "false" and "must be a number" in rows[5][7]

    tags, texts = [], []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, _: tags.append(tag)
    parser.handle_data = texts.append
    parser.feed((tmp_path / "report.html").read_text())
    assert {"script", "img", "b", "link"}.isdisjoint(tags) and tags.count("svg") == 6
    assert {markup, "<img src=x> (few)", "By <b>site"} <= set(texts)


@pytest.mark.parametrize(
    ("labels", "argv", "message"),
    [
        ("MMMM", "", "needs benign and malignant cases, but the data has only 4 malignant cases"),
        (["B", "M", "atypia", "atypia"], "", "got 'atypia' (2), first for the case '3'"),
        (["", "", "", ""], "", "no valid cases; 4 failed"),
        ("BMBM", "--by scanner", "missing column: scanner"),
        ("BMBM", "--label truth", "missing column: truth"),
        ("BMBM", "--against fast", "has no fast profile"),
        ("BMBM", "--against exact --profile exact", "are both exact"),
        ("BMBM", "--recalibrate", "requires -o NEW"),
        ("BMBM", "--sensitivity 0.9", "require --recalibrate"),
        ("BMBM", "--recalibrate -o new --sensitivity nan", "--sensitivity"),
        ("BMBM", "--recalibrate -o new --error-rate 1", "--error-rate"),
        ("BMBM", "--recalibrate -o new --profile fast", "remove --profile fast"),
        ("BMBM", "--recalibrate -o new --against fast", "remove --against"),
        ("BMBM", "--recalibrate -o a.csv --cases a.csv", "names the same file"),
        ("BMBM", "--report report.txt", "--report must end in .html"),
        ("BMBM", "--report absent/page.html", "cannot write absent/page.html"),
        ("BMBM", "--cases data.csv", "would overwrite"),
        ("BMBM", "--recalibrate -o new", "needs 19 malignant patients, but the data has 2"),
    ],
)
def test_invalid_input_is_rejected_with_cause(
    run_evaluate, write_identity_bundle, write_table, monkeypatch, labels, argv, message
):
    data = write_table(**PROBABILITIES, label=labels)
    monkeypatch.chdir(data.parent)
    assert message in run_evaluate(write_identity_bundle(), data, *argv.split(), status=2)


@pytest.mark.parametrize(
    ("classes", "labels"),
    [
        (("high", "low"), ["HIGH", "low", "malignant", "B"]),
        (("0", "1"), ["0", "1", "M", "benign"]),  # scikit-learn's numbering
        (("malignant", "benign"), ["1", "0", "cancer", "normal"]),
    ],
)
def test_labels_are_mapped_to_bundle_classes(
    run_evaluate, write_identity_bundle, write_table, classes, labels
):
    bundle = write_identity_bundle(classes, classes[:1])
    report = run_evaluate(bundle, write_table(**PROBABILITIES, outcome=labels), "--label=outcome")
    assert (report["accuracy"], report["auc"]) == (1, 1)


def test_reversed_labels_cause_warning(run_evaluate, write_identity_bundle, write_table):
    report = run_evaluate(write_identity_bundle(), write_table(**PROBABILITIES, label=[1, 0, 1, 0]))
    assert "The label '1' was read as malignant" in report["warnings"][-1]


def test_classes_are_merged_for_coarse_labels_or_baseline(
    run_evaluate, write_identity_bundle, write_table, tmp_path
):
    bundle = write_identity_bundle(("benign", "in_situ", "invasive"), ("in_situ", "invasive"))
    baseline = write_identity_bundle()
    columns = {"p0": [0.8, 0.1, 0.4], "p1": [0.1, 0.6, 0.25], "p2": [0.1, 0.3, 0.35]}
    fine = write_table(**columns, label=["benign", "Invasive", "invasive"])
    coarse = write_table("coarse.csv", **columns, label="BMM")
    assert run_evaluate(bundle, fine)["accuracy"] == pytest.approx(2 / 3)
    assert run_evaluate(bundle, coarse)["accuracy"] == 1
    comparison = run_evaluate(bundle, fine, "--against", baseline)["comparisons"][str(baseline)]
    assert comparison["difference"]["accuracy"] == pytest.approx(1 / 3)
    stderr = run_evaluate(bundle, coarse, "--recalibrate", "-o", tmp_path / "new", status=2)
    assert "one of the bundle's classes" in stderr


def test_assumed_malignant_class_causes_warning(run_evaluate, write_identity_bundle, write_table):
    card = make_card(classes_assumed=True)
    bundle = write_identity_bundle(("class_0", "class_1"), ("class_1",), card=card)
    report = run_evaluate(bundle, write_table(**PROBABILITIES, label="BMBM"))
    assert report["accuracy"] == 1 and "class_1 counts as malignant" in report["warnings"][0]


def test_training_patients_are_matched_by_id_and_by_row(
    run_evaluate, write_identity_bundle, write_table
):
    hashes = hash_table_patients(np.array([[0.9, 0.1], [0.5, 0.5]]), ["", "Ann"], "salt")
    bundle = write_identity_bundle(card=make_card(training={"patients": hashes}))
    data = write_table(**PROBABILITIES, label="BMBM", patient=["x", "x", "ANN", "y"])
    warning = run_evaluate(bundle, data)["warnings"][0]
    assert "trained on the patients of 3 of these 4 cases" in warning


def test_search_patients_are_not_reported_as_training_patients(
    run_evaluate, write_identity_bundle, write_table
):
    hashes = hash_table_patients(np.array([[0.9, 0.1]]), ["Ann"], "salt") | {"searched_only": True}
    bundle = write_identity_bundle(card=make_card(training={"patients": hashes}))
    data = write_table(**PROBABILITIES, label="BMBM", patient=["x", "x", "ANN", "y"])
    report = run_evaluate(bundle, data)
    assert "optimized on the patients of 3 of these" in report["warnings"][0]
    assert "lists no training patients" in report["notes"][0]
    assert "trained on" not in str(report["warnings"]) + str(report["subgroups"])


def test_image_bundle_report_has_rules_members_and_new_patients(run_evaluate, tmp_path):
    data = write_dataset(tmp_path, 40)
    bundle = write_ensemble(tmp_path / "tiny.bcsdk", data, trained_count=30)
    report = run_evaluate(bundle, data)
    product_report = run_evaluate(bundle, data, "--rule", "product")
    roles = {name: model["role"] for name, model in report["models"].items()}
    assert roles == {"sum": "whole", "light": "member", "heavy": "member", "product": "rule"}
    assert report["models"]["product"]["brier"] == product_report["brier"] != report["brier"]
    assert report["per_patient"]["cases"] == 20
    assert "30 of these 40" in report["warnings"][0]
    assert report["subgroups"]["training overlap"]["new"]["cases"] == 10


def test_class_directories_with_breakhis_file_names(run_evaluate, tmp_path):
    root = tmp_path / "data"
    seeds = {
        "low/SOB_B_A-14-1-100-001.png": 0,
        "low/SOB_B_A-14-1AB-200-001.png": 1,
        "low/copy.png": 0,
        "malignant/SOB_M_DC-14-2-100-001.png": 2,
        "unsorted/a.png": 3,
    }
    for name, seed in seeds.items():
        save_image(make_tissue_image(0.5, seed), root / name)
    (root / "low/broken.png").write_text("not an image")
    bundle = write_image_bundle(tmp_path / "a.bcsdk", classes=("low", "high"), malignant=("high",))
    report = run_evaluate(bundle, root, "--by", "magnification", status=1)
    assert [report[key] for key in ("cases", "malignant", "patients", "failed")] == [4, 1, 2, 2]
    assert "move it to a directory named low or high" in report["failures"][1]["error"]
    assert list(report["subgroups"]["magnification"]) == ["100", "200", "(missing)"]
    assert "--by must be folder or" in run_evaluate(bundle, root, "--by", "age", status=2)


@pytest.mark.parametrize(("framing", "expected"), [("crop", (4, 1)), ("whole", (2, 1))])
def test_boxes_are_cases_unless_model_takes_whole_images(
    run_evaluate, write_table, tmp_path, framing, expected
):
    tint = np.array([1, 2, 1], np.uint8)  # the test bundle requires color
    for seed in (0, 1):
        pixels = generate_breast(160, 200, seed)[..., None] // tint
        cv2.imwrite(str(tmp_path / f"{seed}.png"), pixels)
    boxes = {"x": [0, 20, 0, 20], "y": [80] * 4, "width": [30] * 4, "height": [30] * 4}
    data = write_table(path=["0.png", "0.png", "1.png", "1.png"], label="BMBB", **boxes)
    inputs = InputSpec(ImageInput(subject="any", color=True, framing=framing))
    report = run_evaluate(write_image_bundle(tmp_path / "a.bcsdk", inputs=inputs), data)
    assert (report["cases"], report["malignant"]) == expected
