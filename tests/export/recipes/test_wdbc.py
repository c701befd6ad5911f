import os
import types
from pathlib import Path

import numpy as np
import pytest

from bcsdk import load
from bcsdk.cli.main import main
from bcsdk_export.recipes.wdbc import features, refit
from bcsdk_export.recipes.wdbc import recipe as wdbc
from support.tables import WDBC, to_csv

TRAIN = ["train", "wdbc", "data.csv", "-o", "out.bcsdk", "--config", "small.toml"]


@pytest.fixture(autouse=True)
def write_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "small.toml").write_text("folds = 2\ntrees = 20\n")

    def write_table(rows=slice(None, None, 2), labels=("M", "B")):
        cases = zip(WDBC.data[rows].tolist(), WDBC.target[rows], strict=True)
        cells = [[*map(repr, row), labels[label]] for row, label in cases]
        (tmp_path / "data.csv").write_text(to_csv([[*WDBC.feature_names, "Diagnosis"], *cells]))

    write_table()
    return write_table


def test_interrupted_training_resumes_and_generalizes(monkeypatch, capsys):
    sizes = []
    fit = wdbc.fit_model

    def interrupt_once(rows, *arguments):
        sizes.append(len(rows))
        if len(sizes) == 2:
            raise KeyboardInterrupt
        return fit(rows, *arguments)

    monkeypatch.setattr(wdbc, "fit_model", interrupt_once)
    assert main(TRAIN) == 130
    assert not os.path.exists("out.bcsdk")
    Path("out.bcsdk.training/mine.txt").touch()
    assert main([*TRAIN, "--model-version", "2b"]) == 0
    assert load("out.bcsdk").manifest.version == "2b"
    assert len(sizes) == 4  # the first fold was not fitted again
    assert os.listdir("out.bcsdk.training") == ["mine.txt"]
    printed = capsys.readouterr().out
    page = Path("out.training.html").read_text()
    card = load("out.bcsdk").manifest.card.metrics
    for report in (printed, page):
        assert f"{card['stack']['accuracy'][0]:.3f} (" in report
        assert "Wilcoxon" in report
        for name in ("logistic regression", "random forest", "SVM", "XGBoost", "KNN"):
            assert f"{name} alone" in report
    assert "Variation over 2 folds" in page
    held_out = load("out.bcsdk").predict_proba(WDBC.data[1::2])
    assert np.mean(held_out.argmax(axis=1) == 1 - WDBC.target[1::2]) > 0.93


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"labels": ("M", "M")}, "has only malignant"),
        ({"labels": ("M", "maybe")}, "the label must be one of"),
        ({"labels": ("0", "1")}, "the labels seem reversed"),  # scikit-learn's own
        ({"rows": slice(30)}, "too few patients"),
    ],
)
def test_train_rejects_invalid_data(write_data, capsys, changes, message):
    write_data(**changes)
    assert main(TRAIN) == 2
    assert message in capsys.readouterr().err


def test_train_rejects_duplicate_row_with_other_label(capsys):
    lines = Path("data.csv").read_text().splitlines()
    Path("data.csv").write_text("\n".join([*lines, lines[1].replace(",M", ",B")]))
    assert main(TRAIN) == 2
    assert "is labeled benign, but is identical to" in capsys.readouterr().err


def test_report_write_error_keeps_bundle(write_data, monkeypatch, capsys, caplog):
    train = wdbc.WdbcRecipe.train

    def remove_directory_and_train(*arguments):
        os.rmdir("pages")
        return train(*arguments)

    write_data(slice(None, None, 4))
    os.mkdir("pages")
    monkeypatch.setattr(wdbc.WdbcRecipe, "train", remove_directory_and_train)
    assert main([*TRAIN, "--report", "pages/mine.html"]) == 1
    assert "out.bcsdk is complete, but pages/mine.html" in caplog.text
    assert "Cross-validation of wdbc" in capsys.readouterr().out
    assert sorted(os.listdir()) == [
        "data.csv",
        "out.bcsdk",
        "out.bcsdk.patients.json",
        "small.toml",
    ]
    assert load("out.bcsdk").predict(WDBC.data[0]).label == "malignant"


@pytest.mark.parametrize(
    ("line", "keys"), [("fold = 2", "folds, repeats"), ("targets.fold = 2", "sensitivity")]
)
def test_train_rejects_misspelled_config_key(tmp_path, capsys, line, keys):
    (tmp_path / "small.toml").write_text(line)
    assert main(TRAIN) == 2
    error = capsys.readouterr().err
    assert "fold is not a known key" in error
    assert f"keys: {keys}" in error


def test_train_rejects_risk_table(capsys):
    assert main([*TRAIN, "--risk", "data.csv"]) == 2
    assert "wdbc does not take --risk" in capsys.readouterr().err


def test_refit_of_shipped_bundle_is_independent_of_feature_importances(monkeypatch):
    monkeypatch.setattr(features, "_compute_importances", lambda rows, *_: np.ones(rows.shape[1]))
    model = load("wdbc")
    members = refit.refit_members(model)
    assert set(members) == {name for stage in model.manifest.stages for name in stage.files}
    assert {member.library for member in members.values()} == {"scikit-learn"}


def test_refit_is_discarded_if_predictions_differ(monkeypatch):
    model = load("wdbc")
    stack = types.SimpleNamespace(predict_proba=lambda rows: model.predict_proba(rows) + 2e-4)
    monkeypatch.setattr(refit, "fit_model", lambda *_: stack)
    assert refit.refit_members(model) == {}
