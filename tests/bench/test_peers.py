import functools
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from PIL import Image

from bcsdk.loading import LoadOptions
from bcsdk_bench.baselines import engines
from bcsdk_bench.baselines.engines import NETWORK_LOADERS, open_onnxruntime_session
from bcsdk_bench.kernels.synthetic_images import create_stained_tissue
from bcsdk_bench.measurement.process import ProcessMeasurement
from bcsdk_bench.peers import candidates, int8, model_files, rows
from bcsdk_bench.peers.cache import open_peer_cache
from bcsdk_bench.peers.candidates import ComparisonSettings
from bcsdk_bench.peers.comparison import compare_with_peers
from bcsdk_bench.peers.scores import MEASURE_TITLES, PEER_TITLES, Candidate, Measure, PeerReport
from bcsdk_bench.scenarios.target import open_target
from bcsdk_export.converters.members import PrecompiledMember
from support.bundles import WEIGHTS, create_color_graph, write_image_bundle


class ColorClassifier(torch.nn.Module):
    """The model of `write_image_bundle`, in PyTorch."""

    def forward(self, pixels):
        return ((pixels.float().mean((1, 2)) @ torch.tensor(WEIGHTS)).softmax(1),)


def create_convolution_graph():
    """Return the same model as a convolution, which INT8 quantization applies to."""
    model = create_color_graph()
    nodes = [
        helper.make_node("Cast", ["pixels"], ["floats"], to=TensorProto.FLOAT),
        helper.make_node("Transpose", ["floats"], ["planes"], perm=[0, 3, 1, 2]),
        helper.make_node("Conv", ["planes", "kernel"], ["maps"]),
        helper.make_node("ReduceMean", ["maps"], ["logits"], axes=[2, 3], keepdims=0),
        helper.make_node("Softmax", ["logits"], ["probabilities"]),
    ]
    kernel = numpy_helper.from_array(WEIGHTS.T[..., None, None].copy(), "kernel")
    graph = helper.make_graph(nodes, "color", model.graph.input, model.graph.output, [kernel])
    model.graph.CopyFrom(graph)
    return model


def stub_measure_processes(commands, _):
    return dict.fromkeys(commands, ProcessMeasurement(1, 1, 1))


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def compare_images(tmp_path):
    """Compare a synthetic bundle with its peers on some images. No subprocess starts."""

    def compare(image_count, measure_processes=stub_measure_processes, profile="exact", **settings):
        (directory := tmp_path / "slides").mkdir(exist_ok=True)
        for seed in range(image_count):
            # Red images are far from the decision threshold.
            pixels = create_stained_tissue(32, 48, seed) // np.uint8([1, 2, 2])
            Image.fromarray(pixels).save(directory / f"{seed}.png")
        if not (bundle_path := tmp_path / "color.bcsdk").exists():
            write_image_bundle(bundle_path, create_convolution_graph())
        settings = ComparisonSettings(measure_processes=measure_processes, **settings)
        with open_target(
            str(bundle_path), [str(directory)], LoadOptions(threads=1), 0.05
        ) as target:
            target.model.profile = profile  # selects the test that INT8 must pass
            return compare_with_peers(target, settings=settings)

    return compare


def get_latency_differences(report):
    return {s.peer: s.max_difference for s in report.scores if s.measure is Measure.LATENCY}


def test_shipped_model_is_refitted_and_matches_every_peer(run_bench, monkeypatch):
    monkeypatch.setattr(rows, "CSV_ROW_COUNT", 500)
    monkeypatch.setattr(rows, "BULK_ROW_COUNT", 500)
    exit_status, report = run_bench("wdbc", "--peers", "--json", "--threads", 1, "--duration", 1)
    assert exit_status == 0
    scores = {(score["measure"], score["peer"]): score for score in report["peers"]["scores"]}
    assert {key for key, score in scores.items() if score["target"]} == {
        ("latency", "skl2onnx"),
        ("latency", "best stack, FP32"),
        ("rows in bulk", "skl2onnx"),
        ("CSV to CSV", "pandas, ONNX Runtime"),
        ("cold start", "import numpy, onnxruntime"),
    }
    assert scores["CSV to CSV, memory", "pandas, ONNX Runtime"]["limit_mb"] == 200
    assert scores["cold start", "paper stack"]["peer_value"] > 0
    for peer in ("skl2onnx", "paper stack", "best stack, FP32"):
        assert scores["rows in bulk", peer]["max_difference"] < 1e-4
    assert scores["CSV to CSV", "pandas, ONNX Runtime"]["max_difference"] < 1e-4


