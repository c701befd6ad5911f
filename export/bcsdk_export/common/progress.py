"""Progress reporting: messages through `logger` at INFO level, and progress bars through tqdm."""

import logging
from collections.abc import Iterable

from tqdm import tqdm

logger = logging.getLogger("bcsdk_export")


def track_progress[T](
    items: Iterable[T], description: str, total: int | None = None
) -> Iterable[T]:
    """Wrap `items` in a progress bar, shown if stderr is a terminal and INFO is enabled."""
    disable = None if logger.isEnabledFor(logging.INFO) else True  # None: tqdm checks isatty()
    progress_bar: Iterable[T] = tqdm(items, description, total, leave=False, disable=disable)
    return progress_bar
