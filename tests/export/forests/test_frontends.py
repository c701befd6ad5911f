"""Compiled and exported forests, compared with the libraries that trained them."""

import functools
import struct
import types

import lightgbm as lgb
import numpy as np
import onnxruntime
import pytest
import treelite
import xgboost as xgb
from hypothesis import given
from hypothesis import strategies as st
from sklearn import ensemble, linear_model, tree

from bcsdk.errors import UsageError
from bcsdk_export.forests import compile_forest, to_treelite
from bcsdk_export.forests.exporters import export_onnx, export_treelite
from bcsdk_export.forests.packed import pack_forest, unpack_forest
from bcsdk_kernels.forest import Forest

rng = np.random.default_rng(0)
COMPLETE_ROWS = rng.normal(size=(1500, 6))
COMPLETE_ROWS[:, 1] = rng.integers(-2, 3, len(COMPLETE_ROWS))  # splits at zero and at integers
COMPLETE_ROWS[:, 2] = rng.choice([0, 1, 2, 3, 5, 8, 40, 70], len(COMPLETE_ROWS))
COMPLETE_ROWS[:, 4] = rng.integers(0, 400, len(COMPLETE_ROWS))
TARGETS = (
    COMPLETE_ROWS[:, 0] * COMPLETE_ROWS[:, 1]
    + COMPLETE_ROWS[:, 2] % 3
    - 1
    + COMPLETE_ROWS[:, 3]
    + rng.normal(size=len(COMPLETE_ROWS))
)
TARGETS += COMPLETE_ROWS[:, 4] % 2
BINARY_LABELS, MULTICLASS_LABELS = (TARGETS > 0).astype(int), np.digitize(TARGETS, [-1, 0.5, 2])
ROWS_WITH_NAN = np.where(
    (rng.random(COMPLETE_ROWS.shape) < 0.1) & (np.arange(6) < 5), np.nan, COMPLETE_ROWS
)
TARGET_PAIRS = np.stack([TARGETS, -3 * TARGETS + COMPLETE_ROWS[:, 5]], axis=1)
NUMERIC_OPTIONS = {"feature_types": None, "enable_categorical": False}


def fit_lightgbm(target=BINARY_LABELS, categories=(2,), **options):
    model_type = lgb.LGBMRegressor if target.dtype.kind == "f" else lgb.LGBMClassifier
    model = model_type(
        **{"n_estimators": 12, "min_data_per_group": 1} | options, verbose=-1, n_jobs=1
    )
    return model.fit(ROWS_WITH_NAN, target, categorical_feature=list(categories))


def fit_xgboost(target=BINARY_LABELS, **options):
    model_type = xgb.XGBRegressor if target.dtype.kind == "f" else xgb.XGBClassifier
    categories = {"feature_types": list("qqcqqq"), "enable_categorical": True}
    return model_type(**{"n_estimators": 12} | categories | options, n_jobs=1).fit(
        ROWS_WITH_NAN, target
    )


def fit_sklearn(model_type, target=BINARY_LABELS, rows=ROWS_WITH_NAN, **options):
    return model_type(**options, random_state=0).fit(rows, target)


def fit_histogram_boosting(target=BINARY_LABELS, **options):
    model_type = ensemble.HistGradientBoostingClassifier
    if target.dtype.kind == "f":
        model_type = ensemble.HistGradientBoostingRegressor
    return fit_sklearn(model_type, target, max_iter=8, **options)


def fit_gradient_boosting(target=BINARY_LABELS, **options):
    options = {"n_estimators": 8} | options
    return fit_sklearn(ensemble.GradientBoostingClassifier, target, COMPLETE_ROWS, **options)


def fit_early_stopped_lightgbm():
    data, validation_data = (
        lgb.Dataset(ROWS_WITH_NAN[:300], BINARY_LABELS[:300]),
        lgb.Dataset(ROWS_WITH_NAN[300:], BINARY_LABELS[300:]),
    )
    options = {"objective": "binary", "learning_rate": 0.8, "verbose": -1, "num_threads": 1}
    callbacks = [lgb.early_stopping(5, verbose=False)]
    model = lgb.train(
        options, data, 50, [validation_data], callbacks=callbacks, keep_training_booster=True
    )
    assert model.best_iteration < model.num_trees()
    return model


def fit_early_stopped_xgboost():
    model = xgb.XGBClassifier(learning_rate=0.9, early_stopping_rounds=5, n_jobs=1)
    model.fit(
        ROWS_WITH_NAN[:300],
        BINARY_LABELS[:300],
        eval_set=[(ROWS_WITH_NAN[300:], BINARY_LABELS[300:])],
        verbose=False,
    )
    assert model.best_iteration + 1 < model.get_booster().num_boosted_rounds()
    return model


