"""`bcsdk infer --resume` on one machine."""

import csv
import json
import os
import subprocess
import tracemalloc
from pathlib import Path
from resource import RLIMIT_FSIZE, setrlimit

import pytest

import bcsdk
from bcsdk.cli.main import main
from bcsdk.jobs.resume import ResumeState
from bcsdk.reporting.writers import TRAILING_COLUMNS, CsvWriter
from bcsdk.runtime.model import Model
from support.bundles import create_png, write_image_bundle
from support.cli import BCSDK_COMMAND, run_cli
from support.server import wait_until
from support.tables import WDBC, create_wdbc_cells, to_csv

HEADER = create_wdbc_cells()[0][1:]
MALIGNANT = [*map(str, WDBC.data[0])]
BENIGN = [*map(str, WDBC.data[20])]


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture(params=["out.csv", "out.jsonl"])
def output(request, directory):
    return directory / request.param


@pytest.fixture
def predicted_ids(monkeypatch):
    """The ids of the cases that have been predicted in this process."""
    ids = []
    predict_batch = Model.predict_batch

    def record_batch(self, batch):
        ids.extend(batch.ids)
        return predict_batch(self, batch)

    monkeypatch.setattr(Model, "predict_batch", record_batch)
    return ids


def write_table(path, rows, ids=None):
    header = HEADER if ids is None else ["id", *HEADER]
    rows = rows if ids is None else [[name, *row] for name, row in zip(ids, rows, strict=True)]
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(to_csv([header, *rows]))


def resume(output, *inputs, bundle="wdbc"):
    return main(["infer", str(bundle), *inputs, "-o", str(output), "--resume", "--threads", "1"])


def read_results(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file) if path.suffix == ".csv" else map(json.loads, file))


def read_valid_labels(path):
    """Return the label of the last line for each source and id."""
    return {(line.get("source"), line["id"]): line["label"] or None for line in read_results(path)}


