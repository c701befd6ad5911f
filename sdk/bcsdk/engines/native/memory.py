"""Assigns each buffer an offset in the arena. Buffers that are never live together share it."""

from bcsdk.engines.native.plan import ALIGNMENT_WORDS, Kind, Layer, Operation, Program, round_up
from bcsdk.engines.native.views import Buffer


def assign_offsets(program: Program) -> dict[Buffer, int]:
    """Return the offset of every buffer in the arena, in words."""
    lifetimes = _find_lifetimes(program)
    owners: dict[Buffer, Buffer] = {}  # for buffers that overwrite another in place
    for index, layer in enumerate(program.layers):
        output = layer.operands["output"].buffer
        for buffer in _list_overwritable_buffers(layer):
            owner = owners.get(buffer, buffer)
            if lifetimes[output].start == index == lifetimes[owner][-1]:
                lifetimes[owner] = range(lifetimes[owner].start, lifetimes.pop(output).stop)
                lifetimes[output] = range(0)
                owners[output] = owner
                break
    offsets: dict[Buffer, int] = {}
    # Placing the largest first leaves the fewest gaps.
    for buffer in sorted(lifetimes, key=lambda buffer: -buffer.word_count):
        if buffer not in owners:
            offsets[buffer] = _find_gap(buffer, offsets, lifetimes)
    return offsets | {buffer: offsets[owner] for buffer, owner in owners.items()}


def _find_lifetimes(program: Program) -> dict[Buffer, range]:
    """Return the indices of the layers during which each buffer must keep its values."""
    uses = [(-1, program.input)]
    for index, layer in enumerate(program.layers):
        uses += [(index, view) for view in layer.operands.values()]
        if layer.operands["output"].buffer.is_streamed:  # it runs within the next layer
            uses.append((index + 1, layer.operands["input"]))
    uses += [(len(program.layers), view) for view in program.outputs]
    lifetimes: dict[Buffer, range] = {}
    for index, view in uses:
        if not (view.buffer.read_values or view.buffer.is_streamed):
            first = lifetimes[view.buffer].start if view.buffer in lifetimes else index
            lifetimes[view.buffer] = range(first, index + 1)
    return lifetimes


def _list_overwritable_buffers(layer: Layer) -> list[Buffer]:
    """List the operands from which `layer` reads only the word that it is about to write."""
    if layer.kind == Kind.MAP and layer.operation != Operation.GATHER:
        names = ["input", "second"]
    elif layer.kind in (Kind.CONVOLUTION, Kind.WINOGRAD):
        names = ["second"]
    else:
        return []
    output = layer.operands["output"]
    buffers = [view.buffer for view in layer.operands.values()]
    return [
        view.buffer
        for view in map(layer.operands.get, names)
        if view
        and not view.buffer.read_values
        and buffers.count(view.buffer) == 1
        and (view.offset, view.buffer.word_count) == (output.offset, output.buffer.word_count)
        and view.has_strides(output.strides)
    ]


def _find_gap(buffer: Buffer, offsets: dict[Buffer, int], lifetimes: dict[Buffer, range]) -> int:
    """Return the lowest offset at which `buffer` overlaps no buffer that is live with it."""
    lifetime = lifetimes[buffer]
    occupied = sorted(
        (offset, other.word_count)
        for other, offset in offsets.items()
        if lifetimes[other].start < lifetime.stop and lifetime.start < lifetimes[other].stop
    )
    free_offset = 0
    for offset, word_count in occupied:
        if free_offset + buffer.word_count <= offset:
            break
        free_offset = max(free_offset, round_up(offset + word_count, ALIGNMENT_WORDS))
    return free_offset
