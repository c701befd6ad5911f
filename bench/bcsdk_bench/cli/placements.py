"""`bcsdk bench placements`."""

import contextlib
import sys
from typing import Any

import click

from bcsdk.cli import options
from bcsdk.loading import LoadOptions
from bcsdk.types import Box
from bcsdk_bench.cli.shared import create_duration_option, parse_positive_float, print_report


@click.command()
@options.bundle_argument()
@options.inputs_argument(help="An image, table, manifest or directory.")
@options.roi_option
@options.json_option
@click.option(
    "--mbits",
    "bandwidths_mbps",
    type=lambda text: [parse_positive_float(field) for field in text.split(",")],
    default="2,20,200",
    show_default=True,
    metavar="RATE,...",
    help="The link bandwidths, in Mbit/s in each direction.",
)
@click.option(
    "--delay-ms",
    "round_trip_ms",
    type=parse_positive_float,
    default=30,
    show_default=True,
    metavar="MS",
    help="The link's round-trip time.",
)
@click.option(
    "--cases",
    "max_case_count",
    type=options.POSITIVE_INT,
    default=8,
    show_default=True,
    metavar="N",
    help="Time a seeded sample of at most this many cases.",
)
@create_duration_option(
    30,
    help="The approximate total time. Each case runs at least once per placement and bandwidth.",
)
@options.model_options
def placements_command(
    *,
    bundle_path: str,
    inputs: tuple[str, ...],
    boxes: tuple[Box, ...],
    as_json: bool,
    bandwidths_mbps: list[float],
    round_trip_ms: float,
    max_case_count: int,
    duration_seconds: float,
    **load_options: Any,
) -> int:
    """Time cases on the node alone and with split, auto and cloud, at several bandwidths.

    It starts `bcsdk serve` and a traffic-shaping relay, both on loopback.

    \b
    Examples:
      bcsdk bench placements model.bcsdk slides/
      bcsdk bench placements mammo.bcsdk scans/ --roi 410,1220,380,380 --mbits 20 --json

    Exit status: 0 on success; 1 if an input was skipped; 2 if nothing could be measured.
    """
    from bcsdk_bench.placements.benchmark import benchmark_placements
    from bcsdk_bench.placements.text_report import render_placement_report
    from bcsdk_bench.scenarios.target import open_target

    settings = LoadOptions(**load_options)
    with (
        contextlib.redirect_stdout(sys.stderr),  # reserves stdout for the report
        open_target(bundle_path, inputs, settings, duration_seconds, boxes=boxes) as target,
    ):
        report = benchmark_placements(target, max_case_count, bandwidths_mbps, round_trip_ms)
    print_report(report, as_json, render_placement_report)
    return 1 if report.errors else 0
