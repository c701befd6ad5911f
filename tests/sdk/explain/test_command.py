"""`bcsdk explain`: its output directory, exit status and usage errors."""

import json
import os
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pydicom
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx.numpy_helper import from_array

from bcsdk.bundle.input_spec import ImageInput, InputSpec
from bcsdk.bundle.manifest import Decision, ModelCard, OperatingPoint
from bcsdk.explain.report import FileNameAllocator
from bcsdk.stages import Fuse, Network, Resize
from bcsdk_export.synthetic import generate_lesion
from support.bundles import create_color_graph, write_image_bundle
from support.cli import run_cli
from support.tables import create_wdbc_cells, to_csv
from support.tissue import make_tissue_image, save_image

MARKUP = '<script>alert("&")</script>'


def read_html_tags(case):
    tags = set()
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, _: tags.add(tag)
    parser.feed((case["path"] / "index.html").read_text())
    assert "h1" in tags
    return tags


@pytest.fixture
def bundle_path(run_explain, tmp_path):
    save_image(make_tissue_image(0.5, 0), tmp_path / "slides" / "a.png")
    return write_image_bundle("m.bcsdk")


@given(st.lists(st.text("aA.-/\\2 \0é", max_size=4) | st.just("x" * 300), max_size=30))
def test_allocated_names_are_safe_and_unique(texts):
    allocator = FileNameAllocator()
    names = [allocator.allocate_name(text) for text in texts * 2]
    assert len({name.lower() for name in names}) == len(names)
    assert all(
        name[0].isalnum() and len(name) < 100 and not {*name} & {*"./\\\0"} for name in names
    )


def test_case_ids_cannot_escape_output_directory_or_overwrite_files(
    run_explain, bundle_path, tmp_path
):
    ids = ["../../out", "/abs", "..", "same", "same", "SAME", "link", "kept", MARKUP, "x" * 500]
    lines = [{"id": name, "image": "slides/a.png"} for name in ids]
    Path("cases.jsonl").write_text("\n".join(map(json.dumps, lines)))
    save_image(make_tissue_image(0.5, 1), tmp_path / "out" / "kept" / "net.png")
    os.symlink("../slides", "out/link")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    cases = run_explain(bundle_path, "cases.jsonl") + run_explain(bundle_path, "out/kept/net.png")
    assert [case["result"]["id"] for case in cases[:-1]] == ids
    after = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    assert before.items() <= after.items()
    directories = {path.parent for path in after.keys() - before.keys()}
    assert len(directories) == len(cases)
    assert {directory.parent for directory in directories} == {tmp_path / "out"}
    assert "script" not in read_html_tags(cases[8])


def test_member_names_are_escaped_in_file_names_and_markup(run_explain, bundle_path):
    stages = (
        Resize(inputs=("image",), outputs=("small",), width=16, height=16),
        *(Network(inputs=("small",), outputs=(name,), file="net.onnx") for name in "ab"),
        Fuse(inputs=("a", "b"), outputs=("sum",), rule="sum"),
    )
    members = {f"../{MARKUP}": "a", "Consensus": "b"}
    points = {"standard": OperatingPoint(0.5, (0.5, 0.5))}
    decisions = {"sum": Decision(probabilities="sum", operating_points=points, members=members)}
    (case,) = run_explain(
        write_image_bundle(bundle_path, stages=stages, decisions=decisions), "slides", "--shap"
    )
    assert len({path.name.lower() for path in case["path"].glob("*.png")}) == 3
    assert "script" not in read_html_tags(case)
    chart = ElementTree.parse(case["path"] / "members.svg").getroot()
    assert any("<script>" in text for text in chart.itertext())


