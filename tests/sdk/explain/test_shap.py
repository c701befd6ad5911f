"""SHAP values and the transport plan, compared with their definitions."""

import itertools
import math
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import bcsdk
from bcsdk.bundle.input_spec import Column, ImageInput, InputSpec, TableInput
from bcsdk.bundle.manifest import Decision, OperatingPoint
from bcsdk.explain.shapley import compute_exact_shap_values, estimate_shap_values
from bcsdk.stages import Fuse, Join, Network, Resize, Sinkhorn
from bcsdk_kernels.stages import shift_prior
from support.bundles import create_color_graph, write_image_bundle
from support.tables import WDBC, create_wdbc_cells, to_csv
from support.tissue import make_tissue_image, save_image

OPERATING_POINTS = {"standard": OperatingPoint(0.5, (0.5, 0.5))}
RESIZE = Resize(inputs=("image",), outputs=("small",), width=16, height=16)
IMAGE_NETWORK = Network(inputs=("small",), outputs=("net",), file="net.onnx")
# Four inputs, with 0 for a missing value, and one hidden layer. The third input is unused.
ROW_GRAPH = """
<ir_version: 9, opset_import: ["" : 17]>
net (float[n, 4] rows) => (float[n, 2] probabilities)
<float zero = {0}, float[4, 2] first = {1, -1, 0.5, 2, 0, 0, -2, 1},
 float[2, 2] second = {0, 1, 0, -2}> {
    missing = IsNaN (rows)
    known = Where (missing, zero, rows)
    hidden = MatMul (known, first)
    activated = Tanh (hidden)
    logits = MatMul (activated, second)
    probabilities = Softmax (logits)
}
"""
FILES = {"rows.onnx": onnx.parser.parse_model(ROW_GRAPH).SerializeToString()}


def run_row_graph(row):
    hidden = np.tanh(np.nan_to_num(row) @ [[1, -1], [0.5, 2], [0, 0], [-2, 1]])
    return 1 / (1 + np.exp(-hidden @ [1, -2]))


def compute_reference_values(get_payoff, count):
    """Apply the definition: each feature's mean marginal gain over all permutations."""
    gains = np.zeros(count)
    for order in itertools.permutations(range(count)):
        present = np.zeros(count, bool)
        for feature in order:
            before = get_payoff(present)
            present[feature] = True
            gains[feature] += get_payoff(present) - before
    return gains / math.factorial(count)


def sum_attribution(attribution):
    return attribution["base"] + sum(attribution["values"].values())


@pytest.mark.parametrize("count", [1, 2, 5, 11])
def test_exact_values_match_shap_library(count):
    payoffs = np.random.default_rng(count).random(2**count)

    def get_payoff(masks):
        return payoffs[masks @ 2 ** np.arange(count)]

    assert compute_exact_shap_values(get_payoff, count) == pytest.approx(
        estimate_shap_values(get_payoff, count), abs=1e-9
    )


def test_wdbc_attributions_sum_to_probability(run_explain):
    Path("rows.csv").write_text(
        to_csv([*create_wdbc_cells(3), ["bad", *"x" * 30], create_wdbc_cells(3)[1]])
    )
    *cases, invalid, repeated = run_explain("wdbc", "rows.csv", expected_status=1)
    expected = bcsdk.load("wdbc").predict_proba(WDBC.data[[0, 100, 200]])[:, 1]
    for case, probability in zip(cases, expected, strict=True):
        columns = case["shap"]["columns"]
        members = case["shap"]["members"]
        assert [sum_attribution(columns), sum_attribution(members)] == pytest.approx(
            [probability] * 2, abs=1e-6
        )
        assert np.count_nonzero([*columns["values"].values()]) == 30
        assert [*members["values"]] == ["boosting", "forest", "svm", "mlp"]
        assert (columns["exact"], members["exact"]) == (False, True)
        assert "synthetic rows" in columns["background"]
        assert "synthetic" in (case["path"] / "columns.svg").read_text()
    assert (invalid["result"]["status"], invalid["shap"]) == ("error", {})
    assert repeated["shap"] == cases[0]["shap"]


@pytest.fixture
def risk_bundle(run_explain, tmp_path):
    fusion = Sinkhorn(
        inputs=("net", "risk"),
        outputs=("fused",),
        image_prior=0.6,
        risk_prior=0.3,
        up=0.8,
        down=0.2,
    )
    risk = Network(inputs=("table",), outputs=("risk",), file="rows.onnx")
    members = {"image": "net", "risk": "risk"}
    decision = Decision(
        probabilities="fused", operating_points=OPERATING_POINTS, members=members, biopsy="image"
    )
    table = TableInput(columns=tuple(Column(name=name) for name in "abcd"), allow_missing=True)
    inputs = InputSpec(ImageInput(subject="histology", color=True), table)
    save_image(make_tissue_image(0.5, 0), tmp_path / "a.png")
    Path("cases.csv").write_text("path,a,b,c,d\na.png,1,-0.5,3,0.2\na.png,,,,\n,0.3,,1,1\n")
    stages = RESIZE, IMAGE_NETWORK, risk, fusion
    return write_image_bundle(
        "m.bcsdk", None, FILES, stages=stages, decisions={"f": decision}, inputs=inputs
    )


