"""`bcsdk bench`: the command group, its default command, and `kernels`."""

import contextlib
import copy
import os
import sys
from typing import Any, override

import click

from bcsdk.cli import options
from bcsdk.errors import UsageError, require_extra
from bcsdk.loading import LoadOptions
from bcsdk.system.files import atomic_write
from bcsdk_bench.cli.placements import placements_command
from bcsdk_bench.cli.serve import serve_command
from bcsdk_bench.cli.shared import (
    create_duration_option,
    optional_inputs_argument,
    parse_positive_float,
    print_report,
)
from bcsdk_bench.cli.slide import slide_command

_PARTS = ("server", "batches", "threads", "stages", "layers", "processes", "paper", "int8")
# The default command's options that `kernels` rejects. It accepts the others, and ignores some.
_BUNDLE_ONLY_FLAGS = {
    "teacher_path": "--teacher",
    "skipped_parts": "--skip",
    "arrival_rate": "--rate",
    "report_path": "--report",
    "max_p99_ms": "--max-p99-ms",
    "max_memory_mb": "--max-memory-mb",
    "baseline_path": "--baseline",
}

_peers_option = click.option(
    "--peers",
    "with_peers",
    is_flag=True,
    help="Compare with other libraries. Requires the `peers` extra.",
)


def _parse_parts(text: str) -> list[str]:
    if not set(parts := text.split(",")) <= set(_PARTS):
        raise click.BadParameter(f"must be among {', '.join(_PARTS)}; got {text!r}")
    return parts


def _validate_report_path(_: click.Context, __: click.Parameter, path: str | None) -> str | None:
    """Requiring the suffix prevents overwriting a bundle, an input or a baseline."""
    if path is not None and (not path.lower().endswith(".html") or os.path.isdir(path)):
        raise click.BadParameter(f"must be a file whose name ends in .html; got {path!r}")
    return path


@click.command(hidden=True)
@options.bundle_argument()
@optional_inputs_argument
@options.json_option
@_peers_option
@click.option(
    "--teacher",
    "teacher_path",
    type=options.PATH,
    metavar="BUNDLE",
    help="With --peers on a --student-only bundle, the teacher bundle that the peers run.",
)
@click.option(
    "--skip",
    "skipped_parts",
    type=_parse_parts,
    metavar="PART,...",
    help=f"Skip any of {', '.join(_PARTS)}. paper is the reference baseline.",
)
@create_duration_option(10, help="The approximate measurement time, excluding loading.")
@click.option(
    "--rate",
    "arrival_rate",
    type=parse_positive_float,
    metavar="N",
    help="Arrivals per second in the server scenario. Default: half the single stream's rate.",
)
@click.option(
    "--report",
    "report_path",
    type=options.PATH,
    callback=_validate_report_path,
    metavar="FILE.html",
    help="Write an HTML report with charts.",
)
@click.option(
    "--max-p99-ms",
    type=parse_positive_float,
    metavar="MS",
    help="Fail if the p99 latency of the single stream, or with --rate of the server, is higher.",
)
@click.option(
    "--baseline",
    "baseline_path",
    type=options.PATH,
    metavar="FILE.json",
    help="Fail on a regression from this earlier --json report.",
)
@click.option(
    "--tolerance",
    "tolerance_percent",
    type=parse_positive_float,
    default=15,
    show_default=True,
    metavar="PERCENT",
    help="The allowed regression from --baseline.",
)
@options.model_options
def bundle_command(
    *,
    bundle_path: str,
    inputs: tuple[str, ...],
    as_json: bool,
    with_peers: bool,
    teacher_path: str | None,
    skipped_parts: list[str] | None,
    duration_seconds: float,
    arrival_rate: float | None,
    report_path: str | None,
    max_p99_ms: float | None,
    baseline_path: str | None,
    tolerance_percent: float,
    **load_options: Any,
) -> int | None:
    """Measure a bundle's latency, throughput, memory and cold start.

    \b
    Subcommands, each with its own --help:
      kernels     Time the native kernels.
      serve       Measure the HTTP server.
      placements  Compare the fog placements over simulated links.

    \b
    Examples:
      bcsdk bench wdbc
      bcsdk bench model.bcsdk slides/ --threads 2 --json
      bcsdk bench model.bcsdk slides/ --duration 600 --report bench.html
      bcsdk bench model.bcsdk slides/ --rate 20 --max-p99-ms 100 --baseline before.json
      bcsdk bench model.bcsdk slides/ --peers
      bcsdk bench kernels lbp macenko --peers
      bcsdk bench serve wdbc
      bcsdk bench placements model.bcsdk slides/

    Exit status: 0 on success; 1 if a limit was exceeded, an input was skipped or a result changed
    between calls; 2 if nothing could be measured.
    """
    if bundle_path == kernels_command.name:  # options came first, as in `bench --json kernels`
        click.get_current_context().forward(kernels_command, families=inputs)
        return None
    from bcsdk_bench.scenarios.target import open_target
    from bcsdk_bench.suite.html_report import render_html_report
    from bcsdk_bench.suite.limits import PerformanceLimits, read_baseline_report
    from bcsdk_bench.suite.runner import benchmark_bundle
    from bcsdk_bench.suite.text_report import render_bundle_report

    settings = LoadOptions(**load_options)
    skipped_parts = skipped_parts or []
    if with_peers and settings.max_memory_mb:
        raise UsageError("the peers run in this process; use --peers without --max-memory-mb")
    if teacher_path and not with_peers:
        raise UsageError("--teacher names the bundle that the peers run; add --peers")
    for flag, value, part in (
        ("--rate", arrival_rate, "server"),
        ("--max-memory-mb", settings.max_memory_mb, "processes"),
    ):
        if value and part in skipped_parts:
            raise UsageError(f"{flag} requires the part {part}; remove it from --skip")
    baseline = None if baseline_path is None else read_baseline_report(baseline_path)
    limits = PerformanceLimits(max_p99_ms, settings.max_memory_mb, baseline, tolerance_percent)
    with (
        # Opened first, so that an unwritable path fails before a long run.
        atomic_write(report_path) if report_path else contextlib.nullcontext() as report_file,
        require_extra("peers", "--peers") if with_peers else contextlib.nullcontext(),
        contextlib.redirect_stdout(sys.stderr),  # some peers print to stdout
        open_target(bundle_path, inputs, settings, duration_seconds, skipped_parts) as target,
    ):
        report = benchmark_bundle(target, limits, arrival_rate, with_peers, teacher_path)
        if report_file:
            report_file.write(render_html_report(report))
    print_report(report, as_json, render_bundle_report)
    for error in filter(None, (check.error for check in report.checks)):
        print(f"bcsdk: {error}", file=sys.stderr)
    if failed_metrics := dict.fromkeys(
        check.metric for check in report.checks if not check.passed and not check.error
    ):
        print(f"bcsdk: limit exceeded: {', '.join(failed_metrics)}", file=sys.stderr)
    return 0 if report.passed else 1


