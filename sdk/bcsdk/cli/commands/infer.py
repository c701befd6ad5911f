"""`bcsdk infer`."""

import contextlib
import sys
from typing import Any

import click

from bcsdk.cli import options
from bcsdk.errors import UsageError
from bcsdk.jobs.runner import STANDARD_STREAM, InferenceJob, run_job
from bcsdk.loading import LoadOptions, load_model
from bcsdk.reporting.writers import RESULT_WRITERS
from bcsdk.runtime.slides.options import SlideOptions
from bcsdk.types import Box


@click.command()
@options.bundle_argument()
@options.inputs_argument()
@options.roi_option
@options.column_option
@click.option(
    "--format",
    "output_format",
    type=click.Choice(RESULT_WRITERS),
    help="The output format. Default: csv for -o FILE.csv, table on a terminal, otherwise jsonl.",
)
@click.option(
    "-o",
    "--output",
    "output_path",
    type=options.PATH,
    metavar="FILE",
    help="Write the results to this file, atomically.",
)
@click.option(
    "--resume",
    is_flag=True,
    help="Append results to FILE as they arrive, and skip the unchanged cases that it has.",
)
@click.option(
    "--slide-output",
    "slide_directory",
    type=options.PATH,
    metavar="DIRECTORY",
    help="Write each slide's tiles.csv, tiles.geojson and heatmap.png to a subdirectory of this.",
)
@options.slide_options
@options.ray_option
@options.model_options
@options.cloud_options
@click.option(
    "--queue-mb",
    type=options.POSITIVE_INT,
    default=InferenceJob.queue_limit_mb,
    show_default=True,
    metavar="MB",
    help="The size limit of FILE.queue, which stores a thin bundle's cases while the server is "
    "unavailable.",
)
@options.allow_untrained_option
def infer_command(
    bundle_path: str,
    inputs: tuple[str, ...],
    boxes: tuple[Box, ...],
    column_headers: tuple[tuple[str, str], ...],
    output_format: str | None,
    output_path: str | None,
    resume: bool,
    slide_directory: str | None,
    mpp: float | None,
    stride: int | None,
    ray_address: str | None,
    queue_mb: int,
    **keywords: Any,
) -> int:
    """Predict on images, whole slides, tables or a stream of cases.

    \b
    Examples:
      bcsdk infer wdbc cases.csv -o results.csv
      bcsdk infer model.bcsdk slides/ --format table
      bcsdk infer lymph-node node.svs --slide-output maps/
      bcsdk infer mammo.bcsdk scan.dcm --roi 410,1220,380,380 --roi 900,640,250,250
      find slides -name '*.png' | bcsdk infer model.bcsdk -
      bcsdk infer model.bcsdk archive/ --ray auto -o results.csv --resume
      bcsdk infer thin.bcsdk scans/ --cloud https://hub:8000 --token-file token -o out.csv --resume

    Exit status: 0 if every case has a prediction, 1 if a case failed or is queued, 2 for a usage
    error or an unusable bundle.
    """
    load_options = LoadOptions(**keywords)
    model = load_model(bundle_path, load_options, column_headers=column_headers)
    slide_options = SlideOptions(slide_directory, mpp, stride, show_progress=True)
    job = InferenceJob(
        bundle_path, inputs, boxes, output_path, output_format, resume, queue_mb, slide_options
    )
    if not ray_address:
        failed_count, is_complete = run_job(job, model)
    elif STANDARD_STREAM in inputs or load_options.cloud is not None:
        raise UsageError("--ray takes files and directories; do not use it with - or --cloud")
    else:
        from bcsdk.cluster.batch import ClusterPredictor

        cluster = ClusterPredictor(ray_address, bundle_path, model, load_options)
        with contextlib.closing(cluster):
            failed_count, is_complete = run_job(
                job, model, cluster.predict_batches, cluster.predict_blocks
            )
    return report_failures(failed_count) or (0 if is_complete else 1)


def report_failures(failed_count: int) -> int:
    """Print the number of failed cases, if any, and return the exit status."""
    if failed_count:
        cases = "1 case" if failed_count == 1 else f"{failed_count} cases"
        print(f"bcsdk: {cases} failed; each result gives the error", file=sys.stderr)
    return 1 if failed_count else 0
