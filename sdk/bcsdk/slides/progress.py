"""The progress bar of a slide. This module is imported only when one is drawn."""

import contextlib
import os
import shutil
import threading
from collections.abc import Callable, Iterator, Sequence

from tqdm import tqdm


class _ThreadedBar(tqdm):  # type: ignore[misc]
    _lock = threading.RLock()  # tqdm's own lock spans processes, and so starts a helper process


@contextlib.contextmanager
def open_progress_bar(
    path: str, block_sizes: Sequence[int], finished_count: int
) -> Iterator[Callable[[], object]]:
    """Yield a function that counts the next block. The first `finished_count` are done."""
    remaining_sizes = iter(block_sizes[finished_count:])
    # tqdm draws nothing on a terminal that reports no size, such as a serial console.
    columns, lines = shutil.get_terminal_size()
    with (
        _ThreadedBar(
            desc=repr(os.path.basename(path))[1:-1],  # escapes control characters
            total=sum(block_sizes),
            initial=sum(block_sizes[:finished_count]),
            unit=" tiles",
            ncols=columns - 1,
            nrows=lines,
            leave=False,
        ) as bar
    ):
        yield lambda: bar.update(next(remaining_sizes))
