"""Predicts the tiles of one block: the unit of work of a thread, or of a cluster's worker."""

import itertools
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from typing import get_args

import cv2
import numpy as np

from bcsdk.engines.base import IMAGE_BATCH_SIZES
from bcsdk.errors import ErrorCode, InputError, get_error_code
from bcsdk.images import Picture
from bcsdk.inputs.batch import CaseBatch, ImageReference
from bcsdk.reasons import get_reason_code
from bcsdk.runtime.executor import Executor
from bcsdk.runtime.results import Location, ResultBatch
from bcsdk.slides.grid import Block, TileGrid
from bcsdk.slides.reader import Slide
from bcsdk.slides.records import DAMAGED, REASON_BITS, create_record_type
from bcsdk.slides.tiff_levels import DamagedRegionError
from bcsdk.slides.tissue import find_tissue_tiles
from bcsdk.system.parallel import map_ordered
from bcsdk.types import Array

LOCATIONS: tuple[Location, ...] = get_args(Location.__value__)

_MAX_WORKERS = 8  # tiles are too small to divide among an engine's threads
_MAX_BATCH_TILES = 64
_MAX_BATCH_PIXELS = 1 << 20
# A tile that fails with any other code fails its slide.
_BACKGROUND_CODES = ErrorCode.BLANK_IMAGE, ErrorCode.UNSUITABLE_IMAGE
_DAMAGE_CODES = (ErrorCode.INVALID_OUTPUT,)


@dataclass(frozen=True)
class SlideTask:
    """What is needed to predict any block of a slide. It can be pickled."""

    path: str
    grid: TileGrid
    background: tuple[int, ...] | None  # see `Thumbnail`
    is_color: bool  # whether the model takes RGB
    row: Array | None  # the case's table row, which accompanies every tile


type BlockPredictor = Callable[[SlideTask, Iterable[Block]], Generator[Array]]


class TilePredictor:
    """Predicts blocks of the open `slide`. It is thread-safe."""

    def __init__(self, executor: Executor, slide: Slide, task: SlideTask) -> None:
        self._executor = executor
        self._slide = slide
        self._task = task
        metadata = executor.metadata
        self._record_type = create_record_type(len(metadata.classes), len(metadata.members))
        self._batch_size = max(
            min(_MAX_BATCH_TILES, _MAX_BATCH_PIXELS // task.grid.input_side**2),
            IMAGE_BATCH_SIZES[executor.options.device],
        )

    def predict_blocks(self, blocks: Iterable[Block]) -> Generator[Array]:
        """Yield each block's records, in order. Some threads read while others predict."""
        executor = self._executor
        worker_count = executor.worker_count
        if not executor.options.max_memory_mb:
            worker_count = max(worker_count, min(executor.options.threads, _MAX_WORKERS))
        yield from map_ordered(self.predict_block, blocks, worker_count)

    def predict_block(self, block: Block) -> Array:
        """Decode the block once. Return a record for each tile that has tissue or is damaged."""
        grid = self._task.grid
        records = np.zeros(len(block.rows), self._record_type)
        records["row"], records["column"] = block
        box, lefts, tops = grid.locate_block(block)
        try:
            region = self._slide.read_region(grid.level, box)
        except DamagedRegionError:
            if len(records) == 1:
                records["label"] = DAMAGED
                return records
            halves = map(Block, *(np.array_split(indices, 2) for indices in block), strict=True)
            return np.concatenate([self.predict_block(half) for half in halves])
        has_tissue = find_tissue_tiles(region, lefts, tops, grid.source_side, self._task.background)
        records = records[has_tissue]
        tiles = grid.iter_tiles(region, lefts[has_tissue], tops[has_tissue])
        background_indices = []
        for start in range(0, len(records), self._batch_size):
            results = self._predict_tiles(itertools.islice(tiles, self._batch_size))
            indices = _store_results(results, records[start : start + self._batch_size])
            background_indices += [start + index for index in indices]
        return np.delete(records, background_indices)

    def _predict_tiles(self, tiles: Iterable[Array]) -> ResultBatch:
        if not self._task.is_color:
            tiles = (cv2.cvtColor(tile, cv2.COLOR_RGB2GRAY) for tile in tiles)
        is_identifying = self._slide.is_identifying
        images = {
            index: ImageReference(Picture(tile, is_identifying=is_identifying))
            for index, tile in enumerate(tiles)
        }
        table = None if self._task.row is None else self._task.row.repeat(len(images), axis=0)
        return self._executor.predict_batch(CaseBatch([None] * len(images), table, images))


def _store_results(results: ResultBatch, records: Array) -> list[int]:
    """Fill `records`, and return the indices of the tiles that the model finds to be empty."""
    records["label"] = results.labels
    records["probability"] = results.malignant_probabilities
    records["probabilities"] = results.probabilities
    records["members"] = results.member_probabilities
    if results.locations:
        records["location"] = list(map(LOCATIONS.index, results.locations))
    for index, reasons in results.reasons.items():
        records["reasons"][index] = sum({REASON_BITS[get_reason_code(text)] for text in reasons})
    background_indices = []
    for index, message in results.errors.items():
        if (code := get_error_code(message)) in _BACKGROUND_CODES:
            background_indices.append(index)
        elif code in _DAMAGE_CODES:
            records["label"][index] = DAMAGED
            records["probability"][index] = 0
        else:
            raise InputError(f"a tile failed: {message}", code)
    return background_indices
