"""Runs an inference job: reads its inputs, predicts, and writes or resumes its output."""

import contextlib
import os
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, BinaryIO

from bcsdk.bundle.archive import resolve_bundle_path
from bcsdk.engines.base import IMAGE_BATCH_SIZES
from bcsdk.errors import LinkError, UsageError, log_warning
from bcsdk.inputs.batch import CaseBatch
from bcsdk.inputs.files import is_input_file, read_paths, read_stream
from bcsdk.inputs.hashing import add_input_hashes
from bcsdk.reporting.writers import RESULT_WRITERS, ResultWriter, TableWriter
from bcsdk.runtime.model import Model
from bcsdk.runtime.results import ResultBatch
from bcsdk.runtime.slides.options import SlideOptions
from bcsdk.runtime.slides.router import BatchPredictor, SlideRouter
from bcsdk.slides.detection import SeriesFilter
from bcsdk.system.files import atomic_write, get_temporary_path, lock_output, open_output
from bcsdk.types import Box

if TYPE_CHECKING:
    from bcsdk.jobs.resume import ResumeState
    from bcsdk.runtime.slides.tiles import BlockPredictor

# A consumer may read ahead within a group, but must finish it before it requests the next.
type InputGroups = Iterator[Iterable[CaseBatch]]

STANDARD_STREAM = "-"  # stdin as an input, stdout as the output
QUEUE_SUFFIX = ".queue"
_MISLEADING_SUFFIXES = (".xlsx", ".xls", ".ods", ".tsv", ".zip", ".gz")  # formats never written


@dataclass
class InferenceJob:
    """The inputs and the output of one `bcsdk infer` run."""

    bundle_path: str
    inputs: Sequence[str]
    boxes: Sequence[Box] = ()
    output_path: str | None = None  # None or "-" is stdout
    output_format: str | None = None  # a key of RESULT_WRITERS; None infers it from the output
    resume: bool = False
    queue_limit_mb: int = 1024
    slide_options: SlideOptions = field(default_factory=SlideOptions)

    @property
    def queue_path(self) -> str | None:
        """The path of the queue beside the output. None unless the output is a regular file."""
        path = self.output_path
        return os.path.realpath(path) + QUEUE_SUFFIX if path and _is_regular_output(path) else None

    @property
    def writes_in_place(self) -> bool:
        """Whether the output is a regular file whose lines must be readable at once."""
        return self.queue_path is not None and (self.resume or STANDARD_STREAM in self.inputs)

    def list_output_paths(self) -> list[str]:
        """Return the real paths of the files that the job may write."""
        if not (self.output_path and (queue_path := self.queue_path)):
            return []
        output_path = os.path.realpath(self.output_path)
        return [output_path, get_temporary_path(output_path), queue_path, f"{queue_path}-journal"]


def run_job(
    job: InferenceJob,
    model: Model,
    predict_batches: BatchPredictor | None = None,
    predict_blocks: BlockPredictor | None = None,
) -> tuple[int, bool]:
    """Run `job`, and return the number of failed cases and whether every case has a result.

    `predict_batches` replaces the method of a local `model`, and must add the input hashes.
    `predict_blocks` does the same for the tiles of slides.
    """
    _validate_output_path(job, model)
    router = SlideRouter(model.manifest, model.executor, job.slide_options, predict_blocks)
    groups: InputGroups = (
        map(router.add_slide_hash, router.split_batches(batches, SeriesFilter()))
        for batches in read_input_groups(job.inputs, model, job.boxes, job.list_output_paths())
    )
    writer = RESULT_WRITERS[job.output_format or _infer_output_format(job)](model.metadata)
    queue_path = job.queue_path
    is_resumable = queue_path is not None and not isinstance(writer, TableWriter)
    is_remote = model.metadata.has_locations
    if job.resume and not is_resumable:
        raise UsageError("--resume requires -o FILE, in the format jsonl or csv")
    if queue_path and os.path.lexists(queue_path) and not (is_remote and is_resumable):
        raise UsageError(
            f"{queue_path} has queued cases of an earlier run; finish that run with --cloud and "
            "--resume, or list them with `bcsdk queue`"
        )
    if is_remote:
        queue_path = queue_path if is_resumable else None
        return _run_remote_job(job, model, router, writer, groups, queue_path)

    def predict_locally(batches: Iterable[CaseBatch]) -> Iterator[ResultBatch]:
        return model.predict_batches(map(add_input_hashes, batches))

    failed_count = 0
    with _open_output(job, job.writes_in_place) as output:
        state = _prepare_output(job, output, writer, model, job.writes_in_place)
        encode_results = _create_encoder(model, writer, state)
        for batches in map(state.skip_completed, groups) if state else groups:
            for results in router.predict_batches(batches, predict_batches or predict_locally):
                output.write(encode_results(results))
                output.flush()
                failed_count += len(results.errors)
        _finish_resume(job, output, state)
    return failed_count, True


