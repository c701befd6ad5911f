"""Two slide pipelines from other libraries. Each finds tissue, predicts its tiles and writes a CSV.

Neither checks its tiles, gives a result for the slide, or writes anything else.
"""

import functools
import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
import openslide

from bcsdk_bench.baselines.backend import Array, NetworkFunction, StageSpec
from bcsdk_bench.baselines.engines import NETWORK_LOADERS
from bcsdk_bench.baselines.optimized_backend import OptimizedBackend
from bcsdk_bench.baselines.pipeline import BaselinePipeline, PipelineSpec

WSINFER_BATCH_SIZE = 32  # its default

_THUMBNAIL_SIDE = 2048
_MIN_SATURATION = 15
_BLOCK_SIDE = 1536  # in pixels of the level

type RegionReader = Callable[[int, int, int, int], Array]  # x, y, width and height in the level


@dataclass(frozen=True)
class SlideJob:
    """A slide, and its tiling in level-0 pixels."""

    path: str
    csv_path: str
    level: int
    tile_side: int
    stride: int
    input_side: int  # of a tile at the model's resolution
    thread_count: int


@dataclass(frozen=True)
class BatchedBackend(OptimizedBackend):
    """Runs each network in batches of `batch_size`, from a graph with that static size.

    `engine` is a key of NETWORK_LOADERS, or "torch", which takes any batch size.
    """

    engine: str = "onnxruntime"
    batch_size: int = 1

    def build_network(self, stage: StageSpec) -> NetworkFunction:
        path = get_graph_path(stage, self.batch_size)
        if self.engine == "torch":
            from bcsdk_bench.baselines.torch_graph import load_torch_graph

            return load_torch_graph(path)
        size = self.batch_size
        run_network = NETWORK_LOADERS[self.engine](path, self.thread_count, self.concurrency)

        def run_batch(batch: Array) -> Sequence[Array]:
            chunks = (batch[start : start + size] for start in range(0, len(batch), size))
            padded = (c if len(c) == size else np.resize(c, (size, *c.shape[1:])) for c in chunks)
            outputs = zip(*map(run_network, padded), strict=True)
            return [np.concatenate(parts)[: len(batch)] for parts in outputs]

        return run_batch


def get_graph_path(stage: StageSpec, batch_size: int) -> str:
    """Return the path of a network's graph with the static `batch_size`."""
    return f"{stage.path_stem}.batch{batch_size}.onnx"


def predict_tiles(pipeline: BaselinePipeline, tiles: Iterable[Array]) -> Array:
    """Return the class probabilities of `tiles`."""
    values = pipeline.run_batch_stages(pipeline.prepare_images(tiles))
    return np.asarray(values[pipeline.spec.output_name])


def prepare_wsinfer_pipeline(spec: PipelineSpec, job: SlideJob) -> Callable[[], None]:
    """Return WSInfer's way: one OpenSlide call per tile, a DataLoader, and eager PyTorch."""
    import torch

    torch.set_num_threads(job.thread_count)
    backend = BatchedBackend(1, engine="torch", batch_size=WSINFER_BATCH_SIZE)
    pipeline = BaselinePipeline(spec, backend)

    def run_pipeline() -> None:
        origins = _find_tissue(job)
        worker_count = job.thread_count if job.thread_count > 1 else 0
        loader: Any = torch.utils.data.DataLoader(
            _TileDataset(job, origins),  # type: ignore[arg-type]
            WSINFER_BATCH_SIZE,
            num_workers=worker_count,
            multiprocessing_context="fork" if worker_count else None,
        )
        batches = [predict_tiles(pipeline, batch.numpy()) for batch in loader]
        _write_csv(job, origins, np.concatenate(batches))

    return run_pipeline


def prepare_optimized_pipeline(
    spec: PipelineSpec, job: SlideJob, backend: BatchedBackend, reads_jpeg_tiles: bool
) -> Callable[[], None]:
    """Return the best stack: blocks of tiles, each read at once and predicted on one thread.

    With `reads_jpeg_tiles`, tifffile and libjpeg-turbo replace OpenSlide for the blocks.
    """
    pipeline = BaselinePipeline(spec, backend)
    cv2.setNumThreads(1)

    def run_pipeline() -> None:
        slide = openslide.OpenSlide(job.path)
        downsample = slide.level_downsamples[job.level]
        side = round(job.tile_side / downsample)
        read_region = (
            _create_jpeg_reader(job)
            if reads_jpeg_tiles
            else functools.partial(_read_with_openslide, slide, job.level)
        )

        def predict_block(origins: Array) -> Array:
            positions = np.rint(origins / downsample).astype(int)
            corner = positions.min(axis=0)
            region = read_region(*corner.tolist(), *(np.ptp(positions, axis=0) + side).tolist())
            tiles = (region[y : y + side, x : x + side] for x, y in (positions - corner).tolist())
            return predict_tiles(pipeline, (_resize_tile(t, job.input_side) for t in tiles))

        blocks = list(_split_blocks(_find_tissue(job), round(_BLOCK_SIDE * downsample)))
        with ThreadPoolExecutor(job.thread_count) as pool:
            probabilities = np.concatenate(list(pool.map(predict_block, blocks)))
        _write_csv(job, np.concatenate(blocks), probabilities)

    return run_pipeline


