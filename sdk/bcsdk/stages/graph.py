"""Selects and runs the stages that compute a set of required outputs."""

import itertools
import operator
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from bcsdk.errors import BundleError, Error
from bcsdk.stages.base import Stage, StageBuilder, StageFunction
from bcsdk.types import Array

type StageValues = dict[str, Any]


def select_stages(
    stages: Sequence[Stage], required_outputs: Iterable[str], provided: Collection[str] = ()
) -> list[Stage]:
    """Return, in order, the stages that compute `required_outputs` from inputs and `provided`."""
    required = set(required_outputs).difference(provided)
    selected = []
    for stage in reversed(stages):
        if not required.isdisjoint(stage.outputs):
            required.update(name for name in stage.inputs if name not in provided)
            selected.append(stage)
    return selected[::-1]


def get_boundary_values(stages: Sequence[Stage], required_outputs: Iterable[str]) -> list[str]:
    """Return the names of the per-case values that are required or are read by batch stages."""
    produced = {"image"}.union(*(stage.outputs for stage in stages if stage.per_case))
    consumed = set(required_outputs).union(*(s.inputs for s in stages if not s.per_case))
    return sorted(produced & consumed)


def select_rows(rows: Array, values: StageValues, mask: Array) -> tuple[Array, StageValues]:
    """Return the case indices `rows` and a batch's `values`, for the cases that `mask` selects."""
    if mask.all():
        return rows, values
    return rows[mask], {
        name: list(itertools.compress(value, mask)) if isinstance(value, list) else value[mask]
        for name, value in values.items()
    }


class StageGraph:
    """Built stages, in two phases: `prepare_image` for each image, then `run` for the batch."""

    def __init__(
        self,
        stages: Sequence[Stage],
        required_outputs: Iterable[str],
        build_stage: StageBuilder,
        provided: Collection[str] = (),
    ) -> None:
        stages = select_stages(stages, required_outputs, provided)
        self._case_nodes = [_StageNode(s, build_stage) for s in stages if s.per_case]
        self._batch_nodes = [_StageNode(s, build_stage) for s in stages if not s.per_case]
        self._boundary_names = get_boundary_values(stages, required_outputs)

    def prepare_image(self, image: Any) -> StageValues:
        """Run the per-case stages on `image`, and return only the boundary values."""
        values = _run_nodes(self._case_nodes, {"image": image})
        return {name: values[name] for name in self._boundary_names}

    def run(self, table: Any = None, prepared: Sequence[StageValues] = ()) -> StageValues:
        """Return all values for a batch, except those that depend on a missing input."""
        values = {} if table is None else {"table": table}
        if prepared:
            values |= {name: [case[name] for case in prepared] for name in self._boundary_names}
        return _run_nodes(self._batch_nodes, values)

    def list_batch_stages(self) -> list[tuple[Stage, StageFunction]]:
        """Return each batch stage with its function, in order."""
        return [(node.stage, node.function) for node in self._batch_nodes]

    def run_batch_stages(self, values: StageValues) -> StageValues:
        """Add the outputs of the batch stages to `values` in place, and return it."""
        return _run_nodes(self._batch_nodes, values)


class _StageNode:
    """A built stage, with its lookups precomputed."""

    __slots__ = ("function", "get_inputs", "has_many_inputs", "indexed_outputs", "name", "stage")

    def __init__(self, stage: Stage, build_stage: StageBuilder) -> None:
        self.stage = stage
        self.name = stage.name
        self.get_inputs = operator.itemgetter(*stage.inputs)
        self.has_many_inputs = len(stage.inputs) > 1
        self.indexed_outputs = list(enumerate(stage.outputs)) if len(stage.outputs) > 1 else None
        try:
            self.function = build_stage(stage)
        except Error:
            raise
        except ValueError as error:
            raise BundleError(f"stage {stage.name} is not valid: {error}") from None


def _run_nodes(nodes: list[_StageNode], values: StageValues) -> StageValues:
    for node in nodes:
        try:
            inputs = node.get_inputs(values)
        except KeyError:
            if not node.stage.accepts_missing or values.keys().isdisjoint(node.stage.inputs):
                continue
            inputs = tuple(map(values.get, node.stage.inputs))
        try:
            result = node.function(*inputs) if node.has_many_inputs else node.function(inputs)
            if node.indexed_outputs:
                for index, name in node.indexed_outputs:
                    values[name] = result[index]
            else:
                values[node.name] = result
        except Error, MemoryError:
            raise
        except Exception as error:  # the inputs were validated, so the stages are incompatible
            raise BundleError(f"stage {node.name} failed: {error}") from error
    return values