MODELS = {
    "lightgbm": lambda: fit_lightgbm(n_estimators=300, num_leaves=12),
    "lightgbm classes": lambda: fit_lightgbm(MULTICLASS_LABELS),
    "lightgbm one against all": lambda: fit_lightgbm(
        MULTICLASS_LABELS, objective="multiclassova", sigmoid=0.7
    ),
    "lightgbm 200 leaves": lambda: fit_lightgbm(num_leaves=200, min_child_samples=2, max_bin=1000),
    "lightgbm deep": lambda: fit_lightgbm(
        TARGETS, num_leaves=600, min_child_samples=1, n_estimators=3
    ),
    "lightgbm many categories": lambda: fit_lightgbm(
        categories=(2, 4), cat_smooth=0, min_data_in_bin=1
    ),
    "lightgbm large values": lambda: fit_lightgbm(TARGETS * 1e5),
    "lightgbm poisson": lambda: fit_lightgbm(np.abs(TARGETS), objective="poisson"),
    "lightgbm forest": lambda: fit_lightgbm(
        MULTICLASS_LABELS, boosting_type="rf", subsample=0.5, subsample_freq=1
    ),
    "lightgbm dart": lambda: fit_lightgbm(boosting_type="dart", drop_rate=0.5),
    "lightgbm without missing": lambda: fit_lightgbm(use_missing=False),
    "lightgbm no splits": lambda: fit_lightgbm(min_child_samples=1000),
    "lightgbm stopped": fit_early_stopped_lightgbm,
    "xgboost": lambda: fit_xgboost(n_estimators=300, max_depth=4),
    "xgboost classes": lambda: fit_xgboost(MULTICLASS_LABELS),
    "xgboost one-hot": lambda: fit_xgboost(max_cat_to_onehot=100),
    "xgboost exact": lambda: fit_xgboost(tree_method="exact", **NUMERIC_OPTIONS),
    "xgboost large values": lambda: fit_xgboost(TARGETS * 1e3),
    "xgboost deep": lambda: fit_xgboost(TARGETS, max_depth=30, reg_lambda=0, n_estimators=3),
    "xgboost two targets": lambda: fit_xgboost(TARGET_PAIRS),
    "xgboost vector leaves": lambda: fit_xgboost(
        MULTICLASS_LABELS, multi_strategy="multi_output_tree", **NUMERIC_OPTIONS
    ),
    "xgboost softmax": lambda: fit_xgboost(MULTICLASS_LABELS, objective="multi:softmax"),
    "xgboost poisson": lambda: fit_xgboost(np.abs(TARGETS) / 9, objective="count:poisson"),
    "xgboost dart": lambda: fit_xgboost(booster="dart", rate_drop=0.3),
    "xgboost forest": lambda: fit_xgboost(n_estimators=1, num_parallel_tree=8, subsample=0.6),
    "xgboost stopped": fit_early_stopped_xgboost,
    "forest": lambda: fit_sklearn(ensemble.RandomForestClassifier, n_estimators=8),
    "forest classes": lambda: fit_sklearn(
        ensemble.RandomForestClassifier, MULTICLASS_LABELS, n_estimators=8, max_depth=7
    ),
    "forest two targets": lambda: fit_sklearn(
        ensemble.RandomForestRegressor, TARGET_PAIRS, n_estimators=3
    ),
    "extra trees": lambda: fit_sklearn(
        ensemble.ExtraTreesClassifier, MULTICLASS_LABELS, n_estimators=5
    ),
    "boosting": fit_gradient_boosting,
    "boosting classes": lambda: fit_gradient_boosting(MULTICLASS_LABELS),
    "boosting exponential": lambda: fit_gradient_boosting(loss="exponential"),
    "boosting stopped": lambda: fit_gradient_boosting(
        n_estimators=99, n_iter_no_change=1, learning_rate=1
    ),
    "boosting values": lambda: fit_sklearn(
        ensemble.GradientBoostingRegressor, TARGETS, COMPLETE_ROWS, n_estimators=8, loss="huber"
    ),
    "histogram": lambda: fit_histogram_boosting(categorical_features=[2]),
    "histogram classes": lambda: fit_histogram_boosting(MULTICLASS_LABELS),
    "histogram poisson": lambda: fit_histogram_boosting(np.abs(TARGETS), loss="poisson"),
    "tree": lambda: fit_sklearn(tree.DecisionTreeClassifier, class_weight="balanced", max_depth=8),
    "tree values": lambda: fit_sklearn(tree.DecisionTreeRegressor, TARGETS),
}