def _run_remote_job(
    job: InferenceJob,
    model: Model,
    router: SlideRouter,
    writer: ResultWriter,
    groups: InputGroups,
    queue_path: str | None,
) -> tuple[int, bool]:
    from bcsdk.fog.executor import FogExecutor
    from bcsdk.jobs.forwarder import QueueForwarder, open_queue

    executor = model.executor
    assert isinstance(executor, FogExecutor)
    with contextlib.suppress(LinkError):  # reports wrong settings before the output is modified
        executor.remote_model.verify_model_identity()
    if queue_path and executor.has_all_networks and not os.path.lexists(queue_path):
        queue_path = None  # the local networks are the fallback
    in_place = job.writes_in_place or queue_path is not None
    with _open_output(job, in_place) as output, contextlib.ExitStack() as stack:
        queue = None
        if queue_path:
            queue = stack.enter_context(
                open_queue(queue_path, job.queue_limit_mb, executor.remote_model, job.resume)
            )
        # Queued cases outlive a bundle, and their results follow those of the earlier one.
        state = _prepare_output(job, output, writer, model, in_place, bool(queue))
        encode_results = _create_encoder(model, writer, state)
        is_stream = STANDARD_STREAM in job.inputs
        forwarder = QueueForwarder(executor, router, encode_results, output, queue, is_stream)
        if state and queue is not None:
            queue.remove_delivered(output.tell())
            forwarder.convert_requests(queue)
            state.add_queued_cases(queue.list_cases())
        groups = map(state.skip_completed, groups) if state else groups
        is_complete = forwarder.run(map(add_input_hashes, model.split_batches(g)) for g in groups)
        _finish_resume(job, output, state)
    return forwarder.failed_count, is_complete


def _create_encoder(
    model: Model, writer: ResultWriter, state: ResumeState | None
) -> Callable[[ResultBatch], bytes]:
    """Return the function that receives every result of the run, and gives the bytes to write."""
    monitor = model.create_drift_monitor()

    def encode_results(results: ResultBatch) -> bytes:
        monitor.update(results)
        return state.encode_new_results(results) if state else writer.encode_results(results)

    return encode_results


def _finish_resume(job: InferenceJob, output: BinaryIO, state: ResumeState | None) -> None:
    if state:
        state.restore_reverted_cases(output)
        if state.skipped_count:
            log_warning("cases already in %s: %d", job.output_path, state.skipped_count)


def read_input_groups(
    inputs: Sequence[str], model: Model, boxes: Sequence[Box], ignored_paths: Collection[str] = ()
) -> InputGroups:
    """Read `inputs` lazily, and crop `boxes` from their images. Each line of stdin is a group."""
    if STANDARD_STREAM in inputs and sys.stdin is None:
        raise UsageError("- reads the cases from stdin, which is closed")
    image_spec = model.manifest.inputs.image
    if boxes and (image_spec is None or image_spec.framing == "whole"):
        input_kind = "whole mammograms" if image_spec else "tables"
        raise UsageError(f"--roi crops a box from an image, but this model takes {input_kind}")
    groups = _iter_groups(inputs, model, ignored_paths)
    return ((batch.apply_boxes(boxes) for batch in group) for group in groups) if boxes else groups


