"""The server scenario: cases arrive as a Poisson process, independently of their completion."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import msgspec
import numpy as np

from bcsdk.types import Array
from bcsdk_bench.measurement.timing import Timer
from bcsdk_bench.scenarios.latency import LatencyStatistics
from bcsdk_bench.scenarios.workload import Case

_MAX_ARRIVAL_COUNT = 200_000


class PoissonResult(
    msgspec.Struct, frozen=True, rename={"worker_count": "callers", "pending_count": "unanswered"}
):
    """The measurements of `measure_poisson_load`."""

    rate: float  # arrivals per second
    worker_count: int
    latency: LatencyStatistics  # from the scheduled arrival, so it includes queueing
    pending_count: int  # cases still queued at the end; their latency is their time in the queue


def generate_arrival_times(rate: float, duration_seconds: float) -> Array:
    """Return the event times of a seeded Poisson process, in seconds. The first is 0."""
    arrival_count = max(round(min(rate * duration_seconds, _MAX_ARRIVAL_COUNT)), 1)
    intervals = np.random.default_rng(0).exponential(1 / rate, arrival_count - 1)
    return np.concatenate([[0.0], intervals.cumsum()])


def measure_poisson_load(
    predict: Callable[[Case], object],
    cases: Sequence[Case],
    rate: float,
    duration_seconds: float,
    worker_count: int,
    *,
    grace_seconds: float = 1.0,
    spin_seconds: float = 3e-4,
    timer: Timer = time.perf_counter,
    sleep: Callable[[float], object] = time.sleep,
) -> PoissonResult:
    """Serve one FIFO queue with `worker_count` threads.

    An overloaded run stops `grace_seconds` after twice its duration. A single worker busy-waits for
    the last `spin_seconds` before an arrival, because `sleep` overshoots by more than a row's
    latency. Several workers do not, because spinning holds the GIL.
    """
    arrival_times = generate_arrival_times(rate, duration_seconds)
    completion_times = np.full(len(arrival_times), np.nan)
    queue = enumerate(arrival_times.tolist())
    timeout_seconds = max(2 * duration_seconds, arrival_times[-1]) + grace_seconds
    spin_seconds = spin_seconds if worker_count == 1 else 0
    start_time = timer()

    def run_worker() -> None:
        for index, arrival_time in queue:
            if (elapsed_seconds := timer() - start_time) > timeout_seconds:
                return
            if arrival_time - elapsed_seconds > spin_seconds:
                sleep(arrival_time - elapsed_seconds - spin_seconds)
            while timer() - start_time < arrival_time:
                pass
            predict(cases[index % len(cases)])
            completion_times[index] = timer() - start_time

    with ThreadPoolExecutor(worker_count) as pool:
        try:
            for future in [pool.submit(run_worker) for _ in range(worker_count)]:
                future.result()
        finally:
            timeout_seconds = 0  # stops the workers after Ctrl-C
    is_pending = np.isnan(completion_times)
    completion_times[is_pending] = timer() - start_time
    latency = LatencyStatistics.from_durations(completion_times - arrival_times)
    return PoissonResult(rate, worker_count, latency, int(is_pending.sum()))
