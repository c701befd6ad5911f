"""Keeps a model within a memory budget, by measuring its resident memory as it loads."""

import contextlib
import ctypes
import math
import mmap
import sys
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple

from bcsdk.errors import ErrorCode, InputError, UsageError
from bcsdk.system.fork import fork_guard

MB = 10**6
# Python with bcsdk imported. The host program's memory above this is not charged to the model.
_INTERPRETER_BYTES = 60 * MB
_DECODER_BYTES = 10 * MB  # the image libraries, which load with the first image
_DICOM_LIBRARY_BYTES = 24 * MB  # pydicom, which loads with the first DICOM file
_BATCH_BYTES = 16 * MB  # a batch of rows and its results, or a preprocessed image
_IMAGE_RESULT_BYTES = 6 * MB  # one image's network input and result
_MIN_IMAGE_BYTES = 8 * MB
_MAX_UNTRIMMED_BYTES = 16 * MB
_LARGE_IMAGE_BYTES = 250 * MB  # a full-field mammogram
_DECODING_SAFETY_FACTOR = 1.1  # for heap fragmentation and small temporaries

_thread_state = threading.local()


class MemoryBudgetError(UsageError):
    """A model does not fit in its memory budget."""


class MemoryUsage(NamedTuple):
    """The resident memory of a process, and the part of it that no file backs."""

    resident_bytes: int
    anonymous_bytes: int


def get_memory_usage() -> MemoryUsage | None:
    """Return this process's current memory usage, or None if /proc is unavailable."""
    try:
        with open("/proc/self/statm") as file:
            _, resident_pages, file_pages, *_ = map(int, file.read().split())
    except OSError:
        return None
    return MemoryUsage(
        resident_pages * mmap.PAGESIZE, (resident_pages - file_pages) * mmap.PAGESIZE
    )


