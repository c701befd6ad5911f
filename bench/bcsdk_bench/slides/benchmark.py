"""Times each pipeline on one slide, in a subprocess of its own on the same cores."""

import functools
import itertools
import pickle
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bcsdk.errors import InputError, require_extra
from bcsdk.images import read_image
from bcsdk.inputs.files import read_paths
from bcsdk.inputs.image_validation import to_uint8
from bcsdk.loading import LoadOptions, load_model
from bcsdk.reporting.text import TextTable
from bcsdk.runtime.model import Model
from bcsdk.runtime.slides.options import SlideOptions, require_tile_size
from bcsdk.slides.detection import is_slide_file
from bcsdk.slides.grid import create_grid, get_recorded_mpp
from bcsdk.slides.reader import Slide
from bcsdk.types import Array
from bcsdk_bench.measurement.affinity import pin_threads
from bcsdk_bench.measurement.hardware import HardwareInfo, get_hardware_info
from bcsdk_bench.measurement.process import measure_process
from bcsdk_bench.slides.candidate import prepare_bcsdk_pipeline
from bcsdk_export.synthetic import stained_tissue

_MAX_SOURCE_TILES = 1024
_SYNTHETIC_TILE_COUNT = 16

type TileProbabilities = dict[tuple[int, int], float]  # of malignancy, by level-0 x and y


class Candidate(NamedTuple):
    """A pipeline. `prepare` is pickled; it loads the model, and returns the function to time."""

    name: str
    prepare: Callable[[], Callable[[], object]]
    read_tiles: Callable[[], TileProbabilities]  # of the last run


@dataclass(frozen=True, kw_only=True)
class SlideSettings:
    """What to measure. The size and the tissue are those of a generated slide."""

    gigapixels: float
    tissue_fraction: float
    mpp: float | None
    stride: int | None
    with_peers: bool
    duration_seconds: float


@dataclass(frozen=True)
class PipelineMeasurement:
    """The fastest run of one pipeline. The field names are the keys of the JSON report."""

    name: str
    tile_count: int
    seconds: float  # from opening the slide to closing the outputs
    tiles_per_second: float
    peak_memory_mb: float
    max_difference: float  # from bcsdk's probability, over the tiles that both predict


@dataclass(frozen=True)
class SlideReport:
    """The result of `bcsdk bench slide`. bcsdk is the first pipeline."""

    hardware: HardwareInfo
    profile: str
    threads: int
    gigapixels: float
    pipelines: list[PipelineMeasurement]


def benchmark_slide(
    bundle_path: str, inputs: Sequence[str], load_options: LoadOptions, settings: SlideSettings
) -> SlideReport:
    """Time the slide that `inputs` names, or else one that is generated from those images."""
    load_options = replace(load_options, allow_untrained=True)
    model = load_model(bundle_path, load_options)
    tile_size = require_tile_size(model.manifest)
    spec = model.manifest.inputs.image
    assert spec and spec.mpp
    thread_count = model.options.threads
    with tempfile.TemporaryDirectory() as name, pin_threads(thread_count):
        directory = Path(name)
        options = SlideOptions(directory / "bcsdk", settings.mpp, settings.stride)
        options.validate(model.manifest)
        is_generated = not (len(inputs) == 1 and is_slide_file(inputs[0], tile_size))
        path = str(directory / "slide.tif") if is_generated else inputs[0]
        if is_generated:
            tiles = _read_tiles(inputs, model, tile_size)
            _generate_slide(path, tiles, tile_size * spec.mpp, settings.mpp or spec.mpp, settings)
        with Slide(path) as slide:
            mpp = settings.mpp or get_recorded_mpp(slide)
            grid = create_grid(slide, mpp, spec.mpp, tile_size, settings.stride or tile_size)
            gigapixels = slide.levels[0].width * slide.levels[0].height / 1e9
        prepare = functools.partial(
            prepare_bcsdk_pipeline, bundle_path, load_options, path, options
        )
        candidates = [Candidate("bcsdk", prepare, lambda: _read_bcsdk_tiles(directory / "bcsdk"))]
        if settings.with_peers:
            with require_extra("peers", "--peers"):
                from bcsdk_bench.slides.peers import create_peer_candidates

                peers = create_peer_candidates(
                    model, bundle_path, path, grid, directory, is_generated
                )
            candidates += itertools.starmap(Candidate, peers)
        pipelines = _measure_candidates(candidates, directory, settings.duration_seconds)
    return SlideReport(get_hardware_info(), model.profile, thread_count, gigapixels, pipelines)


