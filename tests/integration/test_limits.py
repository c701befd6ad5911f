"""Oversized inputs, long runs and a full disk, each in a process with resource limits."""

import io
import json
import os
import random
import re
import struct
import subprocess
import sys
import zipfile
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openpyxl
import pytest
import tifffile

import bcsdk
from support.bundles import write_image_bundle
from support.images import encode_dicom, encode_image, make_noise
from support.invalid_bundles import MODELS, write_raw_bundle
from support.tables import WDBC, create_wdbc_cells, to_csv

LIMITED_SCRIPT = """
import atexit, re, resource, sys
from bcsdk.__main__ import start
resource.setrlimit(resource.RLIMIT_DATA, (1 << 30,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv.pop(1)),) * 2)
get_peak_kb = lambda: re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]
atexit.register(lambda: print(get_peak_kb(), file=sys.stderr))
start()
"""


def run_with_limits(directory, command, max_file_bytes=1 << 30, stdin=""):
    """Run a bcsdk command with resource limits. The result has the attribute `peak_mb`."""
    argv = [sys.executable, "-B", "-c", LIMITED_SCRIPT, str(max_file_bytes), *command.split()]
    completed = subprocess.run(argv, cwd=directory, input=stdin, capture_output=True, text=True)
    assert "Traceback" not in completed.stderr and completed.returncode >= 0
    completed.peak_mb = int(completed.stderr.split()[-1]) // 1000
    return completed


def encode_png(side, rows):
    chunks = b"IHDR" + struct.pack(">IIB4x", side, side, 8), b"IDAT" + zlib.compress(rows), b"IEND"
    framed = ((len(c) - 4).to_bytes(4) + c + zlib.crc32(c).to_bytes(4) for c in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def test_oversized_inputs_are_rejected_in_bounded_memory(tmp_path):
    write_image_bundle(tmp_path / "model")
    jpeg = encode_image(make_noise(), "JPEG").replace(struct.pack(">HH", 24, 31), b"\xf0\0\xf0\0")
    with tifffile.TiffWriter(slide := io.BytesIO()) as pyramid:
        for side in 64, 32:
            pyramid.write(make_noise((side, side, 3)), tile=(16, 16))
    workbook = openpyxl.Workbook()
    workbook.active["AF1048576"] = "stray"
    workbook.save(sheet := io.BytesIO())
    with zipfile.ZipFile(row := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.csv", b"1" * 10**7)
    files = {
        "wide.png": (encode_png(60_000, b""), "over the limit of 80 megapixels"),
        "bomb.png": (encode_png(10, bytes(10**7)), "does not match its dimensions"),
        "wide.jpg": (jpeg, "over the limit of 80 megapixels"),
        "wide.dcm": (
            encode_dicom(make_noise(), Rows=60_000, Columns=60_000),
            "over the limit of 80 mega",
        ),
        "wide.pgm": (b"P5 60000 60000 255\n", "over the limit of 80 megapixels"),
        "slide.svs": (slide.getvalue(), "whole-slide image"),
        "long.tif": (b"II*\0", "over the limit of 512 MiB"),
        "stray.xlsx": (sheet.getvalue(), "extends to AF1048576, over the limit"),
        "row.zip": (row.getvalue(), "a row is longer than the limit"),
        "line.jsonl": (b"x" * 2**21, "longer than 1,048,576 bytes"),
    }
    for name, (data, _) in files.items():
        (tmp_path / name).write_bytes(data)
    os.truncate(tmp_path / "long.tif", 5 << 30)  # a sparse file, which uses no disk space
    completed = run_with_limits(tmp_path, f"infer model {' '.join(files)} --threads 1")
    for line, (_, expected_message) in zip(
        completed.stdout.splitlines(), files.values(), strict=True
    ):
        assert expected_message in json.loads(line)["error"]
    assert completed.peak_mb < 200


def test_memory_is_independent_of_stream_and_table_length(tmp_path):
    header, *rows = create_wdbc_cells(1000)
    line = json.dumps(dict(zip(header[1:], WDBC.data[0], strict=True))) + "\n"
    peaks_mb = []
    for scale in 1, 10:
        (tmp_path / "a.csv").write_text(to_csv([header, *rows * 8 * scale]))
        completed = run_with_limits(
            tmp_path, "infer wdbc a.csv - --format csv --threads 1", stdin=line * 500 * scale
        )
        assert (completed.returncode, completed.stdout.count(",ok,")) == (0, 8500 * scale)
        peaks_mb.append(completed.peak_mb)
    assert peaks_mb[1] < peaks_mb[0] + 10


@pytest.mark.parametrize(
    "command",
    [
        "infer wdbc a.csv -o existing --threads 1",
        "export wdbc --to onnx -o .",
        "thin wdbc -o existing",
    ],
)
def test_full_disk_preserves_existing_file_and_leaves_no_partial_output(tmp_path, command):
    (tmp_path / "a.csv").write_text(to_csv(create_wdbc_cells(50)))
    (tmp_path / "existing").write_text("original")
    completed = run_with_limits(tmp_path, command, max_file_bytes=500)
    assert completed.returncode == 2
    assert re.search(r"bcsdk: (existing|\w+\.onnx): File too large", completed.stderr)
    assert sorted(os.listdir(tmp_path)) == ["a.csv", "existing"]
    assert (tmp_path / "existing").read_text() == "original"


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("inspect wdbc --json", "standard output"),
        ("infer wdbc a.csv", "standard output"),
        ("infer wdbc a.csv -o /dev/full", "/dev/full"),
    ],
)
def test_full_device_error_names_output(tmp_path, command, name):
    (tmp_path / "a.csv").write_text(to_csv(create_wdbc_cells(50)))
    with open("/dev/full", "w") as stdout:
        argv = [sys.executable, "-m", "bcsdk", *command.split()]
        completed = subprocess.run(argv, cwd=tmp_path, stdout=stdout, stderr=subprocess.PIPE)
    assert completed.returncode == 2
    assert completed.stderr.decode() == f"bcsdk: {name}: No space left on device\n"


@pytest.mark.parametrize("engine", ["onnxruntime", "openvino"])
@pytest.mark.parametrize("name", ["mammogram", "histology"])
def test_shared_image_model_is_thread_safe(tmp_path, name, engine):
    manifest, files, cases = MODELS[name]()
    path = write_raw_bundle(tmp_path / "model", manifest, files)
    expected = [bcsdk.load(path, threads=1, engine=engine).predict(c).probability for c in cases]
    assert abs(expected[0] - expected[1]) > 1e-3
    model = bcsdk.load(path, threads=2, engine=engine)

    def predict_cases(seed):
        order = random.Random(seed).choices([0, 1], k=6)
        inputs = [cases[i] for i in order]
        results = model.predict_many(inputs) if seed % 2 else map(model.predict, inputs)
        actual = [result.probability for result in results]
        np.testing.assert_allclose(actual, np.take(expected, order), atol=1e-5)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(predict_cases, range(16)))
