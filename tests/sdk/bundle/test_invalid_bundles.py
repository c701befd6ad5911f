"""Bundles with valid checksums and invalid or unsafe content."""

import io
import random
import subprocess

import numpy as np
import pytest
from onnx import helper, numpy_helper
from onnx.external_data_helper import set_external_data

import bcsdk
from bcsdk.cli.main import main
from bcsdk_export.synthetic import stained_tissue
from support.bundles import WEIGHTS, create_color_graph, write_image_bundle
from support.cli import BCSDK_COMMAND
from support.invalid_bundles import (
    MODELS,
    create_mammogram_model,
    create_manifest,
    create_stage,
    get_outcome,
    mutate_manifest,
    write_raw_bundle,
)

ENGINES = ["onnxruntime", "openvino"]
TISSUE = stained_tissue(16, 16, 0)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", MODELS)
def test_mutated_manifest_is_rejected_or_gives_probabilities(tmp_path, name):
    manifest, files, cases = MODELS[name]()
    profile = "fast" if "fast" in manifest else "exact"
    valid_outcome = get_outcome(write_raw_bundle(tmp_path / "x", manifest, files), cases, profile)
    assert valid_outcome == profile
    outcomes = {
        get_outcome(write_raw_bundle(tmp_path / "x", mutant, files), cases, profile)
        for mutant in (mutate_manifest(manifest, random.Random(seed)) for seed in range(150))
    }
    assert outcomes >= {"rejected", valid_outcome}


def iter_doubling_stages(count):
    for n in range(count):
        yield create_stage("join", f"a{n}" if n else "table", f"b{n}")
        yield create_stage("join", f"a{n} b{n}" if n else "table b0", f"a{n + 1}")


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ([*iter_doubling_stages(60), create_stage("join", "a60", "x")], "at most 65,536 values"),
        ([*iter_doubling_stages(200), create_stage("join", "a200", "x")], "length <= 256"),
        ([create_stage("select", "table", "x", columns=[2**63])], "columns"),
        ([create_stage("join", "table", "x x")], "already exists"),
        ([create_stage("join", "table", "x")], "is not a probability"),
        (
            [
                create_stage("lbp_histogram", "image", "h", points=24, method="default"),
                create_stage("join", "h", "x"),
            ],
            "at most 65,536 bins",
        ),
        (
            [
                create_stage("resize", "image", "dot", width=1, height=1),
                create_stage("tiles", "dot image image", "tiles"),
                create_stage("join", "tiles", "x"),
            ],
            "at most 4,096 tiles",
        ),
    ],
    ids=["wide", "long", "index", "outputs", "no probability", "bins", "tiles"],
)
def test_stage_limits_are_enforced(tmp_path, stages, message):
    manifest, _, (case, _) = create_mammogram_model()
    manifest = create_manifest(manifest["inputs"], stages, probabilities="x", max_spread=None)
    with pytest.raises(bcsdk.Error, match=message):
        bcsdk.load(write_raw_bundle(tmp_path / "x", manifest, {})).predict(case)


def create_npy_header(kind, shape):
    fields = {"descr": kind, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), fields)
    return file.getvalue()


@pytest.mark.parametrize(
    "data",
    [
        create_npy_header("|O", (1,)) + b"cos\nabort\n(tR.",
        create_npy_header("<f4", (2**25, 2**25)),
        create_npy_header("|V0", (2**16, 2**16)),
        create_npy_header("<f4", (3, 2)).replace(b"}", b"("),
    ],
    ids=["pickle", "huge", "empty items", "header"],
)
def test_invalid_array_file_is_rejected(tmp_path, data):
    manifest, files, _ = create_mammogram_model()
    with pytest.raises(bcsdk.BundleError, match=r"linear\.npy"):
        bcsdk.load(write_raw_bundle(tmp_path / "x", manifest, files | {"linear.npy": data}))


def create_external_tensor():
    tensor = numpy_helper.from_array(WEIGHTS, "external")
    set_external_data(tensor, "weights.bin")
    tensor.ClearField("raw_data")
    return tensor


