"""Checks and constructors that the operators share."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from bcsdk.engines.native.graph import Map, Node, Reshape, Shape, Value
from bcsdk.engines.native.plan import IDENTITY, Activation, Operation
from bcsdk.types import Array

type Operators = dict[str, Callable[..., Any]]

# Stands for a dynamic number of cases. It is prime, so no other axis has it by coincidence.
DYNAMIC_CASE_COUNT = 1_000_003
_MAX_INTEGER_COUNT = 16  # in a list of axes, sizes or pads
_MAX_CONSTANT_SIZE = 1 << 24


def require(condition: object, message: str) -> None:
    """Raise ValueError with `message` unless `condition` is true."""
    if not condition:
        raise ValueError(message)


def require_float_node(value: Value) -> Node:
    """Return `value`, which must be float32 and depend on the input."""
    if not (isinstance(value, Node) and value.dtype == np.float32):
        raise ValueError("an input is constant, or is not float32")
    return value


def require_constant(value: Any) -> Array:
    """Return an input or an attribute, which must not depend on the graph's input, as an array."""
    require(not isinstance(value, Node), "a parameter depends on the graph's input")
    return np.asarray(value)


def require_small(shape: Shape) -> Shape:
    """Return the shape of a constant that is about to be computed, if it is within the limit."""
    require(math.prod(shape) <= _MAX_CONSTANT_SIZE, f"a constant of shape {shape} is too large")
    return shape


def read_integers(value: Any) -> list[int]:
    """Return a constant input or an attribute as a list. An absent one is empty."""
    array = require_constant(() if value is None else value)
    require(array.dtype.kind == "i" or not array.size, f"a parameter has type {array.dtype}")
    require(array.size <= _MAX_INTEGER_COUNT, f"a parameter has {array.size} values")
    return [int(item) for item in array.ravel()]


def has_case_count(value: Value | None) -> bool:
    """Return whether `value` is a constant that was computed from the dynamic number of cases."""
    is_integer = isinstance(value, np.ndarray) and value.dtype.kind == "i"
    return is_integer and bool(np.any(value == DYNAMIC_CASE_COUNT))


def resolve_axis(axis: int, value: Value) -> int:
    """Return `axis` as an index from 0. It must not be the case axis of a node."""
    rank = len(value.shape)
    require(-rank <= axis < rank, f"axis {axis} is out of range")
    require(axis % rank or not isinstance(value, Node), "it mixes cases")
    return axis % rank


def reshape_value(value: Value, shape: Shape) -> Value:
    """Return `value` in another shape with the same number of values."""
    if not isinstance(value, Node):
        return value.reshape(shape)
    require(math.prod(shape) == math.prod(value.shape), f"shape {shape} has another size")
    return Reshape(shape=shape, operands={"input": value}, dtype=value.dtype)


def create_map(operation: Operation, *values: Value, activation: Activation = IDENTITY) -> Map:
    """Return an elementwise operation. Its constants get the rank of its nodes."""
    shape = np.broadcast_shapes(*(value.shape for value in values))
    operands: dict[str, Value] = {}
    for name, value in zip(("input", "second", "shift"), values, strict=False):
        if isinstance(value, Node):
            require(len(value.shape) == len(shape), "it broadcasts the case axis")
            operands[name] = require_float_node(value)
        else:
            aligned = value.reshape((1,) * (len(shape) - value.ndim) + value.shape)
            require(len(aligned) == 1, "a constant differs between cases")
            operands[name] = aligned.astype(np.float32, copy=False)
    return Map(shape=shape, operands=operands, operation=operation, activation=activation)


def create_affine(value: Value, scale: Any, shift: Any, activation: Activation = IDENTITY) -> Map:
    """Return `activation(value * scale + shift)`, with a constant scale and shift."""
    constants = (require_constant(scale), require_constant(shift))
    return create_map(
        Operation.AFFINE, require_float_node(value), *constants, activation=activation
    )
