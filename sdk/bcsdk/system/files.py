"""Atomic and durable writes, file locks, and detection of file changes."""

import contextlib
import io
import os
import zlib
from collections.abc import Buffer, Callable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple, override

from bcsdk.errors import UsageError


class FileSignature(NamedTuple):
    """File metadata that changes when the file is written or replaced."""

    device: int
    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int


def get_file_signature(
    file: str | os.PathLike[str] | int, *, include_ctime: bool = False
) -> FileSignature | None:
    """Return the signature of a path or descriptor, or None if `stat` fails.

    A program cannot reset the ctime, but renaming or unlinking a file also changes it. So
    `ctime_ns` is 0 unless `include_ctime` is set.
    """
    try:
        status = os.stat(file)
    except OSError:
        return None
    ctime_ns = status.st_ctime_ns if include_ctime else 0
    return FileSignature(status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, ctime_ns)


class _OutputFileIO(io.FileIO):
    display_name = ""

    @override
    def write(self, data: Buffer, /) -> int:
        with name_os_errors(self.display_name):
            return super().write(data)


def open_output(
    file: str | os.PathLike[str] | int,
    mode: str = "wb",
    *,
    display_name: str | None = None,
    opener: Callable[[str, int], int] | None = None,
) -> BinaryIO:
    """Open `file` like `open`, but give a failed write's OSError a `filename`, which it lacks.

    `display_name` defaults to the path. A file descriptor stays open after `close`.
    """
    is_path = not isinstance(file, int)
    raw = _OutputFileIO(file, mode, closefd=is_path, opener=opener)
    raw.display_name = display_name or str(file)
    return io.BufferedRandom(raw) if "+" in mode else io.BufferedWriter(raw)


@contextlib.contextmanager
def name_os_errors(path: str | os.PathLike[str]) -> Iterator[None]:
    """Set the `filename` of a system call's OSError to `path`, unless it has one."""
    try:
        yield
    except OSError as error:
        if error.errno and error.filename is None:
            error.filename = os.fspath(path)
        raise


@contextlib.contextmanager
def atomic_write(
    path: str | os.PathLike[str], busy_message: str | None = None
) -> Iterator[BinaryIO]:
    """Yield a temporary file, and rename it to `path` if the block raises no exception.

    With `busy_message`, raise UsageError if another writer has `path` open, here or in
    `lock_output`. Otherwise the last writer to finish wins.
    """
    target_path = os.path.realpath(path)
    with _open_temporary_file(path, busy_message) as file, contextlib.ExitStack() as stack:
        with contextlib.suppress(FileNotFoundError):  # keep a restricted file's permissions
            os.chmod(file.name, os.stat(target_path).st_mode & 0o777)
        if busy_message and os.path.isfile(path):
            with contextlib.suppress(OSError):  # a read-only file can still be replaced
                stack.enter_context(lock_file(path, busy_message))
        yield file
        file.flush()
        with name_os_errors(path):
            os.fsync(file.fileno())
        os.replace(file.name, target_path)


@contextlib.contextmanager
def lock_output(path: str, busy_message: str) -> Iterator[BinaryIO]:
    """Open `path` as `lock_file` does, and also exclude an `atomic_write` with a `busy_message`."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # then no atomic write is possible either
            stack.enter_context(_open_temporary_file(path, busy_message))
        yield stack.enter_context(lock_file(path, busy_message))


def get_temporary_path(path: str | os.PathLike[str], index: int = 0) -> str:
    """Return the hidden file that the writer of `path` uses, after `index` concurrent writers."""
    directory, name = os.path.split(os.path.realpath(path))
    return os.path.join(directory, f".{name[:50]}.{zlib.crc32(os.fsencode(name), index):08x}.tmp")


@contextlib.contextmanager
def _open_temporary_file(
    path: str | os.PathLike[str], busy_message: str | None
) -> Iterator[BinaryIO]:
    """Create and lock a file beside `path`, and delete it afterwards unless it has been renamed.

    The name is predictable, so that the next writer deletes the file of a process that was killed.
    """
    import fcntl

    index = 0
    while True:
        temporary_path = get_temporary_path(path, index)
        try:
            _delete_unlocked_file(temporary_path)
        except OSError as error:
            if busy_message and isinstance(error, BlockingIOError):
                raise UsageError(busy_message) from None
            if os.path.lexists(temporary_path):  # it is locked, or belongs to another user
                index += 1
                continue
        try:
            with open_output(temporary_path, "xb") as file:
                with contextlib.suppress(OSError):  # some file systems have no locks
                    fcntl.flock(file, fcntl.LOCK_EX)
                if not _has_path(file.fileno(), temporary_path):  # deleted before it was locked
                    continue
                try:
                    yield file
                finally:
                    if _has_path(file.fileno(), temporary_path):
                        os.unlink(temporary_path)
                return
        except OSError as error:
            if error.filename == temporary_path:
                if isinstance(error, FileExistsError):  # another writer has just created it
                    continue
                error.filename = os.fspath(path)
            raise


def _delete_unlocked_file(path: str) -> None:
    """Raise BlockingIOError if a process holds a lock on the file."""
    import fcntl

    descriptor = os.open(path, os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if _has_path(descriptor, path):
            os.unlink(path)
    finally:
        os.close(descriptor)


def _has_path(descriptor: int, path: str) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), os.lstat(path))
    except OSError:
        return False


def write_durably(path: Path, *parts: bytes | memoryview) -> None:
    """Write `parts` to `path` atomically, so that the file survives a power failure."""
    with atomic_write(path) as file:
        file.writelines(parts)
    sync_directory(path.parent)


def move_durably(source: Path, target: Path) -> None:
    """Rename `source` to `target`, so that the new name survives a power failure."""
    source.replace(target)
    sync_directory(target.parent)


def sync_directory(path: Path) -> None:
    """Flush a directory's entries to disk. Syncing a file does not persist its name."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with name_os_errors(path):
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def lock_file(
    path: str | os.PathLike[str],
    busy_message: str | None = None,
    *,
    opener: Callable[[str, int], int] | None = None,
) -> Iterator[BinaryIO]:
    """Open `path` for appending under an exclusive lock, which ends with the block or the process.

    If the file is already locked, raise UsageError(busy_message), or block if there is no message.
    `opener` is passed to `open`.
    """
    import fcntl

    with open_output(path, "ab", opener=opener) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | (fcntl.LOCK_NB if busy_message else 0))
        except BlockingIOError:
            raise UsageError(busy_message) from None
        yield file
