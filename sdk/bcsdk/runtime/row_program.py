"""Compiles the stages that a row without an image runs into a native `RowProgram`."""

import contextlib
from collections.abc import Sequence

import numpy as np

from bcsdk.runtime.decision import DecisionPolicy
from bcsdk.stages import Join, Select
from bcsdk.stages.graph import StageGraph
from bcsdk.types import Array
from bcsdk_kernels.rows import RowChecker, RowProgram


def compile_row_program(
    graph: StageGraph, checker: RowChecker, policy: DecisionPolicy, sample_row: Array
) -> RowProgram:
    """Return the program of `graph`, traced on a valid `sample_row` of shape (1, columns).

    The trace shows which stages run, and the width and dtype of each value. The program rejects
    every row if a value is not a row of floats, or does not have the width that `policy` reads.
    """
    program = RowProgram(checker, policy.classifier)
    values = graph.run_batch_stages({"table": sample_row})
    decision = policy.decision
    if not all(map(_is_float_row, values.values())) or decision.probabilities not in values:
        return program

    # Selecting and joining columns only renames slots, so those stages have no step.
    slots: dict[str, Sequence[int]] = {"table": range(sample_row.size)}
    for stage, function in graph.list_batch_stages():
        if stage.name not in values:
            continue
        if isinstance(stage, Select):
            slots[stage.name] = [slots[stage.inputs[0]][column] for column in stage.columns]
        elif isinstance(stage, Join):
            slots[stage.name] = [slot for name in stage.inputs for slot in slots[name]]
        else:
            arguments = [
                (slots[name], values[name].dtype == np.float32) if name in values else ((), False)
                for name in stage.inputs
            ]
            widths = [values[name].size for name in stage.outputs]
            start = program.add_step(function, arguments, widths)
            for name, width in zip(stage.outputs, widths, strict=True):
                slots[name] = range(start, start + width)
                start += width

    with contextlib.suppress(ValueError):  # the batch path names the stage with the wrong width
        program.set_outputs(
            slots[decision.probabilities],
            [slots.get(name, ()) for name in decision.members.values()],
            [slots.get(name, ()) for name in decision.flags],
        )
    return program


def _is_float_row(value: object) -> bool:
    return (
        isinstance(value, np.ndarray)
        and value.shape == (1, max(value.size, 1))
        and value.dtype in (np.float32, np.float64)
    )