EDGE_VALUES = [
    np.nan,
    np.inf,
    -np.inf,
    0.0,
    -0.0,
    1e-36,
    -1e-36,
    float(np.float32(-1e-35)),
    1e-300,
    -0.5,
]
EDGE_VALUES += [
    0.9999999999999999,
    2.9999999999,
    2.5,
    -1.0,
    4.0,
    31.0,
    32.0,
    254.0,
    255.0,
    256.0,
    1e9,
    1e30,
]


@functools.cache
def get_model_and_forest(name):
    model = MODELS[name]()
    return model, Forest(compile_forest(model))


@functools.cache
def get_boundary_values(name):
    """Return, by feature, each threshold and its float32 and float64 neighbors."""
    imported = to_treelite(get_model_and_forest(name)[0])
    trees = [imported.get_tree_accessor(i) for i in range(imported.num_tree)]
    features = np.concatenate([accessor.get_field("split_index") for accessor in trees])
    thresholds = np.concatenate([accessor.get_field("threshold") for accessor in trees]).clip(
        -1e30, 1e30
    )
    boundary_values = [thresholds]
    for dtype in (np.float32, np.float64):
        boundary_values += [
            np.nextafter(thresholds.astype(dtype), dtype(direction))
            for direction in (-np.inf, np.inf)
        ]
    return [
        np.array(boundary_values)[:, features == feature].ravel()
        for feature in range(COMPLETE_ROWS.shape[1])
    ]


def sample_boundary_rows(name, seed, row_count):
    generator = np.random.default_rng(seed)
    rows = ROWS_WITH_NAN[generator.integers(len(ROWS_WITH_NAN), size=row_count)]
    for column, boundary_values in zip(rows.T, get_boundary_values(name), strict=True):
        for values, fraction in ((boundary_values, 0.4), (EDGE_VALUES, 0.15)):
            is_replaced = (generator.random(row_count) < fraction) & (len(values) > 0)
            column[is_replaced] = generator.choice(values, is_replaced.sum())
    return rows


def replace_unsupported_values(name, rows):
    """Replace the values for which the source library raises an error."""
    if name.startswith(("lightgbm", "histogram classes")):
        return rows
    missing = 0.0 if name.startswith("boosting") else np.nan
    return np.nan_to_num(rows, nan=missing, posinf=3e38, neginf=-3e38)


