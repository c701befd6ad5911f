import functools
from pathlib import Path
from typing import NamedTuple

import pytest

from bcsdk.codegen.compiler import CompileOptions, compile_bundle
from support import stage_bundles
from support.tables import create_wdbc_cells, to_csv


class Project(NamedTuple):
    bundle_path: Path | str
    cases_path: Path
    directory: Path


def write_wdbc_files(directory):
    cells = create_wdbc_cells(569)
    cells[1][1:3] = "1000", "-5"
    cells[2][4] = ""
    (directory / "cases.csv").write_text(to_csv(cells))
    return "wdbc", directory / "cases.csv"


WRITERS = {
    "wdbc": write_wdbc_files,
    "histology": stage_bundles.write_histology_files,
    "mammography": stage_bundles.write_mammography_files,
    "opencv": stage_bundles.write_opencv_files,
}


@pytest.fixture(scope="session")
def get_project(tmp_path_factory):
    """Return a function that writes one of `WRITERS` and compiles it, once for each profile."""

    @functools.cache
    def write_files(name):
        return WRITERS[name](tmp_path_factory.mktemp(name))

    @functools.cache
    def compile_project(name, profile="exact"):
        bundle_path, cases_path = write_files(name)
        directory = cases_path.with_name(f"{profile} project")
        compile_bundle(bundle_path, directory, CompileOptions(profile))
        return Project(bundle_path, cases_path, directory)

    return compile_project
