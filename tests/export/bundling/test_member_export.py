import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import openvino
import pytest

import bcsdk
from bcsdk.cli.main import main
from bcsdk.stages import Network, Resize
from support.bundles import create_color_graph, write_image_bundle
from support.tables import WDBC

ROWS = WDBC.data[::10]


def run_export(bundle, export_format, directory):
    assert main(["export", str(bundle), "--to", export_format, "-o", str(directory)]) == 0
    return sorted(path.name for path in directory.iterdir())


@pytest.fixture(scope="module")
def values():
    """The outputs of each stage of the shipped bundle."""
    return bcsdk.load("wdbc").executor.exact_runner.graph.run(ROWS)


def test_onnx_export_matches_every_member(tmp_path, values):
    run_export("wdbc", "onnx", tmp_path)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    members = [stage for stage in manifest["stages"] if "file" in stage]
    assert len(members) == 3
    for stage in members:
        session = onnxruntime.InferenceSession(tmp_path / manifest["files"][stage["file"]])
        rows = values[stage["inputs"][0]].astype(np.float64)
        actual = session.run(None, {session.get_inputs()[0].name: rows})
        for name, output in zip(stage["outputs"], actual, strict=True):
            np.testing.assert_allclose(output, values[name], atol=1e-6)


def test_tl2cgen_compiles_treelite_checkpoint(tmp_path, values):
    tl2cgen = pytest.importorskip("tl2cgen")
    names = run_export("wdbc", "treelite", tmp_path)
    assert names == ["boosting.tl", "features.onnx", "forest.tl", "manifest.json"]
    model = pytest.importorskip("treelite").Model.deserialize(tmp_path / "boosting.tl")
    tl2cgen.export_lib(model, "gcc", tmp_path / "boosting.so", nthread=1, options=["-O0"])
    rows = tl2cgen.DMatrix(values["features"].astype(np.float64))
    actual = tl2cgen.Predictor(tmp_path / "boosting.so", nthread=1).predict(rows)
    np.testing.assert_allclose(actual.ravel(), values["boosting"][:, 1], atol=1e-6)


def test_openvino_export_matches_in_fp32(tmp_path, values):
    run_export("wdbc", "openvino", tmp_path)
    settings = {"INFERENCE_PRECISION_HINT": "f32"}
    actual = openvino.compile_model(tmp_path / "features.xml", "CPU", settings)(ROWS[:1])
    np.testing.assert_allclose(actual[0], values["features"][:1], atol=1e-4)


def test_benchmark_app_loads_exported_network(tmp_path):
    run_export(write_image_bundle(tmp_path / "color.bcsdk"), "openvino", tmp_path / "ir")
    program = shutil.which("benchmark_app", path=Path(sys.executable).parent)
    command = [program, "-m", tmp_path / "ir/net.xml", "-niter", "2", "-b", "2"]
    assert "Throughput" in subprocess.check_output(command, text=True)


def test_export_does_not_overwrite_existing_file(tmp_path):
    (existing := tmp_path / "forest.onnx").write_text("mine")
    assert main(["export", "wdbc", "--to", "onnx", "-o", str(tmp_path)]) == 2
    assert [*tmp_path.iterdir()] == [existing]
    assert existing.read_text() == "mine"
    assert run_export("wdbc", "onnx", tmp_path / "new") == run_export(
        "wdbc", "onnx", tmp_path / "new"
    )


def test_exported_names_are_unique_and_inside_directory(tmp_path):
    names = ["../../a.onnx", "/a.onnx", "_A.onnx"]
    stages = (
        Resize(inputs=("image",), outputs=("small",), width=16, height=16),
        *(Network(inputs=("small",), outputs=(n,), file=n) for n in names),
        Network(inputs=("small",), outputs=("net",), file="net.onnx"),
    )
    files = dict.fromkeys(names, create_color_graph().SerializeToString())
    bundle = write_image_bundle(tmp_path / "odd.bcsdk", files=files, stages=stages)
    assert len(run_export(bundle, "onnx", tmp_path / "a/b")) == 5
    assert main(["export", str(bundle), "--to", "onnx", "-o", str(bundle)]) == 2
