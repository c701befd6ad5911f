"""Stores the records of finished blocks, so that an interrupted slide continues where it stopped.

The file is a sequence of frames: a length, a CRC-32 that also covers the run's key, and one block's
records. A frame that is torn, or was written under another key, ends it.
"""

import contextlib
import os
import struct
import zlib
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np

from bcsdk.errors import UsageError
from bcsdk.system import cache
from bcsdk.system.files import lock_file
from bcsdk.types import Array

_FRAME_HEADER = struct.Struct("<II")
_CACHE_KIND = "slides"
_FILE_NAME = ".checkpoint"


class Checkpoint:
    """The blocks in `file`, which is open for appending. Without a file nothing is stored.

    Attributes:
        block_count: How many blocks earlier runs stored.
    """

    def __init__(self, file: BinaryIO | None, key: str, record_type: np.dtype[np.void]) -> None:
        self._file = file
        self._seed = zlib.crc32(f"{key}{record_type}".encode())
        self._record_type = record_type
        self.block_count = 0
        size_bytes = 0
        for records in self.iter_stored_blocks():
            self.block_count += 1
            size_bytes += _FRAME_HEADER.size + records.nbytes
        if file:
            file.truncate(size_bytes)

    def iter_stored_blocks(self) -> Iterator[Array]:
        """Yield the records of each stored block, in order."""
        if self._file is None:
            return
        with open(self._file.name, "rb") as file:
            file_bytes = os.fstat(file.fileno()).st_size
            while len(header := file.read(_FRAME_HEADER.size)) == _FRAME_HEADER.size:
                size_bytes, crc = _FRAME_HEADER.unpack(header)
                data = file.read(min(size_bytes, file_bytes))
                if zlib.crc32(data, self._seed) != crc:
                    return
                yield np.frombuffer(data, self._record_type)

    def append_block(self, records: Array) -> None:
        """Store the next block's `records`."""
        if self._file:
            data = records.tobytes()
            self._file.write(_FRAME_HEADER.pack(len(data), zlib.crc32(data, self._seed)) + data)
            self._file.flush()


@contextlib.contextmanager
def open_checkpoint(
    directory: str | None, key: str, record_type: np.dtype[np.void]
) -> Iterator[Checkpoint]:
    """Open the checkpoint in a slide's output `directory`, or else in the cache.

    It remains only if the block raises after storing something.
    A run that cannot use the cache has none.
    """
    with contextlib.ExitStack() as stack:
        file = None
        if directory is not None:
            busy_message = f"another run is writing {directory}; wait for it to end"
            file = stack.enter_context(lock_file(os.path.join(directory, _FILE_NAME), busy_message))
        else:
            with contextlib.suppress(OSError, UsageError):
                path = os.path.join(cache.create_directory(_CACHE_KIND), key)
                file = stack.enter_context(lock_file(path, "the checkpoint is locked"))
        is_complete = False
        try:
            yield Checkpoint(file, key, record_type)
            is_complete = True
        finally:
            if file and (is_complete or not os.fstat(file.fileno()).st_size):
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(file.name)
