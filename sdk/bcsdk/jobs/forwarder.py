"""Maintains a node's output file and request queue so that each case is in exactly one of them.

A case leaves the queue in three steps: the queue stores the output offset at which its result will
end, the result is written, and the case is removed if the output reaches that offset.
"""

import contextlib
import itertools
import operator
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import BinaryIO

from bcsdk.errors import (
    Error,
    ErrorCode,
    ErrorMessage,
    InputError,
    LinkError,
    UsageError,
    log_warning,
)
from bcsdk.fog.client import MAX_CONCURRENT_REQUESTS, HttpClient
from bcsdk.fog.executor import FogExecutor, UnsentRequest
from bcsdk.fog.queue import RequestQueue
from bcsdk.fog.remote_model import PendingRequest, RemoteModel
from bcsdk.inputs.batch import CaseBatch
from bcsdk.runtime.results import ResultBatch, RoutedResult
from bcsdk.runtime.slides.router import SlideRouter
from bcsdk.system.files import name_os_errors
from bcsdk.system.parallel import map_ordered

_POLL_SECONDS = 1.0  # between checks of the server's availability, while cases are queued
_DRAIN_BATCH_SIZE = 2 * MAX_CONCURRENT_REQUESTS + 1


class _QueueFullError(Error):
    pass


@contextlib.contextmanager
def open_queue(
    path: str, limit_mb: int, remote_model: RemoteModel, resume: bool
) -> Iterator[RequestQueue]:
    """Open the queue. If it has cases, `resume` must be set."""
    with contextlib.closing(RequestQueue(path, limit_mb)) as queue:
        for request in queue.peek_requests(1).values():
            if not resume:
                raise UsageError(
                    f"{path} has queued cases of an earlier run; add --resume to send them, or "
                    "list them with `bcsdk queue`"
                )
            # With the same bundle, other options are a mistake unless the server has them too.
            identity = remote_model.identity
            is_intended = remote_model.is_verified or identity.digest != request.parameters.digest
            if identity.find_mismatch(request.parameters) and not is_intended:
                raise UsageError(
                    f"the cases in {path} were queued for another rule or operating point; use "
                    "those of the earlier run, or repeat this command when the server is available"
                )
        yield queue


@contextlib.contextmanager
def _cancel_on_signal(client: HttpClient) -> Iterator[None]:
    """Otherwise, unwinding would wait for each worker's request to an unresponsive server."""
    handlers = {
        int(number): handler
        for number in (signal.SIGINT, signal.SIGTERM)
        if callable(handler := signal.getsignal(number))
    }

    def handle_signal(number: int, frame: FrameType | None) -> None:
        client.cancel_requests()
        handlers[number](number, frame)

    for number in handlers:
        signal.signal(number, handle_signal)
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


