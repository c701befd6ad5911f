"""Simplification of an ONNX graph, and its static quantization to INT8."""

import logging
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnxruntime import quantization
from onnxruntime.tools.onnx_model_utils import make_input_shape_fixed

from bcsdk.types import Array
from bcsdk_export.optimization.quantization.gptq import calibrate_graph

_MIN_OPSET = 13  # the first with per-channel quantization
_NORMALIZATION_OPS = ["Transpose", "Cast", "Sub", "Mul", "Conv"]
_QUANTIZED_OPS = {"Conv", "Relu", "Add", "Mul", "Sigmoid", "Concat", "MaxPool", "AveragePool"}
# Attention gates operate on few channels or on pooled maps. They are cheap, and need FP32.
_MIN_CHANNEL_COUNT = 8
_LARGE_MAP_FRACTION = 0.2  # of the input height


def simplify_graph(graph: bytes, fold_mean: bool = True) -> onnx.ModelProto:
    """Fix the batch size at 1, and rewrite normalizations as convolutions."""
    model = onnx.load_from_string(graph)
    if _get_opset(model) < _MIN_OPSET:
        model = onnx.version_converter.convert_version(model, _MIN_OPSET)
    graph_input = model.graph.input[0]
    shape = [dim.dim_value for dim in graph_input.type.tensor_type.shape.dim]
    make_input_shape_fixed(model.graph, graph_input.name, [1, *shape[1:]])
    del model.graph.value_info[:]
    if fold_mean:
        _fold_normalization(model.graph, shape[3])
    shapes = get_tensor_shapes(onnx.shape_inference.infer_shapes(model).graph)
    _convert_batch_norms(model.graph, shapes)
    _remove_unused_initializers(model.graph)
    return onnx.shape_inference.infer_shapes(model, data_prop=True)


def quantize_graph(graph: bytes, images: Sequence[Array], mixed_precision: bool = False) -> bytes:
    """Quantize `graph`, fitting the activation ranges and the weight rounding to `images`.

    `mixed_precision` keeps the first, largest feature maps in FP32. In a ResNet they account for
    about 20% of the work and most of the error. It also does not fold the mean, because the change
    at the border would be a large part of the remaining error.
    """
    model = simplify_graph(graph, fold_mean=not mixed_precision)
    max_height = _LARGE_MAP_FRACTION * len(images[0]) if mixed_precision else np.inf
    feature_maps = {
        name
        for name, shape in get_tensor_shapes(model.graph).items()
        if len(shape) == 4 and shape[1] >= _MIN_CHANNEL_COUNT and 1 < shape[2] < max_height
    }
    for index, node in enumerate(model.graph.node):
        node.name = f"{node.op_type}{index}"
    nodes = [
        n for n in model.graph.node if n.op_type in _QUANTIZED_OPS and n.output[0] in feature_maps
    ]
    if not nodes:
        return bytes(model.SerializeToString())
    overrides = calibrate_graph(model, nodes, images)
    logging.disable(logging.WARNING)  # the quantizer recommends what simplify_graph has just done
    try:
        with tempfile.TemporaryDirectory() as directory:
            input_path = Path(directory, "float.onnx")
            output_path = Path(directory, "int8.onnx")
            onnx.save(model, input_path)
            quantization.quantize_static(
                input_path,
                output_path,
                _ImageDataReader(model.graph.input[0].name, images[:1]),
                op_types_to_quantize=sorted(_QUANTIZED_OPS),
                nodes_to_quantize=[node.name for node in nodes],
                per_channel=True,
                reduce_range=True,
                activation_type=quantization.QuantType.QUInt8,
                extra_options={"TensorQuantOverrides": overrides},
            )
            return output_path.read_bytes()
    finally:
        logging.disable(logging.NOTSET)


def get_tensor_shapes(graph: onnx.GraphProto) -> dict[str, tuple[int, ...]]:
    """Return the shape of each intermediate tensor of a graph after shape inference."""
    return {
        value.name: tuple(dim.dim_value for dim in value.type.tensor_type.shape.dim)
        for value in graph.value_info
    }


class _ImageDataReader(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, input_name: str, images: Iterable[Array]) -> None:
        self._feeds = ({input_name: np.atleast_3d(image)[None]} for image in images)

    def get_next(self) -> dict[str, Array] | None:
        return next(self._feeds, None)


def _get_opset(model: onnx.ModelProto) -> int:
    return max(int(item.version) for item in model.opset_import if item.domain in ("", "ai.onnx"))


def _fold_normalization(graph: onnx.GraphProto, channel_count: int) -> None:
    """Fold each channel's mean and scale into the first convolution.

    One integer gray level is still subtracted, so that zero padding stays close to the mean and the
    pixels keep all 8 bits. This changes only the border of the first feature map.
    """
    if [node.op_type for node in graph.node[:5]] != _NORMALIZATION_OPS:
        return
    subtract, multiply, convolution = graph.node[2:5]
    mean, scale = (_get_initializer(graph, node.input[1]) for node in (subtract, multiply))
    weights = _get_initializer(graph, convolution.input[1]) * scale
    bias = _get_initializer(graph, convolution.input[2]) if len(convolution.input) > 2 else 0
    level = np.rint(mean.mean())
    bias = bias + (weights * (level - mean)).sum(axis=(1, 2, 3))
    if channel_count == 1:  # a grayscale input was broadcast to three channels
        weights = weights.sum(axis=1, keepdims=True)
    subtract.input[1] = _add_initializer(graph, "level", level)
    convolution.input[:] = [
        subtract.output[0],
        _add_initializer(graph, "first_weights", weights),
        _add_initializer(graph, "first_bias", bias),
    ]
    graph.node.remove(multiply)


def _convert_batch_norms(graph: onnx.GraphProto, shapes: dict[str, tuple[int, ...]]) -> None:
    """Rewrite batch norms as depthwise convolutions, because the engines have no INT8 batch norm.

    A DenseNet's batch norms precede their convolutions, so the export could not fold them.
    """
    for node in graph.node:
        if node.op_type == "BatchNormalization" and len(shapes.get(node.input[0], ())) == 4:
            gain, bias, mean, variance = (_get_initializer(graph, name) for name in node.input[1:])
            epsilon = next((a.f for a in node.attribute if a.name == "epsilon"), 1e-5)
            gain = gain / np.sqrt(variance + epsilon)
            inputs = [
                node.input[0],
                _add_initializer(graph, f"{node.output[0]}_gain", gain.reshape(-1, 1, 1, 1)),
                _add_initializer(graph, f"{node.output[0]}_bias", bias - mean * gain),
            ]
            node.CopyFrom(helper.make_node("Conv", inputs, node.output, group=len(gain)))


def _remove_unused_initializers(graph: onnx.GraphProto) -> None:
    used_names = {name for node in graph.node for name in node.input}
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in used_names:
            del graph.initializer[index]


def _get_initializer(graph: onnx.GraphProto, name: str) -> Array:
    return numpy_helper.to_array(next(t for t in graph.initializer if t.name == name))


def _add_initializer(graph: onnx.GraphProto, name: str, value: Array) -> str:
    graph.initializer.append(numpy_helper.from_array(np.asarray(value, np.float32), name))
    return name
