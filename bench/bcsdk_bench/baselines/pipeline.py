"""Execution of a bundle's stage graph on a backend, from files and rows to probabilities."""

from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from bcsdk_bench.baselines.backend import Array, Backend, StageFunction, StageSpec
from bcsdk_bench.baselines.image_reader import Box, read_pixels
from bcsdk_bench.baselines.stages import STAGE_BUILDERS

type StageValues = dict[str, Any]


@dataclass(frozen=True)
class PipelineSpec:
    """The stages of a bundle, in a form that can be unpickled without bcsdk."""

    stages: list[StageSpec]
    output_name: str  # the value that contains the probabilities
    color: bool


@dataclass(frozen=True)
class BaselineCase:
    """An image, a batch of rows, or an image with one row."""

    path: str | None = None
    box: Box = ()
    rows: Array | None = None


class BaselinePipeline:
    """A bundle's stages, built on one backend."""

    def __init__(self, spec: PipelineSpec, backend: Backend) -> None:
        self.spec = spec
        self.backend = backend
        stages = [(stage, STAGE_BUILDERS[stage.kind](stage, backend)) for stage in spec.stages]
        self._case_stages = [(stage, function) for stage, function in stages if stage.per_case]
        self._batch_stages = [(stage, function) for stage, function in stages if not stage.per_case]

    def predict(self, case: BaselineCase) -> Array:
        """Return the probabilities of one case."""
        return self.predict_batch([case], case.rows)

    def predict_batch(self, cases: Sequence[BaselineCase], rows: Array | None) -> Array:
        """Return the probabilities of several images, with their `rows`, as one batch."""
        output: Array = self.run_batch_stages(self.prepare_cases(cases, rows))[
            self.spec.output_name
        ]
        return output

    def prepare_cases(self, cases: Sequence[BaselineCase], rows: Array | None) -> StageValues:
        """Run the per-case stages. Return the table, and each output as a list over the images."""
        color = self.spec.color
        images = (read_pixels(self.backend, c.path, c.box, color) for c in cases if c.path)
        return self.prepare_images(images) | ({} if rows is None else {"table": rows})

    def prepare_images(self, images: Iterable[Array]) -> StageValues:
        """Run the per-case stages on decoded images, and return each output as a list."""
        values: StageValues = {}
        for image in images:
            for name, value in _run_stages(self._case_stages, {"image": image}).items():
                values.setdefault(name, []).append(value)
        return values

    def run_batch_stages(self, values: StageValues) -> StageValues:
        """Add the outputs of the batch stages to `values`, skipping those that it already has."""
        return _run_stages(self._batch_stages, values)


def has_inputs(stage: StageSpec, available_names: Container[str]) -> bool:
    """Return whether `stage` can run on the available values."""
    quantifier = any if stage.accepts_missing else all
    return quantifier(name in available_names for name in stage.inputs)


def _run_stages(stages: list[tuple[StageSpec, StageFunction]], values: StageValues) -> StageValues:
    for stage, function in stages:
        if stage.name not in values and has_inputs(stage, values):
            result = function(*map(values.get, stage.inputs))
            outputs = result if len(stage.outputs) > 1 else [result]
            values.update(zip(stage.outputs, outputs, strict=True))
    return values
