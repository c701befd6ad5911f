import pytest

import bcsdk
from bcsdk.cli.main import main


class ExportRunner:
    """Runs `bcsdk export` in process. `stderr` is the output of the last run."""

    def __init__(self, directory, capsys):
        self.bundle_path = directory / "out.bcsdk"
        self.stderr = ""
        self._spec_path = directory / "spec.toml"
        self._capsys = capsys

    def __call__(self, *argv, spec=None):
        """Assert that the export succeeds, and return the loaded model. `spec` is TOML text."""
        assert self._run_command(argv, spec) == 0, self.stderr
        return bcsdk.load(self.bundle_path, threads=1, profile="exact")

    def get_error(self, *argv, spec=None):
        """Assert that the export fails with status 2 and writes no bundle, and return stderr."""
        self.bundle_path.unlink(missing_ok=True)
        assert self._run_command(argv, spec) == 2
        assert not self.bundle_path.exists()
        return self.stderr

    def _run_command(self, argv, spec):
        if spec is not None:
            self._spec_path.write_text(spec)
            argv += ("--spec", self._spec_path)
        status = main(["export", *map(str, argv), "-o", str(self.bundle_path)])
        self.stderr = self._capsys.readouterr().err
        return status


@pytest.fixture
def export_model(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return ExportRunner(tmp_path, capsys)
