"""Round-robin timing of several implementations of one operation, and comparison of their outputs.

Interleaving the implementations exposes all of them to the same changes in clock speed and load.
"""

import statistics
import time
from collections.abc import Callable, Mapping

import numpy as np
from numpy.typing import ArrayLike

type TimedCall = Callable[[], object]
type Timer = Callable[[], float]  # returns monotonic seconds

ROUND_COUNT = 7


def time_calls[K](
    calls: Mapping[K, TimedCall], duration_seconds: float = 0.3, timer: Timer = time.perf_counter
) -> dict[K, float]:
    """Run each call for about `duration_seconds`, and return its median seconds per call."""
    repeat_counts: dict[K, int] = {}
    round_counts: dict[K, int] = {}
    for key, call in calls.items():
        call()  # compiles code and fills caches
        call_seconds = _time_round(call, 1, timer)
        repeat_counts[key] = max(1, int(duration_seconds / ROUND_COUNT / call_seconds))
        round_counts[key] = ROUND_COUNT if call_seconds < duration_seconds else 3
    return _time_round_robin(calls, round_counts, repeat_counts, timer)


def time_warm_calls[K](
    calls: Mapping[K, TimedCall], round_count: int, timer: Timer = time.perf_counter
) -> dict[K, float]:
    """Like `time_calls`, without its two preliminary runs: for slow calls that have run before."""
    round_counts = dict.fromkeys(calls, round_count)
    return _time_round_robin(calls, round_counts, dict.fromkeys(calls, 1), timer)


def _time_round_robin[K](
    calls: Mapping[K, TimedCall],
    round_counts: Mapping[K, int],
    repeat_counts: Mapping[K, int],
    timer: Timer,
) -> dict[K, float]:
    samples: dict[K, list[float]] = {key: [] for key in calls}
    for round_index in range(max(round_counts.values())):
        for key, call in calls.items():
            if round_index < round_counts[key]:
                samples[key].append(_time_round(call, repeat_counts[key], timer))
    return {key: statistics.median(durations) for key, durations in samples.items()}


def _time_round(call: TimedCall, repeat_count: int, timer: Timer) -> float:
    start_time = timer()
    for _ in range(repeat_count):
        call()
    return (timer() - start_time) / repeat_count


def compute_max_difference(first: ArrayLike, second: ArrayLike) -> float:
    """Return the maximum absolute difference between two arrays, computed in float64."""
    return float(np.max(np.abs(np.asarray(first, np.float64) - np.asarray(second, np.float64))))


def format_seconds(seconds: float) -> str:
    """Format a duration with three significant digits, in s, ms, us or ns."""
    for unit, scale in (("s", 1.0), ("ms", 1e3), ("us", 1e6)):
        if seconds * scale >= 0.9995:
            return f"{seconds * scale:.3g} {unit}"
    return f"{seconds * 1e9:.3g} ns"
