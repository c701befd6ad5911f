"""Atomic writes, file locks and file signatures."""

import os
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from bcsdk import UsageError
from bcsdk.system.files import atomic_write, get_file_signature, lock_file


@pytest.fixture
def path(tmp_path):
    (tmp_path / "file").write_bytes(b"old")
    return tmp_path / "file"


def test_failed_atomic_write_leaves_only_old_file(path):
    with pytest.raises(OSError, match="full"), atomic_write(path) as file:
        file.write(b"new")
        raise OSError("the disk is full")
    assert (os.listdir(path.parent), path.read_bytes()) == ([path.name], b"old")


def test_lock_with_busy_message_rejects_second_holder(path):
    with lock_file(path), pytest.raises(UsageError, match="in use"), lock_file(path, "in use"):
        pass
    with lock_file(path, "in use") as file:
        file.write(b" new")
    assert path.read_bytes() == b"old new"


def test_lock_without_busy_message_blocks_until_released(path):
    def append_under_lock():
        with lock_file(path) as file:
            file.write(b" second")

    with ThreadPoolExecutor(1) as pool:
        with lock_file(path) as file:
            future = pool.submit(append_under_lock)
            with pytest.raises(TimeoutError):
                future.result(timeout=0.1)
            file.write(b" first")
        future.result()
    assert path.read_bytes() == b"old first second"


def test_lock_creates_file_with_opener(tmp_path):
    with lock_file(tmp_path / "new", opener=lambda name, flags: os.open(name, flags, 0o600)):
        assert stat.S_IMODE((tmp_path / "new").stat().st_mode) == 0o600


def test_signature_of_open_file_survives_replacement_of_its_path(path):
    with path.open("rb") as file:
        original = get_file_signature(file.fileno())
        assert get_file_signature(path) == original
        with atomic_write(path) as replacement:
            replacement.write(b"new")
        assert get_file_signature(file.fileno()) == original != get_file_signature(path)


def test_signature_includes_ctime_on_request(path):
    assert get_file_signature(path, include_ctime=True).ctime_ns == path.stat().st_ctime_ns


def test_missing_file_has_no_signature(tmp_path):
    assert get_file_signature(tmp_path / "missing") is None
