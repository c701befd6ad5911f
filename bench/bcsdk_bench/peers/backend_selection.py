"""Selection of the optimized baseline's implementation of each stage, by timing real inputs."""

import contextlib
import functools
import os
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from bcsdk_bench.baselines.backend import Array, StageSpec, load_trained_model
from bcsdk_bench.baselines.engines import ConversionError
from bcsdk_bench.baselines.optimized_backend import IMPLEMENTATIONS, OptimizedBackend
from bcsdk_bench.baselines.pipeline import BaselineCase, BaselinePipeline, PipelineSpec, StageValues
from bcsdk_bench.baselines.stages import STAGE_BUILDERS, to_batch
from bcsdk_bench.measurement.timing import TimedCall, time_calls

SELECTION_SECONDS = 0.3  # for each implementation of a stage
# Converted trees compare in float32, so a row that lies on a split may take the other branch.
_TOLERANCE = 1e-3
_MIN_MATCHING_FRACTION = 0.99


def select_implementations(
    spec: PipelineSpec, backend: OptimizedBackend, case: BaselineCase
) -> dict[str, str]:
    """Return the fastest correct implementation of each stage that has several, by stage name."""
    pipeline = BaselinePipeline(spec, backend)
    values = pipeline.run_batch_stages(pipeline.prepare_cases([case], case.rows))
    implementations = {}
    for stage in spec.stages:
        if stage.kind in IMPLEMENTATIONS and stage.name in values:
            durations = time_calls(_create_calls(stage, backend, values), SELECTION_SECONDS)
            implementations[stage.name] = min(durations, key=durations.__getitem__)
    return implementations


def _create_calls(
    stage: StageSpec, backend: OptimizedBackend, values: StageValues
) -> dict[str, TimedCall]:
    inputs = [values[name][0] if stage.per_case else values[name] for name in stage.inputs]
    names = list(IMPLEMENTATIONS[stage.kind])
    if stage.kind == "network" and stage.tiled:  # tiles run individually, so one is enough
        inputs = [[inputs[0][0][:1]]]
    elif stage.kind == "network" and to_batch(inputs[0]).ndim == 2:
        names.remove("mnn")  # it would have to resize its session for each number of rows
    if stage.kind == "forest" and not os.path.exists(graph_path := f"{stage.path_stem}.onnx"):
        from bcsdk_bench.baselines.onnx_conversion import convert_classifier  # slow to import

        onnx.save(convert_classifier(load_trained_model(stage), stage.library), graph_path)
    calls: dict[str, TimedCall] = {}
    for name in names:
        candidate = replace(backend, implementations={stage.name: name})
        with contextlib.suppress(ConversionError):
            calls[name] = functools.partial(STAGE_BUILDERS[stage.kind](stage, candidate), *inputs)
    if stage.kind == "macenko":
        return calls
    outputs: dict[str, Any] = {name: call() for name, call in calls.items()}
    if len(stage.outputs) > 1:
        outputs = {name: np.hstack(output) for name, output in outputs.items()}
    return {name: calls[name] for name in calls if _is_equivalent(outputs[name], outputs[names[0]])}


def _is_equivalent(actual: Array, expected: Array) -> bool:
    if actual.shape != expected.shape:
        return False
    is_close = np.isclose(actual, expected, _TOLERANCE, _TOLERANCE, equal_nan=True).all(axis=1)
    return bool(is_close.mean() >= _MIN_MATCHING_FRACTION)
