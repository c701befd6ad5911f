"""The arena's offsets."""

import numpy as np
import pytest

from bcsdk.engines.native.memory import assign_offsets
from bcsdk.engines.native.plan import ALIGNMENT_WORDS, Kind
from support.networks import GraphBuilder, assert_matches_reference, create_program
from support.random_networks import create_random_network


def list_addresses(view, offsets):
    """List the addresses of the first case."""
    indices = np.indices(view.shape[1:], sparse=True)
    terms = (stride * index for stride, index in zip(view.strides[1:], indices, strict=True))
    return offsets[view.buffer] + view.offset + sum(terms)


def measure_arena(builder):
    """Return the arena's size, in multiples of the input's."""
    assert_matches_reference(builder)
    program = create_program(builder.serialize())
    ends = [offset + buffer.word_count for buffer, offset in assign_offsets(program).items()]
    return max(ends) / program.input.buffer.word_count


@pytest.mark.parametrize("seed", range(30))
def test_no_value_is_overwritten_before_its_last_use(seed):
    """Simulate a run in which each word holds the identity of the buffer that last wrote it."""
    program = create_program(create_random_network(seed).graph)
    offsets = assign_offsets(program)
    assert all(offset % ALIGNMENT_WORDS == 0 for offset in offsets.values())
    writers = np.zeros(max(offset + buffer.word_count for buffer, offset in offsets.items()), int)

    def assert_intact(views):
        for view in views:
            if view.buffer in offsets:
                assert (writers[list_addresses(view, offsets)] == id(view.buffer)).all()

    writers[list_addresses(program.input, offsets)] = id(program.input.buffer)
    for layer in program.layers:
        sources = dict(layer.operands)
        names = ("output", "second") if layer.kind == Kind.DEPTHWISE else ("output",)
        destinations = [sources.pop(name) for name in names if name in sources]
        assert_intact(sources.values())
        for view in destinations:
            if view.buffer in offsets:
                writers[list_addresses(view, offsets)] = id(view.buffer)
        if layer.kind != Kind.MAP:  # only a map may overwrite its input
            assert_intact([sources["input"]])
    assert_intact(program.outputs)


@pytest.mark.parametrize(("operator", "expected"), [("Sigmoid", 1), ("MatMul", 2)])
def test_chain_reuses_its_buffers(operator, expected):
    builder = GraphBuilder((16,))
    value = builder.input
    for _ in range(6):
        value = builder.add(operator, value, *([np.eye(16)] if operator == "MatMul" else []))
    assert measure_arena(builder) == expected


def test_transposed_operand_is_not_overwritten():
    builder = GraphBuilder((4, 4))
    builder.add("Add", builder.input, builder.add("Transpose", builder.input, perm=[0, 2, 1]))
    assert measure_arena(builder) == 2
