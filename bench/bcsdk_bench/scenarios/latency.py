"""The single-stream scenario: one case at a time, with latency and memory tracked over time."""

import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import msgspec
import numpy as np

from bcsdk.runtime.results import Result
from bcsdk.system.memory import get_memory_usage
from bcsdk.types import Array
from bcsdk_bench.measurement.timing import Timer
from bcsdk_bench.scenarios.workload import Case

_MAX_INTERVAL_COUNT = 60  # each interval is one point of the timeline
_MAX_SAMPLES_PER_INTERVAL = 20_000  # preallocated: a growing list would look like a memory leak
_COMPARED_CASE_COUNT = 256


class LatencyStatistics(msgspec.Struct, frozen=True, rename={"call_count": "calls"}):
    """The distribution of the durations of calls."""

    mean_seconds: float
    p50_seconds: float
    p90_seconds: float
    p99_seconds: float
    max_seconds: float
    call_count: int

    @classmethod
    def from_durations(cls, durations: Array) -> Self:
        """Summarize a one-dimensional array of seconds."""
        p50, p90, p99, maximum = np.percentile(durations, (50, 90, 99, 100)).tolist()
        return cls(float(durations.mean()), p50, p90, p99, maximum, len(durations))


@dataclass(frozen=True)
class TimelinePoint:
    """One interval of a run. The field names are JSON keys."""

    seconds: float  # from the start of the run to the end of the interval
    mean_seconds: float
    memory_mb: float | None


class Stability(msgspec.Struct, frozen=True):
    """How latency, memory and results changed during a run."""

    latency_drift: float  # the relative change of the median, from the first third to the last
    memory_growth_mb: float | None  # after the first third
    is_deterministic: bool
    timeline: list[TimelinePoint]


class SingleStreamResult(NamedTuple):
    """The measurements of `measure_single_stream`."""

    latency: LatencyStatistics
    stability: Stability
    case_seconds: list[float]  # the mean of each case that the run reached


def measure_single_stream(
    predict: Callable[[Case], Result],
    cases: Sequence[Case],
    duration_seconds: float,
    timer: Timer = time.perf_counter,
    *,
    min_call_count: int = 1,
) -> SingleStreamResult:
    """Cycle through `cases` for about `duration_seconds`, and at least `min_call_count` calls.

    Each interval has at least one call.
    """
    intervals_per_third = min(max(int(duration_seconds), 2), _MAX_INTERVAL_COUNT // 3)
    samples = np.full((3 * intervals_per_third, _MAX_SAMPLES_PER_INTERVAL), np.nan)
    case_indices = itertools.cycle(range(len(cases)))
    case_totals = [0.0] * len(cases)
    timeline = []
    call_count = 0
    max_seconds = 0.0
    is_deterministic = True
    first_results = {0: predict(cases[0])}
    run_start_time = timer()
    for interval_number, interval_samples in enumerate(samples, 1):
        deadline = run_start_time + duration_seconds * interval_number / len(samples)
        interval_total = 0.0
        for call_index, case_index in enumerate(case_indices):
            case = cases[case_index]
            start_time = timer()
            result = predict(case)
            end_time = timer()
            seconds = end_time - start_time
            interval_samples[call_index % _MAX_SAMPLES_PER_INTERVAL] = seconds
            case_totals[case_index] += seconds
            interval_total += seconds
            max_seconds = max(max_seconds, seconds)
            if case_index < _COMPARED_CASE_COUNT:
                is_deterministic &= first_results.setdefault(case_index, result) == result
            if end_time >= deadline and (call_index + 1) * len(samples) >= min_call_count:
                break
        call_count += call_index + 1
        memory_mb = usage.resident_bytes / 1e6 if (usage := get_memory_usage()) else None
        mean_seconds = interval_total / (call_index + 1)
        timeline.append(TimelinePoint(end_time - run_start_time, mean_seconds, memory_mb))
    is_deterministic &= predict(cases[0]) == first_results[0]  # a short run repeats no case
    latency = msgspec.structs.replace(
        LatencyStatistics.from_durations(samples[~np.isnan(samples)]),
        mean_seconds=sum(case_totals) / call_count,
        max_seconds=max_seconds,
        call_count=call_count,
    )
    first_median, _, last_median = np.nanmedian(samples.reshape(3, -1), axis=1).tolist()
    initial_mb = timeline[intervals_per_third - 1].memory_mb
    growth_mb = memory_mb - initial_mb if memory_mb and initial_mb else None
    case_seconds = [
        total / len(range(index, call_count, len(cases)))
        for index, total in enumerate(case_totals[:call_count])
    ]
    stability = Stability(last_median / first_median - 1, growth_mb, is_deterministic, timeline)
    return SingleStreamResult(latency, stability, case_seconds)