def create_external_data_graph(kind):
    model = create_color_graph()
    constant = helper.make_node("Constant", [], ["constant"], value=create_external_tensor())
    if kind == "unused":
        model.graph.initializer.append(create_external_tensor())
    elif kind == "used":
        model.graph.initializer.append(create_external_tensor())
        model.graph.node[2].input[1] = "external"
    elif kind == "constant":
        model.graph.node.append(constant)
    elif kind == "sparse":
        model.graph.sparse_initializer.add().values.CopyFrom(create_external_tensor())
    elif kind == "branch":
        branch = helper.make_graph([constant], "branch", [], [])
        model.graph.node.append(helper.make_node("If", ["mean"], ["z"], then_branch=branch))
    elif kind == "function":
        model.functions.add().node.append(constant)
    return model


@pytest.mark.parametrize("kind", ["used", "unused", "constant", "sparse", "branch", "function"])
def test_commands_reject_graph_with_external_data(tmp_path, monkeypatch, capsys, kind):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "weights.bin").write_bytes(WEIGHTS.tobytes())
    write_image_bundle(tmp_path / "x", create_external_data_graph(kind))
    commands = [f"infer x weights.bin --engine {engine}" for engine in ENGINES]
    commands += [f"export x --to {form} -o out" for form in ("onnx", "openvino", "treelite")]
    for command in commands:
        assert main(command.split()) == 2
        assert "net.onnx references external data" in capsys.readouterr().err
    assert not any(tmp_path.glob("out/*"))


def test_loop_operator_is_rejected_but_not_its_name_in_text(tmp_path):
    model = create_color_graph()
    model.graph.node[0].name = model.doc_string = "Loop location"
    bcsdk.load(write_image_bundle(tmp_path / "x", model))
    model.graph.node[0].op_type = "Loop"
    with pytest.raises(bcsdk.BundleError, match="contains a Loop"):
        bcsdk.load(write_image_bundle(tmp_path / "x", model))


@pytest.mark.parametrize("engine", ENGINES)
def test_malformed_graph_does_not_crash_engine(tmp_path, engine):
    model = create_color_graph()
    model.graph.node[3].op_type = "Conv"  # without weights
    command = [
        *BCSDK_COMMAND,
        "infer",
        write_image_bundle(tmp_path / "x", model),
        "a.png",
        "--engine",
        engine,
    ]
    completed = subprocess.run(command, capture_output=True, text=True)
    assert (completed.returncode, "cannot load a graph" in completed.stderr) == (2, True)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("allocation_time", ["at load", "in a run"])
def test_graph_cannot_exceed_memory_limit(tmp_path, monkeypatch, engine, allocation_time):
    monkeypatch.setattr("bcsdk.engines.onnxruntime.get_memory_limit_bytes", lambda: 100 * 10**6)
    model = create_color_graph()
    model.graph.initializer.append(numpy_helper.from_array(np.array([2**23, 1]), "repeats"))
    tiled = "weights" if allocation_time == "at load" else "mean"
    model.graph.node[3].input[0] = "shifted"
    for index, node in enumerate(
        [
            helper.make_node("Tile", [tiled, "repeats"], ["huge"]),  # 100 MB or more
            helper.make_node("ReduceMax", ["huge"], ["top"], keepdims=0),
            helper.make_node("Add", ["logits", "top"], ["shifted"]),
        ],
        3,
    ):
        model.graph.node.insert(index, node)
    with pytest.raises(bcsdk.BundleError, match="more than 50 MB, half of this device's"):
        bcsdk.load(write_image_bundle(tmp_path / "x", model), engine=engine).predict(TISSUE)
    assert bcsdk.load(write_image_bundle(tmp_path / "x"), engine=engine).predict(TISSUE).label


def test_sample_is_not_created_for_oversized_input(tmp_path):
    model = create_color_graph()
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_value = 2**40
    with pytest.raises(bcsdk.BundleError, match="exceeds the limit of"):
        bcsdk.load(write_image_bundle(tmp_path / "x", model), engine="openvino")
