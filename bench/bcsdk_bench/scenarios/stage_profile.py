"""The time that `Model.predict` spends in each stage."""

import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bcsdk.runtime.model import Model
from bcsdk.stages import Stage, StageFunction
from bcsdk_bench.measurement.timing import Timer
from bcsdk_bench.scenarios.workload import Case

_MAX_SAMPLE_COUNT = 20_000
_MIN_SAMPLE_COUNT = 3


@dataclass(frozen=True)
class StageTime:
    """The typical duration of a stage. The field names are JSON keys."""

    name: str
    kind: str
    seconds: float


class StageProfiler:
    """Times the stages of the model that was loaded with its `wrap_stage`."""

    def __init__(self, timer: Timer = time.perf_counter) -> None:
        self._timer = timer
        self._kinds: dict[str, str] = {}
        # The stage name, start time and end time of each call. None outside `measure_stages`.
        self._calls: list[tuple[str, float, float]] | None = None

    def wrap_stage(self, stage: Stage, function: StageFunction) -> StageFunction:
        """Return `function`, wrapped so that `measure_stages` can record its calls."""
        name = stage.name
        self._kinds[name] = stage.kind

        def run_stage(*inputs: Any) -> Any:
            if self._calls is None:
                return function(*inputs)
            start_time = self._timer()
            result = function(*inputs)
            self._calls.append((name, start_time, self._timer()))
            return result

        return run_stage

    def measure_stages(
        self, model: Model, cases: Sequence[Case], duration_seconds: float
    ) -> list[StageTime]:
        """Return each stage's time, after `read` (all before the first) and before `decide`."""
        model.warm_up()
        model.predict(cases[0])
        samples: list[list[float]] = []
        deadline = self._timer() + duration_seconds
        for case in itertools.islice(itertools.cycle(cases), _MAX_SAMPLE_COUNT):
            samples.append(self._profile_call(model, case))
            if self._timer() >= deadline and len(samples) >= _MIN_SAMPLE_COUNT:
                break
        # The fast profile runs some stages for only a few cases, which a median would hide.
        durations = (np.median if model.profile == "exact" else np.mean)(samples, axis=0).tolist()
        labels = [("read", ""), *self._kinds.items(), ("decide", "")]
        return [
            StageTime(name, kind, seconds)
            for (name, kind), seconds in zip(labels, durations, strict=True)
            if seconds
        ]

    def _profile_call(self, model: Model, case: Case) -> list[float]:
        calls = self._calls = []
        start_time = self._timer()
        model.predict(case)
        total_seconds = self._timer() - start_time
        self._calls = None
        stage_seconds = dict.fromkeys(self._kinds, 0.0)
        for name, stage_start_time, stage_end_time in calls:
            stage_seconds[name] += stage_end_time - stage_start_time
        durations = [calls[0][1] - start_time, *stage_seconds.values()]
        return [*durations, total_seconds - sum(durations)]
