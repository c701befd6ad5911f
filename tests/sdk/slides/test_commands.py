"""Slides in each command."""

import csv
import io
import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pydicom
import pytest

import bcsdk
from bcsdk import wire
from bcsdk.runtime.slides.tiles import TilePredictor
from bcsdk.slides.detection import compute_slide_hash
from support.bundles import create_color_graph, create_png, write_image_bundle
from support.cli import run_cli
from support.listener import send_datasets, start_listener, wait_for_results
from support.server import start_server
from support.slides import (
    NORMAL_MAP,
    SLIDE_WRITERS,
    TUMOR_MAP,
    draw_slide,
    write_dicom_slide,
    write_mrxs,
    write_slide_bundle,
    write_svs,
    write_tiff,
)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch, bundle_path):
    monkeypatch.chdir(tmp_path)
    shutil.copy(bundle_path, "model.bcsdk")


def write_thin_bundle():
    """Replace the bundle by one whose network is large enough for `thin` to omit."""
    graph = create_color_graph()
    graph.doc_string = "weights " * 200_000
    write_slide_bundle("model.bcsdk", graph=graph)
    run_command("thin model.bcsdk -o thin.bcsdk")


def run_command(command, expected_status=0):
    completed = run_cli(*command.split(), in_process=True)
    assert completed.returncode == expected_status, completed.stderr
    return completed


def run_infer(arguments, expected_status=0):
    stdout = run_command(f"infer {arguments} --threads 1", expected_status).stdout
    return [json.loads(line) for line in stdout.splitlines()]


def test_directory_gives_one_result_per_slide_and_image_in_order():
    Path("in").mkdir()
    for suffix, write_slide in SLIDE_WRITERS.items():
        write_slide(Path(f"in/{suffix}.{suffix}"), draw_slide(TUMOR_MAP))
    write_dicom_slide(Path("in/other.dcm"), draw_slide(NORMAL_MAP))
    Path("in/png.png").write_bytes(create_png(1))
    Path("in/rotten.svs").write_bytes(b"II*\0")
    results = run_infer("model.bcsdk in --slide-output in/maps", 1)
    assert [(Path(r["id"]).stem, r["slide"] and r["label"], r["error_code"]) for r in results] == [
        ("dcm", "malignant", None),
        ("mrxs", "malignant", None),
        ("ndpi", "malignant", None),
        ("other", "benign", None),
        ("png", None, None),
        ("rotten", None, "corrupt_file"),
        ("svs", "malignant", None),
        ("tif", "malignant", None),
    ]
    assert sorted(os.listdir("in/maps")) == sorted([*SLIDE_WRITERS, "other"])
    assert run_infer("model.bcsdk in --slide-output in/maps", 1) == results


def test_scan_skips_only_the_files_that_belong_to_a_slide():
    Path("in/a").mkdir(parents=True)
    write_tiff("in/a/a.tif", draw_slide(TUMOR_MAP))
    Path("in/b.vms").touch()
    Path("in/b_macro.jpg").write_bytes(create_png(1))
    for _ in range(2):
        results = run_infer("model.bcsdk in --slide-output in", 1)
        assert [result["id"] for result in results] == ["in/a/a.tif", "in/b.vms"]


def test_slide_options_on_an_ordinary_image_warn_once(caplog):
    Path("a.png").write_bytes(create_png(1))
    run_infer("model.bcsdk a.png a.png --mpp 1")
    assert caplog.text.count("'a.png' is not a whole slide") == 1


def test_input_hash_covers_a_dicom_series_only():
    write_dicom_slide(Path("a.dcm"), draw_slide(TUMOR_MAP))
    original_hash = compute_slide_hash("a.dcm")
    write_dicom_slide(Path("b.dcm"), draw_slide(NORMAL_MAP))
    assert compute_slide_hash("a.dcm") == original_hash
    os.remove("a_0.dcm")
    assert compute_slide_hash("a.dcm") != original_hash


