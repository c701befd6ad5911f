"""The directory that stores received images and their results.

An image leaves `waiting` only after its result is on disk, and a result's file is named after its
UID. So after a crash at any point, a restart ends with one result for each image.
"""

import contextlib
import os
import re
import shutil
import threading
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import msgspec

from bcsdk.errors import ErrorCode, InputError, UsageError
from bcsdk.listener.objects import hash_displayed_pixels, hash_encoded_pixels
from bcsdk.reasons import get_reason_code
from bcsdk.runtime.results import Result
from bcsdk.system.files import lock_file, move_durably, sync_directory, write_durably

WAITING, FAILED, RESULTS = _SUBDIRECTORIES = "waiting", "failed", "results"
MAX_FAILED_AGE_SECONDS = 7 * 86400

_EXPIRY_INTERVAL_SECONDS = 60
_UID_PATTERN = re.compile(r"(?=.{1,64}\Z)[0-9]+(\.[0-9]+)*")
_MIN_FREE_BYTES = 64 << 20  # without disk space for results, no image would ever leave the spool


class SpoolFullError(InputError):
    """The spool has no capacity for the image now."""


class DuplicateUidError(InputError):
    """An image with other pixels has the same UID."""


def is_uid(text: str) -> bool:
    """Whether `text` is digits separated by single dots. Nothing else becomes a file name."""
    return _UID_PATTERN.fullmatch(text) is not None


def read_result(spool_directory: Path, uid: str) -> dict[str, Any] | None:
    """Return an image's stored result, or None. Raises InputError if the file is corrupt."""
    path = _get_result_path(spool_directory, uid)
    try:
        record = msgspec.json.decode(path.read_bytes(), type=dict[str, Any])
    except FileNotFoundError:
        return None
    except msgspec.DecodeError, UnicodeDecodeError:
        raise InputError("its result file is corrupt") from None
    if "reason_codes" not in record:  # written by version 0.1.0
        record |= {
            "source": None,
            "error_code": ErrorCode.INVALID_INPUT if record.get("error") else None,
            "reason_codes": [*map(get_reason_code, record.get("reasons", ()))],
            "warning_codes": [],
        }
    return record


def list_files(subdirectory: Path) -> dict[str, os.stat_result]:
    """Return the files in one of the spool's subdirectories by UID, oldest first."""
    files = {}
    suffix = ".json" if subdirectory.name == RESULTS else ".dcm"
    for entry in os.scandir(subdirectory):
        if entry.name.endswith(suffix) and is_uid(uid := entry.name.removesuffix(suffix)):
            with contextlib.suppress(FileNotFoundError):  # it has just been moved or deleted
                files[uid] = entry.stat()
    return dict(sorted(files.items(), key=lambda item: item[1].st_mtime_ns))


@contextlib.contextmanager
def open_spool(directory: Path, max_bytes: int) -> Iterator[Spool]:
    """Create or recover the spool, and lock it against other listeners."""
    directory.mkdir(0o700, parents=True, exist_ok=True)
    with lock_file(directory / "lock", f"another `bcsdk listen` is using {directory}"):
        for name in _SUBDIRECTORIES:
            (directory / name).mkdir(0o700, exist_ok=True)
            for temporary_path in (directory / name).glob(".*.tmp"):
                temporary_path.unlink()
            sync_directory(directory / name)  # what a killed process left must be durable first
        for parent in directory, directory.absolute().parent:
            sync_directory(parent)
        if not all(os.access(directory / name, os.W_OK) for name in _SUBDIRECTORIES):
            raise UsageError(f"the directories in {directory} must be writable")
        yield Spool(directory, max_bytes)


