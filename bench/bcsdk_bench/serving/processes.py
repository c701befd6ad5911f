"""Server subprocesses on the loopback interface."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import urllib3

from bcsdk.errors import Error
from bcsdk_bench.scenarios.target import BenchmarkTarget

HOST = "127.0.0.1"
_START_TIMEOUT_SECONDS = 600
_STOP_TIMEOUT_SECONDS = 10


def find_free_port() -> int:
    """Return a loopback port that is currently unused."""
    with socket.create_server((HOST, 0)) as listener:
        return int(listener.getsockname()[1])


def fetch_path(port: int, path: str) -> bytes | None:
    """Return the body of a GET response, or None if the request fails or the status is not 200."""
    with contextlib.suppress(urllib3.exceptions.HTTPError):
        url = f"http://{HOST}:{port}{path}"
        response = urllib3.request(
            "GET", url, headers={"connection": "close"}, retries=False, timeout=30
        )
        return response.data if response.status == 200 else None
    return None


def start_bcsdk_server(
    target: BenchmarkTarget, port: int
) -> contextlib.AbstractContextManager[None]:
    """Run `bcsdk serve` with the target's load options, and with the audit log enabled."""
    flags = f"--port={port}", f"--audit={target.scratch_directory / 'audit.jsonl'}"
    argv = target.build_argv("serve", target.model.options.threads, *flags)
    return start_server([sys.executable, "-P", *argv], port, "/v2/health/ready")


@contextlib.contextmanager
def start_server(
    command: Sequence[str], port: int, ready_path: str, working_directory: Path | None = None
) -> Iterator[None]:
    """Run `command`, and wait until `ready_path` returns 200. Stop its process group on exit."""
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            cwd=working_directory,
            process_group=0,  # so that its workers can be killed with it
        )
        try:
            deadline = time.monotonic() + _START_TIMEOUT_SECONDS
            while fetch_path(port, ready_path) is None:
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    cause = log.read().decode(errors="replace").strip().rpartition("\n")[2]
                    raise Error(f"`{' '.join(command)}` did not start: {cause}")
                time.sleep(0.1)
            yield
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_STOP_TIMEOUT_SECONDS)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
