"""A bundle's benchmark report as an HTML page of tables and charts."""

from collections.abc import Iterator, Sequence
from xml.etree.ElementTree import Element

from bcsdk.reporting.charts import Axis, Chart, NumberFormatter, draw_bar_chart
from bcsdk.reporting.html import Plot, create_gallery, create_section, render_document
from bcsdk.reporting.text import TextTable
from bcsdk_bench.measurement.timing import format_seconds
from bcsdk_bench.suite.report import BundleReport
from bcsdk_bench.suite.text_report import (
    PASSED_CELLS,
    format_exit,
    format_megabytes,
    format_rate,
    iter_detail_tables,
    iter_summary_tables,
    list_statistics,
)


def render_html_report(report: BundleReport) -> bytes:
    """Return a self-contained HTML document."""
    elements = [
        *map(_create_section, iter_summary_tables(report)),
        create_gallery(_iter_plots(report)),
        *map(_create_section, iter_detail_tables(report)),
    ]
    return render_document(f"Benchmark of {report.model['name']}", elements)


def _create_section(table: TextTable) -> Element:
    return create_section(table, is_highlighted=lambda row: row[-1] == PASSED_CELLS[False])


def _draw_time_series(points: Sequence[tuple[float, float]], formatter: NumberFormatter) -> Element:
    """Both axes start at zero, so that the chart does not exaggerate noise."""
    seconds, values = zip(*points, strict=True)
    chart = Chart(Axis("seconds", 0, seconds[-1]), Axis("", 0, max(values) * 1.1, formatter), 170)
    chart.add_line(seconds, values)
    chart.add_points(seconds, values)
    return chart.svg


def _iter_plots(report: BundleReport) -> Iterator[Plot]:
    timeline = report.stability.timeline
    latencies = [(point.seconds, point.mean_seconds) for point in timeline]
    yield Plot("Mean latency over time", _draw_time_series(latencies, format_seconds))
    if memory := [(point.seconds, point.memory_mb) for point in timeline if point.memory_mb]:
        caption = "Memory of the benchmark process over time"
        yield Plot(caption, _draw_time_series(memory, format_megabytes))
    yield Plot("Single stream", draw_bar_chart(list_statistics(report.latency), format_seconds))
    if load := report.poisson_load:
        caption = f"Server, at {format_rate(load.rate)}"
        yield Plot(caption, draw_bar_chart(list_statistics(load.latency), format_seconds))
    for variable, rates in (
        ("batch size", [(str(p.size), p.cases_per_second) for p in report.batch_sweep]),
        ("threads", [(str(p.thread_count), p.cases_per_second) for p in report.thread_sweep]),
    ):
        if len(rates) > 1:
            yield Plot(f"Throughput by {variable}", draw_bar_chart(rates, format_rate))
    if stages := [(stage.name, stage.seconds) for stage in report.stages]:
        yield Plot("Time per stage", draw_bar_chart(stages, format_seconds))
    if exits := [
        (f"{format_exit(group)} ({group.case_count})", group.mean_seconds)
        for group in report.exit_latencies
    ]:
        yield Plot("Mean latency by exit (images)", draw_bar_chart(exits, format_seconds))
