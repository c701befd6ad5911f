"""Translates an ONNX model to the compiler's graph, with every shape known and constants folded.

Each operator is a function of its inputs, with its attributes as keywords. An attribute that the
function lacks therefore makes the graph unsupported, and is never ignored.
"""

from typing import Any

import numpy as np

from bcsdk.engines.base import UnsupportedGraphError
from bcsdk.engines.native.graph import Graph, Input, Node, Value, create_graph
from bcsdk.engines.native.translation import arithmetic, shapes, windows
from bcsdk.engines.native.translation.protos import DTYPES, read_attribute, read_tensor
from bcsdk.engines.native.translation.values import DYNAMIC_CASE_COUNT, has_case_count, require
from bcsdk.engines.onnx_schema import create_model_class

OPERATORS = arithmetic.OPERATORS | shapes.OPERATORS | windows.OPERATORS
# What NumPy and the passes raise for a malformed graph. ONNX Runtime then names its fault.
MALFORMED_GRAPH_ERRORS = (
    ArithmeticError,
    AttributeError,
    LookupError,
    RecursionError,
    TypeError,
    ValueError,
)
_DEFAULT_DOMAINS = ("", "ai.onnx")
_MIN_OPSET = 7  # earlier versions broadcast differently
_SOFTMAX_AXIS_OPSET = 13  # earlier versions flatten all axes from `axis` on
_MAX_NODE_COUNT = 10_000
_MAX_OPERAND_COUNT = 50_000
_MAX_RANK = 5
# The bytes of constants that all operators read and write, over the size of the graph.
_MAX_CONSTANT_BYTES_RATIO = 16
_FLAG_ATTRIBUTES = {
    "allowzero",
    "ceil_mode",
    "count_include_pad",
    "keepdims",
    "largest",
    "noop_with_empty_axes",
    "transB",
}
# The inputs that may contain the dynamic number of cases. Any other would use its placeholder.
_CASE_COUNT_INPUTS = {"Expand": (1,), "Gather": (0,), "Reshape": (0, 1)} | dict.fromkeys(
    ("Cast", "Identity", "Shape", "Slice", "Squeeze", "Unsqueeze"), (0,)
)


def translate_model(serialized: bytes) -> Graph:
    """Translate a serialized ONNX model. Raise UnsupportedGraphError for an unknown operator."""
    model = create_model_class().FromString(serialized)
    opset = max(entry.version for entry in model.opset_import if entry.domain in _DEFAULT_DOMAINS)
    require(opset >= _MIN_OPSET, f"its opset must be at least {_MIN_OPSET}")
    require(len(model.graph.node) <= _MAX_NODE_COUNT, f"it has over {_MAX_NODE_COUNT:,} nodes")
    operand_count = sum(len(proto.input) for proto in model.graph.node)
    require(operand_count <= _MAX_OPERAND_COUNT, f"it has over {_MAX_OPERAND_COUNT:,} operands")
    for proto in model.graph.node:
        if proto.domain not in _DEFAULT_DOMAINS or proto.op_type not in OPERATORS:
            raise UnsupportedGraphError(f"the native engine lacks the operator {proto.op_type}")
    values: dict[str, Value] = {
        tensor.name: read_tensor(tensor) for tensor in model.graph.initializer
    }
    (input_info,) = (info for info in model.graph.input if info.name not in values)
    source = values[input_info.name] = _create_input(input_info)
    nodes: list[Node] = [source]
    free_bytes = _MAX_CONSTANT_BYTES_RATIO * len(serialized) + (1 << 20)
    for proto in model.graph.node:
        try:
            inputs = [values[name] if name else None for name in proto.input]
            results = _translate_node(proto, inputs, opset, source.shape[0])
            free_bytes -= sum(v.nbytes for v in (*inputs, *results) if isinstance(v, np.ndarray))
            require(free_bytes >= 0, "the graph's constant expressions are too large")
        except MALFORMED_GRAPH_ERRORS as error:
            raise UnsupportedGraphError(
                f"the native engine lacks this form of the operator {proto.op_type}: {error}"
            ) from error
        values.update(zip(proto.output, results, strict=True))
        nodes += [value for value in results if isinstance(value, Node)]
    require(model.graph.output, "it has no output")
    outputs = [_validate_output(values[info.name]) for info in model.graph.output]
    graph = create_graph(nodes, outputs)
    require(len(graph.nodes) <= _MAX_NODE_COUNT, f"it needs over {_MAX_NODE_COUNT:,} operations")
    return graph


def _create_input(info: Any) -> Input:
    tensor_type = info.type.tensor_type
    case_count, *shape = (axis.dim_value for axis in tensor_type.shape.dim)
    dtype = DTYPES.get(tensor_type.elem_type, object)
    require(dtype in (np.uint8, np.float32, np.float64), "its input is not float or uint8")
    require(all(size > 0 for size in shape), "the size of its input is not fixed")
    require(len(shape) < _MAX_RANK, f"its input has over {_MAX_RANK} axes")
    return Input(shape=(1 if case_count == 1 else DYNAMIC_CASE_COUNT, *shape), dtype=dtype)


def _validate_output(value: Value) -> Node:
    if not (isinstance(value, Node) and value.dtype == np.float32):
        raise ValueError("an output is constant, or is not float32")
    require(len(value.shape) <= _MAX_RANK, f"an output has over {_MAX_RANK} axes")
    return value


def _translate_node(proto: Any, inputs: list[Any], opset: int, case_count: int) -> list[Value]:
    if proto.op_type != "Concat":
        for index, value in enumerate(inputs):
            is_allowed = index in _CASE_COUNT_INPUTS.get(proto.op_type, ())
            require(is_allowed or not has_case_count(value), "it depends on the number of cases")
    if proto.op_type == "Softmax" and opset < _SOFTMAX_AXIS_OPSET:
        require(len(inputs[0].shape) == 2, "its input must be rows")
    attributes = {attribute.name: read_attribute(attribute) for attribute in proto.attribute}
    for name in attributes.keys() & _FLAG_ATTRIBUTES:
        require(attributes[name] in (0, 1), f"{name} must be 0 or 1")
    result = OPERATORS[proto.op_type](*inputs, **attributes)
    results = result if isinstance(result, tuple) else (result,)
    require(len(results) == len(proto.output), "it has optional outputs")
    for value in results:
        if isinstance(value, Node):
            require(value.shape[:1] == (case_count,), "it changes the number of cases")
            require(DYNAMIC_CASE_COUNT not in value.shape[1:], "it mixes cases")
            require(min(value.shape) > 0, "its output is empty")
    return [value if isinstance(value, Node) else np.asarray(value) for value in results]
