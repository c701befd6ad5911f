"""examples/c, as `make native` and `make aarch64` build it against the installed package."""

import io
import subprocess
import zipfile
from pathlib import Path

import numpy as np
import pytest

import bcsdk
import bcsdk_kernels
from bcsdk.bundle.archive import resolve_bundle_path
from support.tables import WDBC

BUILD_DIRECTORY = Path(__file__).parents[2] / "build"
EMULATORS = {"native": [], "aarch64": ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]}
MEMBERS = ("boosting", "forest")


@pytest.mark.parametrize("target", EMULATORS)
def test_c_example_matches_python(tmp_path, target):
    if not (program := BUILD_DIRECTORY / target / "example/score").exists():
        pytest.skip(f"`make {target}` has not run")
    with zipfile.ZipFile(resolve_bundle_path("wdbc")) as bundle:
        forest_paths = [bundle.extract(f"members/{name}.forest", tmp_path) for name in MEMBERS]
    values = bcsdk.load("wdbc").executor.exact_runner.graph.run(WDBC.data)
    rows = "".join(",".join(map(repr, row)) + "\n" for row in values["features"].tolist())

    def run_example(stdin, *paths):
        command = [*EMULATORS[target], program, *paths]
        return subprocess.run(command, input=stdin, capture_output=True, text=True)

    actual = np.loadtxt(io.StringIO(run_example(rows, *forest_paths).stdout), delimiter=",")
    expected = bcsdk_kernels.fuse(np.stack([values[name] for name in MEMBERS], axis=1))
    np.testing.assert_allclose(actual, expected, atol=1e-8)
    assert run_example("1,2\n", *forest_paths).returncode == 2
    assert run_example(rows, __file__).returncode == 2
    assert not run_example("7," + rows, *forest_paths).stdout  # an id would shift the columns
