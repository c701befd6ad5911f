"""Conversion of an ONNX graph to FP16, for the tensor cores of a GPU."""

import onnx
from onnxruntime.transformers.onnx_model import OnnxModel

from bcsdk_export.optimization.quantization.int8 import get_tensor_shapes


def convert_to_float16(graph: bytes) -> bytes:
    """Convert the nodes that output feature maps to FP16.

    The head stays in FP32, because it standardizes the features, which amplifies rounding errors.
    """
    model = onnx.shape_inference.infer_shapes(onnx.load_from_string(graph))
    shapes = get_tensor_shapes(model.graph)
    for index, node in enumerate(model.graph.node):
        node.name = f"{node.op_type}{index}"
    head_nodes = [n.name for n in model.graph.node if len(shapes.get(n.output[0], ())) <= 2]
    converter = OnnxModel(model)
    converter.convert_float_to_float16(False, keep_io_types=True, node_block_list=head_nodes)
    converter.topological_sort()
    return bytes(converter.model.SerializeToString())
