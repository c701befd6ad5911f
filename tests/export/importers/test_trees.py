"""Importing LightGBM and XGBoost model files."""

import pickle
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from scipy.special import softmax
from sklearn.preprocessing import minmax_scale, scale

import bcsdk
import bcsdk_kernels
from bcsdk.cli.main import main
from bcsdk_export.data.wdbc import COLUMNS
from support.tables import WDBC

MALIGNANT = WDBC.target == 0
RNG = np.random.default_rng(0)
ROWS = RNG.normal(size=(300, 4))
LABELS = (ROWS[:, 0] + ROWS[:, 1] > 0).astype(int)
BINARY_SPEC = 'classes = ["benign", "malignant"]\n'


def train_and_save(path, rows=ROWS, labels=LABELS, fit_options=None, **settings):
    """Save a model to `path`, whose suffix selects the library, and return its estimator."""
    settings = {"n_estimators": 12, "learning_rate": 0.3, "n_jobs": 1} | settings
    if path.endswith(".txt"):
        model = lightgbm.LGBMClassifier(verbose=-1, **settings).fit(rows, labels)
        model.booster_.save_model(path)
    else:
        model = xgboost.XGBClassifier(enable_categorical=True, **settings)
        model.fit(rows, labels, **(fit_options or {})).save_model(path)
    return model


@pytest.mark.parametrize("path", ["m.txt", "m.json", "m.ubj"])
def test_booster_without_spec_matches_source_library(export_model, path):
    source = train_and_save(path)
    np.testing.assert_allclose(
        export_model(path).predict_proba(ROWS), source.predict_proba(ROWS), atol=1e-6
    )
    assert "has no column names" in export_model.stderr


def test_unspecified_classes_stay_unnamed(export_model):
    train_and_save("m.txt")
    model, row = export_model("m.txt"), ROWS[LABELS == 1][0]
    assert model.manifest.card.classes_assumed  # loading it logs a warning
    assert model.predict(row).label == "class_1"
    assert list(model.predict(row).probabilities) == ["class_0", "class_1"]
    assert "classes is missing" in export_model.get_error(
        "m.txt", spec="thresholds.screening = 0.2"
    )
    model = export_model("m.txt", spec='classes = ["malignant", "benign"]')
    assert model.predict(row).label == "benign" and not model.manifest.card.classes_assumed


def test_low_wdbc_auc_leaves_classes_unnamed(export_model):
    texture = pd.DataFrame({"texture_mean": WDBC.data[:, 1]})
    train_and_save("m.txt", texture, WDBC.target, n_estimators=1, num_leaves=2)
    assert export_model("m.txt").manifest.classes == ("class_0", "class_1")


@pytest.mark.parametrize("path", ["m.txt", "m.json"])
@pytest.mark.parametrize("labels", [MALIGNANT, WDBC.target], ids=["M is 1", "M is 0"])
def test_wdbc_columns_and_malignant_class_are_inferred(export_model, path, labels):
    train_and_save(path, WDBC.data, labels)
    model = export_model(path)
    results = model.predict_many(dict(zip(COLUMNS, row, strict=True)) for row in WDBC.data[:100])
    assert np.mean([result.label == "malignant" for result in results] == MALIGNANT[:100]) > 0.95


@pytest.mark.parametrize("scaling", [scale, minmax_scale])
def test_malignant_class_is_inferred_for_scaled_wdbc(export_model, scaling):
    train_and_save("m.txt", pd.DataFrame(rows := scaling(WDBC.data), columns=COLUMNS), WDBC.target)
    assert export_model("m.txt").predict(rows[MALIGNANT][0]).label == "malignant"
    assert "must be given scaled values" in export_model.stderr


def test_reversed_classes_are_rejected(export_model):
    train_and_save("m.txt", WDBC.data, WDBC.target)
    assert "classes seems to be in the wrong order" in export_model.get_error(
        "m.txt", spec=BINARY_SPEC
    )
    train_and_save("m.txt", pd.DataFrame(ROWS, columns=[*"abcd"]), 1 - LABELS)
    pd.DataFrame(ROWS, columns=[*"abcd"]).assign(label=LABELS).to_csv("data.csv")
    assert "wrong order" in export_model.get_error("m.txt", "--trained-on", "data.csv")
    model = export_model(
        "m.txt", "--trained-on", "data.csv", spec='classes = ["malignant", "benign"]'
    )
    assert "far outside the training range: a" in model.predict([90, 0, 0, 0]).reasons


