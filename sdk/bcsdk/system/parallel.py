"""A concurrent map with ordered results and bounded memory."""

import collections
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator

_MAX_PENDING_PER_WORKER = 4
_POLL_SECONDS = 0.2  # a signal delivered to another thread does not interrupt a wait
_thread_state = threading.local()


def get_concurrency() -> int:
    """Return the size of the worker pool that this thread belongs to, or 1."""
    return getattr(_thread_state, "worker_count", 1)


def set_concurrency(worker_count: int) -> None:
    """Mark this thread as one of `worker_count` workers that share the engines' threads."""
    _thread_state.worker_count = worker_count


def map_ordered[T, R](
    function: Callable[[T], R], items: Iterable[T], worker_count: int, *, read_ahead: bool = False
) -> Iterator[R]:
    """Lazily apply `function` to `items` on `worker_count` threads, and yield results in order.

    The first item runs alone, before the second is read, unless `read_ahead` is set.
    """
    items = iter(items)
    serial_count = 0 if read_ahead else 1
    yield from map(function, items if worker_count == 1 else itertools.islice(items, serial_count))
    prefetched = list(itertools.islice(items, worker_count + 1))
    if len(prefetched) < 2:  # outside the pool, a single item gets all of the engine's threads
        yield from map(function, prefetched)
        return
    from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait

    pool = ThreadPoolExecutor(worker_count, initializer=set_concurrency, initargs=(worker_count,))

    def submit_next() -> bool:
        futures = [pool.submit(function, item) for item in itertools.islice(items, 1)]
        pending.extend(futures)
        return bool(futures)

    try:
        pending = collections.deque(pool.submit(function, item) for item in prefetched)
        prefetched.clear()
        while pending:
            if pending[0].done():
                yield pending.popleft().result()
                if len(pending) <= worker_count:
                    submit_next()
                continue
            # Keep one item queued, and bound the results that are buffered behind a slow item.
            unfinished = [future for future in pending if not future.done()]
            has_capacity = (
                len(unfinished) <= worker_count
                and len(pending) < _MAX_PENDING_PER_WORKER * worker_count
            )
            if not (has_capacity and submit_next()) and not pending[0].done():
                wait(unfinished, _POLL_SECONDS, FIRST_COMPLETED)
    finally:
        pool.shutdown(cancel_futures=True)
