"""The audit log: one line of JSON for each prediction, loaded bundle and bundle download.

It contains no text that a client chose: no id, no address, and no error message, which may quote a
value.
"""

import contextlib
import errno
import functools
import os
import secrets
import stat
import threading
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import msgspec

from bcsdk.errors import Error, UsageError, log_warning
from bcsdk.system.files import get_file_signature, lock_file, sync_directory

UNWRITABLE_MESSAGE = "the audit log cannot be written"

_RECORD_PREFIX = b'{"time":'
_KEY_LENGTH = 64  # in hexadecimal digits


class AuditLogError(Error):
    """A record could not be written, so the operation that it describes must not complete."""


class AuditLog:
    """An append-only log that several threads and processes can write to."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._lock = threading.RLock()
        self._encode_lines = msgspec.json.Encoder().encode_lines
        self._needs_sync = self._is_failing = self._has_partial_line = False
        try:
            self._descriptor = self._open_file()
        except OSError as error:
            raise UsageError(f"cannot open the audit log {path}: {error.strerror}") from None

    def write_records(
        self, shared_fields: dict[str, Any], records: Sequence[dict[str, Any]] = ({},)
    ) -> None:
        """Append one line for each of `records`, with the time and `shared_fields` before it.

        Raises AuditLogError if the write fails.
        """
        time = datetime.now(UTC)
        lines = self._encode_lines([{"time": time, **shared_fields, **row} for row in records])
        with self._lock:
            self._needs_sync = True
            data = b"\n" + lines if self._has_partial_line else lines
            try:  # a single write with O_APPEND is not interleaved with other processes' lines
                written_bytes = os.write(self._descriptor, data)
            except OSError:
                written_bytes = 0
            if written_bytes:
                self._has_partial_line = data[written_bytes - 1 : written_bytes] != b"\n"
            was_failing = self._is_failing
            self._is_failing = written_bytes < len(data)
            if self._is_failing:
                if not was_failing:
                    log_warning(
                        "rejecting requests: %s cannot be written; is the disk full?", self._path
                    )
                raise AuditLogError(UNWRITABLE_MESSAGE)

    def is_writable(self) -> bool:
        """Return False if the last write failed, or if the file system has no free block."""
        with self._lock:
            usage = os.fstatvfs(self._descriptor)
        free_block_count = usage.f_bfree if os.geteuid() == 0 else usage.f_bavail
        return not self._is_failing and (free_block_count > 0 or usage.f_blocks == 0)

    def load_hash_key(self) -> bytes:
        """Return the HMAC key in the file beside the log, which is created on first use.

        If the log is not a regular file, the key is random and is not stored.
        """
        new_key = secrets.token_hex(_KEY_LENGTH // 2).encode()
        if not stat.S_ISREG(os.fstat(self._descriptor).st_mode):
            return new_key
        path = Path(os.path.realpath(self._path) + ".key")
        try:
            if not (path.exists() and path.stat().st_size):
                # The lock gives replicas that start concurrently the same key.
                with lock_file(path, opener=functools.partial(os.open, mode=0o600)) as file:
                    if not path.stat().st_size:
                        file.write(new_key)
                        file.flush()
                        os.fsync(file.fileno())
                sync_directory(path.parent)
            key = path.read_bytes().strip()
        except OSError as error:
            raise UsageError(f"cannot use the audit key {path}: {error.strerror}") from None
        if len(key) < _KEY_LENGTH:
            raise UsageError(f"the audit key {path} has {len(key)} bytes; expected {_KEY_LENGTH}")
        return key

    def sync_file(self) -> None:
        """Flush the records to disk, reopen a rotated file, and probe a log that is failing."""
        previous = self._descriptor
        if _get_inode(self._path) != _get_inode(previous):
            with self._lock:
                self._descriptor = self._open_file()
        # A load balancer sends an unready server no request whose record could end the failure.
        with self._lock, contextlib.suppress(AuditLogError):
            if self._is_failing:
                self.write_records({"event": "resume"})
        if self._needs_sync:
            self._needs_sync = False
            with contextlib.suppress(OSError):  # a pipe or a terminal cannot be synced
                os.fsync(previous)
        if previous != self._descriptor:
            os.close(previous)

    def close(self) -> None:
        """Sync and close the file."""
        self.sync_file()
        os.close(self._descriptor)

    def _open_file(self) -> int:
        os.makedirs(os.path.dirname(os.path.abspath(self._path)), 0o700, exist_ok=True)
        descriptor = os.open(self._path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
        size = os.fstat(descriptor).st_size
        prefix = os.pread(descriptor, len(_RECORD_PREFIX), 0) if size else b""
        if not _RECORD_PREFIX.startswith(prefix.partition(b"\n")[0]):
            os.close(descriptor)
            raise FileExistsError(errno.EEXIST, "the file is not an audit log", self._path)
        # A power failure can leave a partial last line.
        self._has_partial_line = size > 0 and os.pread(descriptor, 1, size - 1) != b"\n"
        return descriptor


def _get_inode(file: str | int) -> tuple[int, int] | None:
    signature = get_file_signature(file)
    return None if signature is None else (signature.device, signature.inode)