def test_csv_and_table_show_the_slide(slide_path):
    Path("a.png").write_bytes(create_png(1))
    stdout = run_command("infer model.bcsdk a.png tumor.tif --format csv").stdout
    image_row, slide_row = csv.DictReader(io.StringIO(stdout))
    assert [*slide_row][-7:-4] == ["input_hash", "mpp", "tile_count"]
    assert (image_row["tile_count"], slide_row["tile_count"]) == ("", "64")
    stdout = run_command("infer model.bcsdk tumor.tif --format table").stdout
    assert "7 of 64 tiles positive, largest region 0.10 mm" in stdout


@pytest.mark.parametrize("output", ["out.csv", "out.jsonl"])
def test_resume_repeats_a_slide_only_if_it_or_its_options_changed(slide_path, output):
    def count_lines(options=""):
        run_command(f"infer model.bcsdk tumor.tif -o {output} --resume {options}")
        return Path(output).read_text().count("\n") - output.endswith(".csv")

    assert [count_lines(), count_lines(), count_lines("--stride 32")] == [1, 1, 1]
    assert [count_lines("--mpp 0.9"), count_lines("--mpp 0.9 --slide-output maps")] == [2, 3]
    write_tiff(slide_path, draw_slide(NORMAL_MAP))
    assert count_lines("--mpp 0.9 --slide-output maps") == 4


def test_progress_bar_counts_tiles_on_a_terminal(model, slide_path, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stderr", Terminal())
    model.predict_slide(slide_path, show_progress=True)
    assert "tumor.tif:   0%" in sys.stderr.getvalue()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("model.bcsdk tumor.tif --mpp 0", "--mpp must be from"),
        ("model.bcsdk tumor.tif --mpp nan", "--mpp must be from"),
        ("model.bcsdk tumor.tif --stride 1", "--stride must be from 2"),
        ("model.bcsdk tumor.tif --slide-output tumor.tif", "is a file"),
        ("wdbc tumor.tif --slide-output maps", "declares no mpp"),
    ],
)
def test_invalid_option_is_a_usage_error(slide_path, arguments, message):
    assert message in run_command(f"infer {arguments}", 2).stderr


def test_slide_over_the_memory_budget_is_an_error(slide_path):
    completed = run_cli("infer", "model.bcsdk", slide_path, "--max-memory-mb", 140, "--threads", 1)
    assert "a whole slide does not fit in a memory budget of 140 MB" in completed.stdout


def test_slide_takes_no_box(slide_path):
    assert run_infer("model.bcsdk tumor.tif --roi 0,0,64,64", 1)[0]["error_code"] == "invalid_box"


@pytest.mark.parametrize("suffix", SLIDE_WRITERS)
def test_bundle_without_mpp_and_explain_reject_a_slide(suffix):
    path = SLIDE_WRITERS[suffix](Path(f"a.{suffix}"), draw_slide(TUMOR_MAP))
    write_image_bundle("plain.bcsdk")
    for command in f"infer plain.bcsdk {path}", f"explain model.bcsdk {path} -o why":
        result = json.loads(run_command(command, 1).stdout)
        assert result["error_code"] == "unsupported_format"
        assert "whole-slide image" in result["error"] and "mpp" in result["error"]


def test_explain_rejects_a_slide_without_a_pyramid():
    write_tiff("a.tif", draw_slide(TUMOR_MAP), downsamples=[1])
    assert "whole-slide image" in run_command("explain model.bcsdk a.tif -o why", 1).stdout


@pytest.mark.parametrize("downsamples", [(1,), (1, 2)])
def test_server_rejects_a_slide(downsamples):
    slide_path = write_tiff(Path("a.tif"), draw_slide(TUMOR_MAP), downsamples=downsamples)
    inputs = {wire.IMAGE: wire.to_bytes_tensor([slide_path.read_bytes()])}
    with start_server("model.bcsdk") as client:
        (result,) = client.get_results("colour", inputs)
    assert "whole-slide image; give its path to `bcsdk infer`" in result.error


