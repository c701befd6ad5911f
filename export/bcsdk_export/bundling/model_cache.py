"""Caches the most recently trained models for `bcsdk bench --peers`.

The reference baseline runs the same weights in PyTorch, scikit-learn and the other training
libraries, whereas a bundle holds only their converted form. Nothing else depends on this cache.
"""

import contextlib
import os
import pickle
from pathlib import Path
from typing import cast

from bcsdk.system import cache
from bcsdk.system.files import atomic_write
from bcsdk_export.common.checkpoints import LAYOUT_VERSION
from bcsdk_export.converters.members import Member

MAX_ENTRIES = 8
_CACHE_KIND = "trained"


def write_members(digest: str, members: dict[str, Member]) -> None:
    """Cache `members` under a bundle's `digest`, and evict the oldest entries."""
    with contextlib.suppress(OSError):
        directory = Path(cache.create_directory(_CACHE_KIND))
        with atomic_write(directory / _get_entry_name(digest)) as file:
            pickle.dump(members, file)
        for path in sorted(directory.glob("*.pickle"), key=os.path.getmtime)[:-MAX_ENTRIES]:
            path.unlink()


def read_members(digest: str) -> dict[str, Member] | None:
    """Return the members of the bundle with `digest` by file name, or None on a cache miss."""
    path = cache.get_cache_path(_CACHE_KIND, _get_entry_name(digest))
    with contextlib.suppress(OSError), cache.open_owned_file(path) as file:
        return cast(dict[str, Member], pickle.load(file))
    return None


def _get_entry_name(digest: str) -> str:
    # A pickle names the modules of its classes, so one from another layout cannot be loaded.
    return f"{digest}-{LAYOUT_VERSION}.pickle"
