"""A bundle of format 1, a queue of schema 1 and results files still open."""

import contextlib
import json
import subprocess
import sys
from pathlib import Path

import pytest

import bcsdk

IMAGE_PATHS = [f"images/{index}.jpg" for index in range(6)]


def read_results(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def assert_same_result(actual, expected, tolerance=1e-5):
    for key in ("id", "status", "label", "review", "reasons", "model", "profile"):
        assert actual[key] == expected[key]
    assert actual["probability"] == pytest.approx(expected["probability"], abs=tolerance)


@contextlib.contextmanager
def start_server(bundle_path):
    """Run `bcsdk serve` on a free loopback port, and yield its URL."""
    argv = [sys.executable, "-m", "bcsdk", "serve", bundle_path, "--port", "0", "--no-audit"]
    with subprocess.Popen(argv, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield next(line for line in process.stderr if "listening" in line).split()[-1]
        finally:
            process.terminate()


@pytest.mark.parametrize("profile", ["exact", "fast"])
def test_bundle_keeps_its_digest_profile_and_results(profile):
    model = bcsdk.load("fast.bcsdk", threads=1, profile=profile)
    assert (model.profile, model.fallback) == (profile, None)
    for expected in read_results(f"{profile}.jsonl"):
        assert_same_result(json.loads(model.predict(expected["id"]).to_json()), expected)


def test_shipped_bundle_keeps_its_digest_and_results(run_command):
    run_command("infer wdbc rows.csv -o out.jsonl")
    for pair in zip(read_results("out.jsonl"), read_results("wdbc.jsonl"), strict=True):
        assert_same_result(*pair)


@pytest.mark.parametrize(("name", "header_count"), [("results.jsonl", 0), ("results.csv", 1)])
def test_resume_completes_released_results_file(run_command, name, header_count):
    before = Path(name).read_text()
    run_command(f"infer fast.bcsdk images --profile exact -o {name} --resume")
    after = Path(name).read_text()
    assert after.startswith(before)
    assert len(after.splitlines()) == header_count + len(IMAGE_PATHS)
    assert [path for path in IMAGE_PATHS if path not in after] == []


def test_resume_delivers_released_queue(run_command):
    with start_server("fast.bcsdk") as url:
        options = f"--profile exact --cloud {url} -o queued.jsonl --resume"
        run_command(f"infer thin.bcsdk images {options}")
    results = sorted(read_results("queued.jsonl"), key=lambda result: result["id"])
    for actual, expected in zip(results, read_results("exact.jsonl"), strict=True):
        assert_same_result(actual, expected)
        assert actual["judged"] == "cloud"
    assert not Path("queued.jsonl.queue").exists()