def test_listener_rejects_a_slide(tmp_path):
    write_dicom_slide(tmp_path / "a.dcm", draw_slide(TUMOR_MAP))
    with start_listener(tmp_path) as process:
        send_datasets(process.port, pydicom.dcmread("a_0.dcm"))
        (result,) = wait_for_results(tmp_path).values()
    assert "whole-slide image; give its path to `bcsdk infer`" in result["error"]


@pytest.mark.parametrize("placement", ["split", "cloud"])
def test_only_tiles_go_to_the_server(placement, monkeypatch):
    write_svs(Path("a.svs"), draw_slide(TUMOR_MAP))
    (expected,) = run_infer("model.bcsdk a.svs --slide-output local")
    tensors = []
    encode_request = wire.encode_request

    def record_request(inputs, *arguments, **options):
        tensors.extend(inputs.values())
        return encode_request(inputs, *arguments, **options)

    monkeypatch.setattr(wire, "encode_request", record_request)
    with start_server("model.bcsdk") as client:
        options = f"--cloud {client.url} --placement {placement} --slide-output remote"
        assert run_infer(f"model.bcsdk a.svs {options}") == [expected | {"judged": "cloud"}]
    assert sum(map(len, tensors)) == 64
    assert all(tensor.dtype == np.uint8 and tensor.shape[1] <= 32 for tensor in tensors)
    assert Path("remote/a/tiles.csv").read_text() == Path("local/a/tiles.csv").read_text()


def test_identifying_dicom_slide_stays_on_the_node():
    write_dicom_slide(Path("a.dcm"), draw_slide(TUMOR_MAP), BurnedInAnnotation="YES")
    write_thin_bundle()
    with start_server("model.bcsdk") as client:
        assert bcsdk.load("model.bcsdk", cloud=client.url).predict("a.dcm").judged == "node"
        (result,) = run_infer(f"thin.bcsdk a.dcm --cloud {client.url}", 1)
    assert result["error_code"] == "privacy_restricted"


def test_thin_node_continues_a_slide_after_an_outage(small_blocks, monkeypatch):
    write_mrxs(Path("a.mrxs"), draw_slide(TUMOR_MAP))
    write_thin_bundle()
    blocks = []
    predict_block = TilePredictor.predict_block

    def fail_first_run(predictor, block):
        if block.rows[0] >= 6 and not Path("out.jsonl").read_text():
            raise bcsdk.LinkError("the link is down")
        blocks.append((block.rows[0], block.columns[0]))
        return predict_block(predictor, block)

    monkeypatch.setattr(TilePredictor, "predict_block", fail_first_run)
    with start_server("model.bcsdk") as client:
        for expected_status in 1, 0:
            command = f"infer thin.bcsdk a.mrxs --cloud {client.url} -o out.jsonl --resume"
            run_command(command, expected_status)
    failure, result = map(json.loads, Path("out.jsonl").read_text().splitlines())
    assert failure["error_code"] == "server_unavailable"
    assert (result["slide"]["tile_count"], len(blocks)) == (64, len(set(blocks)))


def test_evaluate_takes_slide_labels():
    for label, tile_map in ("benign", NORMAL_MAP), ("malignant", TUMOR_MAP):
        Path("data", label).mkdir(parents=True)
        write_dicom_slide(Path("data", label, "a.dcm"), draw_slide(tile_map))
        write_tiff(Path("data", label, "b.tif"), draw_slide(tile_map), mpp=None)
    Path("labels.csv").write_text("path,label\ndata/benign/b.tif,0\ndata/malignant/a.dcm,1\n")
    for data, case_count in ("data", 4), ("labels.csv", 2):
        report = json.loads(run_command(f"evaluate model.bcsdk {data} --mpp 1 --json").stdout)
        assert (report["cases"], report["failed"], report["accuracy"]) == (case_count, 0, 1)
    stderr = run_command("evaluate model.bcsdk data --recalibrate -o new.bcsdk", 2).stderr
    assert "DATA has whole slides" in stderr
