"""`bcsdk infer`: inputs, output formats and usage errors."""

import csv
import io
import json
import os
import subprocess

import pytest

from bcsdk.bundle.manifest import ModelCard
from bcsdk.cli.main import main
from support.bundles import write_image_bundle
from support.cli import BCSDK_COMMAND, run_cli
from support.tables import create_wdbc_cells, to_csv


def parse_results(text):
    return [json.loads(line) for line in text.splitlines()]


def test_output_formats_agree():
    lines = parse_results(run_cli("infer", "wdbc", "cases.csv").stdout)
    assert run_cli("infer", "wdbc", "cases.csv", "-o", "out.csv").returncode == 0
    table = run_cli("infer", "--format", "table", "wdbc", "cases.csv").stdout.splitlines()[1:]
    with open("out.csv") as file:
        for line, row, table_line in zip(lines, csv.DictReader(file), table, strict=True):
            assert (row["id"], row["label"]) == (line["id"], line["label"])
            assert float(row["probability"]) == pytest.approx(line["probability"], abs=1e-6)
            assert float(row["member_svm"]) == pytest.approx(line["members"]["svm"], abs=1e-6)
            assert table_line.split()[:2] == [line["label"], f"{line['probability']:.4f}"]


def test_assumed_class_is_not_labeled_malignant():
    card = ModelCard(intended_use="tests", training_data="none", classes_assumed=True)
    write_image_bundle("x", classes=("class_0", "class_1"), malignant=("class_1",), card=card)
    assert "p(class_1)" in run_cli("infer", "x", "slides/a.png", "--format=table").stdout
    assert "not known" in run_cli("inspect", "x").stdout


def test_invalid_file_fails_only_its_case(directory):
    (directory / "slides/cut.png").write_bytes((directory / "slides/a.png").read_bytes()[:900])
    (directory / "slides/notes.txt").write_text("not an image")
    (directory / "empty").mkdir()
    completed = run_cli("infer", "color.bcsdk", "slides", "missing.png", "empty")
    assert completed.returncode == 1
    assert "3 cases failed" in completed.stderr
    assert [(r["id"], r["status"]) for r in parse_results(completed.stdout)] == [
        ("slides/a.png", "ok"),
        ("slides/cut.png", "error"),
        ("slides/inner/b.TIF", "ok"),
        ("slides/z.jpg", "ok"),
        ("missing.png", "error"),
        ("empty", "error"),
    ]
    assert all(r["id"] in r["error"] for r in parse_results(completed.stdout) if r["error"])


def test_manifest_paths_are_relative_to_manifest(directory):
    (directory / "slides/list.csv").write_text("Path;Label\na.png;B\ninner\\b.TIF;M\ngone.png;M\n")
    from_manifest = parse_results(run_cli("infer", "color.bcsdk", "slides/list.csv").stdout)
    from_directory = parse_results(run_cli("infer", "color.bcsdk", "slides").stdout)
    assert [r["probability"] for r in from_manifest[:2]] == [
        r["probability"] for r in from_directory[:2]
    ]
    assert "slides/list.csv, row 4: slides/gone.png" in from_manifest[2]["error"]


def test_file_name_with_invalid_utf8_is_predicted(directory):
    os.rename("slides/a.png", b"slides/a\xff.png")
    assert parse_results(run_cli("infer", "color.bcsdk", "slides").stdout)[0]["status"] == "ok"