def test_results_match_infer_and_invalid_case_fails_alone(bundle_path):
    Path("slides/b.png").write_bytes(b"not an image")
    for index in range(6):
        save_image(make_tissue_image(0.9, index), Path(f"slides/c{index}.png"))
    inputs = "slides", "gone.png", "-"
    completed = run_cli(
        "explain", bundle_path, *inputs, "-o", "out", "--threads", 2, input="slides/a.png\n"
    )
    expected = run_cli("infer", bundle_path, *inputs, input="slides/a.png\n")
    assert (completed.returncode, completed.stderr) == (1, expected.stderr)
    results = [json.loads(line) for line in completed.stdout.splitlines()]
    for result in results:
        directory = Path("out", result.pop("folder"))
        maps = json.loads((directory / "explanation.json").read_text())["maps"]
        if result["status"] == "ok":
            log_odds = maps["networks"]["net"]["views"][0]["log_odds"]
            assert 1 / (1 + np.exp(-log_odds)) == pytest.approx(result["probability"], abs=1e-4)
        assert (directory / "net.png").exists() == (result["status"] == "ok")
    assert results == [json.loads(line) for line in expected.stdout.splitlines()]


def test_output_contains_no_dicom_header_text(run_explain):
    dataset = pydicom.Dataset()
    dataset.set_pixel_data(generate_lesion(64, 64, 0), "MONOCHROME2", 8)
    dataset.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    for keyword in ("PatientName", "PatientID", "InstitutionName", "SeriesDescription"):
        setattr(dataset, keyword, "SECRET")
    dataset.save_as("valid.dcm", enforce_file_format=True)
    dataset.Modality = "SECRET"
    dataset.save_as("invalid.dcm", enforce_file_format=True)
    graph = create_color_graph()
    graph.graph.input[0].type.tensor_type.shape.dim[3].dim_value = 1
    graph.graph.initializer[0].CopyFrom(from_array(np.float32([[0, 0.01]]), "weights"))
    inputs = InputSpec(ImageInput(subject="mammogram", color=False))
    valid, invalid = run_explain(
        write_image_bundle("m.bcsdk", graph, inputs=inputs),
        "valid.dcm",
        "invalid.dcm",
        expected_status=1,
    )
    assert valid["maps"]["consensus"]
    assert invalid["result"]["error"]
    assert not any(b"SECRET" in path.read_bytes() for path in Path("out").glob("*/*"))


def test_maps_require_only_base_install(bundle_path):
    blocked_modules = [
        "torch",
        "onnx",
        "shap",
        "scipy",
        "sklearn",
        "pandas",
        "numba",
        "bcsdk_export",
    ]
    code = f"import sys; sys.modules.update(dict.fromkeys({blocked_modules}))\n"
    code += "from bcsdk.__main__ import start; start()"
    argv = [sys.executable, "-c", code, "explain", bundle_path, "slides", "-o", "out"]
    subprocess.run(argv, check=True, env=os.environ | {"XDG_CACHE_HOME": os.path.abspath("empty")})
    assert Path("out/a_png/net.png").exists()


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["wdbc", "rows.csv"], "`explain` extra"),
        (["m.bcsdk", "."], "is inside the input directory"),
        (["m.bcsdk", "slides", "--class", "x"], "one of benign, malignant"),
        (["m.bcsdk", "slides", "--rule", "x"], "one of net"),
        (["m.bcsdk", "slides", "--background", "rows.csv"], "has none"),
        (["wdbc", "rows.csv", "--class", "benign"], "takes tables"),
        (["untrained.bcsdk", "slides"], "is untrained"),
    ],
)
def test_usage_error_is_reported_before_any_output(
    run_explain, bundle_path, monkeypatch, argv, message
):
    monkeypatch.setitem(sys.modules, "shap", None)
    Path("rows.csv").write_text(to_csv(create_wdbc_cells(1)))
    write_image_bundle(
        "untrained.bcsdk", card=ModelCard(intended_use="", training_data="", untrained=True)
    )
    run_explain(*argv, expected_status=2)
    assert message in run_explain.stderr
    assert not Path("out").exists()


def test_page_does_not_call_assumed_class_malignant(run_explain, bundle_path):
    write_image_bundle(
        bundle_path, card=ModelCard(intended_use="", training_data="", classes_assumed=True)
    )
    (case,) = run_explain(bundle_path, "slides")
    assert "malignancy" not in (case["path"] / "index.html").read_text()
