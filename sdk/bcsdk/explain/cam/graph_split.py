"""Split an ONNX network where it pools or flattens its feature maps, and extract its head.

Protobuf merges concatenated messages, so appending a serialized model to a graph's bytes adds
nodes and outputs to it.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from bcsdk.bundle import Bundle
from bcsdk.engines.base import RuntimeOptions
from bcsdk.engines.onnx_schema import FLOAT, INT64, INTS, create_model_class
from bcsdk.system import cache
from bcsdk.types import StrictStruct

type TensorShapes = dict[str, tuple[int, ...]]

_POOLING_OPS = ("GlobalAveragePool", "AveragePool", "ReduceMean")
_FLATTENING_OPS = ("Flatten", "Reshape")
_LINK_OPS = ("Softmax", "Sigmoid")
# Logits are divided by this before the link function, or FP32 would round to exactly 0 and 1.
_TEMPERATURE = 16.0
_MIN_IR_VERSION = 4  # earlier versions require initializers to be listed as inputs
_NAME_PREFIX = "bcsdk.explain."
_CACHE_KIND = "anatomy"
_CACHE_LAYOUT_VERSION = 3  # increment when `GraphSplit` or the output of `split_graph` changes


class CamUnavailableError(Exception):
    """A network has no class activation map. The message gives the reason."""


class FeatureOutput(StrictStruct, frozen=True):
    """A feature map that the network's head reads."""

    is_pooled: bool  # the head reads its spatial mean, or else the flattened map
    is_channels_first: bool  # (N, C, H, W), or else (N, H, W, C)


class GraphSplit(StrictStruct, frozen=True, kw_only=True):
    """What is needed to run a network's trunk and head separately."""

    appended_outputs: bytes  # adds an output for each feature map, and then for each gate
    feature_outputs: tuple[FeatureOutput, ...]
    gate_count: int  # attention gates, each of shape (N, 1, H, W)
    head_graph: bytes  # from rows of concatenated features to the network's output
    temperature: float  # the divisor of the head's logits


def load_graph_split(bundle: Bundle, file: str, output_index: int) -> GraphSplit:
    """Split the network in `file`, through the cache, or raise CamUnavailableError."""
    key = cache.compute_fingerprint(
        bundle.get_file_entry(file).sha256, output_index, _CACHE_LAYOUT_VERSION
    )
    if entry := cache.read_entry(_CACHE_KIND, key):
        split: GraphSplit | None = msgspec.msgpack.decode(entry, type=GraphSplit | None)
    else:
        split = split_graph(bundle.read_file(file), output_index)
        cache.write_entry(_CACHE_KIND, key, msgspec.msgpack.encode(split))
    if split is None:
        raise CamUnavailableError(
            "its network does not end by averaging or flattening a map of 2x2 or more"
        )
    return split


def split_graph(source: bytes, output_index: int) -> GraphSplit | None:
    """Split the subgraph of one output. Return None unless it depends only on feature maps.

    Raise CamUnavailableError if the graph cannot be parsed or run.
    """
    try:
        model = create_model_class().FromString(source)
        graph = model.graph
        shapes, has_static_shape = _get_tensor_shapes(source, graph.node)
        output_name = graph.output[output_index].name
    except Exception as error:  # protobuf's and the engine's exceptions have no other common base
        raise CamUnavailableError(f"its graph cannot be analyzed: {error}") from None
    inputs = {value.name for value in graph.input} - {tensor.name for tensor in graph.initializer}
    channels_first = _find_channels_first_tensors(graph.node)
    required = {output_name}
    head_nodes: list[Any] = []
    feature_nodes: list[Any] = []
    features: list[FeatureOutput] = []
    for node in reversed(graph.node):
        if required.isdisjoint(node.output):
            continue
        if feature := _match_feature_output(node, shapes, channels_first):
            feature_nodes.append(node)
            features.append(feature)
        else:
            head_nodes.insert(0, node)
            required.update(node.input[:1] if node.op_type == "Reshape" else node.input)
    if inputs & required or not features:
        return None

    head = create_model_class()(
        ir_version=max(model.ir_version, _MIN_IR_VERSION), opset_import=model.opset_import
    )
    head.graph.initializer.extend(tensor for tensor in graph.initializer if tensor.name in required)
    _add_head_input(head.graph, [node.output[0] for node in feature_nodes], shapes)
    link_nodes = [node for node in head_nodes if node.op_type in _LINK_OPS and output_index == 0]
    _add_head_nodes(head.graph, head_nodes, shapes, link_nodes[-1] if link_nodes else None)
    head.graph.output.add(name=output_name)

    gates = [
        node.output[0]
        for node in graph.node
        if node.op_type == "Sigmoid"
        and _is_feature_map(shape := shapes[node.output[0]])
        and shape[1] == 1
    ]
    appended = _create_output_model(
        "Identity", [*(node.input[0] for node in feature_nodes), *gates]
    )
    if has_static_shape:
        _pool_large_maps(appended.graph.node, features, shapes)
    return GraphSplit(
        appended_outputs=appended.SerializeToString(),
        feature_outputs=tuple(features),
        gate_count=len(gates),
        head_graph=head.SerializeToString(),
        temperature=_TEMPERATURE if link_nodes else 1.0,
    )


