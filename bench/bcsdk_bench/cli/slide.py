"""`bcsdk bench slide`."""

from typing import Any

import click

from bcsdk.cli import options
from bcsdk.loading import LoadOptions
from bcsdk_bench.cli.shared import create_duration_option, print_report


@click.command()
@options.bundle_argument()
@options.inputs_argument(
    help="One slide; or images, directories or a manifest of tiles, from which a slide is "
    "generated. Default: synthetic tiles.",
    required=False,
)
@options.json_option
@click.option(
    "--peers",
    "with_peers",
    is_flag=True,
    help="Compare with WSInfer's way and with the best stack. Requires the `peers` extra.",
)
@click.option(
    "--gigapixels",
    type=options.FiniteFloatRange(0.001, 100),
    default=1,
    show_default=True,
    metavar="X",
    help="The size of a generated slide. Its resolution is --mpp, or else the bundle's.",
)
@click.option(
    "--tissue",
    "tissue_fraction",
    type=options.FiniteFloatRange(0, 1, min_open=True),
    default=0.1,
    show_default=True,
    metavar="FRACTION",
    help="The part of a generated slide that is tissue.",
)
@options.slide_options
@create_duration_option(10, help="Repeat the runs for this long. Each pipeline runs at least once.")
@options.model_options
def slide_command(
    *,
    bundle_path: str,
    inputs: tuple[str, ...],
    as_json: bool,
    with_peers: bool,
    gigapixels: float,
    tissue_fraction: float,
    mpp: float | None,
    stride: int | None,
    duration_seconds: float,
    **load_options: Any,
) -> int:
    """Measure tiles a second and peak memory on a whole slide.

    \b
    Examples:
      bcsdk bench slide lymph-node node.svs
      bcsdk bench slide lymph-node tiles/ --peers --threads 2
      bcsdk bench slide lymph-node tiles/ --gigapixels 10 --tissue 0.02

    Exit status: 0 on success; 2 if nothing could be measured.
    """
    from bcsdk_bench.slides.benchmark import SlideSettings, benchmark_slide, render_slide_report

    settings = SlideSettings(
        gigapixels=gigapixels,
        tissue_fraction=tissue_fraction,
        mpp=mpp,
        stride=stride,
        with_peers=with_peers,
        duration_seconds=duration_seconds,
    )
    report = benchmark_slide(bundle_path, inputs, LoadOptions(**load_options), settings)
    print_report(report, as_json, render_slide_report)
    return 0
