"""Benchmark reports as tables, for the terminal and for the HTML report."""

from collections.abc import Iterator, Sequence

from bcsdk.reporting.text import TextTable, align_columns
from bcsdk_bench.kernels.registry import KernelReport
from bcsdk_bench.measurement.hardware import HardwareInfo
from bcsdk_bench.measurement.timing import format_seconds
from bcsdk_bench.peers.scores import MEASURE_TITLES, PEER_TITLES, Measure, PeerScore
from bcsdk_bench.scenarios.latency import LatencyStatistics, Stability
from bcsdk_bench.scenarios.layer_profile import LayerTime
from bcsdk_bench.suite.report import BundleReport, ExitLatency, InputSummary, LimitCheck

PASSED_CELLS = {True: "yes", False: "NO", None: ""}
_LAYER_HEADERS = "network", "precision", "kind", "layers", "time", "of network", "of peak"


def render_kernel_report(report: KernelReport) -> str:
    """Format the output of `bcsdk bench kernels`."""
    rows = [["kernel", "case", "time"]]
    if has_peaks := any(result.peak_fraction for result in report.kernels):
        rows[0].append("of peak")
    if has_peers := any(result.peer for result in report.kernels):
        rows[0] += ["fastest peer", "peer time", "ratio", "max error", "target", "passed"]
    for result in report.kernels:
        rows.append([result.kernel, result.case, format_seconds(result.seconds)])
        if has_peaks:
            rows[-1].append(_format_fraction(result.peak_fraction))
        if result.peer and result.peer_seconds:
            rows[-1] += [
                result.peer,
                format_seconds(result.peer_seconds),
                _format_ratio(result.speedup),
                _format_error(result.error),
                _format_ratio(result.target_speedup),
                PASSED_CELLS[result.passed],
            ]
        elif has_peers:
            rows[-1] += [""] * 6
    header = [("Hardware", _format_hardware(report.hardware)), ("Threads", str(report.threads))]
    return f"{align_columns(header)}\n\n{align_columns(rows)}"


def render_bundle_report(report: BundleReport) -> str:
    """Format the output of `bcsdk bench BUNDLE`."""
    tables = *iter_summary_tables(report), *iter_detail_tables(report)
    return "\n\n".join(table.to_text() for table in tables)


def iter_summary_tables(report: BundleReport) -> Iterator[TextTable]:
    """Yield the tables of the settings, the main measurements and the limits."""
    yield TextTable(
        [
            ("Model", "{name}, version {version}, {digest:.12}".format(**report.model)),
            ("Settings", ", ".join(f"{key} {value}" for key, value in report.settings.items())),
            ("Hardware", _format_hardware(report.hardware)),
            ("Inputs", _format_inputs(report.inputs)),
            *(("Skipped", message) for message in report.inputs.errors),
        ]
    )
    yield TextTable(list(_iter_measurement_rows(report)))
    if report.checks:
        headers = "metric", "measured", "limit", "set by", "passed"
        yield TextTable(list(map(_format_check, report.checks)), "Limits", headers)
    if errors := [(check.error,) for check in report.checks if check.error]:
        yield TextTable(errors)
    if report.baseline_differences:
        yield TextTable([(note,) for note in report.baseline_differences])


def _iter_measurement_rows(report: BundleReport) -> Iterator[tuple[str, str]]:
    if report.cold_start_seconds:
        yield "Cold start", f"{format_seconds(report.cold_start_seconds)} to the first result"
    yield "Single stream", _format_latency(report.latency)
    if slowest := report.slowest:
        yield "Slowest image", f"{format_seconds(slowest.mean_seconds)}: {slowest.image}"
    if report.early_exit_rate is not None:
        image_count = sum(group.case_count for group in report.exit_latencies)
        yield "Early exits", f"{report.early_exit_rate:.0%} of {image_count:,} images"
    throughput = f"{_format_number(report.cases_per_second)} cases/s"
    if report.rows_per_second:
        throughput += f"; {_format_number(report.rows_per_second)} rows/s without images"
    yield "Offline", throughput
    if load := report.poisson_load:
        overload = (
            f"; OVERLOADED, {load.pending_count:,} still queued" if load.pending_count else ""
        )
        yield "Server", f"at {format_rate(load.rate)}: {_format_latency(load.latency)}{overload}"
    if report.peak_memory_mb and report.one_case_memory_mb:
        one_case = format_megabytes(report.one_case_memory_mb)
        yield "Peak memory", f"{format_megabytes(report.peak_memory_mb)}; {one_case} for one case"
    yield "Stability", _format_stability(report.stability)