def test_score_encodes_identifiers_and_not_titles():
    report = PeerReport("mammo-stack", "fast")
    report.add_scores(Measure.COLD_START_NO_EXIT, 2, {Candidate.BCSDK: 1, Candidate.OPTIMIZED: 3})
    assert msgspec.to_builtins(report.scores) == [
        {
            "measure": "cold start, no early exit",
            "threads": 2,
            "unit": "s",
            "bcsdk_value": 1,
            "peer": "best stack, FP32",
            "peer_value": 3,
            "ratio": 3,
            "max_difference": None,
            "target": 2,
            "limit_mb": None,
            "passed": True,
        }
    ]


def test_every_measure_and_peer_has_title():
    assert MEASURE_TITLES.keys() == set(Measure)
    assert PEER_TITLES.keys() == set(Candidate) - {Candidate.BCSDK}


@pytest.mark.parametrize("members", [None, {"net.onnx": PrecompiledMember(None, b"")}])
def test_optimized_baseline_runs_without_trained_models(compare_images, monkeypatch, members):
    monkeypatch.setattr(model_files, "read_members", lambda digest: members)
    report = compare_images(2)
    assert get_latency_differences(report) == {Candidate.OPTIMIZED: pytest.approx(0, abs=1e-3)}
    assert "the reference baseline cannot run" in " ".join(report.notes)
    assert "INT8 was not evaluated" in " ".join(report.notes)


def test_baselines_and_int8_match_image_model(compare_images, monkeypatch):
    members = {"net.onnx": SimpleNamespace(network=ColorClassifier(), library="PyTorch")}
    monkeypatch.setattr(model_files, "read_members", lambda digest: members)
    report = compare_images(int8.MIN_CASE_COUNT, profile="fast", min_int8_speedup=0)
    expected = {Candidate.OPTIMIZED: 0, Candidate.OPTIMIZED_INT8: 0, Candidate.REFERENCE: 0}
    assert get_latency_differences(report) == pytest.approx(expected, abs=0.01)
    assert "INT8 for net, after 59 images, passes the acceptance test." in report.notes
    report = compare_images(int8.MIN_CASE_COUNT, profile="balanced", min_int8_speedup=0)
    assert "INT8 for net, after 59 images, passes the balanced profile's promise." in report.notes


@pytest.mark.parametrize(
    ("decision", "expected"),
    [
        ((1, 0.891, False), None),
        ((1, 0.88, False), "a probability changed by 0.02"),
        ((1, 0.9, True), "a label or review flag changed"),
        ((0, 0.9, False), "a label or review flag changed"),
    ],
)
def test_int8_must_keep_balanced_promise(decision, expected):
    fp32 = int8.CaseDecision(1, 0.9, False)
    assert int8.find_broken_promise(fp32, int8.CaseDecision(*decision)) == expected


@pytest.mark.parametrize(
    ("case_count", "changed_count", "changed_decision", "remaining_count", "expected_failure"),
    [
        (59, 0, (1, 0.9, False), 0, None),
        (58, 0, (1, 0.9, False), 0, "lower bound"),
        (93, 1, (0, 0.4, True), 0, None),
        (92, 1, (0, 0.4, True), 0, "lower bound"),
        (2, 1, (0, 0.4, True), 91, None),
        (2, 2, (0, 0.4, True), 91, "lower bound"),
        (2, 1, (0, 0.4, False), 91, "benign without review"),
        (100, 3, (1, 0.9, True), 0, "2 points"),
        (90, 3, (1, 0.9, True), 10, None),
    ],
)
def test_int8_acceptance_fails_as_soon_as_passing_is_impossible(
    case_count, changed_count, changed_decision, remaining_count, expected_failure
):
    fp32 = int8.CaseDecision(1, 0.9, False)
    pairs = [(fp32, int8.CaseDecision(*changed_decision))] * changed_count
    pairs += [(fp32, fp32)] * (case_count - changed_count)
    failure = int8.find_acceptance_failure(pairs, np.array([False, True]), remaining_count)
    assert expected_failure in failure if expected_failure else failure is None


