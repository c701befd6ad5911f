"""The `Model` facade: it parses cases, schedules batches and delegates to an executor."""

import math
import operator
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, final

import numpy as np
from numpy.typing import ArrayLike

from bcsdk.bundle import Bundle, Manifest
from bcsdk.engines.base import IMAGE_BATCH_SIZES, RuntimeOptions
from bcsdk.errors import InputError, UsageError
from bcsdk.images import ImageSource
from bcsdk.inputs.batch import CaseBatch
from bcsdk.inputs.parser import CaseParser
from bcsdk.runtime.decision import DecisionPolicy
from bcsdk.runtime.drift import DriftMonitor
from bcsdk.runtime.executor import Executor, create_local_executor
from bcsdk.runtime.results import Result, ResultBatch, get_error_message
from bcsdk.system.parallel import map_ordered
from bcsdk.types import Array

if TYPE_CHECKING:
    from bcsdk.runtime.slides.router import SlideRouter

type Case = ImageSource | ArrayLike | Mapping[str, object]

CLASSES_ASSUMED_WARNING = (
    "the model does not specify which class is malignant, so `probability` is that of class_1; "
    'export it with classes = ["benign", "malignant"] in the spec, in the order of its outputs'
)
CASE_BATCH_SIZE = 256
_MAX_MATRIX_BATCH_SIZE = 4096


