"""Fixtures for the tests of released interfaces.

The files in `released/` were written by version 0.1.0. The tests use only the command line and the
documented API, so they must pass unedited on every later version.
"""

import json
import shutil
from pathlib import Path

import pytest

from bcsdk.cli.main import main

RELEASED_DIRECTORY = Path(__file__).with_name("released")


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """A copy of the released files, as the current directory."""
    shutil.copytree(RELEASED_DIRECTORY, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def run_command(capfd):
    """Run a command line in this process, check its exit status, and return its output."""

    def run(command_line, expected_status=0):
        capfd.readouterr()
        try:
            status = main(command_line.split())
        except SystemExit as exit_request:
            status = exit_request.code
        output = capfd.readouterr()
        assert status == expected_status, output.err
        return output

    return run


def pytest_generate_tests(metafunc):
    """Parametrize a test over the entries of the snapshot that its module names in SNAPSHOT."""
    if "snapshot_key" in metafunc.fixturenames:
        snapshot = json.loads((RELEASED_DIRECTORY / metafunc.module.SNAPSHOT).read_text())
        metafunc.parametrize(("snapshot_key", "expected"), snapshot.items(), ids=list(snapshot))