@pytest.mark.parametrize("engine", ["openvino", "mnn"])
def test_optimized_cold_start_takes_best_of_both_engines(compare_images, monkeypatch, engine):
    def measure_processes(commands, _):
        runs = {Candidate.BCSDK: ProcessMeasurement(1, 1, 1)}
        for key in commands.keys() - runs.keys():
            _, backend, _ = pickle.loads(Path(commands[key][-1]).read_bytes())
            uses_engine = engine in backend.implementations.values()
            runs[key] = ProcessMeasurement(*((3, 3, 20) if uses_engine else (2, 2, 30)))
        return runs

    monkeypatch.setattr(candidates, "select_implementations", lambda *_: {"net": engine})
    values = {
        score.measure: score.peer_value for score in compare_images(2, measure_processes).scores
    }
    assert (values[Measure.COLD_START], values[Measure.MEMORY]) == (2, 20)


def test_onnxruntime_session_reuses_optimized_graph(tmp_path):
    (path := tmp_path / "net.onnx").write_bytes(create_convolution_graph().SerializeToString())
    inputs = {"pixels": create_stained_tissue(16, 16)[None]}
    expected = open_onnxruntime_session(str(path), 1).run(None, inputs)
    path.unlink()
    np.testing.assert_array_equal(
        open_onnxruntime_session(str(path), 1).run(None, inputs), expected
    )


def test_mnn_matches_onnxruntime_in_output_order_and_prints_nothing(tmp_path):
    model = create_convolution_graph()
    model.graph.output.append(helper.make_tensor_value_info("logits", TensorProto.FLOAT, [1, 2]))
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1
    (path := tmp_path / "net.onnx").write_bytes(model.SerializeToString())
    images = [create_stained_tissue(16, 16, seed)[None] for seed in range(6)]
    with ThreadPoolExecutor(2) as pool:
        actual = list(pool.map(NETWORK_LOADERS["mnn"](str(path), 2, 2), images))
    expected = list(map(NETWORK_LOADERS["onnxruntime"](str(path), 1, 1), images))
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    script = f"from {engines.__name__} import *; load_mnn_network({str(path)!r}, 1, 1)"
    assert subprocess.check_output([sys.executable, "-c", script]) == b""


@pytest.mark.parametrize("failure", ["conversion", "output"])
def test_failing_engine_is_not_selected(compare_images, monkeypatch, failure):
    @functools.cache
    def load_network(*_):
        if failure == "conversion":
            raise engines.ConversionError
        return lambda batch: [np.full((1, 2), 0.5)]

    monkeypatch.setitem(NETWORK_LOADERS, "mnn", load_network)
    assert "MNN" not in " ".join(compare_images(2).notes)


def test_cache_entry_survives_only_complete_runs(tmp_path):
    def read_value(digest, default, error=None):
        with open_peer_cache(digest, tmp_path) as cache:
            value = cache.get_or_compute("value", "key", int, lambda: default)
            if error:
                raise error
        return value

    assert [read_value("a", 1), read_value("b", 2), read_value("a", 3)] == [1, 2, 1]
    with pytest.raises(KeyboardInterrupt):
        read_value("a", 4, KeyboardInterrupt)
    assert [read_value("a", 5), read_value("b", 6)] == [5, 2]


def test_unwritable_cache_falls_back_to_scratch_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", os.devnull)
    with open_peer_cache("a", tmp_path) as cache:
        assert cache.directory == tmp_path
