"""The inference cost of a variant: its parameter count, and its latency once compiled."""

import functools
import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import onnx

from bcsdk.engines.base import RuntimeOptions
from bcsdk.runtime.model import create_local_model
from bcsdk_export.bundling.builder import TrainingResult
from bcsdk_export.bundling.writer import create_in_memory_bundle
from bcsdk_export.forests.packed import count_nodes

_MIN_RUN_COUNT = 5
_MIN_DURATION_SECONDS = 1.0
_WEIGHT_TYPES = (onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE)

type _Predictor = Callable[[], object]  # predicts one fixed case


@dataclass(frozen=True)
class InferenceCost:
    """The size of a model, and its CPU time per case."""

    parameter_count: int
    seconds: float
    reference_seconds: float  # timed alternately with the model, so under the same load


class CostMeter:
    """Measures models against a reference model. `timer` returns the thread's CPU seconds."""

    def __init__(
        self, reference: TrainingResult, timer: Callable[[], float] = time.thread_time
    ) -> None:
        self._reference = reference
        self._timer = timer
        # Exporting a network is slow, so variants reuse the reference's graphs, by architecture.
        self._graphs: dict[str, bytes] = {}

    @functools.cached_property
    def _compiled_reference(self) -> tuple[int, _Predictor]:
        return _compile_model(self._reference, self._graphs)

    def measure_cost(self, result: TrainingResult) -> InferenceCost:
        """Compile the model of `result`, and time it on one thread."""
        parameter_count, predict_reference = self._compiled_reference
        predict = predict_reference
        if result is not self._reference:
            parameter_count, predict = _compile_model(result, dict(self._graphs))
        return InferenceCost(parameter_count, *self._time_alternately(predict, predict_reference))

    def _time_alternately(self, *predictors: _Predictor) -> list[float]:
        samples: list[list[float]] = [[] for _ in predictors]
        deadline = self._timer() + _MIN_DURATION_SECONDS
        while len(samples[0]) < _MIN_RUN_COUNT or self._timer() < deadline:
            for predict, durations in zip(predictors, samples, strict=True):
                predict()  # the other model has just evicted this one from the CPU caches
                start_time = self._timer()
                predict()
                durations.append(self._timer() - start_time)
        return list(map(statistics.median, samples))


def _compile_model(result: TrainingResult, graphs: dict[str, bytes]) -> tuple[int, _Predictor]:
    """Return the model's parameter count, and a function that predicts one case."""
    members = result.builder.members
    files = {name: _serialize_member(member, graphs) for name, member in members.items()}
    with create_in_memory_bundle(result.builder.build_manifest(result.card), files) as bundle:
        model = create_local_model(bundle, RuntimeOptions(1))
        model.warm_up()
    parameter_count = sum(_count_parameters(members[name], name, files[name]) for name in files)
    if not result.parity_cases.images:
        return parameter_count, functools.partial(model.predict, result.self_test_cases[0])
    batch = list(result.parity_cases.split_by_files(1))[1]  # the first case has no risk record
    return parameter_count, functools.partial(model.predict_batch, batch)


def _serialize_member(member: Any, graphs: dict[str, bytes]) -> bytes:
    if member.library != "PyTorch":
        return bytes(member.serialize())
    if (architecture := repr((member, member.network.taps))) not in graphs:
        member.randomize_weights()
        graphs[architecture] = member.serialize()
    return graphs[architecture]


def _count_parameters(member: Any, file_name: str, content: bytes) -> int:
    """A forest has one parameter per node: a threshold or a leaf value."""
    if member.library == "PyTorch":
        return sum(parameter.numel() for parameter in member.network.parameters())
    if file_name.endswith(".forest"):
        return count_nodes(content)
    if not file_name.endswith(".onnx"):  # the outlier detector of an `image_bundle`
        return 0
    tensors = onnx.load_from_string(content).graph.initializer
    return sum(math.prod(tensor.dims) for tensor in tensors if tensor.data_type in _WEIGHT_TYPES)
