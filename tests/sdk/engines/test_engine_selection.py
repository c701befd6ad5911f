"""Which engine runs a graph: the native one, unless it lacks an operator or fails the self-test."""

import json
import subprocess
import sys

import numpy as np
import pytest
from onnx import helper

import bcsdk
import bcsdk_kernels
from bcsdk.engines import native
from bcsdk.engines.base import RuntimeOptions, Session
from support.bundles import (
    RELEASE_IMAGE,
    assert_large_bundle_predictions,
    create_color_graph,
    forbid_calls,
    list_cache_entries,
    write_image_bundle,
    write_large_bundle,
)
from support.cli import run_cli

pytestmark = pytest.mark.skipif(bcsdk_kernels.isa() == "baseline", reason="auto is not native")


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def unsupported_bundle(tmp_path):
    graph = create_color_graph()
    graph.graph.node[-1].input[0] = "bounded"
    graph.graph.node.insert(3, helper.make_node("Atan", ["logits"], ["bounded"]))
    return write_image_bundle(tmp_path / "unsupported.bcsdk", graph)


def test_auto_is_native_except_on_baseline_or_gpu(isa):
    assert RuntimeOptions(1).engine_name == ("onnxruntime" if isa == "baseline" else "native")
    assert RuntimeOptions(1, device="cuda").engine_name == "onnxruntime"
    with pytest.raises(bcsdk.UsageError, match="native engine does not run on CUDA"):
        RuntimeOptions(1, "native", "cuda")


@pytest.mark.parametrize("engine", ["auto", "native"])
def test_unsupported_graph_runs_on_onnxruntime_and_compiles_once(
    unsupported_bundle, monkeypatch, caplog, engine
):
    expected = bcsdk.load(unsupported_bundle, engine="onnxruntime").predict(RELEASE_IMAGE)
    for _ in range(2):
        model = bcsdk.load(unsupported_bundle, engine=engine)
        assert model.predict(RELEASE_IMAGE) == expected
        assert model.executor.sessions.list_engines() == ["onnxruntime"]
        forbid_calls(
            monkeypatch, "bcsdk.engines.native.compile_graph", "bcsdk.engines.native.open_session"
        )
    assert caplog.text.count("Atan") == (2 if engine == "native" else 0)


def test_inspect_names_unsupported_operator(unsupported_bundle):
    assert "Atan" in run_cli("inspect", unsupported_bundle, in_process=True).stdout
    for path, expected_files in ((unsupported_bundle, ["net.onnx"]), ("wdbc", [])):
        report = json.loads(run_cli("inspect", path, "--json", in_process=True).stdout)
        assert list(report["unsupported_graphs"]) == expected_files


def test_new_plan_version_compiles_again(tmp_path, monkeypatch):
    path = write_large_bundle(tmp_path / "large.bcsdk")
    bcsdk.load(path).warm_up()
    monkeypatch.setattr(native, "PLAN_VERSION", native.PLAN_VERSION + 1)
    bcsdk.load(path).warm_up()
    assert len(list_cache_entries()) == 2


def test_self_test_guards_each_new_instruction_set(tmp_path, monkeypatch, caplog):
    def open_faulty_session(*arguments, open_compiled=native.open_compiled):
        session = open_compiled(*arguments)
        return Session(lambda _: [np.float32([[0, 1]])], session.input_type, session.shape)

    path = write_large_bundle(tmp_path / "large.bcsdk")
    assert bcsdk.load(path).options.engine_name == "native"
    monkeypatch.setattr(native, "open_compiled", open_faulty_session)
    assert bcsdk.load(path).options.engine_name == "native"  # the pass is cached

    monkeypatch.setattr(bcsdk_kernels, "isa", lambda: "another")
    assert_large_bundle_predictions(bcsdk.load(path))
    assert "running ONNX Runtime: self-test case 1 failed on native" in caplog.text
    with pytest.raises(bcsdk.BundleError, match="failed on native"):
        bcsdk.load(path, engine="native")


def test_second_start_imports_no_compiler_or_other_engine():
    bcsdk.load("wdbc")
    script = "import sys, bcsdk; bcsdk.load('wdbc').predict([1.0] * 30); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "bcsdk.engines.native" in modules
    assert {"onnxruntime", "google.protobuf", "bcsdk.engines.native.compiler"}.isdisjoint(modules)
