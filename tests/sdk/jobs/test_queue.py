"""Cases that are queued for the server, and runs that are killed: each case gets one result."""

import contextlib
import json
import random
import re
import signal
import sqlite3
import subprocess
import sys

import numpy as np
import pytest

import bcsdk
from bcsdk import wire
from bcsdk.cli.main import main
from bcsdk.fog.queue import RequestQueue
from bcsdk.fog.remote_model import PendingRequest
from bcsdk.system.files import lock_file
from support.cli import BCSDK_COMMAND
from support.server import wait_until

UNAVAILABLE = 503, {}, b""
# Runs a command, and kills it just before or after the second call of a RequestQueue method.
CRASH_SCRIPT = """
import os, sys
from bcsdk.cli.main import main
from bcsdk.fog.queue import RequestQueue

method_name, timing, *argv = sys.argv[1:]
method, calls = getattr(RequestQueue, method_name), []

def crash_on_second_call(*arguments):
    calls.append(1)
    if timing == "after" or len(calls) < 2:
        result = method(*arguments)
    return result if len(calls) < 2 else os.kill(os.getpid(), 9)

setattr(RequestQueue, method_name, crash_on_second_call)
main(argv)
"""


@pytest.fixture
def output_path(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def queue_path(output_path):
    return output_path.with_name("out.jsonl.queue")


@pytest.fixture
def cases_path(image_paths, tmp_path):
    """Ids repeat, and under auto the rows are predicted locally while the images are queued."""
    rows = [{"id": f"c{i % 5}", "image": str(path)} for i, path in enumerate(image_paths)]
    for index in range(2, len(rows), 4):
        rows[index] = {"id": rows[index]["id"], "a": index / 10, "b": 1}
    (path := tmp_path / "cases.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture
def argv(thin_bundle, cases_path, fault_proxy, output_path):
    options = [f"--cloud={fault_proxy.url}", "--placement=auto", "--retries=0", "--threads=1"]
    return ["infer", str(thin_bundle), str(cases_path), "-o", str(output_path), *options]


def read_json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def assert_one_result_per_case(output_path, full_bundle, cases_path):
    expected = [
        (r.id, r.probability)
        for r in bcsdk.load(full_bundle).predict_many(read_json_lines(cases_path))
    ]
    actual = sorted((line["id"], line["probability"]) for line in read_json_lines(output_path))
    assert actual == [(name, pytest.approx(p, abs=1e-6)) for name, p in sorted(expected)]
    assert not list(output_path.parent.glob("*.queue*"))


@contextlib.contextmanager
def start_process(*argv, **popen_options):
    with subprocess.Popen([*BCSDK_COMMAND, *map(str, argv)], text=True, **popen_options) as process:
        try:
            yield process
        finally:
            process.kill()


def test_cases_stay_in_private_queue_until_server_is_available(
    argv, fault_proxy, output_path, queue_path, full_bundle, cases_path, capsys, caplog
):
    fault_proxy.default_action = UNAVAILABLE
    assert main(argv) == main([*argv, "--resume"]) == 1
    assert "18 cases wait" in caplog.text
    assert [line["judged"] for line in read_json_lines(output_path)] == ["node"] * 6
    assert queue_path.stat().st_mode & 0o777 == 0o600
    original = output_path.read_bytes(), queue_path.read_bytes()
    for other_argv, cause in [
        (argv, "add --resume"),
        ([*argv, "--resume", "--operating-point", "screening"], "another rule"),
        (["infer", str(full_bundle), *argv[2:5], "--resume"], "finish that run with --cloud"),
    ]:
        assert main(other_argv) == 2
        assert cause in capsys.readouterr().err
        assert (output_path.read_bytes(), queue_path.read_bytes()) == original
    fault_proxy.default_action = None
    assert main([*argv, "--resume"]) == 0
    assert_one_result_per_case(output_path, full_bundle, cases_path)


def test_case_fails_with_hint_without_output_file(argv, fault_proxy, capfd):
    fault_proxy.default_action = UNAVAILABLE
    assert main([*argv[:3], *argv[5:]]) == 1
    assert capfd.readouterr().out.count("with -o FILE") == 18


def test_full_queue_stops_run(thin_bundle, fault_proxy, output_path, queue_path, tmp_path, caplog):
    pixels = np.random.default_rng(0).integers(0, 200, (300, 300, 3), np.uint8)
    (image_path := tmp_path / "a.ppm").write_bytes(b"P6 300 300 255\n" + pixels.tobytes())
    options = ["--cloud", fault_proxy.url, "--placement", "cloud", "--queue-mb", "1", "--resume"]
    argv = ["infer", str(thin_bundle), *[str(image_path)] * 6, "-o", str(output_path), *options]
    fault_proxy.default_action = UNAVAILABLE
    assert main(argv) == 1
    assert re.search("the queue is full.*\n.*3 cases wait", caplog.text)
    assert queue_path.stat().st_size <= 1 << 20
    fault_proxy.default_action = None
    assert main(argv) == 0
    assert [line["status"] for line in read_json_lines(output_path)] == ["ok"] * 6


def test_failing_request_blocks_no_other(queue_path):
    with contextlib.closing(RequestQueue(str(queue_path), 1)) as queue:
        for name in "ab":
            queue.put(
                PendingRequest({wire.ROWS: np.ones((1, 2))}, wire.RequestParameters(), name, "")
            )
        queue.record_failed_attempt(list(queue.peek_requests(1)))
        assert [request.case_id for request in queue.peek_requests(2).values()] == ["b", "a"]


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("CREATE TABLE mine (x)", "not a queue"),
        ("CREATE TABLE t (x); PRAGMA application_id = 1650684785", "queue of version 0"),
    ],
)
def test_unrelated_database_is_not_modified(argv, queue_path, script, cause, capsys):
    with contextlib.closing(sqlite3.connect(queue_path)) as database:
        database.executescript(script)
    original = queue_path.read_bytes()
    assert main([*argv, "--resume"]) == 2
    assert cause in capsys.readouterr().err
    assert queue_path.read_bytes() == original