class Spool:
    """Any number of threads may add and skip objects. One thread processes the images."""

    def __init__(self, directory: Path, max_bytes: int) -> None:
        self.directory = directory
        self._max_bytes = max_bytes
        self.arrival_event = threading.Event()
        self._lock = threading.Lock()
        self._free_bytes = 0  # a lower bound on the capacity that remains of `max_bytes`
        self._active_uid: str | None = None  # of the image being processed, until it is replaced
        self._next_expiry_time = 0.0

    def add_image(self, uid: str, image: bytes) -> None:
        """Store an image. Returns once the image, or an earlier result for it, is on disk."""
        with self._lock:
            if self._is_repeated(uid, image):
                for name in WAITING, RESULTS:  # the first attempt may have failed at this sync
                    sync_directory(self.directory / name)
                return
            self._reserve_capacity(uid, len(image))
            self._cancel_processing(uid)
            write_durably(self._get_image_path(WAITING, uid), image)
            with contextlib.suppress(FileNotFoundError):  # a result for the previous header
                _get_result_path(self.directory, uid).unlink()
                sync_directory(self.directory / RESULTS)
        self.arrival_event.set()

    def skip_object(self, uid: str, data: bytes, result: Result) -> None:
        """Store `result` with the status "skipped", and nothing of `data`."""
        with self._lock:
            self._is_repeated(uid, data)  # raises if the UID belongs to another image
            self._write_result(uid, result, status="skipped", judged="node")
            self._cancel_processing(uid)
            self._delete_image(uid)

    def delete_expired_images(self) -> None:
        """Delete the images that failed more than MAX_FAILED_AGE_SECONDS ago."""
        if time.monotonic() < self._next_expiry_time:
            return
        self._next_expiry_time = time.monotonic() + _EXPIRY_INTERVAL_SECONDS
        for uid, file in list_files(self.directory / FAILED).items():
            if time.time() - file.st_mtime > MAX_FAILED_AGE_SECONDS:
                self._get_image_path(FAILED, uid).unlink(missing_ok=True)

    def list_waiting_uids(self) -> list[str]:
        """Return the UIDs of the waiting images, oldest first."""
        return list(list_files(self.directory / WAITING))

    def read_waiting_image(self, uid: str) -> bytes | None:
        """Return the image, or None if it is gone or got its result just before a crash."""
        with self._lock, contextlib.suppress(FileNotFoundError):
            image = self._get_image_path(WAITING, uid).read_bytes()
            result = self._read_successful_result(uid)
            if not result or result.get("pixels_sha256") != hash_encoded_pixels(image):
                self._active_uid = uid
                return image
            self._delete_image(uid)
        return None

    @contextlib.contextmanager
    def track_attempt(self, uid: str) -> Iterator[int]:
        """Record an attempt, and yield the number of consecutive crashes on this image."""
        with (self.directory / "attempts").open("a+") as file:
            file.seek(0)
            crash_count = file.read().split().count(uid)
            file.write(f"{uid}\n")
            file.flush()
            try:
                yield crash_count
            finally:
                file.truncate(0)

    def store_result(
        self, uid: str, image: bytes, result: Result, display_hash: str | None
    ) -> None:
        """Write the result, then delete the image, or move it to `failed` if it has an error.

        Does nothing if the image was replaced after `read_waiting_image`.
        """
        pixel_hash = hash_encoded_pixels(image)
        with self._lock:
            if uid != self._active_uid:
                return
            self._write_result(uid, result, pixels_sha256=pixel_hash, display_sha256=display_hash)
            if result.error is None:
                self._delete_image(uid)
            else:
                path = self._get_image_path(WAITING, uid)
                os.utime(path)  # its age counts from the failure
                move_durably(path, self._get_image_path(FAILED, uid))

    def _write_result(self, uid: str, result: Result, **fields: str | None) -> None:
        answered = datetime.now(UTC).isoformat(timespec="seconds")
        record = {**vars(result), "answered": answered, **fields}
        write_durably(_get_result_path(self.directory, uid), msgspec.json.encode(record), b"\n")

    def _cancel_processing(self, uid: str) -> None:
        if uid == self._active_uid:
            self._active_uid = None

    def _get_image_path(self, subdirectory: str, uid: str) -> Path:
        return self.directory / subdirectory / f"{uid}.dcm"

    def _delete_image(self, uid: str) -> None:
        for subdirectory in FAILED, WAITING:
            self._get_image_path(subdirectory, uid).unlink(missing_ok=True)

    def _is_repeated(self, uid: str, image: bytes) -> bool:
        """Return whether `image` has the display hash of the waiting or predicted image `uid`.

        False if there is none, or if only the header differs, so that `image` must replace it.
        Raises DuplicateUidError if both the encoded and the displayed pixels differ.
        """
        try:
            waiting_image = self._get_image_path(WAITING, uid).read_bytes()
        except FileNotFoundError:
            if not (result := self._read_successful_result(uid)):
                return False
            pixel_hash, display_hash = result.get("pixels_sha256"), result.get("display_sha256")
        else:
            if image == waiting_image:
                return True
            pixel_hash = hash_encoded_pixels(waiting_image)
            if not (display_hash := hash_displayed_pixels(waiting_image)):
                return False  # it would fail, and a failed image may be replaced
        if display_hash and display_hash == hash_displayed_pixels(image):
            return True
        if pixel_hash != hash_encoded_pixels(image):
            raise DuplicateUidError("another image has the same SOP Instance UID")
        return False

    def _read_successful_result(self, uid: str) -> dict[str, Any] | None:
        with contextlib.suppress(InputError):  # a corrupt result counts as none
            if (result := read_result(self.directory, uid)) and result.get("status") == "ok":
                return result
        return None

    def _reserve_capacity(self, uid: str, size_bytes: int) -> None:
        """Evict failed images until `size_bytes` fit: first that of `uid`, then the oldest."""
        disk_free_bytes = shutil.disk_usage(self.directory).free - _MIN_FREE_BYTES
        if size_bytes > min(self._free_bytes, disk_free_bytes):
            # Images may have been deleted since the last scan.
            waiting = list_files(self.directory / WAITING)
            failed = list_files(self.directory / FAILED)
            failed_bytes = sum(file.st_size for file in failed.values())
            waiting_bytes = sum(file.st_size for file in waiting.values())
            self._free_bytes = self._max_bytes - waiting_bytes - failed_bytes
            if size_bytes > self._free_bytes + failed_bytes:
                raise SpoolFullError(f"the spool is full ({len(waiting)} waiting)")
            if size_bytes > disk_free_bytes + failed_bytes:
                raise SpoolFullError("the spool's disk is full")
            for failed_uid in sorted(failed, key=lambda other: other != uid):
                if size_bytes <= min(self._free_bytes, disk_free_bytes):
                    break
                self._get_image_path(FAILED, failed_uid).unlink(missing_ok=True)
                self._free_bytes += failed[failed_uid].st_size
                disk_free_bytes += failed[failed_uid].st_size
        self._free_bytes -= size_bytes


def _get_result_path(spool_directory: Path, uid: str) -> Path:
    return spool_directory / RESULTS / f"{uid}.json"
