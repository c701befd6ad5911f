"""A bounded queue, and workers that predict the queued requests in batches.

No request is delayed to fill a batch, so a single request runs immediately, on every thread.
"""

import asyncio
import collections
import itertools
import threading
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from bcsdk.engines.base import IMAGE_BATCH_SIZES, ROW_BATCH_SIZE
from bcsdk.inputs.batch import CaseBatch
from bcsdk.runtime.model import Model
from bcsdk.runtime.results import Result
from bcsdk.server.auth import HttpError
from bcsdk.system.parallel import set_concurrency

QUEUE_FULL_MESSAGE = "the queue is full (--max-queue); retry later"

type _Outcome = list[Result] | Exception


@dataclass(frozen=True, slots=True)
class _QueuedTask:
    model: Model
    exact: bool
    cases: CaseBatch
    future: asyncio.Future[list[Result]]

    @property
    def weight(self) -> int:
        """The cost in rows. An image counts as ROW_BATCH_SIZE rows."""
        return len(self.cases.images) * ROW_BATCH_SIZE or len(self.cases)

    def is_compatible(self, other: _QueuedTask) -> bool:
        has_same_inputs = (self.cases.table is None) == (other.cases.table is None)
        return has_same_inputs and self.model is other.model and self.exact == other.exact


class Batcher:
    """Runs submitted cases on worker threads. `on_batch` receives each batch's case count."""

    def __init__(self, worker_count: int, max_queue: int, on_batch: Callable[[int], None]) -> None:
        self._max_weight = max_queue * ROW_BATCH_SIZE
        self._on_batch = on_batch
        self._queue: collections.deque[_QueuedTask] = collections.deque()
        self._lock = threading.Lock()
        # A stack, as the worker that ran last has the warmest CPU cache.
        self._idle_workers: list[threading.Condition] = []
        self._queued_weight = self._busy_count = 0
        self._is_closed = False
        self._threads = [
            threading.Thread(target=self._run_worker, daemon=True) for _ in range(worker_count)
        ]
        for thread in self._threads:
            thread.start()

    @property
    def fullness(self) -> float:
        """The fraction of the queue's capacity in use."""
        return self._queued_weight / self._max_weight

    def check_capacity(self) -> None:
        """Raise HttpError if the queue is closed or full."""
        if self._is_closed:
            raise HttpError(503, "the server is stopping")
        if self._queued_weight >= self._max_weight:
            raise HttpError(429, QUEUE_FULL_MESSAGE)

    def submit_cases(self, model: Model, exact: bool, cases: CaseBatch) -> Awaitable[list[Result]]:
        """Queue all of a request's cases or none, even if they exceed the remaining capacity."""
        loop = asyncio.get_running_loop()
        parts = cases.split_by_files(IMAGE_BATCH_SIZES[model.options.device])
        tasks = [_QueuedTask(model, exact, part, loop.create_future()) for part in parts]
        with self._lock:
            self.check_capacity()
            self._queue.extend(tasks)
            self._queued_weight += sum(task.weight for task in tasks)
            self._wake_workers(len(tasks))
        return tasks[0].future if len(tasks) == 1 else _gather_results(tasks)

    def close(self) -> None:
        """Wait for every queued task, and stop the workers."""
        with self._lock:
            self._is_closed = True
            self._wake_workers(len(self._threads))
        for thread in self._threads:
            thread.join()

    def _wake_workers(self, count: int) -> None:
        for _ in range(min(count, len(self._idle_workers))):
            self._idle_workers.pop().notify()

    def _run_worker(self) -> None:
        condition = threading.Condition(self._lock)
        while tasks := self._dequeue_tasks(condition):
            outcomes = self._run_tasks(tasks)
            with self._lock:  # before responding, so the client's next request gets every thread
                self._busy_count -= 1
            loop = tasks[0].future.get_loop()
            if not loop.is_closed():
                loop.call_soon_threadsafe(_resolve_futures, tasks, outcomes)
            del tasks, outcomes  # an idle worker must not keep an image or a replaced model alive

    def _dequeue_tasks(self, condition: threading.Condition) -> list[_QueuedTask]:
        with self._lock:
            while not (self._queue or self._is_closed):
                self._idle_workers.append(condition)
                condition.wait()
            if not self._queue:
                return []
            tasks = [first := self._queue.popleft()]
            weight = first.weight
            max_weight = ROW_BATCH_SIZE * IMAGE_BATCH_SIZES[first.model.options.device]
            while self._queue and first.is_compatible(task := self._queue[0]):
                if weight + task.weight > max_weight:
                    break
                weight += task.weight
                tasks.append(self._queue.popleft())
            self._queued_weight -= weight
            self._busy_count += 1
            set_concurrency(first.model.worker_count if self._queue or self._busy_count > 1 else 1)
        return tasks

    def _run_tasks(self, tasks: list[_QueuedTask]) -> list[_Outcome]:
        if all(task.future.cancelled() for task in tasks):
            return [[] for _ in tasks]
        first = tasks[0]
        try:
            cases = (
                CaseBatch.from_batches([task.cases for task in tasks])
                if len(tasks) > 1
                else first.cases
            )
            self._on_batch(len(cases))
            results = iter(first.model.predict_batch(cases, exact=first.exact))
            return [list(itertools.islice(results, len(task.cases))) for task in tasks]
        except Exception as error:  # it must fail only its own request, and not stop the worker
            return [self._run_tasks([task])[0] for task in tasks] if len(tasks) > 1 else [error]


async def _gather_results(tasks: list[_QueuedTask]) -> list[Result]:
    return list(itertools.chain(*await asyncio.gather(*(task.future for task in tasks))))


def _resolve_futures(tasks: list[_QueuedTask], outcomes: list[_Outcome]) -> None:
    for task, outcome in zip(tasks, outcomes, strict=True):
        if task.future.cancelled():
            continue
        if isinstance(outcome, Exception):
            task.future.set_exception(outcome)
        else:
            task.future.set_result(outcome)
