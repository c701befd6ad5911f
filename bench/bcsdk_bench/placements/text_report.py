"""The report of `bcsdk bench placements`, as tables for the terminal."""

import os

from bcsdk.reporting.text import TextTable
from bcsdk_bench.measurement.timing import format_seconds
from bcsdk_bench.placements.benchmark import PlacementReport

_MAX_REPORTED_ERRORS = 5


def render_placement_report(report: PlacementReport) -> str:
    """Format the results, a comparison of `split` with `cloud`, and the first input errors."""
    tables = [_create_result_table(report), _create_comparison_table(report)]
    if report.errors:
        rows = [(error,) for error in report.errors[:_MAX_REPORTED_ERRORS]]
        tables.append(TextTable(rows, f"skipped: {len(report.errors)}"))
    return "\n\n".join(table.to_text() for table in tables)


def _create_result_table(report: PlacementReport) -> TextTable:
    rows = [
        (
            f"{result.bandwidth_mbps:g}",
            result.placement,
            *map(_format_time, (result.latency.p50_seconds, result.latency.p99_seconds)),
            f"{result.bytes_sent:,.0f}",
            *map(_format_time, (result.node_seconds, result.link_seconds, result.server_seconds)),
            f"{result.on_node_fraction:.0%}",
            f"{result.same_label_fraction:.0%}",
            str(result.latency.call_count),
        )
        for result in report.results
    ]
    title = (
        f"{report.model['name']}, profile {report.profile}, threads {report.thread_count}, round "
        f"trip {report.round_trip_ms:g} ms, on {report.hardware.cpu} at load "
        f"{report.hardware.load:.1f}"
    )
    headers = "Mbit/s", "placement", "p50", "p99", "bytes sent", "node", "link", "server"
    return TextTable(rows, title, (*headers, "on node", "same label", "calls"))


def _create_comparison_table(report: PlacementReport) -> TextTable:
    splits, clouds = (
        [result for result in report.results if result.placement == placement]
        for placement in ("split", "cloud")
    )
    rows = [
        (
            os.path.basename(case),
            f"1/{clouds[0].bytes_by_case[index] / splits[0].bytes_by_case[index]:.3g}",
            *(
                f"{cloud.p50_by_case[index] / split.p50_by_case[index]:.2f}x"
                for split, cloud in zip(splits, clouds, strict=True)
            ),
        )
        for index, case in enumerate(report.cases)
    ]
    headers = "case", "bytes", *(f"speedup at {split.bandwidth_mbps:g}" for split in splits)
    return TextTable(rows, "split relative to cloud", headers)


def _format_time(seconds: float) -> str:
    return format_seconds(seconds) if seconds else "-"
