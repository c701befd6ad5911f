"""The `bcsdk optimize` command."""

import os

import click

from bcsdk.bundle.archive import Bundle, resolve_bundle_path
from bcsdk.cli import options
from bcsdk.engines.base import DEVICES, ENGINES
from bcsdk.errors import UsageError, require_extra
from bcsdk.loading import LoadOptions
from bcsdk.reporting.text import format_metrics_table
from bcsdk_export.cli.paths import validate_paths
from bcsdk_export.common.threads import limit_threads


@click.command()
@options.bundle_argument()
@click.argument(
    "data_paths",
    metavar="DATA...",
    nargs=-1,
    required=True,
    type=options.PATH,
    help="The bundle's training data, then other directories or manifests. Labels are optional.",
)
@click.option(
    "-o",
    "--output",
    "output_path",
    required=True,
    type=options.PATH,
    metavar="BUNDLE",
    help="The bundle to write.",
)
@click.option(
    "--profile",
    type=click.Choice(("balanced", "fast")),
    default="fast",
    show_default=True,
    help="balanced adds only that profile, from any images; fast adds both.",
)
@click.option("--student-only", is_flag=True, help="Write a bundle of the student network alone.")
@click.option(
    "--student",
    default="mobilenetv3_large_100.ra_in1k",
    show_default=True,
    metavar="NAME",
    help="The student's backbone: a timm model name, or none.",
)
@click.option(
    "--minutes",
    type=options.FiniteFloatRange(0, min_open=True),
    default=2.0,
    show_default=True,
    metavar="MINUTES",
    help="The CPU time for running the networks on the development images.",
)
@click.option(
    "--engine",
    type=click.Choice(ENGINES),
    default="auto",
    show_default=True,
    help="native excludes bfloat16, for a target device without bfloat16 or OpenVINO.",
)
@click.option(
    "--device",
    type=click.Choice(DEVICES),
    default="cpu",
    show_default=True,
    help="The device that will run the fast profile. cuda tries FP16.",
)
@options.decision_options
@options.seed_option
@options.threads_option
def optimize_command(
    bundle_path: str,
    data_paths: tuple[str, ...],
    output_path: str,
    profile: str,
    student_only: bool,
    student: str,
    minutes: float,
    engine: str,
    device: str,
    rule: str | None,
    operating_point: str | None,
    seed: int,
    threads: int | None,
) -> int:
    """Add the balanced and fast profiles to an image bundle, or distill it into one small network.

    The search for fast uses the bundle's training patients. Its result is then tested once, on the
    patients that training reserved. That profile is valid for one rule and operating point, and
    runs only with --profile fast. Search on the type of CPU or GPU that will run the bundle.

    \b
    Examples:
      bcsdk optimize model.bcsdk slides/ -o model.bcsdk
      bcsdk optimize model.bcsdk slides/ -o model.bcsdk --profile balanced
      bcsdk optimize model.bcsdk train.csv unlabeled/ -o model.bcsdk --minutes 20
      bcsdk optimize model.bcsdk slides/ -o small.bcsdk --student-only
      bcsdk optimize model.bcsdk slides/ -o gpu.bcsdk --device cuda

    Exit status: 0 on success, 1 if the bundle was written without the profile, 2 for invalid
    usage or data.
    """
    backbone = None if student == "none" else student
    if student_only and not backbone:
        raise UsageError("--student-only needs a student; pass a timm model name to --student")
    if student_only and profile == "balanced":
        raise UsageError("--student-only writes another model; remove --profile balanced")
    validate_paths(data_paths, output_path)
    if student_only and os.path.exists(output_path):  # the student must not replace its teacher
        validate_paths([resolve_bundle_path(bundle_path)], output_path)
    runtime = LoadOptions(threads=threads, engine=engine, device=device).to_runtime_options()
    if profile == "balanced":
        return _add_balanced_profile(bundle_path, data_paths, output_path, runtime.threads)
    # The idle threads of OpenMP and BLAS spin, which would inflate the measured CPU times.
    with (
        require_extra("train", "optimization"),
        limit_threads(runtime.threads, library_thread_count=1),
    ):
        from bcsdk_export.optimization.profile import add_fast_profile
        from bcsdk_export.optimization.sampling import SamplingOptions
        from bcsdk_export.optimization.student import write_student_bundle
        from bcsdk_export.optimization.teacher import Teacher

        sampling = SamplingOptions(60 * minutes, seed)
        with Bundle(bundle_path) as bundle:
            teacher = Teacher(bundle, data_paths, runtime, rule, operating_point)
        if student_only:
            card = write_student_bundle(teacher, student, sampling, output_path)
            print(f"Wrote {output_path}\n\n{format_metrics_table(card.metrics)}\n\n{card.notes[0]}")
            return 0
        manifest, summary = add_fast_profile(teacher, backbone, sampling, output_path)
    print(
        f"{summary}\nWrote {output_path} {'with' if manifest.fast else 'without'} a fast profile."
    )
    return 0 if manifest.fast else 1


def _add_balanced_profile(
    bundle_path: str, data_paths: tuple[str, ...], output_path: str, thread_count: int
) -> int:
    with require_extra("train", "optimization"), limit_threads(thread_count):
        from bcsdk_export.optimization.balanced_only import write_balanced_bundle

        with Bundle(bundle_path) as bundle:
            balanced = write_balanced_bundle(bundle, data_paths, output_path).balanced
    if balanced is None:
        print(f"No network can run in INT16.\nWrote {output_path} without a balanced profile.")
        return 1
    print(
        f"In INT16: {', '.join(balanced.margins)}. On {balanced.image_count} images, "
        f"{balanced.recheck_fraction:.0%} of the runs were repeated in FP32.\n"
        f"Wrote {output_path} with a balanced profile."
    )
    return 0
