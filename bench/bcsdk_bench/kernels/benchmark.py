"""Timing of one kernel on one input, against the peers that compute the same output."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec

from bcsdk_bench.measurement.timing import TimedCall, Timer, compute_max_difference, time_calls


@dataclass(frozen=True)
class KernelBenchmark:
    """A kernel call, and the equivalent call of each peer library."""

    kernel: str
    case: str
    run_kernel: TimedCall
    peer_calls: Mapping[str, TimedCall] = field(default_factory=dict)
    target_speedup: float | None = None  # over the fastest peer
    tolerance_seconds: float = 0.0  # being at most this much slower than that peer also passes
    compute_error: Callable[[Any, Any], float] = compute_max_difference
    peak_seconds: float | None = None  # the time of its multiplications at the CPU's peak rate


class KernelResult(
    msgspec.Struct,
    frozen=True,
    rename={"speedup": "ratio", "target_speedup": "target"},
):
    """A kernel's time per call, and its comparison with the fastest peer, if there is one."""

    kernel: str
    case: str
    seconds: float
    peer: str | None = None
    peer_seconds: float | None = None
    speedup: float | None = None
    error: float | None = None
    target_speedup: float | None = None
    passed: bool | None = None
    peak_fraction: float | None = None


def run_benchmark(benchmark: KernelBenchmark, timer: Timer = time.perf_counter) -> KernelResult:
    """Time the kernel, and compare its speed and output with those of the fastest peer."""
    durations = time_calls({"": benchmark.run_kernel, **benchmark.peer_calls}, timer=timer)
    seconds = durations.pop("")
    peak_fraction = benchmark.peak_seconds and benchmark.peak_seconds / seconds
    if not durations:
        return KernelResult(benchmark.kernel, benchmark.case, seconds, peak_fraction=peak_fraction)
    peer, peer_seconds = min(durations.items(), key=lambda item: item[1])
    speedup = peer_seconds / seconds
    target = benchmark.target_speedup
    is_within_tolerance = 0 < seconds - peer_seconds <= benchmark.tolerance_seconds
    return KernelResult(
        benchmark.kernel,
        benchmark.case,
        seconds,
        peer,
        peer_seconds,
        speedup,
        error=benchmark.compute_error(benchmark.run_kernel(), benchmark.peer_calls[peer]()),
        target_speedup=target,
        passed=None if target is None else speedup >= target or is_within_tolerance,
        peak_fraction=peak_fraction,
    )
