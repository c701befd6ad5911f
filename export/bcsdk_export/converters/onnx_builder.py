"""A small builder of ONNX graphs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

_OPSET = 18
_IR_VERSION = 9


class OnnxGraphBuilder:
    """A float32 graph with one input of shape (batch, column_count), named `input_name`."""

    def __init__(self, column_count: int, input_dtype: type = np.float32) -> None:
        self._nodes: list[NodeProto] = []
        self._constants: list[TensorProto] = []
        element_type = helper.np_dtype_to_tensor_dtype(np.dtype(input_dtype))
        self._input = helper.make_tensor_value_info("rows", element_type, ["batch", column_count])
        self.input_name = "rows"
        if element_type != TensorProto.FLOAT:
            self.input_name = self.add_node("Cast", "rows", to=TensorProto.FLOAT)

    def add_node(self, op_type: str, *inputs: Any, **attributes: Any) -> str:
        """Add a node and return its output's name. An input is a value's name or a constant."""
        return self.add_multi_output_node(op_type, 1, *inputs, **attributes)[0]

    def add_multi_output_node(
        self, op_type: str, output_count: int, *inputs: Any, **attributes: Any
    ) -> list[str]:
        """Add a node and return the names of its outputs."""
        outputs = [f"{op_type.lower()}{len(self._nodes)}_{index}" for index in range(output_count)]
        names = [value if isinstance(value, str) else self._add_constant(value) for value in inputs]
        self._nodes.append(helper.make_node(op_type, names, outputs, **attributes))
        return outputs

    def add_affine(self, rows: str, weights: Any, bias: Any) -> str:
        """Add `rows @ weights + bias`. `bias` is a value's name or a constant."""
        bias = bias if isinstance(bias, str) else np.asarray(bias, float)
        return self.add_node("Gemm", rows, np.asarray(weights, float), bias)

    def serialize(self, outputs: Sequence[str]) -> bytes:
        """Return the encoded model whose outputs are the values named in `outputs`."""
        output_infos = [
            helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", None])
            for name in outputs
        ]
        graph = helper.make_graph(
            self._nodes, "bcsdk", [self._input], output_infos, self._constants
        )
        opsets = [helper.make_opsetid("", _OPSET)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)
        return bytes(model.SerializeToString())

    def _add_constant(self, value: Any) -> str:
        array = np.asarray(value)
        array = array.astype(np.int64 if array.dtype.kind in "iu" else np.float32)
        self._constants.append(numpy_helper.from_array(array, f"constant{len(self._constants)}"))
        return self._constants[-1].name