def _create_output_model(op_type: str, tensor_names: Iterable[str]) -> Any:
    """Create a model to append to a graph, which outputs `op_type` of each named tensor."""
    model = create_model_class()()
    for index, name in enumerate(tensor_names):
        model.graph.node.add(op_type=op_type, input=[name], output=[f"{_NAME_PREFIX}{index}"])
        model.graph.output.add(name=f"{_NAME_PREFIX}{index}")
    return model


def _pool_large_maps(
    nodes: Sequence[Any], features: Sequence[FeatureOutput], shapes: TensorShapes
) -> None:
    """Pool maps to the smallest one's size inside the graph, which is faster than copying them."""
    sizes = [
        shapes[node.input[0]][2:] if feature.is_channels_first else shapes[node.input[0]][1:3]
        for node, feature in zip(nodes, features, strict=False)
    ]
    rows, columns = min(sizes)
    for node, feature, (height, width) in zip(nodes, features, sizes, strict=False):
        is_multiple = height > rows and height % rows == width % columns == 0
        if feature.is_pooled and feature.is_channels_first and is_multiple:
            node.op_type = "AveragePool"
            for name in ("kernel_shape", "strides"):
                node.attribute.add(name=name, type=INTS, ints=[height // rows, width // columns])


def _get_tensor_shapes(source: bytes, nodes: Sequence[Any]) -> tuple[TensorShapes, bool]:
    """Run the graph to find shapes that it need not declare, and whether its input's is static."""
    op_types = *_POOLING_OPS, *_FLATTENING_OPS, *_LINK_OPS
    names = [name for n in nodes if n.op_type in op_types for name in (n.input[0], n.output[0])]
    graph = source + _create_output_model("Shape", names).SerializeToString()
    session = RuntimeOptions(1, "onnxruntime").open_session(graph)
    outputs = session.run(session.create_sample(1))
    shapes = (tuple(shape.tolist()) for shape in outputs[len(outputs) - len(names) :])
    return dict(zip(names, shapes, strict=True)), all(session.shape)


def _find_channels_first_tensors(nodes: Sequence[Any]) -> set[str]:
    """Propagate the layout through the graph, whose input has its channels last."""
    names: set[str] = set()
    for node in nodes:
        has_channels_first_input = not names.isdisjoint(node.input)
        if node.op_type == "Conv" or has_channels_first_input != (node.op_type == "Transpose"):
            names.update(node.output)
    return names


def _is_feature_map(shape: Sequence[int], is_channels_first: bool = True) -> bool:
    return len(shape) == 4 and min(shape[2:] if is_channels_first else shape[1:3]) > 1


def _match_feature_output(
    node: Any, shapes: TensorShapes, channels_first: set[str]
) -> FeatureOutput | None:
    """Describe the input of a node that reduces a feature map to a vector; None for other nodes."""
    if node.op_type not in (*_POOLING_OPS, *_FLATTENING_OPS):
        return None
    input_shape = shapes[node.input[0]]
    output_size = math.prod(output_shape := shapes[node.output[0]])
    feature = FeatureOutput(node.op_type in _POOLING_OPS, node.input[0] in channels_first)
    if not _is_feature_map(input_shape, feature.is_channels_first) or output_size != max(
        output_shape
    ):
        return None
    channel_count = input_shape[1 if feature.is_channels_first else 3]
    return None if feature.is_pooled and output_size != channel_count else feature


def _add_int64_constant(graph: Any, values: Sequence[int]) -> str:
    name = f"{_NAME_PREFIX}{len(graph.initializer)}"
    graph.initializer.add(name=name, data_type=INT64, dims=[len(values)], int64_data=values)
    return name


def _add_head_input(graph: Any, feature_names: Sequence[str], shapes: TensorShapes) -> None:
    """Add one input whose rows concatenate the features, and nodes that slice it into them."""
    input_name = f"{_NAME_PREFIX}rows"
    graph.name = "head"
    graph.input.add(name=input_name).type.tensor_type.elem_type = FLOAT
    start = 0
    for name in feature_names:
        end = start + math.prod(shapes[name])
        slice_name = f"{_NAME_PREFIX}slice of {name}"
        start_end_axis = [_add_int64_constant(graph, [value]) for value in (start, end, 1)]
        graph.node.add(op_type="Slice", input=[input_name, *start_end_axis], output=[slice_name])
        shape_name = _add_int64_constant(graph, [-1, *shapes[name][1:]])
        graph.node.add(op_type="Reshape", input=[slice_name, shape_name], output=[name])
        start = end


def _add_head_nodes(graph: Any, nodes: Sequence[Any], shapes: TensorShapes, link_node: Any) -> None:
    for node in nodes:
        if node.op_type == "Reshape":  # its shape may fix the batch size, or depend on the pixels
            node.input[1] = _add_int64_constant(graph, [-1, *shapes[node.output[0]][1:]])
        if node is link_node:
            divisor = f"{_NAME_PREFIX}temperature"
            graph.initializer.add(name=divisor, data_type=FLOAT, float_data=[_TEMPERATURE])
            scaled_logits = f"{_NAME_PREFIX}logits"
            graph.node.add(op_type="Div", input=[node.input[0], divisor], output=[scaled_logits])
            node.input[0] = scaled_logits
        graph.node.append(node)
