"""Keeps loaded models usable in a child process after `os.fork`.

A child has only the thread that forked. A lock that another thread held stays locked, and a thread
pool has no threads, so destroying it would wait indefinitely.
"""

import ctypes
import os
import threading
import time
import weakref

from bcsdk.errors import UsageError

FORK_TIMEOUT_SECONDS = 10.0
_POLL_SECONDS = 0.001


class ForkGuard:
    """A reentrant context for any number of threads. A fork waits until the others have left it."""

    def __init__(self) -> None:
        self._depths: dict[int, int] = {}  # by thread id
        self._fork_lock = threading.Lock()
        self._is_idle = True
        self._is_broken = False
        os.register_at_fork(
            before=self._wait_until_idle,
            after_in_parent=self._resume_parent,
            after_in_child=self._resume_child,
        )

    def __enter__(self) -> None:
        if self._is_broken:
            raise UsageError(
                "this process was forked during another thread's prediction, which did not finish "
                f"within {FORK_TIMEOUT_SECONDS:g} s; use multiprocessing's spawn or forkserver "
                "method"
            )
        thread_id = threading.get_ident()
        depth = self._depths.get(thread_id, 0)
        self._depths[thread_id] = depth + 1
        if not depth and self._fork_lock.locked():
            del self._depths[thread_id]
            with self._fork_lock:
                self._depths[thread_id] = 1

    def __exit__(self, *_: object) -> None:
        thread_id = threading.get_ident()
        if self._depths[thread_id] == 1:
            del self._depths[thread_id]
        else:
            self._depths[thread_id] -= 1

    def _wait_until_idle(self) -> None:
        self._fork_lock.acquire()
        self._is_idle = False
        deadline = time.monotonic() + FORK_TIMEOUT_SECONDS
        while self._depths.copy().keys() - {threading.get_ident()}:
            if time.monotonic() > deadline:
                return
            time.sleep(_POLL_SECONDS)
        self._is_idle = True

    def _resume_parent(self) -> None:
        self._fork_lock.release()

    def _resume_child(self) -> None:
        self._fork_lock = threading.Lock()
        self._is_broken |= not self._is_idle
        for thread_id in self._depths.keys() - {threading.get_ident()}:
            del self._depths[thread_id]


fork_guard = ForkGuard()
_thread_owners: weakref.WeakSet[object] = weakref.WeakSet()
_first_process_ids: dict[str, int] = {}  # by library


def retain_after_fork(thread_owner: object) -> None:
    """Never destroy `thread_owner` in a child process, where its native threads do not exist."""
    _thread_owners.add(thread_owner)


def record_library_use(library: str) -> None:
    """Record that `library` has started process-wide threads."""
    _first_process_ids.setdefault(library, os.getpid())


def is_library_inherited(library: str) -> bool:
    """Return whether `library` started its threads in a process from which this one was forked."""
    return _first_process_ids.get(library, os.getpid()) != os.getpid()


def _leak_thread_owners() -> None:
    for owner in _thread_owners:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))  # also outlasts interpreter shutdown


os.register_at_fork(after_in_child=_leak_thread_owners)
