"""The thread limit of training, export and benchmarks: `--threads`, or all available threads."""

import contextlib
import os
from collections.abc import Iterator

from bcsdk.engines.base import RuntimeOptions
from bcsdk.stages import BuildContext
from bcsdk_kernels.cpu import resolve_thread_count

_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS")

_thread_limit: int | None = None


@contextlib.contextmanager
def limit_threads(thread_count: int, library_thread_count: int | None = None) -> Iterator[None]:
    """Limit the thread pools of this process and its children, and restore the limits on exit.

    `thread_count` applies to bcsdk's own pools, and `library_thread_count` (default: the same) to
    OpenMP, BLAS and Numba, which ignore cgroup CPU quotas. threadpoolctl resizes the pools that are
    already loaded, and environment variables size those that load later.
    """
    from threadpoolctl import threadpool_limits

    global _thread_limit
    library_thread_count = library_thread_count or thread_count
    original_limit = _thread_limit
    original_variables = {name: os.environ[name] for name in _VARIABLES if name in os.environ}
    os.environ.update(dict.fromkeys(_VARIABLES, str(library_thread_count)))
    _thread_limit = thread_count
    try:
        with threadpool_limits(library_thread_count):
            yield
    finally:
        _thread_limit = original_limit
        for name in _VARIABLES:
            os.environ.pop(name, None)
        os.environ.update(original_variables)


def get_thread_limit() -> int:
    """Return the `thread_count` of the innermost `limit_threads`, or the available threads."""
    return resolve_thread_count(_thread_limit)


def create_training_context(thread_count: int | None = None) -> BuildContext:
    """Create a context for building stages that read no bundle file."""
    options = RuntimeOptions(thread_count or get_thread_limit())
    return BuildContext(options, dict[str, bytes]().__getitem__)
