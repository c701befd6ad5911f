"""The single-row fast path gives the batch path's result, or leaves the case to it."""

import concurrent.futures

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from sklearn.datasets import load_breast_cancer
from sklearn.ensemble import RandomForestClassifier

import bcsdk
from bcsdk.bundle.input_spec import Column, ImageInput, InputSpec, TableInput
from bcsdk.bundle.manifest import Decision, OperatingPoint
from bcsdk.loading import LoadOptions, load_model
from bcsdk.stages import Join, Network, Resize, Select, Sinkhorn, TreeEnsemble
from bcsdk_export.data.bcsc import PREDICTORS
from bcsdk_export.forests import compile_forest
from support.bundles import write_image_bundle

SIZE_COLUMN = Column(name="size", training_range=(0, 50))
STAGE_COLUMN = Column(name="stage", codes=(0, 1), category_labels={"1": 0, "II": 1})
COLUMNS = (*PREDICTORS[:-1], SIZE_COLUMN, STAGE_COLUMN)
HEADERS = [*(column.name for column in COLUMNS), "id", "age", "bmi", "race", "density", "image"]
CELLS = st.sampled_from(
    [0, 1, 1.0, 2, 3, 9, 27.5, 52, 1e31, 10**400, np.nan, None, True, np.False_, np.int64(2)]
) | st.sampled_from(["", "1", "yes", "C", "black", "II", "27,5", [1]])
WDBC_ROWS = load_breast_cancer().data


def fit_forest(feature_count):
    rng = np.random.default_rng(feature_count)
    rows = rng.choice([0, 0.5, 1, 2, 3, np.nan], (200, feature_count))
    forest = RandomForestClassifier(4, max_depth=6, random_state=0)
    return compile_forest(forest.fit(rows, rng.random(200) < 0.5))


def write_risk_bundle(path, **decision_changes):
    """Write an image model that is fused with two stacked forests on COLUMNS."""
    stages = (
        Resize(inputs=("image",), outputs=("small",), width=16, height=16),
        Network(inputs=("small",), outputs=("net",), file="net.onnx"),
        Select(inputs=("table",), outputs=("subset",), columns=(8, 0, 10)),
        TreeEnsemble(inputs=("subset",), outputs=("domain",), file="domain.forest"),
        Join(inputs=("domain", "table"), outputs=("joined",)),
        TreeEnsemble(inputs=("joined",), outputs=("risk",), file="risk.forest"),
        Sinkhorn(
            inputs=("net", "risk"),
            outputs=("fused",),
            image_prior=0.5,
            risk_prior=0.1,
            up=0.5,
            down=0.2,
        ),
    )
    decision = Decision(
        probabilities="fused",
        operating_points={"standard": OperatingPoint(0.5, (0.45, 0.55))},
        members={"image": "net", "risk": "risk"},
        biopsy="image",
    )
    return write_image_bundle(
        path,
        files={"domain.forest": fit_forest(3), "risk.forest": fit_forest(len(COLUMNS) + 2)},
        inputs=InputSpec(
            ImageInput(subject="histology", color=True),
            TableInput(columns=COLUMNS, allow_missing=True),
        ),
        stages=stages,
        decisions={"fused": replace(decision, **decision_changes)},
    )


@pytest.fixture(scope="module")
def risk_model(tmp_path_factory):
    return bcsdk.load(write_risk_bundle(tmp_path_factory.mktemp("risk") / "risk.bcsdk"), threads=1)


def predict_as_batch(model, case):
    (result,) = model.predict_many([case])
    return result


@given(st.dictionaries(st.sampled_from(HEADERS), CELLS, max_size=3))
def test_mapping_matches_batch_path(risk_model, case):
    if (actual := risk_model.predict_single_row(case)) is not None:
        assert actual == predict_as_batch(risk_model, case)


@given(st.integers(0, len(COLUMNS) - 1), CELLS, st.sampled_from([list, tuple, np.array]))
def test_sequence_matches_batch_path(risk_model, index, cell, container):
    case = [1.0] * len(COLUMNS)
    case[index] = cell if container is not np.array or isinstance(cell, float) else 2
    if (actual := risk_model.predict_single_row(container(case))) is not None:
        assert actual == predict_as_batch(risk_model, container(case))


@pytest.mark.parametrize(
    "case",
    [
        {"id": 7, "age": 52, "bmi": 27.5, "density": "C", "family_history": True, "stage": "1"},
        {"race": "Black", "menopaus": False, "age_menarche": 9, "size": 3, "bmi_group": None},
        np.array([6, 9, np.nan, 1, 4, 2, 0, 2, 1, 12.5, 1], np.float32),
        np.ones(2 * len(COLUMNS))[::2],
        [6, "white", "no", 1, 4, "D", np.nan, 2, 1, 12.5, "II"],
    ],
)
def test_labels_measurements_and_missing_values_take_fast_path(risk_model, case):
    actual = risk_model.predict_single_row(case)
    assert actual == predict_as_batch(risk_model, case)
    assert actual.members["image"] is None and "no_image" in actual.reason_codes


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ({"race_eth": 7}, "race_eth must be one of"),
        ({"age": 5}, "age must be from 18 to 120"),
        ({"age": 52, "age_group_5_years": 1}, "contradicts"),
        ({"race_eth": 9}, "the case needs"),
        ({"size": 1e31}, "size is too large"),
    ],
)
def test_invalid_record_raises_batch_path_error(risk_model, case, message):
    with pytest.raises(bcsdk.InputError, match=message):
        risk_model.predict(case)


def test_output_of_wrong_width_raises_bundle_error(tmp_path):
    model = bcsdk.load(write_risk_bundle(tmp_path / "risk.bcsdk", flags={"subset": "reason"}))
    for _ in range(2):
        with pytest.raises(bcsdk.BundleError, match="stage subset returned shape"):
            model.predict({"age": 52})


def test_results_do_not_share_reasons(risk_model):
    first, second = risk_model.predict_many([{"age": 52}] * 2)
    assert first.reasons == second.reasons and first.reasons is not second.reasons


def test_wrapped_stages_give_same_results_as_kernels(wdbc):
    def wrap_stage(stage, function):
        return lambda *inputs: function(*inputs)

    wrapped = load_model("wdbc", LoadOptions(), wrap_stage=wrap_stage)
    for row in WDBC_ROWS[::20]:
        expected = predict_as_batch(wdbc, row)
        assert wdbc.predict_single_row(row) == wrapped.predict_single_row(row) == expected


def test_concurrent_first_calls_give_serial_results(wdbc):
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(bcsdk.load("wdbc").predict, WDBC_ROWS))
    assert actual == list(map(wdbc.predict, WDBC_ROWS))