class MemoryBudget:
    """Limits the worker count and the concurrently decoded images to fit in `limit_mb`."""

    def __init__(self, limit_mb: int) -> None:
        self._limit_mb = limit_mb
        host_bytes = max(_require_memory_usage().resident_bytes - _INTERPRETER_BYTES, 0)
        self._max_resident_bytes = limit_mb * MB + host_bytes
        self._bytes_per_worker = _BATCH_BYTES
        self._condition = threading.Condition()
        self._image_capacity_bytes = 0
        self._image_free_bytes = 0
        self._has_dicom_library = "pydicom" in sys.modules
        self._omitted_worker_bytes = 0  # for the workers that a larger budget would add
        self.worker_count = 1
        self._slots = threading.Semaphore()
        # From an image's pixel count to the bytes that its preprocessing allocates.
        self.estimate_stage_bytes: Callable[[int], int] = lambda _: 0

    def require_bytes(self, size_bytes: int, purpose: str = "", remedy: str = "") -> None:
        """Raise MemoryBudgetError if allocating `size_bytes` more would exceed the budget."""
        trim_heap()
        if (excess_bytes := size_bytes - self._get_available_bytes()) > 0:
            raise MemoryBudgetError(
                f"a memory budget of {self._limit_mb} MB is too small for this model, which needs "
                f"at least {self._limit_mb + math.ceil(excess_bytes / MB)} MB{purpose}: "
                f"raise the budget{remedy and ', or ' + remedy}"
            )

    def measure_first_run(self, run: Callable[[], None]) -> None:
        """Charge each worker the memory that `run` allocates: engines keep it, once per worker."""
        trim_heap()
        initial_bytes = _require_memory_usage().anonymous_bytes
        run()
        self._bytes_per_worker += max(_require_memory_usage().anonymous_bytes - initial_bytes, 0)

    def allocate_workers(self, worker_count: int, has_images: bool) -> None:
        """Divide the memory left after loading: one large image, then up to `worker_count`."""
        case_bytes = get_min_case_bytes(has_images)
        self.require_bytes(case_bytes)
        spare_bytes = max(self._get_available_bytes() - case_bytes, 0) + _MIN_IMAGE_BYTES
        worker_bytes = max(spare_bytes - (_LARGE_IMAGE_BYTES if has_images else 0), 0) // 2
        self.worker_count = min(worker_count, 1 + worker_bytes // self._bytes_per_worker)
        self._omitted_worker_bytes = (worker_count - self.worker_count) * self._bytes_per_worker
        self._image_capacity_bytes = spare_bytes - (self.worker_count - 1) * self._bytes_per_worker
        self._image_free_bytes = self._image_capacity_bytes
        self._slots = threading.Semaphore(self.worker_count)

    @contextlib.contextmanager
    def acquire_slot(self) -> Iterator[None]:
        """Block until a worker slot is free. Inside, `reserve_image_memory` uses this budget."""
        with fork_guard, self._slots:
            _thread_state.budget = self
            _thread_state.reserved_bytes = 0
            try:
                yield
            finally:
                self._replace_reservation(0)
                _thread_state.budget = None

    def _get_available_bytes(self) -> int:
        return self._max_resident_bytes - _require_memory_usage().resident_bytes

    def _reserve_image(self, size_bytes: int, description: str) -> None:
        if not self._replace_reservation(size_bytes):
            excess_bytes = size_bytes - self._image_capacity_bytes
            worker_bytes = min(self._omitted_worker_bytes, max(size_bytes - _LARGE_IMAGE_BYTES, 0))
            raise InputError(
                f"{description} does not fit in a memory budget of {self._limit_mb} MB; it needs "
                f"about {self._limit_mb + math.ceil((excess_bytes + worker_bytes) / MB)} MB",
                ErrorCode.LIMIT_EXCEEDED,
            )

    def _reserve_dicom_library(self) -> None:
        if self._has_dicom_library:
            return
        file_bytes = _thread_state.reserved_bytes
        self._reserve_image(file_bytes + _DICOM_LIBRARY_BYTES, "the DICOM decoder")
        with self._condition:
            if not self._has_dicom_library:  # these bytes are never released
                self._has_dicom_library = True
                self._image_capacity_bytes -= _DICOM_LIBRARY_BYTES
                _thread_state.reserved_bytes = file_bytes
                self._condition.notify_all()

    def _replace_reservation(self, size_bytes: int) -> bool:
        """Release this thread's reservation, then block until `size_bytes` are free.

        Releasing first prevents deadlock. Return False if `size_bytes` exceeds the capacity.
        """
        if _thread_state.reserved_bytes > _MAX_UNTRIMMED_BYTES:
            trim_heap()
        with self._condition:
            self._image_free_bytes += _thread_state.reserved_bytes
            _thread_state.reserved_bytes = 0
            self._condition.notify_all()
            self._condition.wait_for(
                lambda: not self._image_free_bytes < size_bytes <= self._image_capacity_bytes
            )
            if size_bytes > self._image_capacity_bytes:
                return False
            self._image_free_bytes -= size_bytes
            _thread_state.reserved_bytes = size_bytes
            return True


def get_min_case_bytes(has_images: bool) -> int:
    """Return the minimum memory that inference needs in addition to the loaded model."""
    return _IMAGE_RESULT_BYTES + _DECODER_BYTES + _MIN_IMAGE_BYTES if has_images else _BATCH_BYTES


def has_memory_budget() -> bool:
    """Return whether this thread is inside a budget's `acquire_slot`."""
    return getattr(_thread_state, "budget", None) is not None


def reserve_image_memory(
    size_bytes: int, description: str, *, pixel_count: int = 0, validated_bytes: int = 0
) -> None:
    """Under a budget, block until an image's memory is free. Raise InputError if it never can be.

    Decoding needs `size_bytes`. The stages then process `pixel_count` pixels, while
    `validated_bytes` stay allocated.
    """
    if budget := getattr(_thread_state, "budget", None):
        preprocessing_bytes = validated_bytes + budget.estimate_stage_bytes(pixel_count)
        decoding_bytes = int(size_bytes * _DECODING_SAFETY_FACTOR)
        budget._reserve_image(max(decoding_bytes, preprocessing_bytes), description)


def reserve_dicom_library_memory() -> None:
    """Under a budget, permanently set aside the memory of pydicom. Call this before its import."""
    if budget := getattr(_thread_state, "budget", None):
        budget._reserve_dicom_library()


def trim_heap() -> None:
    """Return freed memory to the system: glibc retains blocks of up to 32 MB for each thread."""
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)


def _require_memory_usage() -> MemoryUsage:
    if usage := get_memory_usage():
        return usage
    raise UsageError("max_memory_mb requires Linux's /proc; omit the memory budget")
