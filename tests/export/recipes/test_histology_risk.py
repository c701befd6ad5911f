import contextlib
import csv
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import bcsdk
from bcsdk.cli.main import main
from bcsdk.runtime.decision import NO_IMAGE
from bcsdk_export.bundling import model_cache
from bcsdk_export.recipes.histology_risk.risk_model import DOMAINS
from support.bundles import write_image_bundle
from support.cli import run_cli
from support.tables import RISK_COLUMN_NAMES, create_risk_table
from support.tissue import make_tissue_image, save_image, write_breakhis

IMAGE = """
backbone = "test_efficientnet"
size = 32
folds = 2
training.pretrained = false
"""
RISK = "pairs = 3\n[risk]\nfolds = 2\ntrees = 30\nleaves = 4\n"
CLINIC = {"age": 71, "family_history": "yes", "density": "C", "bmi": 31.5}
CODES = {"age_group_5_years": 10, "first_degree_hx": 1, "BIRADS_breast_density": 3, "bmi_group": 3}


def run_train(output, top_level="", risk="", table="no_biopsy.csv", data="data"):
    Path("config.toml").write_text(f"{top_level}\n{RISK}{risk}\n[image]{IMAGE}")
    argv = ["train", "histology-risk", data, "--risk", table, "--config", "config.toml"]
    return main([*argv, "-o", output, "--threads", "1"])


@pytest.fixture(scope="module", autouse=True)
def working_directory(tmp_path_factory):
    with contextlib.chdir(tmp_path_factory.mktemp("histology-risk")):
        write_breakhis(Path("data"))
        save_image(make_tissue_image(1, 900), Path("slide.png"))
        Path("risk.csv").write_text(text := create_risk_table(1500))
        Path("no_biopsy.csv").write_text(text.replace("biophx", "site"))
        Path("image.toml").write_text(IMAGE)
        argv = ["train", "histology", "data", "--config", "image.toml", "--threads", "1"]
        assert main([*argv, "-o", "image.bcsdk"]) == 0
        assert run_train("fused.bcsdk", table="risk.csv") == 0
        yield


@pytest.fixture(scope="module")
def model(working_directory):
    return bcsdk.load("fused.bcsdk", threads=1)


def test_card_compares_every_rule_and_variant(model):
    card = model.manifest.card
    rules = ["image", "risk", "average", "weighted", "max", "logistic", "product", "sinkhorn"]
    dropped = [
        f"bundle, {n}% of {kind} dropped" for n in (20, 50) for kind in ("records", "images")
    ]
    for row in [*rules, "bundle, 0% dropped", *dropped]:
        assert 0 <= card.metrics[f"simulated: {row}"]["brier"][0] <= 1
    auc = {name: row["auc"][0] for name, row in card.metrics.items()}
    assert 0.65 < auc["table: risk"] < auc["table: risk with biophx"]
    assert auc["simulated: image"] == auc["histology"]
    assert any("simulation" in note for note in card.notes)
    page = Path("fused.training.html").read_text()
    for text in ("simulation", "transport plan", "Modality dropout", "table: risk with biophx"):
        assert text in page
    assert main(["inspect", "fused.bcsdk", "--check"]) == 0


def test_single_modality_returns_that_models_prediction(model):
    both, image, risk = model.predict_many([{"image": "slide.png", **CLINIC}, "slide.png", CLINIC])
    image_only = bcsdk.load("image.bcsdk").predict("slide.png")
    assert (image.label, image.reasons) == (image_only.label, image_only.reasons)
    assert image.probability == pytest.approx(image_only.probability, abs=1e-5)
    assert image.members == {"image": image.probability, "risk": None}
    assert risk.members == {"image": None, "risk": risk.probability}
    assert NO_IMAGE in risk.reasons
    assert both.members == pytest.approx({"image": image.probability, "risk": risk.probability})
    assert model.predict(CODES | {"biophx": 1}).probability == risk.probability
    for empty in [{}, {"image": None, "age": ""}, {"biophx": 1}, {"bmi_group": 9}]:
        with pytest.raises(bcsdk.InputError, match="needs an image or a value"):
            model.predict(empty)
    with pytest.raises(bcsdk.InputError, match=r"gone\.png"):
        model.predict({"image": "gone.png", **CLINIC})


def test_bulk_records_match_lightgbm_models(model):
    codes = np.loadtxt("risk.csv", delimiter=",", skiprows=1)[:, 1:10]
    codes[::3, 0] = codes[::5, 1] = np.nan
    rows = np.where((codes == 9) & (np.arange(9) > 0), np.nan, codes)
    members = model_cache.read_members(model.digest)
    assert {member.library for member in members.values()} == {"LightGBM", "PyTorch"}

    def predict_member(name, features):
        return members[f"members/{name}.forest"].model.predict_proba(features)

    scores = [
        predict_member(
            name, rows[:, [RISK_COLUMN_NAMES.index(c) for c in columns if c != "biophx"]]
        )[:, 1]
        for name, columns in DOMAINS.items()
    ]
    expected = predict_member("risk", np.column_stack([rows, *scores]))
    assert model.predict_proba(codes) == pytest.approx(expected, abs=1e-6)


