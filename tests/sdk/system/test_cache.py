"""The per-user cache and its fingerprint."""

import os
from pathlib import Path

import pytest

import bcsdk_kernels
from bcsdk.system import cache


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def test_entry_is_returned_only_if_intact():
    assert cache.read_entry("kind", "name") is None
    assert cache.write_entry("kind", "name", b"passed")
    assert cache.read_entry("kind", "name") == b"passed"
    path = Path(cache.get_cache_path("kind", "name"))
    valid = path.read_bytes()
    path.with_name("other").write_bytes(valid)
    assert cache.read_entry("kind", "other") is None
    for corrupt in (b"", valid[:-1], valid[:-1] + b"?", valid + b"!"):
        path.write_bytes(corrupt)
        assert cache.read_entry("kind", "name") is None


def test_unwritable_cache_is_not_an_error(tmp_path):
    (tmp_path / "bcsdk").write_text("a file where the directory would be")
    assert not cache.write_entry("kind", "name", b"passed")
    assert cache.read_entry("kind", "name") is None


def test_entry_of_other_user_is_not_read(monkeypatch):
    cache.write_entry("kind", "name", b"passed")
    other_uid = os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: other_uid)
    assert cache.read_entry("kind", "name") is None


def test_fingerprint_depends_on_settings_versions_and_instruction_set(monkeypatch):
    import onnxruntime

    assert onnxruntime.__version__ in repr(cache._get_installation_info())
    original = cache.compute_fingerprint("a")
    assert original == cache.compute_fingerprint("a") != cache.compute_fingerprint("b")
    monkeypatch.setattr(bcsdk_kernels, "isa", lambda: "another")
    assert cache.compute_fingerprint("a") != original
