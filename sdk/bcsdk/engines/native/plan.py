"""The records of a plan, and their encoding. kernels/native/src/network/plan.hpp documents them."""

import math
import mmap
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from bcsdk.engines.native.views import Buffer, View

RANK = 5
PANEL_COLUMNS = 32
BLOCK_STEPS = 128
UNROLLED_STEPS = 4
ALIGNMENT_WORDS = 16
_SLACK_WORDS = 80
_MAGIC = 0x4E534342
_FORMAT_VERSION = 1
_WORD_BYTES = 4
_MAX_WORDS = 1 << 30
_ARENA, _CONSTANTS = 1, 2
_ELEMENT_TYPES = (np.uint8, np.float32, np.float64)
_OPERAND_NAMES = ("input", "output", "second", "weights", "bias", "scale", "shift")


class Kind(IntEnum):
    """The kernel that runs a layer."""

    CONVOLUTION, WINOGRAD, DEPTHWISE, POOL, MAP, REDUCE, TOP_K = range(7)


class Operation(IntEnum):
    """What a map, a reduction or a pool computes."""

    COPY, ADD, SUBTRACT, MULTIPLY, DIVIDE, MAXIMUM, MINIMUM, AFFINE = range(8)
    EXP, SQRT, SIGMOID, GATHER, MEAN = range(8, 13)


class Function(IntEnum):
    """The activation functions that any layer can apply to its output."""

    IDENTITY, CLIP, SILU, HARD_SWISH = range(4)


class Activation(NamedTuple):
    """A function, with the limits of `Function.CLIP`."""

    function: Function
    minimum: float = -math.inf
    maximum: float = math.inf


IDENTITY = Activation(Function.IDENTITY)


class Window(NamedTuple):
    """One axis of a sliding window. The output's size implies the padding at the end."""

    size: int = 1
    stride: int = 1
    dilation: int = 1
    padding: int = 0


@dataclass
class Layer:
    """One call of a kernel. Every operand has `RANK` axes."""

    kind: Kind
    operands: dict[str, View]
    operation: Operation = Operation.COPY
    activation: Activation = IDENTITY
    input_minimum: float = -math.inf
    is_int16: bool = False
    group_count: int = 1
    tile_size: int = 0
    table_size: int = 0
    table_stride: int = 0
    windows: tuple[Window, Window] = (Window(), Window())


@dataclass
class Program:
    """The layers of a graph, before their buffers have offsets."""

    input: View
    input_dtype: type
    layers: list[Layer] = field(default_factory=list)
    outputs: list[View] = field(default_factory=list)


def round_up(value: int, unit: int) -> int:
    """Return the least multiple of `unit` that is at least `value`."""
    return -(-value // unit) * unit


def encode_plan(program: Program, arena_offsets: dict[Buffer, int], max_bytes: int) -> memoryview:
    """Return the plan, aligned to a page. Constants lie in the order in which they are read."""
    offsets = dict(arena_offsets)
    arena_words = max(offset + buffer.word_count for buffer, offset in offsets.items())
    constant_words = 0
    for layer in program.layers:
        for view in layer.operands.values():
            if view.buffer.read_values and view.buffer not in offsets:
                offsets[view.buffer] = constant_words
                constant_words += round_up(view.buffer.word_count, ALIGNMENT_WORDS)
    sizes = (arena_words + _SLACK_WORDS, constant_words + _SLACK_WORDS)
    max_words = min(max_bytes // _WORD_BYTES, _MAX_WORDS)
    if max(sizes) > max_words:
        raise ValueError(f"it needs more than {max_words * _WORD_BYTES // 10**6:,} MB")
    records = b"".join(_encode_records(program, offsets, sizes))
    start = round_up(len(records), ALIGNMENT_WORDS * _WORD_BYTES)
    plan = mmap.mmap(-1, start + sizes[1] * _WORD_BYTES, flags=mmap.MAP_PRIVATE)
    plan.write(records)
    for buffer, offset in offsets.items():
        if buffer.read_values:
            plan.seek(start + offset * _WORD_BYTES)
            plan.write(np.ascontiguousarray(buffer.read_values()).data)
    return memoryview(plan)


def _encode_records(
    program: Program, offsets: dict[Buffer, int], sizes: tuple[int, int]
) -> Iterator[bytes]:
    counts = (len(program.outputs), len(program.layers))
    yield _encode_words(_MAGIC, _FORMAT_VERSION, program.input.shape[0], *sizes, *counts)
    yield _encode_port(program.input, program.input_dtype, offsets)
    for output in program.outputs:
        yield _encode_port(output, np.float32, offsets)
    for layer in program.layers:
        yield struct.pack(
            "=3I3f", layer.kind, layer.operation, *layer.activation, layer.input_minimum
        )
        yield _encode_words(layer.is_int16, layer.group_count, layer.tile_size)
        yield _encode_words(layer.table_size, layer.table_stride)
        yield _encode_words(*layer.windows[0], *layer.windows[1])
        for name in _OPERAND_NAMES:
            yield _encode_operand(layer.operands.get(name), offsets)


def _encode_port(view: View, dtype: type, offsets: dict[Buffer, int]) -> bytes:
    shape = view.shape[1:]
    padding = [0] * (RANK - 1 - len(shape))
    offset = offsets[view.buffer] + view.offset
    return _encode_words(_ELEMENT_TYPES.index(dtype), offset, len(shape), *shape, *padding)


def _encode_operand(view: View | None, offsets: dict[Buffer, int]) -> bytes:
    if view is None:
        return _encode_words(*[0] * (2 + 2 * RANK))
    if view.buffer.is_streamed:
        return _encode_words(0, 0, *view.shape, *view.strides)
    section = _CONSTANTS if view.buffer.read_values else _ARENA
    return _encode_words(section, offsets[view.buffer] + view.offset, *view.shape, *view.strides)


def _encode_words(*words: int) -> bytes:
    return np.array(words, np.uint32).tobytes()  # raises OverflowError if one is out of range
