"""`bcsdk bench serve`."""

import contextlib
import os
import sys
from typing import Any

import click

from bcsdk.cli import options
from bcsdk.errors import UsageError, require_extra
from bcsdk.loading import LoadOptions
from bcsdk_bench.cli.shared import (
    create_duration_option,
    optional_inputs_argument,
    parse_positive_float,
    print_report,
)


@click.command()
@options.bundle_argument()
@optional_inputs_argument
@options.json_option
@create_duration_option(
    15, help="The approximate measurement time, excluding the soak test and peers."
)
@click.option(
    "--soak",
    "soak_seconds",
    type=parse_positive_float,
    metavar="SECONDS",
    help="Also run a soak test: a steady load for this long.",
)
@click.option(
    "--rate",
    "soak_rate",
    type=parse_positive_float,
    metavar="N",
    help="Requests per second in the soak test. Default: half the throughput.",
)
@click.option(
    "--peers",
    "with_peers",
    is_flag=True,
    help="For rows, compare with the reference baseline in FastAPI. Requires the `peers` extra.",
)
@click.option(
    "--mlserver",
    "mlserver_path",
    type=options.PATH,
    metavar="PROGRAM",
    help="With --peers, also compare with this MLServer executable, from its own environment.",
)
@options.model_options
def serve_command(
    *,
    bundle_path: str,
    inputs: tuple[str, ...],
    as_json: bool,
    duration_seconds: float,
    soak_seconds: float | None,
    soak_rate: float | None,
    with_peers: bool,
    mlserver_path: str | None,
    **load_options: Any,
) -> int:
    """Measure the overhead, throughput and overload behavior of `bcsdk serve`.

    The server runs on a loopback port with its audit log enabled, and every response is verified.

    \b
    Examples:
      bcsdk bench serve wdbc
      bcsdk bench serve model.bcsdk slides/ --soak 600
      bcsdk bench serve wdbc --peers --mlserver mlserver-env/bin/mlserver

    Exit status: 0 on success; 1 if a response was incorrect or lost; 2 if nothing could be
    measured.
    """
    if soak_rate and not soak_seconds:
        raise UsageError("--rate applies to the soak test; add --soak SECONDS")
    if mlserver_path and not (with_peers and os.access(mlserver_path, os.X_OK)):
        raise UsageError("--mlserver must be the path of an executable, and requires --peers")
    with require_extra("serve", "bcsdk bench serve"):
        import uvloop

        from bcsdk_bench.serving.report import benchmark_server, render_serving_report
    from bcsdk_bench.scenarios.target import open_target

    mlserver_path = mlserver_path and os.path.abspath(mlserver_path)
    with (
        contextlib.redirect_stdout(sys.stderr),  # some peers print to stdout
        open_target(bundle_path, inputs, LoadOptions(**load_options), duration_seconds) as target,
    ):
        report = uvloop.run(
            benchmark_server(target, soak_seconds, soak_rate, with_peers, mlserver_path)
        )
    print_report(report, as_json, render_serving_report)
    return 0 if report.passed else 1
