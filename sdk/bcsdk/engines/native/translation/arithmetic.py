"""Elementwise operators and reductions."""

import functools
import math
from typing import Any

import numpy as np

from bcsdk.engines.native.graph import Node, Reduce, SideOutput, TopK, Value
from bcsdk.engines.native.plan import Activation, Function, Operation
from bcsdk.engines.native.translation.values import (
    Operators,
    create_affine,
    create_map,
    read_integers,
    require,
    require_constant,
    require_float_node,
    require_small,
    reshape_value,
    resolve_axis,
)
from bcsdk.engines.native.views import replace_item
from bcsdk.types import Array

_NUMPY_FUNCTIONS: dict[Operation, Any] = {
    Operation.ADD: np.add,
    Operation.SUBTRACT: np.subtract,
    Operation.MULTIPLY: np.multiply,
    Operation.DIVIDE: np.divide,
    Operation.MAXIMUM: np.maximum,
    Operation.MINIMUM: np.minimum,
    Operation.EXP: np.exp,
    Operation.SQRT: np.sqrt,
    Operation.SIGMOID: lambda x: 1 / (1 + np.exp(-x)),
}
_UNARY_OPERATIONS = (Operation.EXP, Operation.SQRT, Operation.SIGMOID)


def apply_operation(operation: Operation, *values: Value) -> Value:
    """Return an elementwise operation: folded, as an affine map, or as it is."""
    expected_count = 1 if operation in _UNARY_OPERATIONS else 2
    require(len(values) == expected_count, f"it must have {expected_count} inputs")
    require(all(value.dtype == values[0].dtype for value in values), "its inputs' types differ")
    constants = [value for value in values if not isinstance(value, Node)]
    if len(constants) == len(values):
        require_small(np.broadcast_shapes(*(value.shape for value in constants)))
        result: Array = _NUMPY_FUNCTIONS[operation](*constants)
        return result.astype(constants[0].dtype)  # integer division truncates, as in ONNX
    if not constants:
        return create_map(operation, *values)
    (constant,) = constants
    is_first = values[0] is constant
    node = values[is_first]
    match operation:
        case Operation.ADD:
            return create_affine(node, 1, constant)
        case Operation.SUBTRACT:
            return create_affine(node, *((-1, constant) if is_first else (1, -constant)))
        case Operation.MULTIPLY:
            return create_affine(node, constant, 0)
    return create_map(operation, *values)