def test_two_runs_cannot_share_output(argv, output_path, capsys):
    with lock_file(str(output_path), ""):
        assert main([*argv, "--resume"]) == 2
    assert "another run" in capsys.readouterr().err


def test_idle_stream_sends_queued_cases(
    argv, fault_proxy, output_path, queue_path, full_bundle, cases_path
):
    fault_proxy.default_action = UNAVAILABLE
    argv[2] = "-"
    with subprocess.Popen([*BCSDK_COMMAND, *argv], stdin=subprocess.PIPE) as node:
        node.stdin.write(cases_path.read_bytes())
        node.stdin.flush()
        wait_until(queue_path.exists)
        fault_proxy.default_action = None
        wait_until(lambda: output_path.read_text().count("\n") == 24)
    assert node.returncode == 0
    assert_one_result_per_case(output_path, full_bundle, cases_path)


def test_signal_does_not_wait_for_unresponsive_server(argv, fault_proxy):
    fault_proxy.script, fault_proxy.default_action = [None, None], "hang"
    with start_process(*argv, "--timeout", "3600") as node:
        wait_until(lambda: len(fault_proxy.posts) > 2)
        node.terminate()
        assert node.wait(600) == 128 + signal.SIGTERM


@pytest.mark.parametrize("truncated_bytes", [0, 700])
def test_crash_at_each_queue_step_loses_no_case(
    argv, fault_proxy, output_path, full_bundle, cases_path, truncated_bytes
):
    steps = [
        ("put", "after"),
        ("put", "before"),
        None,
        ("mark_output_offsets", "after"),
        ("remove_delivered", "before"),
    ]
    for step in steps:
        fault_proxy.default_action = None if step and step[0] != "put" else UNAVAILABLE
        if step is None:
            assert main([*argv, "--resume"]) == 1
            continue
        completed = subprocess.run([sys.executable, "-c", CRASH_SCRIPT, *step, *argv, "--resume"])
        assert completed.returncode == -signal.SIGKILL
    # Simulate a crash during a write.
    output_path.write_bytes(output_path.read_bytes()[: -truncated_bytes or None])
    assert main([*argv, "--resume"]) == 0
    assert_one_result_per_case(output_path, full_bundle, cases_path)


def test_killing_node_or_server_loses_no_case(
    argv, fault_proxy, output_path, full_bundle, cases_path
):
    cases_path.write_text(cases_path.read_text() * 12)
    generator = random.Random(0)
    serve_argv = "serve", full_bundle, "--port", "0", "--no-audit", "--threads", "1"

    def start_node_and_wait(stack):
        node = stack.enter_context(start_process(*argv, "--resume", stderr=subprocess.DEVNULL))
        target_count = len(fault_proxy.posts) + generator.randrange(5, 30)
        wait_until(lambda: len(fault_proxy.posts) >= target_count or node.poll() is not None)
        return node

    with contextlib.ExitStack() as stack:
        for is_last in (False, True):
            server = stack.enter_context(start_process(*serve_argv, stderr=subprocess.PIPE))
            fault_proxy.target_url = next(
                line for line in server.stderr if "listening" in line
            ).split()[-1]
            for _ in range(2):
                node = start_node_and_wait(stack)
                node.kill()
                node.wait()
            if not is_last:
                node = start_node_and_wait(stack)
                fault_proxy.default_action = "drop"  # another program may get its port
                server.kill()
                assert node.wait() == 1
                fault_proxy.default_action = None
        assert main([*argv, "--resume"]) == 0
    assert_one_result_per_case(output_path, full_bundle, cases_path)