@final
class Model:
    """A loaded bundle. Get one from `bcsdk.load`. Every method is thread-safe.

    A case is an image path, an image file's bytes, an array of pixels, a row of numbers in the
    order of `columns`, or a mapping of column names to values that may also hold `image` and `id`.
    If the bundle declares `mpp`, the path may be that of a whole slide.

    Attributes:
        classes: The class names, in the order of `predict_proba`'s columns.
        columns: The names of the table columns; empty if the model takes only images.
        profile: The profile that runs, "exact", "balanced" or "fast".
        fallback: Why the requested or default profile does not run, or None.
    """

    def __init__(
        self, manifest: Manifest, executor: Executor, column_headers: Sequence[tuple[str, str]] = ()
    ) -> None:
        self.manifest = manifest
        self.executor = executor
        self.metadata = executor.metadata
        self.options = executor.options
        self.worker_count = executor.worker_count
        self.fallback = executor.fallback
        self.profile = self.metadata.profile
        self.digest = self.metadata.model["digest"]
        self.rule = self.metadata.model["rule"]
        self.operating_point = self.metadata.model["operating_point"]
        self.classes = manifest.classes
        self.policy = DecisionPolicy(
            manifest.decisions[self.rule], self.classes, manifest.malignant, self.operating_point
        )
        self.parser = CaseParser(manifest.inputs, column_headers)
        self.columns = self.parser.column_names
        self._single_row = executor.create_single_row_predictor(self.parser)
        self._slide_router: SlideRouter | None = None
        if self.metadata.has_slides:
            from bcsdk.runtime.slides import router

            self._slide_router = router.SlideRouter(manifest, executor)

    def __repr__(self) -> str:
        return f"<bcsdk.Model {self.manifest.name} {self.manifest.version} {self.digest[:12]}>"

    def warm_up(self) -> None:
        """Load every network now, so that no later prediction waits for one.

        Raises:
            BundleError: A network does not load on this device.
        """
        self.executor.warm_up()

    def predict(self, case: Case) -> Result:
        """Predict one case.

        Args:
            case: A case in any of the forms that `Model` lists.

        Returns:
            The result, whose `status` is "ok".

        Raises:
            InputError: The case is invalid, or the model's output for it is not a probability.
            LinkError: The server is unreachable and the bundle is thin.
        """
        if self._single_row is not None and (result := self._single_row.predict(case)) is not None:
            return result
        batch = self.parser.parse_cases([case])
        if self._slide_router is not None:
            (batch,) = self._slide_router.split_batches([batch])
            if batch.is_slide:
                return _get_only_result(self._slide_router.predict_slide(batch))
        return _get_only_result(self.executor.predict_batch(batch))

    def predict_slide(
        self,
        path: str | os.PathLike[str],
        output_directory: str | os.PathLike[str] | None = None,
        *,
        mpp: float | None = None,
        stride: int | None = None,
        show_progress: bool = False,
    ) -> Result:
        """Predict a whole slide, with options that `predict` lacks. An interrupted call resumes.

        Args:
            path: The slide's file; for DICOM, any file of its series.
            output_directory: Its subdirectory named after the slide gets tiles.csv, tiles.geojson
                and heatmap.png. The default is to write no files.
            mpp: The micrometers per pixel of level 0. The default is what the slide records.
            stride: The distance between tiles, in pixels at the bundle's resolution. The default
                is the tile size.
            show_progress: Whether to draw a progress bar, if stderr is a terminal.

        Returns:
            The result, whose `status` is "ok" and whose `slide` counts the tiles.

        Raises:
            InputError: The slide is unreadable, or its resolution is missing or implausible.
            UsageError: The bundle declares no `mpp`, or an option is invalid.
            LinkError: The server is unreachable and the bundle is thin.
        """
        from bcsdk.runtime.slides.options import SlideOptions
        from bcsdk.runtime.slides.router import SlideRouter

        if not isinstance(path, str | os.PathLike):
            raise UsageError(f"predict_slide takes a path; got {type(path).__name__}")
        options = SlideOptions(output_directory, mpp, stride, show_progress)
        router = SlideRouter(self.manifest, self.executor, options)
        batch = replace(self.parser.parse_cases([path]), is_slide=True)
        return _get_only_result(router.predict_slide(batch))

    def predict_many(self, cases: Iterable[Case]) -> Iterator[Result]:
        """Predict cases lazily, running several batches concurrently.

        Args:
            cases: An iterable of cases, which may be endless, or a data frame.

        Returns:
            One result per case, in order. An invalid case has the `status` "error".

        Raises:
            UsageError: `cases` is a single case, or is not iterable.
            LinkError: During iteration, if the server is unreachable and the bundle is thin.
        """
        if isinstance(cases, str | bytes | os.PathLike | Mapping):
            raise UsageError("predict_many takes a sequence of cases; for one case, use predict")
        if not (isinstance(cases, Iterable) or hasattr(cases, "__getitem__")):
            raise UsageError(f"predict_many takes a sequence of cases; got {type(cases).__name__}")
        image_batch_size = IMAGE_BATCH_SIZES[self.options.device]
        batches = self.parser.iter_batches(cases, CASE_BATCH_SIZE, image_batch_size)
        return self._iter_monitored_results(batches)

    def predict_proba(self, rows: ArrayLike) -> Array:
        """Compute class probabilities for table rows, without labels or review flags.

        Args:
            rows: Numbers of shape (cases, columns) in the order of `columns`, or a data frame.

        Returns:
            Probabilities of shape (cases, classes), in the order of `classes`.

        Raises:
            InputError: `rows` has the wrong shape, or a row is invalid. The message names the
                first such row.
            LinkError: The server is unreachable and the bundle is thin.
        """
        probabilities = [np.empty((0, len(self.classes)))]
        batch_size = _get_matrix_batch_size(operator.length_hint(rows), self.worker_count)
        batches = self.parser.parse_matrix(rows, batch_size)
        for results in map_ordered(self.predict_batch, batches, self.worker_count, read_ahead=True):
            if results.errors:
                raise InputError(results.errors[min(results.errors)])
            probabilities.append(results.probabilities)
        return np.concatenate(probabilities)

    def predict_single_row(self, case: Case) -> Result | None:
        """Predict one row without building a batch. Return None if it needs the batch path."""
        return None if self._single_row is None else self._single_row.predict(case)

    def predict_batch(self, batch: CaseBatch, *, exact: bool = False) -> ResultBatch:
        """Predict a batch on this thread. With `exact`, use that profile whichever is loaded."""
        return self.executor.predict_batch(batch, exact=exact)

    def predict_batches(self, batches: Iterable[CaseBatch]) -> Iterator[ResultBatch]:
        """Predict `split_batches(batches)` concurrently, so that decoding overlaps inference."""
        return map_ordered(self.predict_batch, self.split_batches(batches), self.worker_count)

    def split_batches(self, batches: Iterable[CaseBatch]) -> Iterator[CaseBatch]:
        """Split batches so that none reads more image files than the device's batch size."""
        image_batch_size = IMAGE_BATCH_SIZES[self.options.device]
        return (part for batch in batches for part in batch.split_by_files(image_batch_size))

    def create_drift_monitor(self) -> DriftMonitor:
        """Create the monitor of one run."""
        return DriftMonitor(self.manifest, self.metadata)

    def _iter_monitored_results(self, batches: Iterable[CaseBatch]) -> Iterator[Result]:
        monitor = self.create_drift_monitor()
        router = self._slide_router
        for results in (
            router.predict_batches(router.split_batches(batches), self.predict_batches)
            if router
            else self.predict_batches(batches)
        ):
            monitor.update(results)
            yield from results


def _get_only_result(results: ResultBatch) -> Result:
    (result,) = results
    if result.error is not None:
        raise InputError(get_error_message(result))
    return result


def _get_matrix_batch_size(row_count: int, worker_count: int) -> int:
    """Give each worker the same number of rows. A single batch is not worth starting threads."""
    if row_count <= _MAX_MATRIX_BATCH_SIZE:
        return _MAX_MATRIX_BATCH_SIZE
    round_count = math.ceil(row_count / (worker_count * _MAX_MATRIX_BATCH_SIZE))
    return math.ceil(row_count / (worker_count * round_count))


def create_local_model(
    bundle: Bundle,
    options: RuntimeOptions,
    *,
    rule: str | None = None,
    operating_point: str | None = None,
    profile: str | None = "exact",
    extra_outputs: Collection[str] = (),
) -> Model:
    """Create a model from an open bundle. See `create_local_executor` for the arguments."""
    executor = create_local_executor(
        bundle,
        options,
        rule=rule,
        operating_point=operating_point,
        profile=profile,
        extra_outputs=extra_outputs,
    )
    return Model(bundle.manifest, executor)
