"""Predicts one slide: finds its tissue, predicts the tiles, and gives one result."""

import contextlib
import hashlib
import itertools
import os
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from bcsdk.bundle import Manifest
from bcsdk.errors import ErrorCode, InputError
from bcsdk.inputs.batch import CaseBatch
from bcsdk.reasons import ReasonCode, format_reason
from bcsdk.runtime.executor import Executor
from bcsdk.runtime.results import Location, ResultBatch, RoutedResult, SlideSummary
from bcsdk.runtime.slides.options import SlideOptions
from bcsdk.runtime.slides.tiles import LOCATIONS, BlockPredictor, SlideTask, TilePredictor
from bcsdk.slides.checkpoint import open_checkpoint
from bcsdk.slides.detection import compute_slide_hash
from bcsdk.slides.grid import TileGrid, create_grid, get_recorded_mpp
from bcsdk.slides.heatmap import Heatmap
from bcsdk.slides.outputs import create_slide_directory, open_slide_outputs
from bcsdk.slides.reader import Slide
from bcsdk.slides.records import create_record_type, iter_bands
from bcsdk.slides.summary import SlideAggregator
from bcsdk.slides.tissue import Thumbnail, TissueMap, read_thumbnail
from bcsdk.system.memory import MB
from bcsdk.types import Array

MAX_UNFLAGGED_ENLARGEMENT = 1.25
# The libraries, the thumbnail, the heat map and one block. A budget allows a second worker only
# when it has far more to spare.
_SLIDE_MEMORY_BYTES = 110 * MB


class _SlideOutcome(NamedTuple):
    tile: np.void  # the record whose label and probabilities the slide has
    reasons: list[str]
    summary: SlideSummary
    location: Location


