"""`bcsdk tune`."""

import sys
from collections.abc import Iterator
from typing import Any

import click
import msgspec

from bcsdk.cli import options
from bcsdk.engines.tuning_plan import EngineConfig
from bcsdk.loading import LoadOptions
from bcsdk.reporting.text import align_columns
from bcsdk.runtime.tuning import TuningReport, delete_tuning_plans, tune_and_save
from bcsdk.system.cache import get_cache_path


@click.command()
@options.bundle_argument()
@options.runtime_options
@options.json_option
@click.option("--forget", is_flag=True, help="Delete this bundle's cached settings.")
def tune_command(bundle_path: str, as_json: bool, forget: bool, **load_options: Any) -> None:
    """Find and cache the fastest settings for a bundle on this device.

    \b
    Examples:
      bcsdk tune model.bcsdk
      bcsdk tune model.bcsdk --threads 2
      bcsdk tune model.bcsdk --forget

    Run it while the device is idle. The settings apply whenever this user loads the bundle with the
    same --threads and --device, until the CPU, an engine's version or bcsdk's version changes.
    """
    runtime_options = LoadOptions(**load_options).to_runtime_options()
    if forget:
        delete_tuning_plans(bundle_path)
        return
    report = tune_and_save(bundle_path, runtime_options)
    print(msgspec.json.encode(report).decode() if as_json else "\n\n".join(_format_tables(report)))
    directory = get_cache_path()
    if report.saved:
        message = f"saved in {directory}, for --threads {report.threads} --device {report.device}"
    else:
        message = f"nothing was saved, as {directory} is not writable; set XDG_CACHE_HOME"
    print(f"bcsdk: {message}", file=sys.stderr)


def _format_engine(config: EngineConfig) -> str:
    if config.bfloat16:
        return f"{config.engine}, bfloat16"
    return f"{config.engine}, INT16" if config.int16 else config.engine


def _format_tables(report: TuningReport) -> Iterator[str]:
    trial_rows = [
        (
            trial.plan_key.removeprefix("members/"),
            _format_engine(trial.config),
            str(trial.config.threads),
            "-" if trial.seconds is None else f"{trial.seconds * 1000:.3g}",
            "chosen"
            if report.plan.configs[trial.plan_key] == trial.config
            else trial.rejection_reason or "",
        )
        for trial in report.trials
    ]
    if trial_rows:
        yield align_columns([("member", "engine", "threads", "ms per case", ""), *trial_rows])
    rate_rows = [
        (str(count), f"{rate:.1f}", "chosen" if count == report.plan.worker_count else "")
        for count, rate in report.cases_per_second.items()
    ]
    yield align_columns([("workers", "cases per second", ""), *rate_rows])