def render_slide_report(report: SlideReport) -> str:
    """Format the report for a terminal."""
    rate = report.pipelines[0].tiles_per_second
    rows = [
        [
            item.name,
            f"{item.tile_count:,}",
            f"{item.seconds:.1f}",
            f"{item.tiles_per_second:,.0f}",
            f"{rate / item.tiles_per_second:.2f}x",
            f"{item.peak_memory_mb:.0f}",
            f"{item.max_difference:.1e}",
        ]
        for item in report.pipelines
    ]
    title = (
        f"{report.gigapixels:.2f} gigapixels, profile {report.profile}, threads {report.threads}, "
        f"{report.hardware.cpu}"
    )
    headers = "", "tiles", "seconds", "tiles/s", "bcsdk's speedup", "peak MB", "max difference"
    return TextTable(rows, title, headers).to_text()


def _read_tiles(inputs: Sequence[str], model: Model, tile_size: int) -> list[Array]:
    if not inputs:
        return [stained_tissue(tile_size, tile_size, seed) for seed in range(_SYNTHETIC_TILE_COUNT)]
    tiles = []
    for batch in read_paths(inputs, model.parser):
        if batch.errors:
            raise InputError(batch.errors[min(batch.errors)])
        for image in batch.images.values():
            try:
                pixels = to_uint8(read_image(image.source))
            except InputError as error:
                raise InputError(image.format_error(error)) from None
            tiles.append(pixels if pixels.ndim == 3 else np.dstack([pixels] * 3))
            if len(tiles) == _MAX_SOURCE_TILES:
                return tiles
    return tiles


def _generate_slide(
    path: str, tiles: Sequence[Array], tile_micrometers: float, mpp: float, settings: SlideSettings
) -> None:
    with require_extra("peers", "generating a slide"):
        from bcsdk_bench.slides.generator import create_texture, write_slide

    side = round(tile_micrometers / mpp)
    pixel_count = round(settings.gigapixels * 1e9)
    write_slide(path, create_texture(tiles, side), side, mpp, pixel_count, settings.tissue_fraction)


def _read_bcsdk_tiles(directory: Path) -> TileProbabilities:
    (path,) = directory.glob("*/tiles.csv")
    rows = (line.split(",") for line in path.read_text().splitlines()[1:])
    return {(int(row[0]), int(row[1])): float(row[4]) for row in rows}


def _measure_candidates(
    candidates: Sequence[Candidate], directory: Path, duration_seconds: float
) -> list[PipelineMeasurement]:
    """Run the candidates in rounds until `duration_seconds` have passed, and at least once."""
    deadline = time.monotonic() + duration_seconds
    exchange_path = directory / "run.pickle"
    reference: TileProbabilities = {}
    runs: dict[str, list[PipelineMeasurement]] = {}
    while not runs or time.monotonic() < deadline:
        for name, prepare, read_tiles in candidates:
            exchange_path.write_bytes(pickle.dumps(prepare))
            process = measure_process(["-m", "bcsdk_bench.slides", str(exchange_path)])
            seconds = pickle.loads(exchange_path.read_bytes())
            if not (tiles := read_tiles()):
                raise InputError("the slide shows no tissue, so there is nothing to time")
            reference = reference or tiles
            differences = (abs(tiles[key] - reference[key]) for key in tiles.keys() & reference)
            values = len(tiles) / seconds, process.peak_memory_mb, max(differences, default=0)
            runs.setdefault(name, []).append(
                PipelineMeasurement(name, len(tiles), seconds, *values)
            )
    return [min(items, key=lambda item: item.seconds) for items in runs.values()]