@click.command()
@click.argument(
    "families",
    nargs=-1,
    metavar="[FAMILY]...",
    help="convolution, forest, fusion, sinkhorn, bootstrap, lbp, morphology or macenko. "
    "Default: all.",
)
@options.json_option
@_peers_option
@click.option("--threads", type=options.POSITIVE_INT, metavar="N", help="Thread count. Default: 1.")
def kernels_command(
    families: tuple[str, ...],
    as_json: bool,
    with_peers: bool,
    threads: int | None,
    **bundle_options: Any,
) -> None:
    """Time the native kernels on seeded synthetic inputs.

    \b
    Examples:
      bcsdk bench kernels
      bcsdk bench kernels lbp macenko --peers
    """
    from bcsdk_bench.kernels.registry import benchmark_kernels
    from bcsdk_bench.suite.text_report import render_kernel_report

    if flags := [flag for name, flag in _BUNDLE_ONLY_FLAGS.items() if bundle_options[name]]:
        raise UsageError(f"{', '.join(flags)} can be used with a bundle, but not with kernels")
    with (
        require_extra("peers", "--peers") if with_peers else contextlib.nullcontext(),
        contextlib.redirect_stdout(sys.stderr),  # some peers print to stdout
    ):
        report = benchmark_kernels(families, threads or 1, with_peers)
    print_report(report, as_json, render_kernel_report)


def _add_hidden_options(command: click.Command, source: click.Command) -> None:
    """Make `command` parse the options of `source` too, without listing them in its help."""
    existing_names = {parameter.name for parameter in command.params}
    for parameter in map(copy.copy, source.params):
        if isinstance(parameter, click.Option) and parameter.name not in existing_names:
            parameter.hidden = True
            command.params.append(parameter)


class _DefaultCommandGroup(click.Group):
    """Passes all arguments to `bundle_command`, unless the first one names a visible subcommand."""

    @override
    def make_context(
        self,
        info_name: str | None,
        args: list[str],
        parent: click.Context | None = None,
        **extra: Any,
    ) -> click.Context:
        if args and (subcommand := self.commands.get(args[0])) and not subcommand.hidden:
            return super().make_context(info_name, args, parent, **extra)
        return bundle_command.make_context(info_name, args, parent, **extra)


# Version 0.1.0 parsed `kernels` as a BUNDLE, so scripts may pass it any of that command's options.
_add_hidden_options(kernels_command, bundle_command)
bench_command = _DefaultCommandGroup(
    "bench",
    [bundle_command, kernels_command, serve_command, placements_command, slide_command],
    help=bundle_command.help,
)
