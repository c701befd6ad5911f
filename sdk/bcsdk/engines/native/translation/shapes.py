"""Operators that rearrange values, and those that compute shapes."""

import math
from typing import Any

import numpy as np

from bcsdk.engines.native.graph import (
    Broadcast,
    Concat,
    Gather,
    Node,
    Reshape,
    SideOutput,
    Slice,
    Transpose,
    Value,
)
from bcsdk.engines.native.translation.protos import DTYPES
from bcsdk.engines.native.translation.values import (
    Operators,
    has_case_count,
    read_integers,
    require,
    require_constant,
    require_small,
    reshape_value,
    resolve_axis,
)
from bcsdk.engines.native.views import replace_item

_MAX_TABLE_SIZE = 1 << 24  # the executor stores indices as float32


def concatenate_values(*values: Value, axis: int) -> Value:
    """Return `values` joined along `axis`. A constant has one case, which stands for all."""
    nodes = [value for value in values if isinstance(value, Node)]
    axis = resolve_axis(axis, (nodes or values)[0])
    shape = replace_item((nodes or values)[0].shape, axis, sum(v.shape[axis] for v in values))
    if not nodes:
        require_small(shape)
        return np.concatenate([np.asarray(value) for value in values], axis)
    for value in values:
        expected = replace_item(shape, axis, value.shape[axis])
        expected = expected if isinstance(value, Node) else (1, *expected[1:])
        require(value.shape == expected, "its inputs' shapes differ")
    operands = {str(index): value for index, value in enumerate(values) if value.shape[axis]}
    return Concat(shape=shape, operands=operands, dtype=nodes[0].dtype, axis=axis)


def pad_value(
    data: Value,
    pads: Any,
    value: Any = None,
    axes: Any = None,
    *,
    mode: str = "constant",
) -> Value:
    """Return `data` padded, as a concatenation for each axis."""
    require(isinstance(data, Node), "its input is constant")
    dtype = np.dtype(data.dtype).type
    require(mode in ("constant", "edge"), "mode must be constant or edge")
    counts = read_integers(pads)
    indices = read_integers(axes) or range(len(data.shape))
    require(len(counts) == 2 * len(indices) and min(counts) >= 0, f"pads are {counts}")
    require(len({index % len(data.shape) for index in indices}) == len(indices), "an axis repeats")
    filler = require_constant(0 if value is None else value).astype(np.float32).reshape(())
    for index, before, after in zip(indices, counts, counts[len(indices) :], strict=False):
        if not before + after:
            continue
        axis = resolve_axis(index, data)
        borders: list[Value] = []
        for count, edge in ((before, 0), (after, data.shape[axis] - 1)):
            shape = replace_item(data.shape, axis, count)
            if mode == "edge":
                border = _slice_axis(data, axis, slice(edge, edge + 1))
                borders.append(Broadcast(shape=shape, operands={"input": border}, dtype=dtype))
            else:
                borders.append(np.broadcast_to(filler, (1, *shape[1:])))
        data = concatenate_values(borders[0], data, borders[1], axis=axis)
    return data


def _slice_axis(value: Value, axis: int, selection: slice) -> Value:
    if not isinstance(value, Node):
        return value.swapaxes(0, axis)[selection].swapaxes(0, axis)
    indices = range(value.shape[axis])[selection]
    if indices == range(value.shape[axis]):
        return value
    require(indices.step > 0, "a step is negative")
    axis = resolve_axis(axis, value)
    shape = replace_item(value.shape, axis, len(indices))
    return Slice(
        shape=shape, operands={"input": value}, dtype=value.dtype, axis=axis, indices=indices
    )


def _translate_slice(
    value: Value, starts: Any, ends: Any, axes: Any = None, steps: Any = None
) -> Value:
    count = len(read_integers(starts))
    for axis, start, end, step in zip(
        read_integers(axes) or range(count),
        read_integers(starts),
        read_integers(ends),
        read_integers(steps) or [1] * count,
        strict=True,
    ):
        value = _slice_axis(value, axis, slice(max(start, -value.shape[axis]), end, step))
    return value