def reduce_axes(
    operation: Operation,
    value: Value,
    axes: Any = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Value:
    """Return a reduction, as one node for each axis."""
    node = require_float_node(value)
    indices = sorted({resolve_axis(axis, node) for axis in read_integers(axes)}, reverse=True)
    require(indices or noop_with_empty_axes, "it mixes cases")
    for axis in indices:
        if node.shape[axis] > 1:
            shape = replace_item(node.shape, axis, 1)
            node = Reduce(shape=shape, operands={"input": node}, operation=operation, axis=axis)
    kept_sizes = tuple(size for axis, size in enumerate(node.shape) if axis not in indices)
    return node if keepdims else reshape_value(node, kept_sizes)


def _apply_activation(function: Function, value: Value, *limits: float) -> Value:
    activation = Activation(function, *limits)
    return create_map(Operation.COPY, require_float_node(value), activation=activation)


def _translate_clip(value: Value, min: Any = None, max: Any = None) -> Value:
    minimum = -math.inf if min is None else float(require_constant(min).item())
    maximum = math.inf if max is None else float(require_constant(max).item())
    if not isinstance(value, Node):
        return np.clip(value, min, max).astype(value.dtype)
    return _apply_activation(Function.CLIP, value, minimum, maximum)


def _translate_hard_sigmoid(value: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return create_affine(value, alpha, beta, Activation(Function.CLIP, 0, 1))


def _translate_leaky_relu(value: Value, *, alpha: float = 0.01) -> Value:
    operation = Operation.MAXIMUM if alpha <= 1 else Operation.MINIMUM
    return create_map(operation, value, create_affine(value, alpha, 0))


def _translate_dropout(
    value: Value, ratio: Any = None, training_mode: Any = False, *, seed: int = 0
) -> Value:
    require(not require_constant(training_mode), "it must be in inference mode")
    return value


def _translate_swish(value: Value, *, alpha: float = 1) -> Value:
    require(alpha == 1, "alpha must be 1")
    return _apply_activation(Function.SILU, value)


def _translate_softmax(value: Value, *, axis: int = -1) -> Value:
    shifted = create_map(Operation.SUBTRACT, value, reduce_axes(Operation.MAXIMUM, value, axis))
    odds = create_map(Operation.EXP, shifted)
    return create_map(Operation.DIVIDE, odds, reduce_axes(Operation.ADD, odds, axis))


def _translate_batch_normalization(
    value: Value,
    *parameters: Value,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
) -> Value:
    require(spatial and not training_mode, "it must be spatial, and in inference mode")
    shape = (value.shape[1], *[1] * (len(value.shape) - 2))
    weight, bias, mean, variance = (
        require_constant(parameter).astype(float).reshape(shape) for parameter in parameters
    )
    scale = weight / np.sqrt(variance + epsilon)
    return create_affine(value, scale, bias - mean * scale)


def _translate_top_k(
    value: Value,
    k: Any,
    *,
    axis: int = -1,
    largest: int = 1,
    sorted: int = 1,
) -> tuple[Value, Value]:
    node = require_float_node(value)
    require(len(node.shape) == 2 and resolve_axis(axis, node), "its input must be rows")
    (count,) = read_integers(k)
    require(count <= node.shape[1], f"k is {count}, for {node.shape[1]} values")
    shape = (node.shape[0], count)
    operation = Operation.MAXIMUM if largest else Operation.MINIMUM
    selected = TopK(shape=shape, operands={"input": node}, operation=operation)
    return selected, SideOutput(shape=shape, operands={"input": selected}, dtype=np.int64)


def _pool_globally(operation: Operation, value: Value) -> Value:
    return reduce_axes(operation, value, range(2, len(value.shape)))


def _fold_operands(operation: Operation, *values: Value) -> Value:
    return functools.reduce(functools.partial(apply_operation, operation), values)


OPERATORS: Operators = {
    "Add": functools.partial(apply_operation, Operation.ADD),
    "Sub": functools.partial(apply_operation, Operation.SUBTRACT),
    "Mul": functools.partial(apply_operation, Operation.MULTIPLY),
    "Div": functools.partial(apply_operation, Operation.DIVIDE),
    "Exp": functools.partial(apply_operation, Operation.EXP),
    "Sqrt": functools.partial(apply_operation, Operation.SQRT),
    "Sigmoid": functools.partial(apply_operation, Operation.SIGMOID),
    "Sum": functools.partial(_fold_operands, Operation.ADD),
    "Max": functools.partial(_fold_operands, Operation.MAXIMUM),
    "Min": functools.partial(_fold_operands, Operation.MINIMUM),
    "Neg": lambda value: apply_operation(Operation.MULTIPLY, value, np.array(-1, value.dtype)),
    "Ceil": lambda value: np.ceil(require_constant(value)),
    "Floor": lambda value: np.floor(require_constant(value)),
    "Dropout": _translate_dropout,
    "Relu": lambda value: _translate_clip(value, 0),
    "Clip": _translate_clip,
    "HardSigmoid": _translate_hard_sigmoid,
    "HardSwish": functools.partial(_apply_activation, Function.HARD_SWISH),
    "LeakyRelu": _translate_leaky_relu,
    "Swish": _translate_swish,
    "Softmax": _translate_softmax,
    "BatchNormalization": _translate_batch_normalization,
    "ReduceSum": functools.partial(reduce_axes, Operation.ADD),
    "ReduceMean": functools.partial(reduce_axes, Operation.MEAN),
    "ReduceMax": functools.partial(reduce_axes, Operation.MAXIMUM),
    "ReduceMin": functools.partial(reduce_axes, Operation.MINIMUM),
    "GlobalAveragePool": functools.partial(_pool_globally, Operation.MEAN),
    "GlobalMaxPool": functools.partial(_pool_globally, Operation.MAXIMUM),
    "TopK": _translate_top_k,
}