class SlidePredictor:
    """Predicts slides with a bundle that declares `mpp`. See `SlideRouter` for the arguments."""

    def __init__(
        self,
        manifest: Manifest,
        executor: Executor,
        tile_size: int,
        options: SlideOptions,
        predict_blocks: BlockPredictor | None = None,
    ) -> None:
        spec = manifest.inputs.image
        assert spec and spec.mpp
        self._model_mpp = spec.mpp
        self._is_color = spec.color
        self._executor = executor
        self._tile_size = tile_size
        self._options = options
        self._predict_blocks = predict_blocks
        self._metadata = metadata = executor.metadata
        self._record_type = create_record_type(len(metadata.classes), len(metadata.members))
        self._positive_labels = [manifest.classes.index(name) for name in manifest.malignant]
        points = manifest.decisions[metadata.model["rule"]].operating_points
        self._threshold = points[metadata.model["operating_point"]].threshold

    def predict_case(self, case: CaseBatch) -> ResultBatch:
        """Return the result of a batch of one slide, which may be an error."""
        image = case.images[0]
        tile = self._create_benign_record()
        reasons: list[str] = []
        errors: dict[int, str] = {}
        slides = {}
        location: Location = "node"
        try:
            if image.box:
                raise InputError("a slide takes no box; remove it", ErrorCode.INVALID_BOX)
            tile, reasons, slides[0], location = self._predict_slide(image.path or "", case.table)
        except InputError as error:
            errors[0] = case.add_source_location(0, image.format_error(error))
        results = ResultBatch(
            self._metadata,
            case.ids,
            labels=np.array([tile["label"]], int),
            malignant_probabilities=np.array([tile["probability"]]),
            probabilities=np.array([tile["probabilities"]]),
            member_probabilities=np.array([tile["members"]]),
            reasons={0: reasons} if reasons else {},
            errors=errors,
            sources=case.get_sources(),
            input_hashes=case.input_hashes or [None],
            slides=slides,
        )
        if not self._metadata.has_locations:
            return results
        routed = [RoutedResult.from_result(result, location) for result in results]
        return ResultBatch.from_routed_results(self._metadata, routed)

    def _predict_slide(self, path: str, row: Array | None) -> _SlideOutcome:
        options = self._options
        self._executor.validate_free_memory(_SLIDE_MEMORY_BYTES, "a whole slide")
        with Slide(path) as slide, contextlib.ExitStack() as stack:
            mpp = options.mpp or get_recorded_mpp(slide)
            stride = options.stride or self._tile_size
            grid = create_grid(slide, mpp, self._model_mpp, self._tile_size, stride)
            directory = None
            if options.output_directory is not None:
                directory = create_slide_directory(os.fspath(options.output_directory), path)
            thumbnail = read_thumbnail(slide)
            task = SlideTask(path, grid, thumbnail.background, self._is_color, row)
            tissue_map = TissueMap(thumbnail, grid)
            blocks = stack.enter_context(self._open_blocks(slide, task, tissue_map, directory))
            aggregator = SlideAggregator(grid, self._positive_labels)
            consumers: list[Callable[[Array], None]] = [aggregator.add_records]
            if directory is not None:
                consumers.append(
                    stack.enter_context(self._open_outputs(directory, grid, thumbnail))
                )
            del thumbnail
            location_index = 0
            for records in iter_bands(blocks, grid.block_side):
                location_index = max(location_index, records["location"].max())
                for consume_records in consumers:
                    consume_records(records)
        return self._create_outcome(aggregator, grid, LOCATIONS[location_index])

    @contextlib.contextmanager
    def _open_blocks(
        self, slide: Slide, task: SlideTask, tissue_map: TissueMap, directory: str | None
    ) -> Iterator[Iterator[Array]]:
        """Yield each block's records: those of an interrupted run, and then new ones."""
        key = compute_slide_hash(
            task.path,
            task.grid,
            None if task.row is None else task.row.tolist(),
            hashlib.sha256(tissue_map.mask).digest(),
            self._metadata.model,
            self._metadata.profile,
        )
        with open_checkpoint(directory, key, self._record_type) as checkpoint:
            stored_count = checkpoint.block_count
            blocks = itertools.islice(tissue_map.iter_blocks(), stored_count, None)
            new_records = (
                self._predict_blocks(task, blocks)
                if self._predict_blocks
                else TilePredictor(self._executor, slide, task).predict_blocks(blocks)
            )
            with (
                contextlib.closing(new_records),
                self._open_progress_bar(task.path, tissue_map, stored_count) as count_block,
            ):

                def store_block(records: Array) -> Array:
                    checkpoint.append_block(records)
                    count_block()
                    return records

                yield itertools.chain(
                    itertools.islice(checkpoint.iter_stored_blocks(), stored_count),
                    map(store_block, new_records),
                )

    def _open_progress_bar(
        self, path: str, tissue_map: TissueMap, stored_count: int
    ) -> contextlib.AbstractContextManager[Callable[[], object]]:
        if not (self._options.show_progress and sys.stderr and sys.stderr.isatty()):
            return contextlib.nullcontext(lambda: None)
        from bcsdk.slides.progress import open_progress_bar

        block_sizes = [len(block.rows) for block in tissue_map.iter_blocks()]
        return open_progress_bar(path, block_sizes, stored_count)

    def _open_outputs(
        self, directory: str, grid: TileGrid, thumbnail: Thumbnail
    ) -> contextlib.AbstractContextManager[Callable[[Array], None]]:
        metadata = self._metadata
        heatmap = Heatmap(thumbnail, grid, self._threshold, metadata.positive_class)
        return open_slide_outputs(directory, grid, heatmap, metadata.classes, self._positive_labels)

    def _create_outcome(
        self, aggregator: SlideAggregator, grid: TileGrid, location: Location
    ) -> _SlideOutcome:
        if aggregator.damaged_tile_count and not aggregator.tile_count:
            raise InputError(
                "no tile with tissue is readable; copy the slide again", ErrorCode.CORRUPT_FILE
            )
        reasons = aggregator.list_review_reasons()
        if grid.mpp > MAX_UNFLAGGED_ENLARGEMENT * self._model_mpp:
            detail = f"{grid.mpp:.3g} um/px against {self._model_mpp:g}"
            reasons.append(format_reason(ReasonCode.LOW_RESOLUTION, detail))
        summary = SlideSummary(
            mpp=grid.mpp,
            tile_count=aggregator.tile_count,
            positive_tile_count=aggregator.positive_tile_count,
            largest_region_mm=aggregator.largest_region_mm,
            damaged_tile_count=aggregator.damaged_tile_count,
            outlier_tile_count=aggregator.outlier_tile_count,
        )
        tile = aggregator.deciding_tile
        return _SlideOutcome(
            self._create_benign_record() if tile is None else tile, reasons, summary, location
        )

    def _create_benign_record(self) -> np.void:
        """Return what a slide without a square of tiles reports: the first benign class."""
        record: np.void = np.zeros(1, self._record_type)[0]
        record["label"] = min(set(range(len(self._metadata.classes))) - {*self._positive_labels})
        record["probabilities"][record["label"]] = 1
        record["members"] = np.nan
        return record
