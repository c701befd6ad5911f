"""Separates slides from other cases, and gives each kind to its predictor."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from bcsdk.bundle import Manifest
from bcsdk.errors import log_warning
from bcsdk.inputs.batch import CaseBatch
from bcsdk.runtime.executor import Executor
from bcsdk.runtime.results import ResultBatch
from bcsdk.runtime.slides.options import SlideOptions, get_tile_size, require_tile_size
from bcsdk.slides.detection import SeriesFilter, compute_slide_hash, is_slide_file

if TYPE_CHECKING:
    from bcsdk.runtime.slides.tiles import BlockPredictor

type BatchPredictor = Callable[[Iterable[CaseBatch]], Iterator[ResultBatch]]

_NOT_A_SLIDE_WARNING = (
    "%r is not a whole slide, so it runs as one tile, without --slide-output, --mpp or --stride, "
    "as does any other such image; to tile a region, save it as a tiled TIFF"
)


class SlideRouter:
    """Predicts batches that may name slides. For a bundle that takes none, it changes nothing.

    `predict_blocks` replaces this process's threads, as for a cluster. Raises UsageError if
    `options` do not suit the bundle.
    """

    def __init__(
        self,
        manifest: Manifest,
        executor: Executor,
        options: SlideOptions | None = None,
        predict_blocks: BlockPredictor | None = None,
    ) -> None:
        self._manifest = manifest
        self._executor = executor
        self._options = options or SlideOptions()
        self._predict_blocks = predict_blocks
        self._tile_size = get_tile_size(manifest)
        self._options.validate(manifest)
        self._warns_of_images = self._options.is_set

    def split_batches(
        self, batches: Iterable[CaseBatch], series_filter: SeriesFilter | None = None
    ) -> Iterable[CaseBatch]:
        """Move each slide to a batch of its own, which has `is_slide` set.

        With `series_filter`, the other files of a DICOM slide are dropped, unless a table has them.
        """
        if self._tile_size is None:
            return batches
        return (part for batch in batches for part in self._split_batch(batch, series_filter))

    def add_slide_hash(self, batch: CaseBatch) -> CaseBatch:
        """Give a slide an input hash, which also covers the options. Other batches pass."""
        if not batch.is_slide:
            return batch
        options = self._options
        slide_hash = compute_slide_hash(
            batch.images[0].path or "",
            options.mpp,
            options.stride or self._tile_size,
            options.output_directory is None,
            None if batch.table is None else batch.table.tolist(),
        )
        return replace(batch, input_hashes=[slide_hash])

    def predict_batches(
        self, batches: Iterable[CaseBatch], predict_others: BatchPredictor
    ) -> Iterator[ResultBatch]:
        """Yield the results for what `split_batches` yields, in order. Slides run one at a time."""
        for is_slide, group in itertools.groupby(batches, operator.attrgetter("is_slide")):
            predict = functools.partial(map, self.predict_slide) if is_slide else predict_others
            yield from predict(group)

    def predict_slide(self, case: CaseBatch) -> ResultBatch:
        """Predict a batch of one slide. Raise LinkError if a thin bundle has no server."""
        from bcsdk.runtime.slides.predictor import SlidePredictor

        tile_size = require_tile_size(self._manifest)
        if case.errors:
            return self._executor.predict_batch(case)
        predictor = SlidePredictor(
            self._manifest, self._executor, tile_size, self._options, self._predict_blocks
        )
        return predictor.predict_case(case)

    def _split_batch(
        self, batch: CaseBatch, series_filter: SeriesFilter | None
    ) -> Iterator[CaseBatch]:
        start = 0
        for index, image in batch.images.items():
            path = image.path
            if index in batch.errors or not path:
                continue
            if not is_slide_file(path, self._tile_size or 0):
                if self._warns_of_images:
                    self._warns_of_images = False
                    log_warning(_NOT_A_SLIDE_WARNING, path)
                continue
            if start < index:
                yield batch.select_cases(range(start, index))
            start = index + 1
            if batch.source or not (series_filter and series_filter.is_repeated(path)):
                yield replace(batch.select_cases([index]), is_slide=True)
        if start < len(batch):
            yield batch.select_cases(range(start, len(batch))) if start else batch
