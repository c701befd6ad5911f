"""The categories, missing values and ranges of an imported forest's columns."""

import csv

import lightgbm
import numpy as np
import onnx
import pandas as pd
import pytest
import scipy.sparse
import xgboost
from skl2onnx import to_onnx
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import scale

from bcsdk import InputError
from bcsdk.cli.main import main
from support.tables import WDBC

RNG = np.random.default_rng(0)
CODES = RNG.integers(0, 3, 400)
SIZES = RNG.uniform(5, 50, 400).round(1)
LABELS = ((CODES == 1) * 2 + SIZES / 25 + RNG.normal(0, 0.5, 400) > 2).astype(int)
SPEC = 'classes = ["benign", "malignant"]\n'
PATHS = ["m.txt", "m.json"]


def train_and_save(path, rows, labels=LABELS, fit_options=None, **settings):
    settings = {"n_estimators": 10, "n_jobs": 1} | settings
    if path.endswith(".txt"):
        model = lightgbm.LGBMClassifier(verbose=-1, min_data_per_group=5, **settings)
        model.fit(rows, labels, **(fit_options or {})).booster_.save_model(path)
    else:
        model = xgboost.XGBClassifier(enable_categorical=True, **settings)
        model.fit(rows, labels).save_model(path)
    return model


def create_frame(categories, ordered=False):
    return pd.DataFrame(
        {"size": SIZES, "grade": pd.Categorical.from_codes(CODES, categories, ordered)}
    )


def assert_csv_matches_source(model, source, frame):
    rows = csv.DictReader(frame.to_csv(index=False).splitlines())
    actual = [result.probability for result in model.predict_many(rows)]
    np.testing.assert_allclose(actual, source.predict_proba(frame)[:, 1], atol=1e-6)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(
    "categories",
    [
        ["<2", "2-5", ">5"],
        ["ER+", "ER-", "ER?"],
        ["1", "2", "3+"],
        ["None", "a", "A"],
        [1, 2, 3],
        [2, 0, 1],
        [-1, 10, 5],
        ["3", "1", "2"],
    ],
    ids=str,
)
def test_categories_match_source_library(export_model, path, categories):
    source = train_and_save(path, frame := create_frame(categories))
    model = export_model(path, spec=SPEC)
    assert_csv_matches_source(model, source, frame)
    with pytest.raises(InputError, match="grade must be one of"):
        model.predict({"size": 20, "grade": 7})
    assert main(["inspect", str(export_model.bundle_path), "--check"]) == 0


def test_fractional_categories_match_source_library(export_model):
    source = train_and_save("m.txt", frame := create_frame([0.5, 2.5, 1.5]))
    assert_csv_matches_source(export_model("m.txt", spec=SPEC), source, frame)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(
    ("categories", "cell"),
    [(["<2", "2-5", ">5"], "<5"), (["G1", "G2", "G3"], "2"), ([1, 2, 3], 0)],
    ids=str,
)
def test_unknown_category_fails_its_row(export_model, path, categories, cell):
    train_and_save(path, create_frame(categories))
    with pytest.raises(InputError, match="grade must be one of"):
        export_model(path, spec=SPEC).predict({"size": 20, "grade": cell})


@pytest.mark.parametrize("categorical_feature", ["auto", ["stage", "grade"], ["grade"]], ids=str)
def test_ordered_lightgbm_categories_are_assigned_to_columns(export_model, categorical_feature):
    frame = create_frame([30, 10, 20], ordered=True)
    frame.insert(0, "stage", CODES[::-1] + 3)
    frame.insert(0, "is_left", LABELS[::-1])
    source = train_and_save(
        "m.txt", frame, fit_options={"categorical_feature": categorical_feature}
    )
    assert_csv_matches_source(export_model("m.txt", spec=SPEC), source, frame)


