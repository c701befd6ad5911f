"""The memory budget."""

import re
import subprocess
import sys

import cv2
import psutil
import pytest

import bcsdk
from bcsdk.system.memory import MB, get_memory_usage
from support.bundles import LARGE_BUNDLE_IMAGES, write_large_bundle
from support.cli import run_cli
from support.images import encode_dicom


@pytest.fixture
def bundle_path(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return write_large_bundle(tmp_path / "large.bcsdk")


def test_memory_usage_matches_psutil():
    usage = get_memory_usage()
    assert usage.resident_bytes == pytest.approx(psutil.Process().memory_info().rss, abs=10 * MB)
    assert 0 < usage.anonymous_bytes <= usage.resident_bytes


def test_budget_smaller_than_model_is_rejected(bundle_path):
    completed = run_cli("infer", bundle_path, "-", "--max-memory-mb=30", input="")
    assert completed.returncode == 2
    assert "30 MB is too small" in completed.stderr


@pytest.mark.parametrize("max_memory_mb", [0, 1.5, "1"])
def test_budget_must_be_positive_integer(bundle_path, max_memory_mb):
    with pytest.raises(bcsdk.UsageError, match="max_memory_mb"):
        bcsdk.load(bundle_path, max_memory_mb=max_memory_mb)


def test_budget_holds_for_concurrent_callers(bundle_path, tmp_path):
    for name, side in {"large.png": 2800, "too large.png": 7000}.items():
        pixels = cv2.resize(LARGE_BUNDLE_IMAGES[0], (side, side), interpolation=cv2.INTER_NEAREST)
        cv2.imwrite(str(tmp_path / name), pixels.astype("u2") * 257)
    script = """
import re, sys, bcsdk
from concurrent.futures import ThreadPoolExecutor
model = bcsdk.load("large.bcsdk", threads=4, max_memory_mb=480)
with ThreadPoolExecutor(12) as pool:
    print(len({result.probability for result in pool.map(model.predict, ["large.png"] * 12)}))
for result in model.predict_many(["too large.png", "large.png"] * 2):
    print(result.error or result.status)
print(int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024 // 10**6)
"""
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    distinct_count, error, status, *_, peak_mb = output.splitlines()
    assert (distinct_count, status) == ("1", "ok")
    assert int(peak_mb) <= 480
    assert "7000x7000 does not fit in a memory budget of 480 MB" in error


@pytest.mark.parametrize("name", ["8-bit.png", "16-bit.tif", "8-bit.jpg", "8-bit.bmp", "8-bit.dcm"])
def test_required_budget_is_at_most_a_quarter_above_peak(bundle_path, tmp_path, name):
    pixels = cv2.resize(LARGE_BUNDLE_IMAGES[0], (5000, 4000), interpolation=cv2.INTER_NEAREST)
    if name.endswith(".dcm"):
        (tmp_path / name).write_bytes(encode_dicom(pixels))
    else:
        cv2.imwrite(tmp_path / name, pixels.astype("u2") * 257 if "16" in name else pixels)
    bcsdk.load(bundle_path, threads=1).warm_up()  # fills the compiled cache
    script = """
import re, sys, bcsdk
model = bcsdk.load("large.bcsdk", threads=1, max_memory_mb=int(sys.argv[2]))
print(next(model.predict_many([sys.argv[1]])).error)
print(int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024 // 10**6)
"""
    budget_mb = 80
    while True:
        argv = [sys.executable, "-c", script, name, str(budget_mb)]
        completed = subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True)
        output = completed.stdout + completed.stderr
        if not (match := re.search(r"needs (?:about|at least) (\d+) MB", output)):
            break
        budget_mb = int(match[1]) + 2
    error, peak_mb = completed.stdout.splitlines()
    assert error == "None"
    assert int(peak_mb) <= budget_mb <= 1.25 * int(peak_mb)
