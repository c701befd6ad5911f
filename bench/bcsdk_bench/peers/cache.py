"""A bundle's converted models and the peers' tuning results, kept between benchmark runs."""

import contextlib
import importlib.metadata
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec

from bcsdk.system import cache
from bcsdk.system.files import atomic_write, lock_file

MAX_BUNDLE_COUNT = 12
_CACHE_KIND = "peers"
_LIBRARIES = "mnn", "nncf"  # the fingerprint covers ONNX Runtime, OpenVINO and OpenCV itself


class PeerCache:
    """The files of one bundle on this CPU. Create one with `open_peer_cache`."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def get_path(self, name: str, key: object, suffix: str) -> Path:
        """Return the path of the file `name` for `key`."""
        return self.directory / f"{name}-{cache.compute_fingerprint(key)}{suffix}"

    def get_or_compute[T](
        self, name: str, key: object, value_type: type[T], compute: Callable[[], T]
    ) -> T:
        """Return the stored value of `name` for `key`, or store and return `compute()`."""
        path = self.get_path(name, key, ".json")
        with contextlib.suppress(FileNotFoundError, msgspec.DecodeError):
            return msgspec.json.decode(path.read_bytes(), type=value_type)
        value = compute()
        with atomic_write(path) as file:
            file.write(msgspec.json.encode(value))
        return value


@contextlib.contextmanager
def open_peer_cache(digest: str, scratch_directory: Path) -> Iterator[PeerCache]:
    """Open the entry of the bundle with `digest`, or `scratch_directory` if there is no cache.

    The libraries do not write their files atomically, so the entry of a failed run is discarded.
    Concurrent comparisons, which would disturb each other's timings anyway, wait for the lock.
    """
    try:
        root = Path(cache.create_directory(_CACHE_KIND))
    except OSError:
        root = None
    # Entries contain pickles and compiled code.
    if root is None or root.stat().st_uid != os.geteuid():
        yield PeerCache(scratch_directory)
        return
    versions = list(map(importlib.metadata.version, _LIBRARIES))
    directory = root / cache.compute_fingerprint(digest, versions)
    complete_marker = directory / "complete"
    with lock_file(root / "lock"):
        if complete_marker.exists():
            complete_marker.unlink()  # also makes the directory the most recently modified
        else:
            shutil.rmtree(directory, ignore_errors=True)
            directory.mkdir()
        entries = sorted((path for path in root.iterdir() if path.is_dir()), key=os.path.getmtime)
        for path in entries[:-MAX_BUNDLE_COUNT]:
            shutil.rmtree(path)
        yield PeerCache(directory)
        complete_marker.touch()