def test_csv_and_json_lines_match_mappings(model):
    cases = [{"image": "slide.png", **CLINIC}, CLINIC, {"image": "slide.png"}, {}, {"density": 7}]
    with open("cases.csv", "w") as file:
        writer = csv.DictWriter(file, ["id", "image", *CLINIC])
        writer.writeheader()
        writer.writerows({"id": i, **case} for i, case in enumerate(cases))
    lines = "".join(json.dumps(case) + "\n" for case in cases)
    completed = run_cli("infer", "fused.bcsdk", "cases.csv", "-", "--format", "csv", input=lines)
    assert completed.returncode == 1
    expected = list(model.predict_many(cases)) * 2
    assert [r.status for r in expected[:5]] == ["ok"] * 3 + ["error"] * 2
    for row, result in zip(csv.DictReader(io.StringIO(completed.stdout)), expected, strict=True):
        assert row["error"].endswith(result.error or "")
        actual = [row[name] for name in ("probability", "member_image", "member_risk")]
        expected_cells = [result.probability, *map(result.members.get, ("image", "risk"))]
        assert [float(cell) if cell else None for cell in actual] == pytest.approx(
            expected_cells, abs=1e-5
        )
    table_lines = run_cli(
        "infer", "fused.bcsdk", "cases.csv", "--format", "table"
    ).stdout.splitlines()
    assert table_lines[0].split()[2:4] == ["image", "risk"]
    assert table_lines[2].split()[2] == table_lines[3].split()[3] == "missing"


def test_image_bundle_gives_same_model(model):
    assert run_train("reused.bcsdk", 'image_bundle = "image.bcsdk"') == 0
    reused = bcsdk.load("reused.bcsdk")
    case = {"image": "slide.png", **CLINIC}
    assert reused.predict(case).members == pytest.approx(model.predict(case).members, abs=1e-5)
    actual, expected = (m.manifest.card.metrics["simulated: image"] for m in (reused, model))
    assert actual["brier"] == pytest.approx(expected["brier"], abs=2e-4)  # without the test set
    assert reused.manifest.decisions["sinkhorn"].flags == model.manifest.decisions["sinkhorn"].flags


def test_paper_variant_trains_on_bundle_without_patient_hashes():
    write_image_bundle("color.bcsdk")
    assert (
        run_train("paper.bcsdk", 'image_bundle = "color.bcsdk"', "biophx = true", "risk.csv") == 0
    )
    paper = bcsdk.load("paper.bcsdk")
    no, yes = (paper.predict(CLINIC | {"biophx": value}).probability for value in ("no", "yes"))
    assert yes > no + 0.3
    low, high = (paper.predict({"image": "slide.png", **CLINIC, "biophx": v}) for v in (0, 1))
    assert low.members["image"] == high.members["image"]
    assert low.probability < high.probability
    assert any("lists no patients" in note for note in paper.manifest.card.notes)


def test_ablation_reuses_image_bundle():
    Path("config.toml").write_text(f'image_bundle = "image.bcsdk"\n{RISK}\n[image]{IMAGE}')
    argv = ["train", "histology-risk", "data", "--risk", "risk.csv", "--config", "config.toml"]
    assert main([*argv, "--ablate", "--variants", "biophx", "--threads", "1"]) == 0
    report = json.loads(Path("histology-risk.ablation.json").read_text())
    rows = {row["name"]: row for row in report["rows"]}
    assert rows["biophx: risk"]["difference"]["auc"][0] > 0
    assert rows["biophx"]["parameters"] > 0
    assert "simulation" in report["warnings"][0]


def test_fusion_rejects_training_patients_of_image_bundle(capsys):
    shutil.copytree("data", "others")
    for seed, path in enumerate(sorted(Path("others").rglob("*.png"))):
        save_image(make_tissue_image(0.5, 1000 + seed), path)  # new images of the same patients
    assert run_train("no.bcsdk", 'image_bundle = "image.bcsdk"', data="others") != 0
    assert "0 of 36 images qualify" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("top_level", "risk", "message"),
    [
        ('image_bundle = "wdbc"', "", "does not take a histology image"),
        ('image_bundle = "no.bcsdk"', "", "would overwrite"),
        ('image_bundle = "gone.bcsdk"', "", "gone.bcsdk"),
        ("", "biophx = true", "does not have"),
        ("cost.blend = 2", "", "blend"),
    ],
)
def test_train_rejects_invalid_config(capsys, top_level, risk, message):
    assert run_train("no.bcsdk", top_level, risk) != 0
    assert message in capsys.readouterr().err
    assert not list(Path().glob("no.bcsdk*"))


def test_train_requires_risk_table(capsys):
    assert main(["train", "histology-risk", "data", "-o", "no.bcsdk"]) == 2
    assert "histology-risk requires --risk" in capsys.readouterr().err