def test_default_background_of_risk_record_is_all_missing(run_explain, risk_bundle, monkeypatch):
    monkeypatch.setitem(sys.modules, "shap", None)  # four columns do not need it
    both, image, record = run_explain(risk_bundle, "cases.csv")
    row = np.array([1, -0.5, 3, 0.2])
    expected = compute_reference_values(lambda present: run_row_graph(row * present), 4)
    assert [*both["shap"]["risk"]["values"].values()] == pytest.approx(expected, abs=1e-6)
    assert sum_attribution(both["shap"]["columns"]) == pytest.approx(both["result"]["probability"])
    assert sum_attribution(record["shap"]["columns"]) == pytest.approx(
        record["result"]["probability"]
    )
    assert record["shap"]["columns"]["values"]["b"] == pytest.approx(0, abs=1e-9)
    assert (image["shap"], image["transport"], record["transport"]) == ({}, None, None)
    assert (record["maps"], [*image["maps"]["missing"]]) == (None, ["risk"])


def test_background_table_replaces_default(run_explain, risk_bundle):
    rows = np.random.default_rng(0).normal(size=(5, 4))
    np.savetxt("site.csv", rows, delimiter=",", header="a,b,c,d", comments="")
    risk = run_explain(risk_bundle, "cases.csv", "--background", "site.csv")[0]["shap"]["risk"]
    row = np.array([1, -0.5, 3, 0.2])
    expected = compute_reference_values(
        lambda present: run_row_graph(np.where(present, row, rows)).mean(), 4
    )
    assert [*risk["values"].values()] == pytest.approx(expected, abs=1e-6)
    assert risk["background"] == "5 of the 5 rows of the background table"
    Path("site.csv").write_text("a,b,c,d\n1,2,x,4\n")
    assert not run_explain(risk_bundle, "cases.csv", "--background", "site.csv", expected_status=2)
    assert "site.csv, row 2" in run_explain.stderr


def test_invalid_output_for_background_omits_only_shap_values(run_explain, risk_bundle):
    manifest = bcsdk.load(risk_bundle).manifest
    graph = onnx.parser.parse_model(ROW_GRAPH.replace("MatMul (known", "MatMul (rows"))
    unchanged = {name: getattr(manifest, name) for name in ("stages", "decisions", "inputs")}
    write_image_bundle(risk_bundle, None, {"rows.onnx": graph.SerializeToString()}, **unchanged)
    Path("full.csv").write_text("a,b,c,d\n1,2,3,4\n")
    (case,) = run_explain(risk_bundle, "full.csv")
    assert (case["result"]["status"], case["shap"]) == ("ok", {})
    assert "no SHAP values" in case["notes"][0]


def test_transport_plan_accounts_for_probability_change(run_explain, risk_bundle):
    case, image_only, _ = run_explain(risk_bundle, "cases.csv", "--no-shap")
    transport = case["transport"]
    plan = np.array(transport["plan"])
    p = image_only["result"]["probability"]
    q = shift_prior(run_row_graph(np.array([1, -0.5, 3, 0.2])), 0.3, 0.6).item()
    assert [*plan.sum(axis=1), *plan.sum(axis=0)] == pytest.approx([1 - p, p, 1 - q, q], abs=1e-6)
    assert transport["moved"] == pytest.approx(case["result"]["probability"] - p)
    assert transport["moved"] == pytest.approx(0.8 * plan[0, 1] - 0.2 * plan[1, 0])
    assert transport["label_of_image_alone"] == image_only["result"]["label"]
    assert f"{transport['moved']:+.3f}" in (case["path"] / "transport.svg").read_text()
    assert f"counts as {q:.3f}" in (case["path"] / "index.html").read_text()
    assert not case["shap"]


def test_member_attribution_uses_stack_inputs_not_reported_values(run_explain, tmp_path):
    other = create_color_graph()
    other.graph.initializer[0].CopyFrom(
        onnx.numpy_helper.from_array(np.float32([[0, -0.02], [0, 0.01], [0, 0]]), "weights")
    )
    reported = [
        Fuse(inputs=(n,), outputs=(f"{n} reported",), rule="logistic", weights=(0.2,), bias=(0, 1))
        for n in ("net", "other")
    ]
    stages = (
        *(
            RESIZE,
            IMAGE_NETWORK,
            Network(inputs=("small",), outputs=("other",), file="other.onnx"),
            *reported,
        ),
        Join(inputs=("net", "other"), outputs=("joined",)),
        Network(inputs=("joined",), outputs=("stack",), file="rows.onnx"),
    )
    members = {"first": "net reported", "second": "other reported"}
    decisions = {
        "s": Decision(probabilities="stack", operating_points=OPERATING_POINTS, members=members)
    }
    files = FILES | {"other.onnx": other.SerializeToString()}
    save_image(make_tissue_image(0.5, 0), tmp_path / "a.png")
    (case,) = run_explain(
        write_image_bundle("m.bcsdk", None, files, stages=stages, decisions=decisions), "a.png"
    )
    log_odds = np.array([net["views"][0]["log_odds"] for net in case["maps"]["networks"].values()])

    def get_payoff(present):
        first, second = 1 / (1 + np.exp(-log_odds * present))
        return run_row_graph(np.array([1 - first, first, 1 - second, second]))

    expected = dict(zip(members, compute_reference_values(get_payoff, 2), strict=True))
    assert case["shap"]["members"]["values"] == pytest.approx(expected, abs=1e-4)
