import json
import runpy
import sys

import numpy as np
import onnx
import onnxruntime
import openslide
import pytest

from bcsdk_bench.baselines.torch_graph import load_torch_graph
from bcsdk_bench.measurement.process import ProcessMeasurement
from bcsdk_bench.slides.generator import create_texture, write_slide
from bcsdk_export.synthetic import stained_tissue
from support.cli import run_cli
from support.slides import write_slide_bundle


def test_generated_levels_show_the_same_tissue(tmp_path):
    texture = create_texture([stained_tissue(32, 32, seed) for seed in range(5)], 32)
    write_slide(str(tmp_path / "a.tif"), texture, 32, 0.5, 2560**2, 0.25)
    with openslide.OpenSlide(tmp_path / "a.tif") as slide:
        assert slide.level_dimensions == ((2560, 2560), (640, 640))
        assert float(slide.properties["openslide.mpp-x"]) == pytest.approx(0.5)
        full = slide.read_region((0, 0), 0, (2560, 2560)).convert("L")
        reduced = np.asarray(slide.read_region((0, 0), 1, (640, 640)).convert("L"), float)
    assert np.abs(np.asarray(full.reduce(4)) - reduced).mean() < 2
    assert np.mean(np.abs(reduced - reduced[0, 0]) > 8) == pytest.approx(0.25, abs=0.04)


def test_torch_graph_equals_onnxruntime(tmp_path):
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 18]>
        network (uint8[2, 16, 16, 3] pixels) => (float[2, 3] scores)
        <int64[2] shape = {0, -1}, int64[4] margins = {0, 0, 0, 1}> {
            planes = Transpose<perm = [0, 3, 1, 2]>(pixels)
            floats = Cast<to = 1>(planes)
            same = Conv<strides = [2, 2], pads = [0, 0, 1, 1]>(floats, stem)
            active = HardSwish(same)
            pooled = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(active)
            grouped = Conv<group = 8, pads = [1, 1, 1, 1]>(pooled, depthwise)
            gate = HardSigmoid(grouped)
            gated = Mul(pooled, gate)
            mean = GlobalAveragePool(gated)
            features = Reshape(mean, shape)
            logits = Gemm<transB = 1>(features, head)
            padded = Pad(logits, margins)
            scores = Softmax(padded)
        }
    """)
    random = np.random.default_rng(0)
    for name, shape in {"stem": (8, 3, 3, 3), "depthwise": (8, 1, 3, 3), "head": (2, 8)}.items():
        weights = random.normal(0, 0.02, shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    onnx.save(model, path := str(tmp_path / "network.onnx"))
    batch = random.integers(0, 256, (2, 16, 16, 3), np.uint8)
    expected = onnxruntime.InferenceSession(path).run(None, {"pixels": batch})
    np.testing.assert_allclose(load_torch_graph(path)(batch), expected, atol=1e-5)


def test_peers_predict_the_same_probabilities(tmp_path, monkeypatch):
    def run_in_process(argv):  # each interpreter would import the engines again
        monkeypatch.setattr(sys, "argv", argv[1:])
        runpy.run_module(argv[1])
        return ProcessMeasurement(0, 0, 0)

    monkeypatch.setattr("bcsdk_bench.slides.benchmark.measure_process", run_in_process)
    monkeypatch.setattr("bcsdk_bench.slides.peers.NETWORK_LOADERS", ["onnxruntime"])
    bundle_path = write_slide_bundle(tmp_path / "model.bcsdk")
    options = "--gigapixels", 0.001, "--peers", "--threads", 1, "--duration", 0.001, "--json"
    completed = run_cli("bench", "slide", bundle_path, *options, in_process=True)
    pipelines = json.loads(completed.stdout)["pipelines"]
    assert [item["name"].partition(" (")[0] for item in pipelines] == [
        "bcsdk",
        "WSInfer's way",
        *["best stack"] * 2,
    ]
    assert {item["tile_count"] for item in pipelines} == {100}
    assert max(item["max_difference"] for item in pipelines) < 1e-5