class QueueForwarder:
    """Writes results, queues unsent requests, and sends them whenever the server is available.

    A full queue stops a run over files, which can be read again. A stream cannot, so with
    `is_stream` each case that does not fit gets an error result.
    """

    def __init__(
        self,
        executor: FogExecutor,
        slide_router: SlideRouter,
        encode_results: Callable[[ResultBatch], bytes],
        output: BinaryIO,
        queue: RequestQueue | None,
        is_stream: bool,
    ) -> None:
        self._executor, self._encode_batch, self._output = executor, encode_results, output
        self._queue, self._is_stream = queue, is_stream
        self._slide_router = slide_router
        self.failed_count = 0
        self._lock, self._stop_event = threading.Lock(), threading.Event()
        self._error: BaseException | None = None  # once set, nothing more may be written

    def convert_requests(self, queue: RequestQueue) -> None:
        """Convert the requests that were queued for another model, or else write their errors."""
        identity = self._executor.remote_model.identity
        outdated = (
            (row_id, request)
            for row_id, request in queue.iter_requests()
            if identity.find_mismatch(request.parameters)
        )
        for chunk in itertools.batched(outdated, _DRAIN_BATCH_SIZE, strict=False):
            converted = {}
            failures = {}
            for row_id, request in chunk:
                try:
                    converted[row_id] = self._executor.convert_request(request)
                except InputError as error:
                    failures[row_id] = self._create_error_result(request, error.message)
            queue.replace_requests(converted)
            self._deliver_results(queue, failures)

    def run(self, groups: Iterable[Iterable[CaseBatch]]) -> bool:
        """Process each group of batches, and return whether every case has a result."""
        queue, is_complete = self._queue, True
        sender = threading.Thread(target=self._drain_periodically, args=[queue], daemon=True)
        with _cancel_on_signal(self._executor.remote_model.client):
            try:
                if queue is not None:
                    self._drain_queue(queue)
                    sender.start()
                try:
                    for batches in groups:
                        self._process_batches(batches)
                except _QueueFullError as error:
                    log_warning("%s", error)
                    is_complete = False
                if queue is not None:
                    self._stop_event.set()
                    sender.join()
                    self._drain_queue(queue)
            finally:
                self._stop_event.set()
                with self._lock:
                    self._error = self._error or Error("the run has ended")
        if queue is not None and (count := len(queue)):
            cases = "1 case waits" if count == 1 else f"{count} cases wait"
            log_warning("%s for the server in %s", cases, queue.path)
            is_complete = False
        if not is_complete:
            log_warning("to finish, run the same command with --resume")
        return is_complete

    @contextlib.contextmanager
    def _acquire_lock(self) -> Iterator[None]:
        """Lock the output and the queue, or raise the error that either thread has stored."""
        with self._lock:
            if self._error:
                raise self._error
            yield

    def _process_batches(self, batches: Iterable[CaseBatch]) -> None:
        executor = self._executor
        for is_slide, group in itertools.groupby(batches, operator.attrgetter("is_slide")):
            for outcomes in (
                map(self._predict_slide, group)
                if is_slide
                else map_ordered(executor.try_predict_batch, group, executor.worker_count)
            ):
                with self._acquire_lock():
                    for _, same_type in itertools.groupby(outcomes, type):
                        self._record_outcomes(list(same_type))

    def _predict_slide(self, case: CaseBatch) -> list[RoutedResult | UnsentRequest]:
        """A slide's tiles would overflow the queue. Its checkpoint keeps the finished ones."""
        try:
            return [*(self._slide_router.predict_slide(case).routed_results or ())]
        except LinkError as error:
            remedy = "a slide is not queued, so run the command again to continue it"
            message = ErrorMessage(
                f"{case.format_error_prefix(0)}{error}; {remedy}", ErrorCode.SERVER_UNAVAILABLE
            )
            result = self._executor.metadata.create_error_result(
                case.ids[0], message, case.get_sources()[0], *(case.input_hashes or ())
            )
            return [RoutedResult.from_result(result, "node")]

    def _record_outcomes(self, outcomes: list[RoutedResult | UnsentRequest]) -> None:
        if results := [outcome for outcome in outcomes if isinstance(outcome, RoutedResult)]:
            self._write_results(results)
        for request, error in (item for item in outcomes if isinstance(item, UnsentRequest)):
            reason = "with -o FILE, in jsonl or csv, the case would be queued"
            if (queue := self._queue) is not None:
                self._sync_output()  # earlier cases must be durable before this one
                if queue.put(request):
                    continue
                reason = f"the queue is full ({queue.limit_mb} MB, --queue-mb)"
                if not self._is_stream:
                    raise _QueueFullError(f"{reason}, so no more cases were read")
            message = ErrorMessage(f"{error}; {reason}", ErrorCode.SERVER_UNAVAILABLE)
            self._write_results([self._create_error_result(request, message)])

    def _sync_output(self) -> None:
        with name_os_errors(self._output.name):
            os.fsync(self._output.fileno())

    def _create_error_result(self, request: PendingRequest, message: str) -> RoutedResult:
        result = self._executor.metadata.create_error_result(None, message)
        return self._executor.remote_model.complete_result(request, result, "node")

    def _encode_results(self, results: list[RoutedResult]) -> bytes:
        batch = ResultBatch.from_routed_results(self._executor.metadata, results)
        self.failed_count += len(batch.errors)
        return self._encode_batch(batch)

    def _write_results(self, results: list[RoutedResult]) -> None:
        try:
            self._output.write(self._encode_results(results))
            self._output.flush()
        except BaseException as error:
            self._error = error
            raise

    def _drain_periodically(self, queue: RequestQueue) -> None:
        try:
            while not self._stop_event.wait(_POLL_SECONDS):
                self._drain_queue(queue)
        except Exception as error:  # the main thread reports it
            self._error = self._error or error

    def _drain_queue(self, queue: RequestQueue) -> None:
        remote_model = self._executor.remote_model
        while True:
            with self._acquire_lock():
                is_empty = len(queue) == 0
            if is_empty or not remote_model.client.is_available():
                return
            with self._acquire_lock():
                requests = queue.peek_requests(_DRAIN_BATCH_SIZE)
            outcomes = map_ordered(
                remote_model.predict_requests,
                ([request] for request in requests.values()),
                MAX_CONCURRENT_REQUESTS,
            )
            results, unsent_ids = {}, []
            for row_id, (outcome,) in zip(requests, outcomes, strict=True):
                if isinstance(outcome, LinkError):
                    unsent_ids.append(row_id)
                else:
                    results[row_id] = outcome
            with self._acquire_lock():
                self._deliver_results(queue, results)
                if unsent_ids:
                    # The first failure may have caused the others.
                    queue.record_failed_attempt(unsent_ids[:1])
                    return

    def _deliver_results(self, queue: RequestQueue, results: dict[int, RoutedResult]) -> None:
        lines = [self._encode_results([result]) for result in results.values()]
        size, *end_offsets = itertools.accumulate(map(len, lines), initial=self._output.tell())
        try:
            self._sync_output()
            queue.mark_output_offsets(dict(zip(results, end_offsets, strict=True)))
            size += self._output.write(b"".join(lines))
            self._output.flush()
            self._sync_output()
            queue.remove_delivered(size)
        except BaseException as error:
            self._error = error
            raise
