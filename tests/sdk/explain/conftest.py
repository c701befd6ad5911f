import json

import pytest

from bcsdk.cli.main import main


@pytest.fixture
def run_explain(tmp_path, monkeypatch, capfd):
    """Run `bcsdk explain` in an empty directory, with the output directory "out".

    The function returns each case's explanation.json, with the case's directory added under
    "path", and keeps the error output in its `stderr` attribute.
    """
    monkeypatch.chdir(tmp_path)

    def run(*argv, expected_status=0):
        capfd.readouterr()
        assert main(["explain", *map(str, argv), "-o", "out", "--threads", "1"]) == expected_status
        stdout, run.stderr = capfd.readouterr()
        paths = [tmp_path / "out" / json.loads(line)["folder"] for line in stdout.splitlines()]
        return [json.loads((p / "explanation.json").read_text()) | {"path": p} for p in paths]

    return run