def convert_to_released_format(path):
    results = [
        {key: value for key, value in result.items() if key not in TRAILING_COLUMNS}
        for result in read_results(path)
    ]
    with path.open("w") as file:
        if path.suffix == ".csv":
            csv.writer(file, lineterminator="\n").writerows(
                [results[0], *map(dict.values, results)]
            )
        else:
            file.writelines(json.dumps(result) + "\n" for result in results)


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl"])
def test_resume_gives_every_case_one_result(directory, name):
    cells = create_wdbc_cells()
    cells[5][0] = cells[1][0]  # an id that occurs on both sides of the truncation
    (directory / "cases.csv").write_text(to_csv(cells))
    run_cli("infer", "wdbc", "cases.csv", "-o", name)
    expected = (directory / name).read_bytes()
    for size_bytes in (4, len(expected) // 2, len(expected)):
        (directory / name).write_bytes(expected[:size_bytes])
        assert run_cli("infer", "wdbc", "cases.csv", "-o", name, "--resume").returncode == 0
        assert (directory / name).read_bytes() == expected


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl"])
def test_resume_rejects_other_operating_point(directory, name, capsys):
    (directory / "cases.csv").write_text(to_csv(create_wdbc_cells(1)))  # malignant at every point
    argv = ["infer", "wdbc", "cases.csv", "-o", name, "--resume", "--operating-point"]
    assert main([*argv, "screening"]) == main([*argv, "screening"]) == 0
    original = (directory / name).read_bytes()
    assert (main([*argv, "confirming"]), (directory / name).read_bytes()) == (2, original)
    assert "--operating-point screening; use those" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl"])
def test_resume_recovers_from_full_disk(directory, name):
    (directory / "cases.csv").write_text(to_csv(create_wdbc_cells(40)))
    argv = "infer", "wdbc", "cases.csv", "--resume", "-o"
    assert main([*argv, "complete" + name]) == 0
    completed = run_cli(*argv, name, preexec_fn=lambda: setrlimit(RLIMIT_FSIZE, (2001, 2001)))
    assert (completed.returncode, (directory / name).stat().st_size) == (2, 2001)
    assert "Traceback" not in completed.stderr
    assert main([*argv, name]) == 0
    assert (directory / name).read_bytes() == (directory / f"complete{name}").read_bytes()


@pytest.mark.parametrize("is_released_format", [False, True])
def test_resume_runs_added_table_with_same_ids(output, is_released_format):
    write_table("inbox/a.csv", [BENIGN] * 4)
    write_table("inbox/c.csv", [BENIGN] * 4)
    assert resume(output, "inbox") == 0
    if is_released_format:
        convert_to_released_format(output)
    write_table("inbox/b.csv", [MALIGNANT] * 4)
    assert resume(output, "inbox") == resume(output, "inbox") == 0
    assert [line["label"] for line in read_results(output)] == ["benign"] * 8 + ["malignant"] * 4


def test_resume_runs_id_that_returns_in_another_table(output):
    write_table("day1.csv", [BENIGN], ["=p1"])
    write_table("day2.csv", [MALIGNANT], ["=p1"])
    for path in "day1.csv", "day2.csv", "day1.csv", os.path.abspath("day2.csv"):
        assert resume(output, path) == 0
    actual = [(line["source"], line["label"]) for line in read_results(output)]
    assert actual == [("day1.csv", "benign"), ("day2.csv", "malignant")]


def test_resume_runs_only_changed_rows(output, predicted_ids):
    write_table("a.csv", [BENIGN] * 3, "xyz")
    resume(output, "a.csv")
    write_table("a.csv", [MALIGNANT, BENIGN, MALIGNANT, BENIGN], "wxyz")
    resume(output, "a.csv")
    assert predicted_ids == [*"xyz", *"wy"]


@pytest.mark.parametrize("is_released_format", [False, True])
def test_last_line_follows_inserted_and_reverted_rows(output, is_released_format):
    labels = {id(BENIGN): "benign", id(MALIGNANT): "malignant"}
    original = [BENIGN, MALIGNANT]
    for step, rows in enumerate([original, [MALIGNANT, *original], original, original]):
        write_table("a.csv", rows)
        previous = output.read_bytes() if step else b""
        assert resume(output, "a.csv") == 0
        actual = {line["id"]: line["label"] for line in read_results(output)}
        assert [actual[str(i + 1)] for i in range(len(rows))] == [labels[id(row)] for row in rows]
        if is_released_format and not step:
            convert_to_released_format(output)
    assert output.read_bytes() == previous


def test_failed_case_runs_again_without_repeating_its_line(output, predicted_ids):
    write_table("a.csv", [BENIGN, ['"two\nlines"', *MALIGNANT[1:]]], "xy")
    assert resume(output, "a.csv") == resume(output, "a.csv") == 1
    assert (predicted_ids, len(read_results(output))) == ([*"xyy"], 2)
    write_table("a.csv", [BENIGN, MALIGNANT], "xy")
    assert resume(output, "a.csv") == 0
    assert read_valid_labels(output) == {("a.csv", "x"): "benign", ("a.csv", "y"): "malignant"}


def test_resume_runs_replaced_and_half_written_images(output, directory, predicted_ids):
    bundle = write_image_bundle(directory / "model.bcsdk")
    (images := Path("images")).mkdir()
    for name, data in ("a", create_png(0)), ("b", create_png(1)), ("c", create_png(2)[:99]):
        (images / f"{name}.png").write_bytes(data)
    assert resume(output, "images", bundle=bundle) == 1
    status = (images / "b.png").stat()
    for name in "bc":
        (images / f"{name}.png").write_bytes(create_png(9))
    os.utime(images / "b.png", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert resume(output, "./images", bundle=bundle) == 0
    assert predicted_ids[3:] == ["./images/b.png", "./images/c.png"]


def test_released_file_gets_new_line_for_replaced_image(output, directory):
    bundle = write_image_bundle(directory / "model.bcsdk")
    paths = [f"{index:02}.png" for index in range(12)]
    for index, path in enumerate(paths):
        Path(path).write_bytes(create_png(index))
    resume(output, *paths, bundle=bundle)
    convert_to_released_format(output)
    Path(paths[-1]).write_bytes(create_png(9))
    output.touch()  # as copying it would
    assert resume(output, *paths, bundle=bundle) == 0
    assert [line["id"] for line in read_results(output)] == [*paths, paths[-1]]


def test_stream_ends_with_result_of_latest_input(output):
    malignant, benign = (
        json.dumps({"id": "p", **dict(zip(HEADER, row, strict=True))}) + "\n"
        for row in (MALIGNANT, BENIGN)
    )
    for stream in malignant, benign + malignant, malignant:
        completed = run_cli("infer", "wdbc", "-", "-o", output, "--resume", input=stream)
        assert completed.returncode == 0
    labels = [line["label"] for line in read_results(output)]
    assert labels == ["malignant", "benign", "malignant"]


def test_output_inside_input_directory_is_not_read(caplog):
    write_table("inbox/a.csv", [BENIGN])
    output = Path("inbox/out.jsonl")
    assert resume(output, "inbox") == resume(output, "inbox") == 0
    assert (len(read_results(output)), "skipped" in caplog.text) == (1, False)


@pytest.mark.parametrize("first_options", [["-"], ["-", "--resume"], ["pipe.csv"]])
def test_second_writer_is_rejected_and_killed_run_leaves_nothing(directory, first_options, capsys):
    write_table("a.csv", [BENIGN])
    os.mkfifo("pipe.csv")  # reading it blocks, as does stdin
    argv = ["infer", "wdbc", "-o", "out.csv"]
    with subprocess.Popen([*BCSDK_COMMAND, *argv, *first_options], stdin=subprocess.PIPE) as first:
        try:
            wait_until(lambda: any(path.stat().st_size for path in directory.glob("*out.csv*")))
            assert main([*argv, "a.csv"]) == main([*argv, "a.csv", "--resume"]) == 2
            assert capsys.readouterr().err.count("another run is writing") == 2
        finally:
            first.kill()
    assert main([*argv, "a.csv", "--resume"]) == 0
    assert sorted(os.listdir()) == ["a.csv", "out.csv", "pipe.csv"]


def test_resume_state_takes_under_100_bytes_per_line(directory):
    write_table("a.csv", [BENIGN] * 20_000)
    resume("out.csv", "a.csv")
    writer = CsvWriter(metadata := bcsdk.load("wdbc").metadata)
    tracemalloc.start()
    try:
        ResumeState("out.csv", writer, metadata)
        assert tracemalloc.get_traced_memory()[1] < 100 * 20_000
    finally:
        tracemalloc.stop()