def iter_detail_tables(report: BundleReport) -> Iterator[TextTable]:
    """Yield the non-empty tables of exits, stages, layers, sweeps and peers."""
    total = sum(stage.seconds for stage in report.stages)
    exit_rows = [
        (format_exit(group), str(group.case_count), format_seconds(group.mean_seconds))
        for group in report.exit_latencies
    ]
    stage_rows = [
        (stage.name, stage.kind, format_seconds(stage.seconds), f"{stage.seconds / total:.0%}")
        for stage in report.stages
    ]
    batch_rows = [
        (str(point.size), format_seconds(point.seconds), _format_number(point.cases_per_second))
        for point in report.batch_sweep
    ]
    thread_rows = [
        (
            str(point.thread_count),
            format_seconds(point.p50_seconds),
            _format_number(point.cases_per_second),
        )
        for point in report.thread_sweep
    ]
    tables = [
        TextTable(exit_rows, "Exits", ("exit", "images", "mean")),
        TextTable(stage_rows, "Time per stage"),
        TextTable(
            list(_iter_layer_rows(report.layers)),
            "Time per layer kind, on one thread",
            _LAYER_HEADERS,
        ),
        TextTable(batch_rows, "Batch sweep", ("size", "per batch", "cases/s")),
        TextTable(thread_rows, "Thread sweep", ("threads", "p50", "cases/s")),
    ]
    if report.peers:
        headers = ["threads", "measure", "bcsdk", "peer", "peer value", "ratio"]
        headers += ["max difference", "target", "passed"]
        tables.append(TextTable(list(map(_format_score, report.peers.scores)), "Peers", headers))
        tables.append(TextTable([(note,) for note in report.peers.notes]))
    return (table for table in tables if table.rows)


def _iter_layer_rows(layers: Sequence[LayerTime]) -> Iterator[tuple[str, ...]]:
    for layer in layers:
        total_seconds = sum(other.seconds for other in layers if other.network == layer.network)
        yield (
            layer.network,
            layer.precision,
            layer.kind,
            str(layer.layer_count),
            format_seconds(layer.seconds),
            _format_fraction(layer.seconds / total_seconds),
            _format_fraction(layer.peak_fraction),
        )


def list_statistics(latency: LatencyStatistics) -> list[tuple[str, float]]:
    """Return the name and the seconds of each statistic."""
    return [
        ("mean", latency.mean_seconds),
        ("p50", latency.p50_seconds),
        ("p90", latency.p90_seconds),
        ("p99", latency.p99_seconds),
        ("max", latency.max_seconds),
    ]


def format_exit(group: ExitLatency) -> str:
    """Name the exit that a group of images took."""
    return f"exit {group.exit_number}" if group.exit_number else "no early exit"


def format_megabytes(value: float) -> str:
    """Format a size in MB with at least three significant digits."""
    return f"{value:.0f} MB" if value >= 100 else f"{value:.3g} MB"


def format_rate(value: float) -> str:
    """Format a number of events per second."""
    return f"{_format_number(value)}/s"


def _format_latency(latency: LatencyStatistics) -> str:
    values = (f"{name} {format_seconds(seconds)}" for name, seconds in list_statistics(latency))
    return f"{', '.join(values)} ({latency.call_count:,} calls)"


def _format_check(check: LimitCheck) -> list[str]:
    format_value = {"s": format_seconds, "MB": format_megabytes, "/s": format_rate}[check.unit]
    values = map(format_value, (check.value, check.limit))
    return [check.metric, *values, check.source, PASSED_CELLS[check.passed]]


def _format_score(score: PeerScore) -> list[str]:
    def format_value(value: float) -> str:
        if score.measure in (Measure.THROUGHPUT, Measure.BULK_ROWS):
            return format_rate(1 / value)
        return format_megabytes(value) if score.unit == "MB" else format_seconds(value)

    limit_mb = score.limit_mb
    return [
        str(score.thread_count),
        MEASURE_TITLES[score.measure],
        format_value(score.bcsdk_value),
        PEER_TITLES[score.peer],
        format_value(score.peer_value),
        _format_ratio(score.ratio),
        _format_error(score.max_difference),
        f"under {format_value(limit_mb)}" if limit_mb else _format_ratio(score.target_ratio),
        PASSED_CELLS[score.passed],
    ]


def _format_hardware(info: HardwareInfo) -> str:
    return (
        f"{info.cpu}, cores {info.cores}, {info.isa}, {info.memory_mb / 1000:.1f} GB, "
        f"load {info.load:.1f}; {info.system}, Python {info.python}, bcsdk {info.bcsdk}"
    )


def _format_inputs(inputs: InputSummary) -> str:
    counts = {
        "images": inputs.image_count,
        "rows": inputs.row_count,
        "images not sampled": inputs.unchecked_count,
        "failed and not timed": inputs.failed_count,
    }
    text = ", ".join(f"{name} {count:,}" for name, count in counts.items() if count)
    return f"{text} (the bundle's synthetic self-test)" if inputs.uses_self_test else text


def _format_stability(stability: Stability) -> str:
    growth_mb = stability.memory_growth_mb
    memory = "" if growth_mb is None else f"memory {growth_mb:+.1f} MB, "
    results = "identical results" if stability.is_deterministic else "RESULTS CHANGED"
    duration = format_seconds(stability.timeline[-1].seconds)
    return f"over {duration}: latency {stability.latency_drift:+.1%}, {memory}{results}"


def _format_ratio(ratio: float | None) -> str:
    return "" if ratio is None else f"{_format_number(ratio)}x"


def _format_fraction(fraction: float | None) -> str:
    return f"{fraction:.0%}" if fraction else ""


def _format_error(error: float | None) -> str:
    return "" if error is None else f"{error:.1g}"


def _format_number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
