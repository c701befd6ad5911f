"""The `bcsdk evaluate` command."""

import os
import sys
from typing import Any

import click

from bcsdk.bundle.archive import resolve_bundle_path
from bcsdk.cli import options
from bcsdk.errors import UsageError, log_warning, require_extra
from bcsdk.loading import LoadOptions
from bcsdk.runtime.executor import PROFILES
from bcsdk.runtime.slides.options import SlideOptions
from bcsdk_export.cli.paths import validate_paths

DEFAULT_SENSITIVITY = 0.95
DEFAULT_ERROR_RATE = 0.05

_FRACTION = options.FiniteFloatRange(0, 1, min_open=True, max_open=True)


@click.command()
@options.bundle_argument()
@click.argument(
    "data_path",
    metavar="DATA",
    type=options.PATH,
    help="A table or manifest with a label column, a directory of class directories, or a data set "
    "in its published layout.",
)
@click.option(
    "--label",
    "label_column",
    metavar="COLUMN",
    help="The label column, if it is not named label, diagnosis, class or pathology.",
)
@options.column_option
@click.option(
    "--by",
    "subgroup_columns",
    multiple=True,
    metavar="COLUMN",
    help="Also report each subgroup of this column. Can be repeated.",
)
@click.option(
    "--against",
    "baseline",
    type=options.PATH,
    metavar="OTHER",
    help="Compare with another bundle, or with one of this bundle's profiles.",
)
@options.json_option
@click.option(
    "--report",
    "report_path",
    type=options.PATH,
    metavar="FILE.html",
    help="Write an HTML report with tables and plots.",
)
@click.option(
    "--cases",
    "cases_path",
    type=options.PATH,
    metavar="FILE.csv",
    help="Write the true and predicted label of each case.",
)
@click.option(
    "--recalibrate",
    is_flag=True,
    help="Refit the calibration, the threshold and the review band on DATA.",
)
@click.option(
    "-o",
    "--output",
    "output_path",
    type=options.PATH,
    metavar="NEW",
    help="With --recalibrate: the bundle to write.",
)
@click.option(
    "--sensitivity",
    type=_FRACTION,
    metavar="FRACTION",
    help=f"With --recalibrate: the minimum sensitivity. Default: {DEFAULT_SENSITIVITY}.",
)
@click.option(
    "--error-rate",
    type=_FRACTION,
    metavar="FRACTION",
    help="With --recalibrate: the maximum fraction of malignant cases, and of benign cases, that "
    f"is misclassified without review. Default: {DEFAULT_ERROR_RATE}.",
)
@options.slide_options
@options.model_options
def evaluate_command(
    bundle_path: str,
    data_path: str,
    label_column: str | None,
    column_headers: tuple[tuple[str, str], ...],
    subgroup_columns: tuple[str, ...],
    baseline: str | None,
    as_json: bool,
    report_path: str | None,
    cases_path: str | None,
    recalibrate: bool,
    output_path: str | None,
    sensitivity: float | None,
    error_rate: float | None,
    mpp: float | None,
    stride: int | None,
    **load_options: Any,
) -> int:
    """Evaluate a bundle on labeled cases.

    \b
    Examples:
      bcsdk evaluate wdbc data.csv
      bcsdk evaluate model.bcsdk site.csv --by density --report report.html
      bcsdk evaluate model.bcsdk slides/ --against fast
      bcsdk evaluate model.bcsdk site.csv --recalibrate --sensitivity 0.98 -o site.bcsdk

    Exit status: 0 if every case was evaluated, 1 if some failed, 2 for invalid usage or data.
    """
    if recalibrate and not output_path:
        raise UsageError("--recalibrate requires -o NEW, the bundle to write")
    if not recalibrate and (output_path or sensitivity or error_rate):
        raise UsageError(
            "-o, --sensitivity and --error-rate require --recalibrate; for HTML, pass --report"
        )
    _validate_profiles(load_options["profile"], baseline, recalibrate)
    _validate_files([bundle_path, baseline], data_path, output_path, report_path, cases_path)
    with require_extra("evaluate", "evaluation"):
        from bcsdk_export.evaluation.evaluator import EvaluationOptions, evaluate_bundle
        from bcsdk_export.evaluation.recalibration import RecalibrationTargets
        from bcsdk_export.evaluation.text_report import render_text_report

    evaluation_options = EvaluationOptions(
        data_path=data_path,
        label_column=label_column,
        subgroup_columns=subgroup_columns,
        column_headers=column_headers,
        slide_options=SlideOptions(mpp=mpp, stride=stride),
        baseline=baseline,
        report_path=report_path,
        cases_path=cases_path,
        recalibrated_path=output_path,
        targets=RecalibrationTargets(
            sensitivity or DEFAULT_SENSITIVITY, error_rate or DEFAULT_ERROR_RATE
        ),
    )
    report = evaluate_bundle(bundle_path, LoadOptions(**load_options), evaluation_options)
    text = report.to_json() if as_json else render_text_report(report)
    sys.stdout.buffer.write(f"{text}\n".encode())  # UTF-8 in any locale
    sys.stdout.flush()  # before the warnings
    for warning in report.data.warnings if as_json else ():
        log_warning("warning: %s", warning)
    return 1 if report.data.failures else 0


def _validate_profiles(profile: str | None, baseline: str | None, recalibrate: bool) -> None:
    if recalibrate and profile not in (None, "exact"):
        raise UsageError(f"--recalibrate fits the exact profile; remove --profile {profile}")
    if baseline in PROFILES and baseline == profile:
        raise UsageError(f"--profile and --against are both {profile}; they must differ")
    if baseline in PROFILES and recalibrate:
        raise UsageError(
            "--recalibrate already compares with the original bundle; remove --against"
        )


def _validate_files(
    bundle_names: list[str | None],
    data_path: str,
    output_path: str | None,
    report_path: str | None,
    cases_path: str | None,
) -> None:
    """Reject the paths that would otherwise fail only after every case has been predicted."""
    if not os.path.exists(data_path):
        raise UsageError(f"{data_path}: no such file or directory")
    for flag, path, suffixes in (
        ("--report", report_path, (".html", ".htm")),
        ("--cases", cases_path, (".csv",)),
    ):
        if path is not None and not path.lower().endswith(suffixes):
            raise UsageError(f"{flag} must end in {suffixes[0]}; got {path!r}")
    outputs = list(filter(None, (output_path, report_path, cases_path)))
    if len(set(map(os.path.realpath, outputs))) < len(outputs):
        raise UsageError("-o names the same file as --report or --cases; choose another")
    bundle_paths = [resolve_bundle_path(name) for name in bundle_names if name]
    for path in outputs:
        validate_paths([data_path, *filter(os.path.exists, bundle_paths)], path)
