"""Runs the `bcsdk` command to completion or in the background."""

import contextlib
import re
import subprocess
import sys
import tempfile

from bcsdk.cli.main import main
from support.server import wait_until

BCSDK_COMMAND = [sys.executable, "-m", "bcsdk"]


def run_cli(*argv, in_process=False, **subprocess_options):
    """Run a command and return a CompletedProcess with its output as text.

    `in_process` avoids a new interpreter and its imports, and takes no `subprocess_options`.
    """
    argv = [*map(str, argv)]
    if in_process:
        completed = _run_in_process(argv, **subprocess_options)
    else:
        command = [*BCSDK_COMMAND, *argv]
        completed = subprocess.run(command, capture_output=True, text=True, **subprocess_options)
    assert "Traceback" not in completed.stderr, completed.stderr
    return completed


def _run_in_process(argv):
    # Real files, since `infer` writes to the descriptor of stdout.
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
            exit_status = main(argv)
        stdout.seek(0)
        stderr.seek(0)
        return subprocess.CompletedProcess(argv, exit_status, stdout.read(), stderr.read())


@contextlib.contextmanager
def start_command(log_path, *argv, ready_pattern, **popen_options):
    """Yield the process once its output matches `ready_pattern`; the match is `.ready_match`."""
    with log_path.open("w") as log:
        command = [*BCSDK_COMMAND, *map(str, argv)]
        process = subprocess.Popen(command, stdout=log, stderr=log, **popen_options)

    def find_match():
        return re.search(ready_pattern, log_path.read_text())

    try:
        wait_until(lambda: find_match() or process.poll() is not None, 300)
        process.ready_match = find_match()
        assert process.ready_match, log_path.read_text()
        yield process
    finally:
        process.terminate()
        process.wait()
    assert "Traceback" not in log_path.read_text()