def _translate_gather(table: Value, indices: Value, *, axis: int = 0) -> Value:
    axis = resolve_axis(axis, table)
    size = table.shape[axis]
    shape = (*table.shape[:axis], *indices.shape, *table.shape[axis + 1 :])
    if isinstance(indices, Node):
        # The kernel cannot report an index out of range, so the indices must come from a TopK.
        require(not isinstance(table, Node) and axis == 0, "it mixes cases")
        require(isinstance(indices, SideOutput), "its indices are not from TopK")
        require(indices.source.source.shape[-1] <= size, "an index may be out of range")
    else:
        require(indices.dtype.kind == "i" and size <= _MAX_TABLE_SIZE, "its indices are invalid")
        require(np.all((-size <= indices) & (indices < size)), "an index is out of range")
        indices = np.asarray(indices % size)
        if not isinstance(table, Node):
            require_small(shape)
            return np.take(table, indices, axis)
    dtype = np.dtype(table.dtype).type
    return Gather(shape=shape, operands={"input": table, "second": indices}, dtype=dtype, axis=axis)


def _translate_transpose(value: Value, *, perm: list[int] | None = None) -> Value:
    permutation = tuple(perm or reversed(range(len(value.shape))))
    if not isinstance(value, Node):
        return value.transpose(permutation)
    require(sorted(permutation) == list(range(len(value.shape))), f"perm is {perm}")
    require(permutation[0] == 0, "it mixes cases")
    shape = tuple(value.shape[axis] for axis in permutation)
    return Transpose(
        shape=shape, operands={"input": value}, dtype=value.dtype, permutation=permutation
    )


def _translate_reshape(value: Value, shape: Any, *, allowzero: int = 0) -> Value:
    sizes = [
        size if size or allowzero else value.shape[axis]
        for axis, size in enumerate(read_integers(shape))
    ]
    if -1 in sizes:
        sizes[sizes.index(-1)] = math.prod(value.shape) // -math.prod(sizes)
    return reshape_value(value, tuple(sizes))


def _translate_flatten(value: Value, *, axis: int = 1) -> Value:
    return reshape_value(value, (math.prod(value.shape[:axis]), math.prod(value.shape[axis:])))


def _translate_squeeze(value: Value, axes: Any = None) -> Value:
    indices = tuple(read_integers(axes)) or None
    require(indices or not isinstance(value, Node), "it depends on the number of cases")
    return reshape_value(value, np.broadcast_to(0, value.shape).squeeze(indices).shape)


def _translate_unsqueeze(value: Value, axes: Any) -> Value:
    expanded = np.expand_dims(np.broadcast_to(0, value.shape), tuple(read_integers(axes)))
    return reshape_value(value, expanded.shape)


def _translate_expand(value: Value, shape: Any) -> Value:
    expanded = np.broadcast_shapes(value.shape, tuple(read_integers(shape)))
    if not isinstance(value, Node):
        return np.broadcast_to(value, require_small(expanded))
    require(len(expanded) == len(value.shape), "it broadcasts the case axis")
    return Broadcast(shape=expanded, operands={"input": value}, dtype=value.dtype)


def _translate_cast(value: Value, *, to: int, saturate: int = 1) -> Value:
    require(to in DTYPES, f"it casts to type {to}")
    if isinstance(value, Node):
        require(DTYPES[to] == np.float32, "it casts to a type other than float32")
        if value.dtype == np.float32:
            return value
        return Reshape(shape=value.shape, operands={"input": value}, dtype=np.float32)
    is_exact = DTYPES[to] in (np.int32, np.int64)
    require(is_exact or not has_case_count(value), "it depends on the number of cases")
    return value.astype(DTYPES[to])


def _translate_constant(**attributes: Any) -> Value:
    ((name, value),) = attributes.items()
    return np.asarray(value, np.float32 if name.startswith("value_float") else None)


def _translate_constant_of_shape(shape: Any, *, value: Any = None) -> Value:
    filler = np.float32(0) if value is None else require_constant(value).reshape(())
    return np.broadcast_to(filler, require_small(tuple(read_integers(shape))))


OPERATORS: Operators = {
    "Cast": _translate_cast,
    "Concat": concatenate_values,
    "Constant": _translate_constant,
    "ConstantOfShape": _translate_constant_of_shape,
    "Expand": _translate_expand,
    "Flatten": _translate_flatten,
    "Gather": _translate_gather,
    "Identity": lambda value: value,
    "Pad": pad_value,
    "Reshape": _translate_reshape,
    "Shape": lambda value, *, start=0, end=None: np.array(value.shape[start:end], np.int64),
    "Slice": _translate_slice,
    "Squeeze": _translate_squeeze,
    "Transpose": _translate_transpose,
    "Unsqueeze": _translate_unsqueeze,
}
