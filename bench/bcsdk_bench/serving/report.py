"""Execution of the serving scenarios against a new server, and their report."""

from collections.abc import Iterator
from dataclasses import dataclass

from bcsdk.errors import UsageError, require_extra
from bcsdk.reporting.text import align_columns
from bcsdk_bench.measurement.hardware import HardwareInfo, get_hardware_info
from bcsdk_bench.measurement.timing import format_seconds
from bcsdk_bench.scenarios.target import BenchmarkTarget
from bcsdk_bench.serving.processes import find_free_port, start_bcsdk_server
from bcsdk_bench.serving.scenarios import (
    LoadTestResult,
    PeerServerResult,
    ServingLatency,
    ServingScenarios,
    ServingThroughput,
)


@dataclass(frozen=True)
class ServingReport:
    """The output of `bcsdk bench serve`. The field names are its JSON keys."""

    hardware: HardwareInfo
    model: dict[str, str]
    profile: str
    threads: int
    latency: ServingLatency
    throughput: ServingThroughput
    capacity: float  # in requests per second, for the requests of the overload scenario
    overload: LoadTestResult
    soak: LoadTestResult | None
    soak_growth_mb: float | None
    peers: list[PeerServerResult]
    passed: bool  # no response was incorrect or lost


async def benchmark_server(
    target: BenchmarkTarget,
    soak_seconds: float | None = None,
    soak_rate: float | None = None,
    with_peers: bool = False,
    mlserver_path: str | None = None,
) -> ServingReport:
    """Start `bcsdk serve` and measure it. `soak_rate` defaults to half the served throughput."""
    if with_peers and target.workload.images:
        raise UsageError("--peers compares single-row requests; specify a table, or use wdbc")
    seconds = target.duration_seconds
    hardware = get_hardware_info()
    scenarios = ServingScenarios(target, port := find_free_port())
    peers = []
    if with_peers:
        with require_extra("peers", "--peers"):
            from bcsdk_bench.serving.peers import PeerServers

            servers = PeerServers(target, scenarios, seconds / 5)
        peers = [result async for result in servers.measure_servers(mlserver_path)]
    with start_bcsdk_server(target, port):
        latency = await scenarios.measure_latency(0.3 * seconds)
        throughput = await scenarios.measure_throughput(0.5 * seconds)
        # The soak test runs before the overload, whose freed memory would hide a leak.
        soak_rate = soak_rate or throughput.served / 2 or 1
        soak = await scenarios.run_soak_test(soak_rate, soak_seconds) if soak_seconds else None
        capacity, overload = await scenarios.measure_overload(0.2 * seconds)
    load_test_failed = any(run.incorrect_count or run.lost_count for run in (overload, soak) if run)
    return ServingReport(
        hardware,
        target.model.metadata.model,
        target.model.profile,
        target.model.options.threads,
        latency,
        throughput,
        capacity,
        overload,
        soak,
        soak.growth_mb if soak else None,
        peers,
        passed=not (scenarios.failure_count or load_test_failed),
    )


def render_serving_report(report: ServingReport) -> str:
    """Format the report for the terminal."""
    title = f"{report.model['name']}, profile {report.profile}, threads {report.threads}"
    sections = [f"{title}, on {report.hardware.cpu}", align_columns(list(_iter_rows(report)))]
    if report.peers:
        rows = [
            (
                peer.name,
                peer.setting,
                f"{peer.rate:.0f}",
                f"{report.throughput.served / peer.rate:.1f}x" if peer.rate else "-",
                f"{peer.failure_count} requests failed" if peer.failure_count else "",
            )
            for peer in report.peers
        ]
        sections.append(align_columns([("peer", "setting", "requests/s", "bcsdk", ""), *rows]))
    if not report.passed:
        sections.append("FAILED: a response was incorrect or lost")
    return "\n\n".join(sections)


def _iter_rows(report: ServingReport) -> Iterator[tuple[str, str]]:
    latency = report.latency
    yield (
        "sequential",
        f"{format_seconds(latency.served_seconds)} served, "
        f"{format_seconds(latency.in_process_seconds)} in process; "
        f"overhead {latency.added_seconds * 1000:.2f} ms (median of {latency.pair_count} pairs)",
    )
    throughput = report.throughput
    yield (
        f"{throughput.client_count} clients",
        f"{throughput.served:.1f} cases/s served, {throughput.in_process:.1f} in process; "
        f"ratio {throughput.served / throughput.in_process:.0%}",
    )
    overload_factor = report.overload.rate / report.capacity if report.capacity else 0
    yield f"{overload_factor:.1f}x overload", _format_load_test(report.overload)
    if soak := report.soak:
        yield f"{soak.seconds:.0f} s soak", _format_load_test(soak)
        if soak.growth_mb is not None:
            yield "", f"memory grew by {soak.growth_mb:.1f} MB from the middle third to the last"


def _format_load_test(result: LoadTestResult) -> str:
    text = (
        f"{result.rate:.0f} requests/s: {result.correct_count} correct, {result.rejected_count} "
        f"rejected, {result.incorrect_count} incorrect, {result.lost_count} lost"
    )
    if result.p99_seconds:
        text += f"; p99 {format_seconds(result.p99_seconds)}"
    if result.memory_mb:
        text += f"; {result.memory_mb[0]:.0f} MB before, {result.memory_mb[-1]:.0f} after"
    return text