def test_ambiguous_lightgbm_categories_require_spec_key(export_model):
    frame = create_frame(["low", "medium", "high"], ordered=True).assign(children=CODES[::-1])
    source = train_and_save("m.txt", frame)
    assert "table.categorical is missing" in export_model.get_error("m.txt", spec=SPEC)
    assert "do not fit" in export_model.get_error(
        "m.txt", spec=SPEC + 'table.categorical = ["size"]'
    )
    model = export_model("m.txt", spec=SPEC + 'table.categorical = ["grade"]')
    assert_csv_matches_source(model, source, frame)


@pytest.mark.parametrize("missing", [-999, -999.9, 0, "sparse"])
def test_missing_value_of_training_is_declared_or_flagged(export_model, missing):
    sentinel = 0 if missing == "sparse" else missing
    is_missing = RNG.random(400) < np.where(LABELS, 0.5, 0.1)
    rows = np.column_stack([np.where(is_missing, sentinel, SIZES), CODES + 1])
    if missing == "sparse":
        source = train_and_save("m.json", matrix := scipy.sparse.csr_matrix(rows))
    else:
        source = train_and_save("m.json", matrix := rows, missing=missing)

    def find_outliers(model):
        return ["value_outlier" in result.reason_codes for result in model.predict_many(rows)]

    assert find_outliers(export_model("m.json", spec=SPEC)) == is_missing.tolist()
    assert "table.missing" in export_model.stderr
    pd.DataFrame(rows, columns=["f0", "f1"]).assign(label=LABELS).to_csv("data.csv")
    options = "--trained-on", "data.csv"
    assert "table.missing is missing" in export_model.get_error("m.json", *options, spec=SPEC)
    for argv in ((), options):
        model = export_model("m.json", *argv, spec=f"{SPEC}table.missing = {sentinel}")
        np.testing.assert_allclose(
            model.predict_proba(rows), source.predict_proba(matrix), atol=1e-6
        )
        assert not any(find_outliers(model))
        assert "value_outlier" in model.predict([-500, 1]).reason_codes


@pytest.mark.parametrize("path", [*PATHS, "m.onnx"])
@pytest.mark.parametrize("is_scaled", [False, True])
def test_splits_flag_extreme_values_but_not_held_out_rows(export_model, path, is_scaled):
    data = scale(WDBC.data) if is_scaled else WDBC.data
    rows, held_out, labels, _ = train_test_split(data, WDBC.target == 0, random_state=0)
    spec = f"{SPEC}table.columns = {[f'x{index}' for index in range(30)]}\n"
    if path == "m.onnx":
        forest = RandomForestClassifier(20, random_state=0).fit(rows, labels.astype(int))
        onnx.save(to_onnx(forest, rows[:1].astype(np.float32)), path)
        spec += 'output = "probabilities"'
    else:
        train_and_save(path, rows, labels, n_estimators=50)
    model = export_model(path, spec=spec)
    results = list(model.predict_many(held_out))
    assert not any("value_outlier" in r.reason_codes or r.warning_codes for r in results)
    extreme = np.where(np.arange(30) == 23, -1e9, held_out[0])
    noise = [] if is_scaled else [*RNG.normal(size=(20, 30)), *RNG.random((20, 30))]
    for row in (extreme, -extreme, *noise):
        assert "value_outlier" in model.predict(row).reason_codes


def test_network_without_training_data_has_warning_code(export_model):
    rows = np.column_stack([SIZES, CODES]).astype(np.float32)
    onnx.save(to_onnx(LogisticRegression().fit(rows, LABELS), rows[:1]), "m.onnx")
    spec = SPEC + 'output = "probabilities"\ntable.columns = ["size", "grade"]'
    result = export_model("m.onnx", spec=spec).predict([5, 0])
    assert list(result.warning_codes) == ["no_training_check"] and not result.review
    pd.DataFrame(rows, columns=["size", "grade"]).assign(label=LABELS).to_csv("data.csv")
    model = export_model("m.onnx", "--trained-on", "data.csv", spec=spec)
    assert not model.predict([5, 0]).warning_codes