class _TileDataset:
    def __init__(self, job: SlideJob, origins: Array) -> None:
        self._job = job
        self._origins = origins.tolist()

    @functools.cached_property
    def _slide(self) -> openslide.OpenSlide:  # opened in each worker
        return openslide.OpenSlide(self._job.path)

    def __len__(self) -> int:
        return len(self._origins)

    def __getitem__(self, index: int) -> Array:
        job = self._job
        side = round(job.tile_side / self._slide.level_downsamples[job.level])
        tile = self._slide.read_region(tuple(self._origins[index]), job.level, (side, side))
        return _resize_tile(np.array(tile.convert("RGB")), job.input_side)


def _find_tissue(job: SlideJob) -> Array:
    """Return the level-0 x and y of each tile whose center is saturated on a thumbnail."""
    with openslide.OpenSlide(job.path) as slide:
        size = slide.dimensions
        level = slide.get_best_level_for_downsample(2 * max(size) / _THUMBNAIL_SIDE)
        thumbnail = _read_with_openslide(slide, level, 0, 0, *slide.level_dimensions[level])
        downsample = slide.level_downsamples[level]
    saturation = cv2.cvtColor(thumbnail, cv2.COLOR_RGB2HSV)[..., 1]
    xs, ys = (np.arange(0, length - job.tile_side + 1, job.stride) for length in size)
    columns, rows = (((edges + job.tile_side / 2) / downsample).astype(int) for edges in (xs, ys))
    has_tissue = saturation.take(rows, 0, mode="clip").take(columns, 1, mode="clip")
    rows, columns = np.nonzero(has_tissue >= _MIN_SATURATION)
    return np.column_stack([xs[columns], ys[rows]])


def _split_blocks(origins: Array, side: int) -> Iterator[Array]:
    _, keys = np.unique(origins // side, axis=0, return_inverse=True)
    order = keys.argsort(kind="stable")
    yield from np.split(origins[order], np.flatnonzero(np.diff(keys[order])) + 1)


def _read_with_openslide(
    slide: openslide.OpenSlide, level: int, x: int, y: int, width: int, height: int
) -> Array:
    downsample = slide.level_downsamples[level]
    region = slide.read_region(
        (round(x * downsample), round(y * downsample)), level, (width, height)
    )
    return cv2.cvtColor(np.asarray(region), cv2.COLOR_RGBA2RGB)


def _create_jpeg_reader(job: SlideJob) -> RegionReader:
    """Return a reader for a generated slide, whose tiles are complete JPEG files."""
    import simplejpeg
    import tifffile

    with tifffile.TiffFile(job.path) as tiff:
        page: Any = tiff.pages[job.level]
    side = page.tilewidth
    tiles_per_row = math.ceil(page.imagewidth / side)

    def read_region(x: int, y: int, width: int, height: int) -> Array:
        rows = range(y // side, math.ceil((y + height) / side))
        columns = range(x // side, math.ceil((x + width) / side))
        region = np.empty((len(rows), side, len(columns), side, 3), np.uint8)
        with open(job.path, "rb") as file:
            for row, column in itertools.product(rows, columns):
                index = row * tiles_per_row + column
                data = os.pread(file.fileno(), page.databytecounts[index], page.dataoffsets[index])
                region[row - rows[0], :, column - columns[0]] = simplejpeg.decode_jpeg(data)
        return region.reshape(len(rows) * side, -1, 3)[y % side :, x % side :]

    return read_region


def _resize_tile(tile: Array, side: int) -> Array:
    method = cv2.INTER_AREA if len(tile) > side else cv2.INTER_LINEAR
    return tile if len(tile) == side else cv2.resize(tile, (side, side), interpolation=method)


def _write_csv(job: SlideJob, origins: Array, probabilities: Array) -> None:
    with open(job.csv_path, "w") as file:
        for (x, y), row in zip(origins.tolist(), probabilities.tolist(), strict=True):
            file.write(f"{x},{y},{','.join(f'{value:.6f}' for value in row)}\n")