def _iter_groups(
    inputs: Sequence[str], model: Model, ignored_paths: Collection[str]
) -> InputGroups:
    stream_index = inputs.index(STANDARD_STREAM) if STANDARD_STREAM in inputs else len(inputs)
    image_batch_size = IMAGE_BATCH_SIZES[model.options.device]
    yield read_paths(inputs[:stream_index], model.parser, image_batch_size, ignored_paths)
    if STANDARD_STREAM in inputs:
        model.warm_up()  # so that no line's latency includes loading a network
        yield from read_stream(sys.stdin.buffer, model.parser, "stdin", ignored_paths)
        yield from _iter_groups(inputs[stream_index + 1 :], model, ignored_paths)


def _infer_output_format(job: InferenceJob) -> str:
    if not job.output_path:
        return "table" if sys.stdout.isatty() and STANDARD_STREAM not in job.inputs else "jsonl"
    if job.output_path.lower().endswith(_MISLEADING_SUFFIXES):
        raise UsageError(f"{job.output_path}: name the output .csv or .jsonl, or pass --format")
    return "csv" if job.output_path.lower().endswith(".csv") else "jsonl"


def _validate_output_path(job: InferenceJob, model: Model) -> None:
    """Raise UsageError if the output would overwrite an input."""
    if not job.output_path or not (job.resume or os.path.isfile(job.output_path)):
        return
    output_path = os.path.realpath(job.output_path)
    for path in (resolve_bundle_path(job.bundle_path), *job.inputs):
        input_path = os.path.realpath("/dev/stdin" if path == STANDARD_STREAM else path)
        is_inside = output_path.startswith(os.path.join(input_path, ""))
        if output_path == input_path or (is_inside and is_input_file(output_path, model.parser)):
            raise UsageError(
                f"the output would overwrite {job.output_path}, an input; choose another path"
            )
    if model.manifest.inputs.image and os.path.isfile(output_path):
        from bcsdk.images.reader import detect_format

        with open(output_path, "rb") as file:
            if detect_format(file):  # as after `-o *.png`, or for an image that a manifest lists
                raise UsageError(f"the output would overwrite the image {job.output_path}")


def _is_regular_output(path: str) -> bool:
    """Whether `path` is or will be a regular file, and not a pipe or a device."""
    return path != STANDARD_STREAM and (os.path.isfile(path) or not os.path.exists(path))


def _open_output(job: InferenceJob, in_place: bool) -> contextlib.AbstractContextManager[BinaryIO]:
    path = job.output_path
    if path is None or path == STANDARD_STREAM:
        return open_output(sys.stdout.fileno(), display_name="standard output")
    if job.queue_path is None:  # a pipe or a device can be neither locked nor replaced
        return open_output(path)
    busy_message = f"another run is writing {path}; wait for it to end"
    return lock_output(path, busy_message) if in_place else atomic_write(path, busy_message)


def _prepare_output(
    job: InferenceJob,
    output: BinaryIO,
    writer: ResultWriter,
    model: Model,
    in_place: bool,
    has_queued_cases: bool = False,
) -> ResumeState | None:
    """Position `output` for the next result. With `job.resume`, return what it already has."""
    state = None
    if job.resume and job.output_path and not isinstance(writer, TableWriter):
        from bcsdk.jobs.resume import ResumeState

        try:
            is_stream = STANDARD_STREAM in job.inputs
            state = ResumeState(
                job.output_path, writer, model.metadata, has_queued_cases, is_stream
            )
        except UsageError as error:
            if not has_queued_cases:
                raise
            raise UsageError(
                f"{error}; to send the queued cases, rename {job.queue_path} to NEW{QUEUE_SUFFIX} "
                "and pass -o NEW --resume"
            ) from None
    if in_place and not job.resume:
        output.truncate(0)
    if not (in_place and output.seek(0, os.SEEK_END)):
        output.write(writer.header.encode())
        output.flush()
    return state
