import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from bcsdk.engines.base import RuntimeOptions
from bcsdk_export.optimization.quantization.int8 import quantize_graph, simplify_graph
from support.ensemble import make_graph
from support.tissue import make_tissue_image


def make_images(count, channel_count=3):
    images = (make_tissue_image(seed / count, seed, 32, 32) for seed in range(count))
    return [image[..., :channel_count].copy() for image in images]


def compute_features(graph, images):
    session = RuntimeOptions(1).open_session(graph)
    return np.concatenate([session.run(image[None])[1] for image in images])


def get_int8_initializers(graph):
    arrays = map(numpy_helper.to_array, onnx.load_from_string(graph).graph.initializer)
    return [array for array in arrays if array.dtype == np.int8]


@pytest.mark.parametrize("channel_count", [1, 3])
def test_simplify_graph_removes_normalizations_and_keeps_outputs(channel_count):
    graph = make_graph(0, channel_count)
    images = make_images(20, channel_count)
    simplified = simplify_graph(graph)
    assert {"BatchNormalization", "Mul"}.isdisjoint(node.op_type for node in simplified.graph.node)
    actual = compute_features(simplified.SerializeToString(), images)
    np.testing.assert_allclose(actual, compute_features(graph, images), atol=1e-4)


@pytest.mark.parametrize("channel_count", [1, 3])
def test_quantize_graph_is_accurate_with_7_bit_weights(channel_count):
    graph = make_graph(0, channel_count)
    images = make_images(20, channel_count)
    quantized = quantize_graph(graph, images)
    actual, expected = (compute_features(g, images) for g in (quantized, graph))
    assert np.abs(actual - expected).max() < 0.03 * np.abs(expected).max()
    assert max(np.abs(w.astype(int)).max() for w in get_int8_initializers(quantized)) == 64


@pytest.mark.parametrize("opset", range(7, 14))
def test_graph_of_old_opset_is_quantized(opset):
    model = onnx.parser.parse_model(f"""
        <ir_version: 4, opset_import: ["" : {opset}]>
        net (uint8[n, 32, 32, 3] x) => (float[n, 8] y, float[n, 8] features) {{
            planes = Transpose <perm = [0, 3, 1, 2]> (x)
            pixels = Cast <to = 1> (planes)
            maps = Conv (pixels, weights)
            normalized = BatchNormalization (maps, ones, ones, ones, ones)
            rectified = Relu (normalized)
            pooled = GlobalAveragePool (rectified)
            features = Flatten (pooled)
            y = Softmax (features)
        }}""")
    weights = np.random.default_rng(0).normal(0, 0.01, (8, 3, 3, 3))
    for name, value in (("weights", weights), ("ones", np.ones(8))):
        model.graph.initializer.append(numpy_helper.from_array(value.astype(np.float32), name))
    graph = model.SerializeToString()
    images = make_images(20)
    quantized = quantize_graph(graph, images)
    assert get_int8_initializers(quantized)
    actual, expected = (compute_features(g, images) for g in (quantized, graph))
    assert np.abs(actual - expected).max() < 0.03 * np.abs(expected).max()


def test_mixed_precision_keeps_large_maps_in_fp32():
    model = onnx.load_from_string(make_graph(0))
    last_convolution = [node for node in model.graph.node if node.op_type == "Conv"][-1]
    last_convolution.attribute.append(onnx.helper.make_attribute("strides", [4, 4]))
    next(node for node in model.graph.node if node.op_type == "Concat").input[0] = "c"
    graph = model.SerializeToString()
    images = make_images(9)
    quantized = quantize_graph(graph, images, mixed_precision=True)
    assert [w.shape for w in get_int8_initializers(quantized) if w.ndim == 4] == [(8, 8, 1, 1)]
    actual, expected = (compute_features(g, images[:1]) for g in (quantized, graph))
    assert np.abs(actual - expected).max() < 0.02 * np.abs(expected).max()
