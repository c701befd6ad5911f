"""Division of the duration among the scenarios, and their execution."""

import itertools
import math
import os
import statistics

from msgspec.structs import replace

from bcsdk_bench.measurement.hardware import get_hardware_info
from bcsdk_bench.measurement.process import measure_process, measure_processes
from bcsdk_bench.scenarios.latency import measure_single_stream
from bcsdk_bench.scenarios.layer_profile import measure_layers
from bcsdk_bench.scenarios.poisson import measure_poisson_load
from bcsdk_bench.scenarios.target import BenchmarkTarget
from bcsdk_bench.scenarios.throughput import (
    BULK_ROW_COUNT,
    measure_row_throughput,
    measure_throughput,
    sweep_batch_sizes,
)
from bcsdk_bench.suite.limits import MIN_P99_CALL_COUNT, PerformanceLimits
from bcsdk_bench.suite.report import (
    BundleReport,
    ExitLatency,
    InputSummary,
    SlowestImage,
    ThreadSweepPoint,
)

_MAX_REPORTED_ERRORS = 20
_FRACTION_WITH_PEERS = 0.1  # the scenarios' fraction of the duration; the peers use the rest
# Each part's fraction of the first _MAX_DIVIDED_SECONDS. The single stream gets all other time.
_PART_FRACTIONS = {
    "processes": 0.12,
    "server": 0.15,
    "stages": 0.07,
    "layers": 0.05,
    "offline": 0.1,
    "rows": 0.04,
    "batches": 0.1,
    "threads": 0.12,
}
_MAX_DIVIDED_SECONDS = 60
_MAX_EXTENDED_SECONDS = 60  # how long a scenario may run to reach MIN_P99_CALL_COUNT


def benchmark_bundle(
    target: BenchmarkTarget,
    limits: PerformanceLimits,
    arrival_rate: float | None = None,
    with_peers: bool = False,
    teacher_path: str | None = None,
) -> BundleReport:
    """Run the scenarios and, if `with_peers`, the comparisons. Check the results against `limits`.

    `arrival_rate` is in cases per second, and defaults to half the single stream's throughput.
    """
    if with_peers:  # imported first, so that a missing library is reported immediately
        from bcsdk_bench.peers.comparison import compare_with_peers
    duration_seconds = target.duration_seconds * (_FRACTION_WITH_PEERS if with_peers else 1)
    min_call_count = MIN_P99_CALL_COUNT if limits.max_p99_ms else 0
    report = _run_scenarios(target, duration_seconds, arrival_rate, min_call_count)
    return replace(
        report,
        peers=compare_with_peers(target, teacher_path) if with_peers else None,
        checks=limits.check_report(report, arrival_rate is not None),
        baseline_differences=limits.list_baseline_differences(report),
    )


def allocate_durations(
    target: BenchmarkTarget, duration_seconds: float, arrival_rate: float | None
) -> dict[str, float]:
    """Return the seconds of each part that runs. Long runs favor the parts that show throttling."""
    skipped_parts = set(target.skipped_parts)
    if not (target.workload.images and target.workload.rows):
        skipped_parts.add("rows")
    options = target.model.options
    # These two parts load more networks, which would count against the same memory budget.
    if options.max_memory_mb or options.threads == 1:
        skipped_parts.add("threads")
    if options.max_memory_mb or options.engine_name != "native" or not target.workload.images:
        skipped_parts.add("layers")
    durations = {
        part: fraction * min(duration_seconds, _MAX_DIVIDED_SECONDS)
        for part, fraction in _PART_FRACTIONS.items()
        if part not in skipped_parts
    }
    durations["single_stream"] = duration_seconds - sum(durations.values())
    if arrival_rate:
        mean_seconds = (durations["server"] + durations["single_stream"]) / 2
        durations.update(server=mean_seconds, single_stream=mean_seconds)
    return durations


