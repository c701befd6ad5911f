"""The cache of compiled graphs."""

import os
from pathlib import Path

import pytest

import bcsdk
from bcsdk.bundle.archive import Bundle
from bcsdk.engines import compiled_cache
from support.bundles import (
    assert_large_bundle_predictions,
    forbid_calls,
    list_cache_entries,
    write_large_bundle,
)
from support.cli import run_cli

ENGINES = ["native", "onnxruntime", "openvino"]


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return write_large_bundle(tmp_path / "large.bcsdk")


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("threads", [1, 3])
def test_second_load_neither_compiles_nor_reads_weights(path, monkeypatch, engine, threads):
    assert_large_bundle_predictions(bcsdk.load(path, engine=engine, threads=threads))
    assert len(list_cache_entries()) == 1
    forbid_calls(
        monkeypatch,
        f"bcsdk.engines.{engine}.compile_graph",
        f"bcsdk.engines.{engine}.open_session",
        "bcsdk.bundle.archive.Bundle.read_file",
    )
    opened = set()
    open_entry = Bundle._open_entry
    monkeypatch.setattr(Bundle, "_open_entry", lambda *a: opened.add(a[1]) or open_entry(*a))
    assert_large_bundle_predictions(bcsdk.load(path, engine=engine, threads=threads))
    assert opened == {"manifest.json", "case.png"}


@pytest.mark.parametrize("corruption", ["empty", "truncated", "bit flip", "other graph"])
def test_corrupt_entry_is_recompiled(path, tmp_path, corruption):
    assert_large_bundle_predictions(bcsdk.load(write_large_bundle(tmp_path / "other.bcsdk", 1)), 1)
    (other_entry,) = list_cache_entries()
    assert_large_bundle_predictions(bcsdk.load(path))
    (entry,) = set(list_cache_entries()) - {other_entry}
    valid = entry.read_bytes()
    corrupt = {
        "empty": b"",
        "truncated": valid[:-99],
        "bit flip": valid[:600_000] + bytes([valid[600_000] ^ 64]) + valid[600_001:],
        "other graph": other_entry.read_bytes(),
    }[corruption]
    entry.unlink()
    entry.write_bytes(corrupt)
    assert_large_bundle_predictions(bcsdk.load(path))
    assert entry.read_bytes() != corrupt


@pytest.mark.parametrize("engine", ENGINES)
def test_entry_rejected_by_engine_falls_back_to_bundle(path, monkeypatch, engine):
    def write_invalid_entry(path, *_):
        Path(path).write_bytes(b"junk" * 99)

    monkeypatch.setattr(f"bcsdk.engines.{engine}.compile_graph", write_invalid_entry)
    for _ in range(2):
        assert_large_bundle_predictions(bcsdk.load(path, engine=engine))


def test_unwritable_cache_is_not_an_error(path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", os.devnull)
    assert_large_bundle_predictions(bcsdk.load(path, threads=3))
    completed = run_cli("tune", path, "--engine=onnxruntime", "--threads=1")
    assert completed.returncode == 0
    assert "nothing was saved" in completed.stderr


def test_missing_home_creates_no_cache_in_working_directory(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    for name in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", lambda uid: {}[uid])
    assert_large_bundle_predictions(bcsdk.load(path))
    assert os.listdir() == [path.name]


def test_least_recently_used_entry_is_evicted(path, tmp_path, monkeypatch):
    monkeypatch.setattr(compiled_cache, "MAX_CACHE_BYTES", 3_000_000)
    bcsdk.load(path).warm_up()
    (first_entry,) = list_cache_entries()
    for seed in (1, 2):
        bcsdk.load(write_large_bundle(tmp_path / "other.bcsdk", seed)).warm_up()
        for entry in list_cache_entries():
            os.utime(entry, (0, entry.stat().st_mtime - 60))
        bcsdk.load(path)
    assert len(list_cache_entries()) == 2
    assert first_entry in list_cache_entries()


def test_corrupt_weights_are_rejected_although_cached(path):
    bcsdk.load(path).warm_up()
    original = path.stat()
    data = bytearray(path.read_bytes())
    data[600_000] ^= 1
    while path.stat().st_ctime_ns == original.st_ctime_ns:  # the file system's clock is coarse
        path.write_bytes(data)
    os.utime(path, ns=(original.st_atime_ns, original.st_mtime_ns))
    with pytest.raises(bcsdk.BundleError, match="damaged"):
        bcsdk.load(path)
