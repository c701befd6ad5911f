"""Passes that prepare an exported ONNX graph for a bundle."""

import onnx_ir
from onnx_ir.passes.common import ClearMetadataAndDocStringPass, RemoveUnusedNodesPass

OPSET = 18


def clean_onnx_graph(model: onnx_ir.Model) -> bytes:
    """Return `model` encoded, with global pooling nodes and without metadata."""
    _replace_spatial_means(model)
    # The exporter attaches a stack trace, with local file paths, to every node.
    model = ClearMetadataAndDocStringPass()(model).model
    graph = model.graph
    values = [value for node in graph for value in node.outputs]
    for value in (*graph.inputs, *graph.initializers.values(), *values):
        value.metadata_props.clear()
    return bytes(onnx_ir.to_proto(model).SerializeToString())


def _replace_spatial_means(model: onnx_ir.Model) -> None:
    """Replace each ReduceMean over height and width with GlobalAveragePool.

    For ReduceMean, ONNX Runtime copies the feature map out of its blocked layout and back, which
    happens twice in every block of an EfficientNet.
    """
    for node in model.graph:
        if node.op_type != "ReduceMean" or not node.attributes.get_int("keepdims", 1):
            continue
        maps, axes = (*node.inputs, None)[:2]
        if maps is None or maps.shape is None or axes is None or axes.const_value is None:
            continue
        if len(maps.shape) == 4 and sorted(axes.const_value.numpy() % 4) == [2, 3]:
            node.op_type = "GlobalAveragePool"
            node.resize_inputs(1)
            node.attributes.clear()
    RemoveUnusedNodesPass()(model)