def _run_scenarios(
    target: BenchmarkTarget,
    duration_seconds: float,
    arrival_rate: float | None,
    min_call_count: int,
) -> BundleReport:
    model = target.model
    workload = target.workload
    options = model.options
    durations = allocate_durations(target, duration_seconds, arrival_rate)
    hardware = get_hardware_info()
    cold_start = poisson_load = rows_per_second = slowest = None
    if "processes" in durations:
        argv = target.build_infer_argv(options.threads, workload.cases[:1])
        cold_start = measure_processes({"": argv}, durations["processes"])[""]
    model.warm_up()
    latency, stability, case_seconds = measure_single_stream(
        model.predict, workload.cases, durations["single_stream"]
    )
    if latency.call_count < min_call_count <= _MAX_EXTENDED_SECONDS / latency.mean_seconds:
        latency, stability, case_seconds = measure_single_stream(
            model.predict, workload.cases, durations["single_stream"], min_call_count=min_call_count
        )
    if "server" in durations:
        if arrival_rate and min_call_count / arrival_rate <= _MAX_EXTENDED_SECONDS:
            durations["server"] = max(durations["server"], min_call_count / arrival_rate)
        poisson_load = measure_poisson_load(
            model.predict,
            workload.cases,
            arrival_rate or 0.5 / latency.mean_seconds,
            durations["server"],
            model.worker_count if workload.images else 1,  # predicting a row holds the GIL
        )
    stages = target.measure_stages(durations["stages"]) if "stages" in durations else []
    layers = []
    if "layers" in durations:
        layers = measure_layers(model, target.bundle_path, durations["layers"])
    cases_per_second = measure_throughput(model, workload, durations["offline"])
    if "rows" in durations:
        rows_per_second = measure_row_throughput(model, workload, durations["rows"])
    batch_sweep = []
    if "batches" in durations:
        batch_sweep = sweep_batch_sizes(model, workload, durations["batches"], latency.mean_seconds)
    thread_sweep = _sweep_threads(target, durations["threads"]) if "threads" in durations else []
    thread_sweep.append(ThreadSweepPoint(options.threads, latency.p50_seconds, cases_per_second))
    exits = []
    # The self-test's synthetic images are not representative of real ones.
    if workload.images and not target.uses_self_test:
        path = os.fsencode(workload.images[case_seconds.index(max(case_seconds))]["image"])
        slowest = SlowestImage(path.decode(errors="backslashreplace"), max(case_seconds))
        exits = (
            _group_by_exit(workload.exit_numbers, case_seconds) if model.profile == "fast" else []
        )
    early_exit_count = sum(group.case_count for group in exits if group.exit_number)
    is_tuned = options.engine == "auto" and options.plan and options.plan.configs
    return BundleReport(
        model=model.metadata.model,
        settings={
            "threads": options.threads,
            "engine": "tuned" if is_tuned else options.engine_name,
            "device": options.device,
            "profile": model.metadata.profile,
            "rule": model.rule,
        },
        hardware=hardware,
        inputs=InputSummary(
            target.uses_self_test,
            image_count=len(workload.images),
            row_count=len(workload.rows),
            unchecked_count=len(workload.unchecked_images),
            failed_count=len(workload.errors),
            errors=workload.errors[:_MAX_REPORTED_ERRORS],
        ),
        cold_start_seconds=cold_start.first_output_seconds if cold_start else None,
        latency=latency,
        slowest=slowest,
        early_exit_rate=early_exit_count / len(case_seconds) if exits else None,
        exit_latencies=exits,
        cases_per_second=cases_per_second,
        rows_per_second=rows_per_second,
        poisson_load=poisson_load,
        one_case_memory_mb=cold_start.peak_memory_mb if cold_start else None,
        peak_memory_mb=(
            max(cold_start.peak_memory_mb, _measure_bulk_memory(target)) if cold_start else None
        ),
        stages=stages,
        batch_sweep=batch_sweep,
        thread_sweep=thread_sweep,
        stability=stability,
        layers=layers,
    )


def _group_by_exit(exit_numbers: list[int | None], case_seconds: list[float]) -> list[ExitLatency]:
    groups: dict[int | None, list[float]] = {}
    # A short run reaches only the first cases, so `case_seconds` may be shorter.
    for exit_number, seconds in zip(exit_numbers, case_seconds, strict=False):
        groups.setdefault(exit_number, []).append(seconds)
    return [
        ExitLatency(number, len(groups[number]), statistics.fmean(groups[number]))
        for number in sorted(groups, key=lambda number: number or math.inf)
    ]


def _measure_bulk_memory(target: BenchmarkTarget) -> float:
    """Return the peak MB of `bcsdk infer` on all images, or on enough cases to fill its workers."""
    workload = target.workload
    case_count = max(len(workload.images), 8) if workload.images else BULK_ROW_COUNT
    cases = list(itertools.islice(itertools.cycle(workload.cases), case_count))
    return measure_process(
        target.build_infer_argv(target.model.options.threads, cases)
    ).peak_memory_mb


def _sweep_threads(target: BenchmarkTarget, duration_seconds: float) -> list[ThreadSweepPoint]:
    """Measure each power of two below the model's thread count."""
    point_count = (target.model.options.threads - 1).bit_length()
    seconds = duration_seconds / point_count / 2
    points = []
    for thread_count in (1 << exponent for exponent in reversed(range(point_count))):
        model = target.load_with_threads(thread_count)
        model.warm_up()
        latency = measure_single_stream(model.predict, target.workload.cases, seconds).latency
        cases_per_second = measure_throughput(model, target.workload, seconds)
        points.append(ThreadSweepPoint(thread_count, latency.p50_seconds, cases_per_second))
    return points[::-1]
