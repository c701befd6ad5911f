"""Which files a directory scan reads, and which it names as skipped."""

import gzip
import json
import os
from pathlib import Path

import pytest

import bcsdk
from bcsdk.cli.main import main
from bcsdk.inputs.files import read_paths
from support.bundles import create_png, write_image_bundle
from support.tables import create_wdbc_cells, to_csv

HEADER, ROW = create_wdbc_cells(1)
TABLE = to_csv([HEADER, ROW]).encode()
JSON_LINE = json.dumps(dict(zip(HEADER, ROW, strict=True))).encode() + b"\n"


@pytest.fixture(autouse=True)
def enter_directory(tmp_path, monkeypatch):
    (tmp_path / "in").mkdir()
    monkeypatch.chdir(tmp_path)


def scan_files(bundle, files):
    for name, data in files.items():
        Path("in", name).write_bytes(data)
    model = bcsdk.load(bundle, threads=1)
    return [r for batch in model.predict_batches(read_paths(["in"], model.parser)) for r in batch]


def test_table_model_reads_tables_of_any_name(caplog):
    tables = {
        "a.csv": TABLE,
        "b.jsonl": JSON_LINE,
        "c.csv.gz": gzip.compress(TABLE),
        "d.jsonl.gz": gzip.compress(JSON_LINE),
        "e export": TABLE,
        "f.dat": TABLE,
    }
    results_line = bcsdk.load("wdbc").predict([*map(float, ROW[1:])]).to_json().encode()
    others = {".g.csv": TABLE, "h.png": create_png(0), "i.md": b"notes", "j.jsonl": results_line}
    os.mkfifo("in/k.csv")
    results = scan_files("wdbc", tables | others)
    assert [(r.source, r.status) for r in results] == [(f"in/{name}", "ok") for name in tables]
    assert "skipped 5 files: '.g.csv', 'h.png', 'i.md', 'j.jsonl', 'k.csv'" in caplog.text


def test_image_model_reads_images_of_any_name_once(tmp_path, caplog):
    images = dict.fromkeys(["Pt 1. left CC", "a.png", "b.bak"], create_png(0))
    Path("outside.png").write_bytes(create_png(1))
    files = {"labels.csv": b"path\na.png\n", "more.csv": b"path\n../outside.png\n", "n.txt": b"x"}
    os.mkfifo("in/pipe.png")
    results = scan_files(write_image_bundle(tmp_path / "model.bcsdk"), images | files)
    expected = [(f"in/{name}", "ok") for name in [*images, "more.csv"]]
    assert [(r.source, r.status) for r in results] == expected
    assert "skipped 3 files: 'labels.csv', 'n.txt', 'pipe.png'" in caplog.text


@pytest.mark.parametrize(
    ("name", "data", "code"),
    [
        ("a.jsonl", b"", "invalid_table"),
        ("a.jsonl", b"\n\n", "invalid_table"),
        ("a.jsonl.gz", gzip.compress(JSON_LINE, mtime=0)[:30], "corrupt_file"),
    ],
    ids=["empty", "blank", "truncated"],
)
def test_json_lines_file_without_cases_is_an_error(name, data, code):
    (result,) = scan_files("wdbc", {name: data})
    assert (result.source, result.error_code) == (f"in/{name}", code)


def test_json_lines_file_may_name_its_own_directory():
    assert len(scan_files("wdbc", {"a.csv": TABLE, "b.jsonl": b"in\n"})) == 2


def test_output_cannot_replace_scanned_json_lines_file():
    Path("in/a.jsonl").write_bytes(JSON_LINE)
    assert main(["infer", "wdbc", "in", "-o", "in/a.jsonl"]) == 2
    assert Path("in/a.jsonl").read_bytes() == JSON_LINE
