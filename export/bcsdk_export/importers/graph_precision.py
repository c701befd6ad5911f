"""Convert an imported half-precision graph to float32, in which bundles compute."""

from typing import Any

import numpy as np
import onnx_ir
from onnx_ir import DataType


def convert_to_float32(model: onnx_ir.Model) -> bool:
    """Replace float16 in every value, weight and attribute. Return whether there was any."""
    has_float16 = False
    for graph in model.graphs():
        outputs = [value for node in graph for value in node.outputs]
        for value in (*graph.inputs, *graph.initializers.values(), *outputs):
            if value.const_value is not None and value.const_value.dtype == DataType.FLOAT16:
                value.const_value = _convert_tensor(value.const_value)
            if value.dtype == DataType.FLOAT16:
                value.dtype = DataType.FLOAT
                has_float16 = True
        for node in graph:
            for name, attribute in list(node.attributes.items()):
                if name in ("to", "dtype") and attribute.value == DataType.FLOAT16:
                    node.attributes[name] = onnx_ir.AttrInt64(name, DataType.FLOAT.value)
                    has_float16 = True
                elif getattr(attribute.value, "dtype", None) == DataType.FLOAT16:
                    node.attributes[name] = onnx_ir.AttrTensor(
                        name, _convert_tensor(attribute.value)
                    )
                    has_float16 = True
    return has_float16


def _convert_tensor(tensor: Any) -> onnx_ir.Tensor[Any]:
    return onnx_ir.Tensor(tensor.numpy().astype(np.float32), name=tensor.name)