def assert_matches_source(name, rows):
    model, forest = get_model_and_forest(name)
    expected = getattr(model, "predict_proba", model.predict)(rows)
    if isinstance(model, lgb.Booster):
        expected = np.stack([1 - expected, expected], axis=1)
    expected = expected.reshape(len(rows), -1)
    np.testing.assert_allclose(forest.predict(rows), expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.filterwarnings("ignore:invalid value encountered in reduce")  # scikit-learn sums rows
def test_predictions_match_source_library(name, dtype, isa):
    assert_matches_source(
        name, replace_unsupported_values(name, sample_boundary_rows(name, 0, 1200)).astype(dtype)
    )


@pytest.mark.parametrize("name", ["lightgbm", "xgboost classes", "forest", "histogram"])
@given(data=st.data())
def test_arbitrary_values_match_source_library(name, data):
    columns = [
        st.sampled_from(EDGE_VALUES)
        | st.sampled_from([0.0, *boundary_values])
        | st.floats(-1e38, 1e38)
        for boundary_values in get_boundary_values(name)
    ]
    rows = np.array(data.draw(st.lists(st.tuples(*columns), min_size=1, max_size=4)))
    repeat_count = data.draw(st.sampled_from([1, 70]))
    assert_matches_source(name, replace_unsupported_values(name, np.tile(rows, (repeat_count, 1))))


@pytest.mark.parametrize("name", MODELS)
def test_prediction_is_independent_of_batch_size(name, isa):
    forest, rows = get_model_and_forest(name)[1], sample_boundary_rows(name, 1, 1100)
    expected = np.concatenate([forest.predict(row[None]) for row in rows])
    for row_count in (0, 2, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 129, 255, 257, 511, 513, 1100):
        np.testing.assert_array_equal(forest.predict(rows[:row_count]), expected[:row_count])


def test_xgboost_booster_ends_at_best_iteration():
    model, _ = get_model_and_forest("xgboost stopped")
    assert compile_forest(model.get_booster()) == compile_forest(model)


def compute_squared_error_gradients(target, predicted):
    return predicted - target, np.ones(len(target))


@pytest.mark.parametrize(
    ("reason", "make_model"),
    [
        ("zero_as_missing", lambda: fit_lightgbm(zero_as_missing=True)),
        ("linear_tree", lambda: fit_lightgbm(linear_tree=True)),
        ("signed_square", lambda: fit_lightgbm(TARGETS, reg_sqrt=True)),
        ("'identity'", lambda: fit_lightgbm(objective=compute_squared_error_gradients)),
        ("'identity'", lambda: fit_xgboost(objective="binary:logitraw")),
        ("hinge", lambda: fit_xgboost(objective="binary:hinge")),
        (
            "missing=0",
            lambda: xgb.XGBClassifier(n_estimators=1, missing=0).fit(COMPLETE_ROWS, BINARY_LABELS),
        ),
        (
            "gblinear",
            lambda: xgb.XGBClassifier(booster="gblinear", n_jobs=1).fit(
                COMPLETE_ROWS, BINARY_LABELS
            ),
        ),
        (
            "more than one target",
            lambda: fit_sklearn(tree.DecisionTreeClassifier, TARGET_PAIRS > 0),
        ),
        (
            "not an integer",
            lambda: fit_histogram_boosting(rows=COMPLETE_ROWS / 2, categorical_features=[2]),
        ),
        ("init", lambda: fit_gradient_boosting(init=linear_model.LogisticRegression(max_iter=999))),
        ("IsolationForest", lambda: ensemble.IsolationForest(n_estimators=2).fit(COMPLETE_ROWS)),
        (
            "AdaBoost",
            lambda: fit_sklearn(ensemble.AdaBoostClassifier, rows=COMPLETE_ROWS, n_estimators=2),
        ),
        ("LinearRegression", lambda: linear_model.LinearRegression().fit(COMPLETE_ROWS, TARGETS)),
        ("not fitted", ensemble.RandomForestClassifier),
        ("not fitted", lgb.LGBMClassifier),
        ("not fitted", xgb.XGBClassifier),
        ("got str", lambda: "model.txt"),
    ],
)
def test_unsupported_model_error_names_cause(reason, make_model):
    model = make_model()
    with pytest.raises(UsageError, match=reason):
        compile_forest(model)


@pytest.mark.parametrize("name", MODELS)
def test_exported_formats_match_kernel(name):
    model, forest = get_model_and_forest(name)
    packed, rows = compile_forest(model), sample_boundary_rows(name, 0, 300)
    assert pack_forest(unpack_forest(packed)) == packed
    tolerance = {"rtol": 1e-5, "atol": 1e-6 * np.abs(forest.predict(rows)).max()}
    (actual,) = onnxruntime.InferenceSession(export_onnx(packed)).run(None, {"rows": rows})
    np.testing.assert_allclose(actual, forest.predict(rows), **tolerance)
    rows[:, [2, 4]] = rows[:, [2, 4]].round()  # Treelite rounds fractional categories differently
    checkpoint = treelite.Model.deserialize_bytes(export_treelite(packed))
    actual = treelite.gtil.predict(checkpoint, rows, nthread=1).reshape(len(rows), -1)
    np.testing.assert_allclose(actual, forest.predict(rows)[:, -actual.shape[1] :], **tolerance)


@pytest.mark.parametrize("name", ["lightgbm classes", "xgboost one-hot", "tree"])
def test_tl2cgen_compiles_exported_checkpoint(tmp_path, name):
    """TL2cgen 1.0 reads only version 4, whichever Treelite release wrote the checkpoint."""
    tl2cgen = pytest.importorskip("tl2cgen")
    model, forest = get_model_and_forest(name)
    checkpoint = export_treelite(compile_forest(model))
    assert struct.unpack_from("<i", checkpoint) == (4,)
    source = types.SimpleNamespace(serialize_bytes=lambda: checkpoint)
    tl2cgen.export_lib(source, "gcc", tmp_path / "model.so", nthread=1, options=["-O0"])
    predictor = tl2cgen.Predictor(tmp_path / "model.so", nthread=1)
    actual = predictor.predict(tl2cgen.DMatrix(ROWS_WITH_NAN)).reshape(len(ROWS_WITH_NAN), -1)
    np.testing.assert_allclose(
        actual, forest.predict(ROWS_WITH_NAN)[:, -actual.shape[1] :], atol=1e-5
    )
