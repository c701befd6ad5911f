"""Adapt an imported graph to the input that a bundle provides and the outputs that it reads."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from scipy.special import expit, softmax

from bcsdk.types import Array
from bcsdk_export.converters.onnx_cleanup import OPSET
from bcsdk_export.importers.graph_readers import SourceGraph

_NAME_PREFIX = "bcsdk/"  # prevents collisions with the model's value names


@dataclass(frozen=True)
class InputTransform:
    """Converts rows, or uint8 images of shape (N, H, W, C), to the model's input."""

    case_shape: tuple[int, ...]  # of one case, before the transform
    channel_indices: tuple[int, ...] = ()  # the image channel for each model channel; () for rows
    is_channels_first: bool = False
    # The result is (value - center) * scale, per channel or column. Both or neither are None.
    center: Array | None = None
    scale: Array | None = None

    def __call__(self, batch: Array) -> Array:
        if self.channel_indices:
            batch = batch[..., self.channel_indices]
        if self.center is not None:
            batch = (batch - self.center) * self.scale
        return batch.transpose(0, 3, 1, 2) if self.is_channels_first else batch


@dataclass(frozen=True)
class OutputTransform:
    """Converts the model's scores to class probabilities. A single score is the second class's."""

    has_logits: bool
    score_count: int

    def __call__(self, scores: Array) -> Array:
        if self.has_logits:
            scores = expit(scores) if self.score_count == 1 else softmax(scores, axis=1)
        return np.hstack([1 - scores, scores]) if self.score_count == 1 else scores


class _NodeList(list[onnx.NodeProto]):
    """New nodes for `graph`. Array inputs are added to it as initializers."""

    def __init__(self, graph: onnx.GraphProto, name_prefix: str) -> None:
        self._graph = graph
        self._name_prefix = _NAME_PREFIX + name_prefix

    def add_node(self, operator: str, *inputs: str | Array, **attributes: Any) -> str:
        name = f"{self._name_prefix}{len(self)}"
        input_names = [
            value
            if isinstance(value, str)
            else _add_initializer(self._graph, f"{name}/{index}", value)
            for index, value in enumerate(inputs)
        ]
        self.append(helper.make_node(operator, input_names, [name], **attributes))
        return name


def adapt_graph(
    source: SourceGraph,
    input_transform: InputTransform,
    output_transform: OutputTransform,
    has_dynamic_batch: bool,
) -> onnx.ModelProto:
    """Return a copy of the model with both transforms built in.

    Its outputs are the probabilities and, for images, the input features of the last layer.
    """
    model = onnx.ModelProto()
    model.CopyFrom(source.model)
    model.ir_version = max(model.ir_version, 4)  # earlier versions list initializers as inputs
    if not any(opset.domain in ("", "ai.onnx") for opset in model.opset_import):
        model.opset_import.append(helper.make_opsetid("", OPSET))
    graph = model.graph
    batch_size = "batch" if has_dynamic_batch else 1
    if has_dynamic_batch and source.input_shape[0]:
        _make_batch_dynamic(graph, source.input_shape[0])
    input_info, prologue = _build_prologue(graph, input_transform, source.input_dtype, batch_size)
    epilogue = _NodeList(graph, "out")
    score_count = output_transform.score_count
    scores = epilogue.add_node("Cast", graph.output[0].name, to=TensorProto.FLOAT)
    scores = epilogue.add_node("Reshape", scores, np.array([-1, score_count]))
    if output_transform.has_logits:
        scores = epilogue.add_node("Sigmoid" if score_count == 1 else "Softmax", scores)
    if score_count == 1:
        scores = epilogue.add_node(
            "Concat", epilogue.add_node("Sub", np.ones(1, np.float32), scores), scores, axis=1
        )
    is_image = bool(input_transform.channel_indices)
    outputs = [scores, _add_feature_output(graph, epilogue, scores)] if is_image else [scores]
    nodes = [*prologue, *graph.node, *epilogue]
    del graph.node[:], graph.input[:], graph.output[:], graph.value_info[:]
    graph.node.extend(nodes)
    graph.input.append(input_info)
    graph.output.extend(
        helper.make_tensor_value_info(name, TensorProto.FLOAT, [batch_size, None])
        for name in outputs
    )
    return model


def _build_prologue(
    graph: onnx.GraphProto, transform: InputTransform, dtype: np.dtype[Any], batch_size: int | str
) -> tuple[onnx.ValueInfoProto, _NodeList]:
    """Return the new input, and the nodes that compute the graph's original input from it."""
    nodes = _NodeList(graph, "in")
    to_onnx_type = helper.np_dtype_to_tensor_dtype
    is_image = bool(transform.channel_indices)
    # Rows are standardized in float64, as scikit-learn does.
    compute_dtype = dtype if is_image or transform.center is None else np.dtype(np.float64)
    value = f"{_NAME_PREFIX}input"
    input_info = helper.make_tensor_value_info(
        value,
        TensorProto.UINT8 if is_image else to_onnx_type(compute_dtype),
        [batch_size, *transform.case_shape],
    )
    if is_image and transform.channel_indices != tuple(range(transform.case_shape[-1])):
        value = nodes.add_node("Gather", value, np.array(transform.channel_indices), axis=3)
    if transform.is_channels_first:
        value = nodes.add_node("Transpose", value, perm=[0, 3, 1, 2])
    if is_image:
        value = nodes.add_node("Cast", value, to=to_onnx_type(compute_dtype))
    if transform.center is not None and transform.scale is not None:
        shape = (-1, 1, 1) if transform.is_channels_first else (-1,)
        value = nodes.add_node("Sub", value, transform.center.astype(compute_dtype).reshape(shape))
        value = nodes.add_node("Mul", value, transform.scale.astype(compute_dtype).reshape(shape))
    if not is_image:
        nodes.add_node("Cast", value, to=to_onnx_type(dtype))
    nodes[-1].output[0] = graph.input[0].name
    return input_info, nodes


def _add_feature_output(graph: onnx.GraphProto, nodes: _NodeList, fallback: str) -> str:
    """Expose the input of the last layer with weights, for `bcsdk optimize`; else `fallback`."""
    producers = {name: node for node in graph.node for name in node.output}
    node = producers.get(graph.output[0].name)
    while node and node.op_type not in ("Gemm", "MatMul", "Conv"):
        node = next((producers[name] for name in node.input if name in producers), None)
    if node is None or node.input[0] not in producers:
        return nodes.add_node("Identity", fallback)
    value = nodes.add_node("Cast", node.input[0], to=TensorProto.FLOAT)
    return nodes.add_node(
        "Flatten", nodes.add_node("GlobalAveragePool", value) if node.op_type == "Conv" else value
    )


def _make_batch_dynamic(graph: onnx.GraphProto, batch_size: int) -> None:
    """Rewrite each Reshape into which the exporter wrote its example's `batch_size`."""
    constants = {tensor.name: tensor for tensor in graph.initializer}
    for index, node in enumerate(graph.node):
        if node.op_type == "Reshape" and node.input[1] in constants:
            shape = numpy_helper.to_array(constants[node.input[1]]).copy()
            if shape.size and shape[0] == batch_size and node.input[0] not in constants:
                shape[0] = 0 if -1 in shape else -1  # 0 copies the input's dimension
                node.input[1] = _add_initializer(graph, f"{_NAME_PREFIX}shape{index}", shape)
                del node.attribute[:]


def _add_initializer(graph: onnx.GraphProto, name: str, value: Array) -> str:
    graph.initializer.append(numpy_helper.from_array(value, name))
    return name
