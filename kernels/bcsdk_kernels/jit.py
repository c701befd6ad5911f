"""Compilation and threading for the Numba kernels. Importing this module imports Numba."""

import contextlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, cast

try:
    import numba
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "this kernel requires Numba, which is not installed; "
        "install it with: pip install 'bcsdk[numba]'",
        name="numba",
    ) from error

__all__ = ["jit", "numba", "run_in_chunks"]


def jit[**P, R](function: Callable[P, R], *, trusted: bool = True) -> Callable[P, R]:
    """Compile `function` on its first call, to run without the GIL.

    Machine code is cached on disk if Numba finds a writable directory, and otherwise in memory.
    `trusted=False` is for user code: it enables bounds checks and disables the disk cache.
    """
    compiled: Any = numba.njit(function, nogil=True, error_model="numpy", boundscheck=not trusted)
    if trusted:
        # Numba raises RuntimeError if neither the package nor the home directory is writable.
        with contextlib.suppress(RuntimeError):
            compiled.enable_caching()
    return cast(Callable[P, R], compiled)


def run_in_chunks(
    run_chunk: Callable[[slice], object], item_count: int, grain_size: int, thread_count: int
) -> None:
    """Split `range(item_count)` over up to `thread_count` threads, at least `grain_size` each.

    Numba's own thread pool is sized from the host's CPU count, and its fallback threading layer
    aborts on concurrent calls.
    """
    chunk_count = min(thread_count, item_count // max(grain_size, 1))
    if chunk_count <= 1:
        run_chunk(slice(0, item_count))
        return
    chunks = [
        slice(item_count * index // chunk_count, item_count * (index + 1) // chunk_count)
        for index in range(chunk_count)
    ]
    with ThreadPoolExecutor(chunk_count) as pool:
        list(pool.map(run_chunk, chunks))
