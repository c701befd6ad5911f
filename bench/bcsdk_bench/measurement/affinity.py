"""CPU affinity for all threads of this process and for its child processes."""

import contextlib
import os
from collections.abc import Iterator


@contextlib.contextmanager
def pin_threads(core_count: int) -> Iterator[None]:
    """Restrict every thread to `core_count` cores, and restore the affinity on exit."""
    allowed_cores = os.sched_getaffinity(0)
    # Use the last cores, because the first one handles most interrupts.
    _set_affinity(set(sorted(allowed_cores)[-core_count:]))
    try:
        yield
    finally:
        _set_affinity(allowed_cores)


def _set_affinity(cores: set[int]) -> None:
    for thread_id in os.listdir("/proc/self/task"):
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread_id), cores)