def test_stream_writes_each_result_before_next_line():
    command = [*BCSDK_COMMAND, "infer", "color.bcsdk", "-"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        lines = [b"slides/a.png", b'{"id": 4, "image": "slides/z.jpg"}', b"{oops", b"slides/a.png"]
        results = []
        for line in lines:
            process.stdin.write(line + b"\n")
            process.stdin.flush()
            results.append(json.loads(process.stdout.readline()))
    assert [result["id"] for result in results] == ["slides/a.png", "4", None, "slides/a.png"]
    assert "stdin, line 3" in results[2]["error"]
    assert process.returncode == 1


def test_json_lines_keep_order_and_errors_give_line_number(directory):
    header, *rows = create_wdbc_cells(150)
    (directory / "all.csv").write_text(to_csv([header, *rows]))
    rows[100][1] = "many"
    lines = [json.dumps(dict(zip(header, row, strict=True))) for row in rows]
    lines[70:70] = ["{oops", "", "slides/a.png"]
    (directory / "all.jsonl").write_text("\n".join(lines))
    assert main(["infer", "wdbc", "all.csv", "all.jsonl", "-o", "out.jsonl"]) == 1
    actual = parse_results((directory / "out.jsonl").read_text())
    expected, actual = actual[:150], actual[150:]
    assert "all.jsonl, line 71" in actual.pop(70)["error"]
    assert "takes tables, and no images" in actual.pop(70)["error"]
    assert "all.jsonl, row 104: radius_mean" in actual.pop(100)["error"]
    del expected[100]
    assert [(r["id"], r["label"]) for r in actual] == [(r["id"], r["label"]) for r in expected]


def test_ids_are_escaped_for_spreadsheet_and_terminal(directory):
    cells = create_wdbc_cells(4)
    for row, text in zip(cells[1:], ["=1+1", '"a,""b"""', "-5", "\x1b[2J"], strict=True):
        row[0] = text
    (directory / "cases.csv").write_text(to_csv(cells))
    rows = csv.DictReader(io.StringIO(run_cli("infer", "wdbc", "cases.csv", "--format=csv").stdout))
    assert [row["id"] for row in rows][:3] == ["'=1+1", 'a,"b"', "-5"]
    assert "\x1b" not in run_cli("infer", "wdbc", "cases.csv", "--format=table").stdout


@pytest.mark.parametrize(
    ("command_line", "cause"),
    [
        ("infer nothing.bcsdk cases.csv", "cannot use nothing.bcsdk: No such file"),
        ("infer cases.csv cases.csv", "damaged or not a bundle"),
        ("infer wdbc cases.csv -o cases.csv", "would overwrite cases.csv"),
        ("infer wdbc . -o cases.csv", "would overwrite"),
        ("infer wdbc cases.csv -o no/out.csv", "no/out.csv: No such file"),
        ("infer wdbc cases.csv -o /dev/full", "No space left"),
        ("infer wdbc cases.csv -o out.xlsx", "name the output .csv or .jsonl"),
        ("infer wdbc cases.csv --resume", "--resume requires -o"),
        ("infer color.bcsdk slides --resume -o cases.csv", "cannot resume"),
        ("infer wdbc cases.csv --threads 0", "Invalid value for '--threads'"),
        ("infer wdbc cases.csv --roi 1,2,3", "must be four integers"),
        ("infer wdbc cases.csv --roi 1,2,3,4", "this model takes tables"),
    ],
)
def test_usage_error_exits_with_2_and_keeps_input(directory, command_line, cause):
    completed = run_cli(*command_line.split())
    assert (completed.returncode, completed.stdout) == (2, "")
    assert cause in completed.stderr
    assert (directory / "cases.csv").read_text() == to_csv(create_wdbc_cells())


def test_output_never_overwrites_stdin_file(directory):
    (directory / "list").write_text("cases.csv\n")
    with open("list") as lines:
        completed = run_cli("infer", "wdbc", "-", "-o", "list", stdin=lines)
    assert (completed.returncode, (directory / "list").read_text()) == (2, "cases.csv\n")


def test_output_never_overwrites_image(directory):
    image_path = next(directory.glob("slides/**/*.png"))
    original = image_path.read_bytes()
    (directory / "listed.csv").write_text(f"path\n{image_path}\n")
    completed = run_cli("infer", "color.bcsdk", "listed.csv", "-o", image_path)
    assert "would overwrite the image" in completed.stderr and image_path.read_bytes() == original


def test_closed_stdin_is_usage_error(directory):
    completed = run_cli("infer", "wdbc", "-", preexec_fn=lambda: os.close(0))
    assert (completed.returncode, completed.stderr) == (
        2,
        "bcsdk: - reads the cases from stdin, which is closed\n",
    )
