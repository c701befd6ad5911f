"""FP16 graphs on a GPU. Without a GPU, the sessions run on the CPU."""

import numpy as np
import onnx
import onnxruntime
import pytest

import bcsdk
from bcsdk.engines import onnxruntime as engine
from bcsdk.engines.base import RuntimeOptions
from bcsdk_export.optimization.quantization.float16 import convert_to_float16
from support.ensemble import make_graph
from support.tissue import make_tissue_image


@pytest.fixture(autouse=True)
def cpu_fallback(monkeypatch):
    if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        open_session = engine.open_session
        monkeypatch.setattr(
            engine, "open_session", lambda graph, _: open_session(graph, RuntimeOptions(1))
        )


def test_convert_to_float16_keeps_head_in_fp32():
    graph = make_graph(0)
    images = np.stack([make_tissue_image(seed / 9, seed, 32, 32) for seed in range(9)])
    converted = convert_to_float16(graph)
    initializers = onnx.load_from_string(converted).graph.initializer
    dtypes = {tensor.name: onnx.numpy_helper.to_array(tensor).dtype for tensor in initializers}
    assert (dtypes["wb"], dtypes["head"]) == (np.float16, np.float32)
    options = RuntimeOptions(1, device="cuda")
    actual, expected = (options.open_session(g).run(images)[1] for g in (converted, graph))
    assert actual.dtype == np.float32
    assert np.abs(actual - expected).max() < 0.005 * np.abs(expected).max()


def test_gpu_profile_runs_only_on_gpu(exact_bundle, run_optimizer, held_out_images, tmp_path):
    path = tmp_path / "gpu.bcsdk"
    assert run_optimizer(exact_bundle, path, device="cuda", light_float16=4, heavy_float16=20)
    fast, exact = (bcsdk.load(path, device="cuda", profile=name) for name in ("fast", "exact"))
    assert fast.profile == "fast" and "fast/light_float16.onnx" in fast.manifest.files
    cases = [*held_out_images[:40], b"not an image", *held_out_images[40:]]
    actual, expected = ([result.label for result in m.predict_many(cases)] for m in (fast, exact))
    assert actual == expected and actual[40] is None
    cpu_model = bcsdk.load(path, profile="fast")
    assert cpu_model.profile == "exact" and "on cuda only" in cpu_model.fallback