def test_patient_hashes_are_omitted_above_limit(export_model, monkeypatch, capsys):
    monkeypatch.setattr("bcsdk_export.data.patient_hashes.MAX_HASH_COUNT", len(ROWS) - 1)
    train_and_save("m.txt", table := pd.DataFrame(ROWS, columns=[*"abcd"]))
    table.assign(label=LABELS).to_csv("data.csv")
    assert (
        "patients_sha256"
        not in export_model("m.txt", "--trained-on", "data.csv").manifest.card.training
    )
    assert main(["evaluate", str(export_model.bundle_path), "data.csv"]) == 0
    assert "lists no training patients" in capsys.readouterr().out


def test_multiclass_model_requires_class_names(export_model):
    source = train_and_save("m.json", labels=LABELS + (ROWS[:, 2] > 0))
    assert "classes is missing" in export_model.get_error("m.json")
    assert "classes has 2 names" in export_model.get_error("m.json", spec=BINARY_SPEC)
    spec = 'classes = ["a", "b", "c"]\n'
    assert "malignant is missing" in export_model.get_error("m.json", spec=spec)
    model = export_model("m.json", spec=spec + 'malignant = ["a", "c"]')
    expected = source.predict_proba(ROWS[:1])[0, [0, 2]].sum()
    assert model.predict(ROWS[0]).probability == pytest.approx(expected, abs=1e-6)


def test_early_stopped_model_with_missing_values_matches_source(export_model):
    rows = np.where(RNG.random(ROWS.shape) < [0.3, 0, 0.3, 0.3], np.nan, ROWS)
    fit_options = {"eval_set": [(rows[::-1], LABELS)], "verbose": False}
    source = train_and_save("m.json", rows, fit_options=fit_options, early_stopping_rounds=3)
    assert source.best_iteration < source.get_booster().num_boosted_rounds() - 1
    model = export_model("m.json", spec=BINARY_SPEC + "table.blanks = true")
    np.testing.assert_allclose(model.predict_proba(rows), source.predict_proba(rows), atol=1e-6)


@pytest.mark.parametrize("path", ["m.txt", "m.json"])
def test_category_labels_are_mapped(export_model, path):
    shapes = np.array(["round", "oval", "spiculé"])[LABELS + (ROWS[:, 2] > 0)]
    frame = pd.DataFrame({"size": ROWS[:, 3], "shape": pd.Categorical(shapes)})
    expected = train_and_save(path, frame).predict_proba(frame)[:, 1]
    actual = [
        result.probability for result in export_model(path).predict_many(frame.to_dict("records"))
    ]
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_members_bind_columns_by_name_for_every_rule(export_model):
    frame = pd.DataFrame(ROWS, columns=[*"abcd"])
    first = train_and_save("a.txt", frame[[*"abc"]]).predict_proba(frame[[*"abc"]])
    second = train_and_save("b.json", frame[[*"dba"]], 1 - LABELS).predict_proba(frame[[*"dba"]])[
        :, ::-1
    ]
    rules = {rule: {} for rule in ("sum", "product", "majority", "max")}
    rules["weighted"] = {"weights": [2, 1]}
    rules["logistic"] = {"weights": [0.5, 1], "bias": [0, 0.3]}
    rules["entropy_f1"] = {"f1": [[0.9, 0.8], [0.7, 0.95]]}
    spec = (
        BINARY_SPEC
        + 'members = [{file = "a.txt"}, {file = "b.json", classes = ["malignant", "benign"]}]\n'
    )
    assert "fusion is missing" in export_model.get_error(spec=spec)
    for invalid_section in (
        "weighted]",
        "weighted]\nweights = [1]",
        "weighted]\nweights = [0, 0]",
        "mean]",
    ):
        assert f"fusion.{invalid_section.partition(']')[0]} " in export_model.get_error(
            spec=f"{spec}[fusion.{invalid_section}"
        )
    for rule, keys in rules.items():
        spec += f"[fusion.{rule}]\n" + "".join(f"{key} = {value}\n" for key, value in keys.items())
    export_model(spec=spec)
    for rule, keys in rules.items():
        expected = bcsdk_kernels.fuse(np.stack([first, second], axis=1), rule, **keys)
        actual = bcsdk.load(export_model.bundle_path, rule=rule).predict_proba(ROWS)
        np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ('table.columns = ["a", "b"]', "table.columns has 2 names, but the model takes 4"),
        ('table.columns = ["b", "a", "c", "d"]', "table.columns differs from the model's columns"),
        ("table.mean = [1]", "table.mean and std do not apply to trees"),
        (BINARY_SPEC + 'image.channels = "rgb"', "image is specified, but no model has that input"),
        ('classes = ["0", "1"]', "malignant is missing"),
        (BINARY_SPEC + 'malignant = ["benign"]', "malignant contradicts"),
        (BINARY_SPEC + "thresholds.screening = 0.7", "thresholds are out of order"),
        ('members = [{file = "m.txt"}]', "members and MODEL are both specified"),
    ],
)
def test_mismatched_spec_is_rejected(export_model, spec, message):
    train_and_save("m.txt", pd.DataFrame(ROWS, columns=[*"abcd"]))
    assert message in export_model.get_error("m.txt", spec=spec)


