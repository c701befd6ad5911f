"""The generated library as a developer uses it: its C API, packages, weights and example."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

import bcsdk
from bcsdk.codegen.compiler import CompileOptions, compile_bundle
from support.compiled import build_project, run_checked, run_predict
from support.tables import WDBC, create_wdbc_cells, to_csv
from support.tissue import make_tissue_image

PROGRAM = Path(__file__).with_name("two_models.c")
APPLICATION = f"""
cmake_minimum_required(VERSION 3.21)
project(application LANGUAGES C CXX)
add_subdirectory(slide)
find_package(wdbc_model REQUIRED)
add_executable(application "{PROGRAM}")
target_link_libraries(application PRIVATE slide_model::slide_model wdbc_model::wdbc_model)
"""


@pytest.fixture(scope="module")
def wdbc_build(get_project, tmp_path_factory):
    return build_project(get_project("wdbc").directory, tmp_path_factory.mktemp("wdbc") / "build")


@pytest.mark.parametrize("shared", ["OFF", "ON"])
def test_two_models_share_a_program_and_allocate_nothing(get_project, tmp_path, shared):
    compile_bundle("wdbc", tmp_path / "wdbc", CompileOptions(embed_weights=True))
    build_project(
        tmp_path / "wdbc", tmp_path / "wdbc-build", "native", f"-DBUILD_SHARED_LIBS={shared}"
    )
    prefix = tmp_path / "prefix"
    run_checked("cmake", "--install", tmp_path / "wdbc-build", "--prefix", prefix)
    shutil.rmtree(tmp_path / "wdbc")
    bundle_path = get_project("histology").bundle_path
    slide_directory = tmp_path / "application/slide"
    compile_bundle(bundle_path, slide_directory, CompileOptions("balanced", name="slide"))
    (tmp_path / "application/CMakeLists.txt").write_text(APPLICATION)
    build = build_project(
        tmp_path / "application", tmp_path / "build", "native", f"-DCMAKE_PREFIX_PATH={prefix}"
    )

    image = make_tissue_image(0.7, 1)
    command = build / "application", slide_directory / "slide_model.weights"
    completed = subprocess.run(
        command, input=image.tobytes() + WDBC.data[40].tobytes(), capture_output=True
    )
    assert completed.returncode == 0, completed.stderr
    image_probability, row_probability, *info = completed.stdout.decode().split()
    slide = bcsdk.load(bundle_path, threads=1, profile="exact")
    wdbc = bcsdk.load("wdbc")
    assert float(image_probability) == pytest.approx(slide.predict(image).probability, abs=0.01)
    assert float(row_probability) == pytest.approx(
        wdbc.predict(WDBC.data[40]).probability, abs=1e-4
    )
    assert info == [wdbc.metadata.model["digest"], "malignant", wdbc.columns[29]]

    (pc_file,) = prefix.rglob("wdbc_model.pc")
    environment = os.environ | {
        "PKG_CONFIG_PATH": pc_file.parent,
        "LD_LIBRARY_PATH": pc_file.parents[1],
    }
    flags = run_checked("pkg-config", "--cflags", "--libs", "wdbc_model", env=environment).split()
    source = (
        "#include <wdbc_model.h>\nint main() { bcsdk_context* c; return wdbc_model_create(0, &c); }"
    )
    run_checked("cc", "-xc", "-", "-o", tmp_path / "minimal", *flags, input=source)
    run_checked(tmp_path / "minimal", env=environment)
    if shared == "ON":
        symbols = run_checked(
            "nm", "-D", "--defined-only", "-j", pc_file.parents[1] / "libwdbc_model.so"
        )
        assert all(symbol.startswith("wdbc_model_") for symbol in symbols.split())


@pytest.mark.parametrize(
    ("edit_weights", "message"),
    [
        (lambda data: data[:-1], "is truncated, or is not the weights file"),
        (lambda data: bytes(32) + data[32:], "is truncated, or is not the weights file"),
        (lambda data: data[:40] + b"x" + data[41:], "the weights are corrupt"),
    ],
)
def test_wrong_weights_are_rejected(wdbc_build, tmp_path, edit_weights, message):
    path = tmp_path / "edited.weights"
    assert "No such file" in run_predict(wdbc_build, "--weights", path, "--self-test").stderr
    path.write_bytes(edit_weights((wdbc_build / "wdbc_model.weights").read_bytes()))
    completed = run_predict(wdbc_build, "--weights", path, "--self-test")
    assert completed.returncode == 2
    assert message in completed.stderr


def test_predict_reads_csv_as_spreadsheets_write_it(wdbc_build, tmp_path):
    cells = create_wdbc_cells(3)
    (tmp_path / "plain.csv").write_text(to_csv(cells))
    cells[0] = [f'"{name.upper().replace("_", " ")}"' for name in cells[0]]
    cells[1][0] = '"a ""quoted"",\nid"'
    lines = [",".join([*row[::-1], ""]) for row in cells]
    (tmp_path / "excel.csv").write_text("\r\n".join(lines) + "\r\n\r\n", encoding="utf-8-sig")
    plain, excel = (run_predict(wdbc_build, tmp_path / name) for name in ("plain.csv", "excel.csv"))
    assert excel.returncode == 0
    plain.results[0]["id"] = 'a "quoted",\nid'
    assert excel.results == plain.results


def test_predict_rejects_column_that_needs_conversion(get_project, tmp_path):
    build = build_project(get_project("histology").directory, tmp_path / "build")
    (tmp_path / "cases.csv").write_text("bmi,weight,Finding\n20,60,dense\n")
    completed = run_predict(build, tmp_path / "cases.csv")
    assert completed.returncode == 2
    assert "ignoring the column weight" in completed.stderr
    assert "replace the column Finding with density" in completed.stderr
    for column in ("roi", "X min"):
        (tmp_path / "boxes.csv").write_text(f"image,{column}\ntile.ppm,1\n")
        completed = run_predict(build, tmp_path / "boxes.csv")
        assert (completed.returncode, completed.results) == (2, [])
        assert f"replace the column {column} with x, y, width and height" in completed.stderr


def test_predict_reports_each_bad_file_and_continues(wdbc_build, tmp_path):
    header, first, second, third = create_wdbc_cells(3)
    contents = {
        "rows.csv": to_csv([header, [*first, "1"], [*second[:-1], "1.5x"], third]).encode(),
        "other.csv": b"a,b\n1,2\n",
        "empty.csv": b"",
        "short.pgm": b"P5 100 100 255\n123",
        "image.png": b"\x89PNG\0",
    }
    for name, data in contents.items():
        (tmp_path / name).write_bytes(data)
    completed = run_predict(wdbc_build, *(tmp_path / name for name in [*contents, "absent", "."]))
    assert completed.returncode == 1
    assert [result.get("error_code") for result in completed.results] == [
        *("invalid_value", "invalid_value", None, "invalid_table", "invalid_table"),
        *("corrupt_file", "unsupported_format", "file_unreadable", "file_unreadable"),
    ]
    assert run_predict(wdbc_build, "--roi", "1,2,3", tmp_path / "rows.csv").returncode == 2
