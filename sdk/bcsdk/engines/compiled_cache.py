"""A disk cache of compiled graphs, which are memory-mapped when used.

An entry is the engine's own file followed by a CRC-32, which is verified before use. The CRC also
covers the entry's name, so that one graph's entry is not accepted for another graph.
A graph that an engine does not support is recorded too, so that it is not compiled at every start.
"""

import contextlib
import functools
import mmap
import os
import shutil
import time
import weakref
import zlib
from collections.abc import Iterable
from dataclasses import replace

from bcsdk.engines.base import RuntimeOptions, UnsupportedGraphError, get_engine_version
from bcsdk.errors import Error
from bcsdk.system import cache

MAX_CACHE_BYTES = 4 << 30
_CACHE_KIND = "compiled"
_UNSUPPORTED_KIND = "unsupported"
_CRC_BYTES = 4
_CHUNK_BYTES = 256 << 10
_MAX_TEMPORARY_AGE_SECONDS = 3600
_MIN_FREE_DISK_BYTES = 256 << 20


class CompiledEntry:
    """A cache entry. Its file is kept open, so it remains usable after eviction."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._file = cache.open_owned_file(cache.get_cache_path(_CACHE_KIND, name))
        weakref.finalize(self, self._file.close)
        self.size_bytes = os.fstat(self._file.fileno()).st_size
        with contextlib.suppress(OSError):  # a read-only cache is still usable
            os.utime(self._file.fileno())

    @functools.cached_property
    def buffer(self) -> memoryview | None:
        """The engine's file, mapped on first access, or None if it is corrupt."""
        try:
            content = memoryview(mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_COPY))
        except OSError, ValueError:  # ValueError: the file is empty
            return None
        payload = content[:-_CRC_BYTES]
        return payload if _compute_crc32(self._name, [payload]) == content[-_CRC_BYTES:] else None


def find_entry(sha256: str, options: RuntimeOptions) -> CompiledEntry | None:
    """Return the entry for the graph whose hash is `sha256`, if there is one."""
    try:
        return CompiledEntry(_get_entry_name(sha256, options))
    except OSError:
        return None


def store_entry(graph: bytes, sha256: str, options: RuntimeOptions) -> CompiledEntry | None:
    """Compile `graph` into the cache. Return None if that fails, or raise UnsupportedGraphError."""
    name = _get_entry_name(sha256, options)
    temporary_directory = cache.get_cache_path(_CACHE_KIND, f"{os.urandom(8).hex()}.tmp")
    temporary_path = os.path.join(temporary_directory, name)
    try:
        directory = cache.create_directory(_CACHE_KIND)
        _evict_entries(directory, len(graph))
        if shutil.disk_usage(directory).free < 2 * len(graph) + _MIN_FREE_DISK_BYTES:
            return None
        os.mkdir(temporary_directory)
        options.import_engine().compile_graph(temporary_path, graph, options)
        with open(temporary_path, "a+b") as file:
            file.seek(0)
            file.write(_compute_crc32(name, iter(lambda: file.read(_CHUNK_BYTES), b"")))
        os.chmod(temporary_path, 0o400)  # running models will have it mapped
        os.replace(temporary_path, os.path.join(directory, name))
    except UnsupportedGraphError:
        raise
    except OSError, ImportError, Error:
        return None
    finally:
        shutil.rmtree(temporary_directory, ignore_errors=True)
    return find_entry(sha256, options)


def remove_entry(sha256: str, options: RuntimeOptions) -> None:
    """Delete the entry for the graph whose hash is `sha256`, if there is one."""
    with contextlib.suppress(OSError):
        os.unlink(cache.get_cache_path(_CACHE_KIND, _get_entry_name(sha256, options)))


def record_unsupported(sha256: str, options: RuntimeOptions, reason: str) -> None:
    """Record why the engine does not support the graph whose hash is `sha256`."""
    data = reason.encode(errors="backslashreplace")
    cache.write_entry(_UNSUPPORTED_KIND, _get_unsupported_name(sha256, options), data)


def find_unsupported_reason(sha256: str, options: RuntimeOptions) -> str | None:
    """Return what `record_unsupported` stored for this graph and these options, or None."""
    data = cache.read_entry(_UNSUPPORTED_KIND, _get_unsupported_name(sha256, options))
    return None if data is None else data.decode()


def _compute_crc32(name: str, chunks: Iterable[bytes | memoryview]) -> bytes:
    crc = zlib.crc32(name.encode())
    for chunk in chunks:
        if len(chunk) < _CHUNK_BYTES:
            crc = zlib.crc32(chunk, crc)
        else:
            from isal import isal_zlib  # faster, but its import would delay a row model's start

            crc = isal_zlib.crc32(chunk, crc)
    return crc.to_bytes(_CRC_BYTES)


def _get_entry_name(sha256: str, options: RuntimeOptions) -> str:
    engine = options.engine_name
    version = get_engine_version(engine)
    return f"{cache.compute_fingerprint(sha256, version, options.bfloat16, options.int16)}.{engine}"


def _get_unsupported_name(sha256: str, options: RuntimeOptions) -> str:
    return _get_entry_name(sha256, replace(options, int16=False))  # both have the same operators


def _evict_entries(directory: str, required_bytes: int) -> None:
    """Remove the least recently used entries, and temporary directories of killed processes."""
    total_bytes = required_bytes
    with contextlib.suppress(FileNotFoundError):  # another process is also evicting
        for entry in sorted(os.scandir(directory), key=lambda entry: -entry.stat().st_mtime):
            total_bytes += entry.stat().st_size
            if entry.is_dir():
                if entry.stat().st_mtime < time.time() - _MAX_TEMPORARY_AGE_SECONDS:
                    shutil.rmtree(entry)
            elif total_bytes > MAX_CACHE_BYTES:
                os.unlink(entry)