def test_invalid_model_file_is_rejected(export_model):
    text = train_and_save("m.txt").booster_.model_to_string()
    regressor = lightgbm.LGBMRegressor(n_estimators=2, verbose=-1, n_jobs=1).fit(ROWS, LABELS)
    files = {
        "is truncated": text[: len(text) // 2].encode(),
        "LightGBM cannot read": text.replace("num_cat=", "cat=").encode(),
        "class probabilities": regressor.booster_.model_to_string().encode(),
        "XGBoost cannot read": b'{"learner": 1}',
        "pickle": pickle.dumps(regressor),
        "cannot be read as ONNX": b"id,radius\n",
    }
    for message, data in files.items():
        Path("model").write_bytes(data)
        assert message in export_model.get_error("model")
    assert "pass --to" in export_model.get_error("wdbc")


@pytest.mark.parametrize("class_count", [2, 3])
def test_xgboost_softmax_objective_gives_probabilities(export_model, class_count):
    labels = LABELS + (ROWS[:, 2] > 0) * (class_count - 2)
    source = train_and_save(
        "m.json", ROWS, labels, objective="multi:softmax", num_class=class_count
    )
    model = export_model(
        "m.json", spec=f"classes = {['normal', 'benign', 'invasive'][-class_count:]}"
    )
    expected = softmax(source.predict(ROWS, output_margin=True), axis=1)
    np.testing.assert_allclose(model.predict_proba(ROWS), expected, atol=1e-6)


@pytest.mark.parametrize("path", ["m.txt", "m.json"])
def test_logistic_regression_objective_gives_probabilities(export_model, path):
    if path == "m.txt":
        source = lightgbm.LGBMRegressor(objective="cross_entropy", n_estimators=5, verbose=-1)
        source.fit(ROWS, LABELS).booster_.save_model(path)
    else:
        source = xgboost.XGBRegressor(objective="reg:logistic", n_estimators=5, n_jobs=1)
        source.fit(ROWS, LABELS).save_model(path)
    actual = export_model(path, spec=BINARY_SPEC).predict_proba(ROWS)[:, 1]
    np.testing.assert_allclose(actual, source.predict(ROWS), atol=1e-6)


def test_directory_error_names_path_and_model_file(export_model):
    Path("saved").mkdir()
    assert "saved: it is a directory" in export_model.get_error("saved")
    train_and_save("saved/m.txt")
    assert "such as saved/m.txt" in export_model.get_error("saved")
    assert "--spec saved is a directory" in export_model.get_error("saved/m.txt", "--spec", "saved")
