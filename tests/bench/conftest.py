import json

import pytest

from support.cli import run_cli


@pytest.fixture
def run_bench():
    """Run `bcsdk bench`, and return its exit status with its JSON, text or error message."""

    def run(*argv):
        completed = run_cli("bench", *argv, in_process=True)
        if "--json" in argv and completed.stdout:
            return completed.returncode, json.loads(completed.stdout)
        return completed.returncode, completed.stdout or completed.stderr

    return run
