"""The CUDA provider. These tests are skipped unless ONNX Runtime is built with it."""

import numpy as np
import onnxruntime
import pytest

import bcsdk
from bcsdk.engines.base import RuntimeOptions
from bcsdk_export.converters.onnx_builder import OnnxGraphBuilder
from bcsdk_export.synthetic import stained_tissue
from support.bundles import write_image_bundle
from support.tables import WDBC

pytestmark = pytest.mark.skipif(
    "CUDAExecutionProvider" not in onnxruntime.get_available_providers(), reason="no CUDA build"
)


def test_cuda_computes_in_fp32():
    rows, weights = np.random.default_rng(0).normal(size=(2, 256, 256)).astype(np.float32)
    builder = OnnxGraphBuilder(256)
    graph = builder.serialize([builder.add_affine(builder.input_name, weights, np.zeros(256))])
    (product,) = RuntimeOptions(1, device="cuda").open_session(graph).run(rows)
    # In TF32 the error would be about 0.01.
    np.testing.assert_allclose(product, rows.astype(float) @ weights, atol=2e-4)


def test_cuda_row_predictions_match_cpu():
    actual, expected = (
        bcsdk.load("wdbc", device=d).predict_proba(WDBC.data) for d in ("cuda", "cpu")
    )
    assert np.mean(np.abs(actual - expected).max(axis=1) <= 1e-4) >= 0.99


@pytest.mark.parametrize("threads", [1, 4])
def test_cuda_batches_keep_order_around_invalid_case(tmp_path, threads):
    path = write_image_bundle(tmp_path / "color.bcsdk")
    cases = [stained_tissue(40, 30, seed) for seed in range(150)]
    cases[70] = b"not an image"
    actual, expected = (
        [r.probability for r in bcsdk.load(path, device=d, threads=threads).predict_many(cases)]
        for d in ("cuda", "cpu")
    )
    assert actual[70] is None
    np.testing.assert_allclose(np.array(actual, float), np.array(expected, float), atol=1e-5)
