"""Drift: an image needs review if most recent images of its run were outliers."""

import json
from pathlib import Path

import numpy as np
import pytest

import bcsdk
from bcsdk.bundle.input_spec import Column, ImageInput, InputSpec, TableInput
from bcsdk.bundle.manifest import Decision, OperatingPoint
from bcsdk.reasons import ReasonCode, format_reason
from bcsdk.stages import Fuse, Join, Network, Resize, Select, SizeOutlier
from support.bundles import write_image_bundle
from support.cli import run_cli
from support.server import start_server
from support.tissue import make_tissue_image, save_image

# In a pattern, "." is an inlier, "o" an outlier, "e" an invalid image and "r" a row alone.
CASES = {
    ".": make_tissue_image(0.5, 0),
    "o": make_tissue_image(0.5, 0, 96, 96),
    "e": b"junk",
    "r": {"benign": 0.9, "malignant": 0.1},
}


@pytest.fixture(scope="module")
def bundle_path(tmp_path_factory):
    """A bundle that takes an image or a row, and flags images of more than 80 pixels."""
    decision = Decision(
        probabilities="sum",
        operating_points={"standard": OperatingPoint(0.5, (0.5, 0.5))},
        flags={"size": format_reason(ReasonCode.SIZE_OUTLIER)},
    )
    return write_image_bundle(
        tmp_path_factory.mktemp("drift") / "a.bcsdk",
        inputs=InputSpec(
            ImageInput(subject="histology", color=True),
            TableInput(columns=tuple(Column(name=name) for name in CASES["r"]), allow_missing=True),
        ),
        stages=(
            Resize(inputs=("image",), outputs=("small",), width=16, height=16),
            SizeOutlier(inputs=("image",), outputs=("excess",), min_side=1, max_side=80),
            Join(inputs=("excess",), outputs=("size",)),
            Network(inputs=("small",), outputs=("net",), file="net.onnx"),
            Select(inputs=("table",), outputs=("row",), columns=(0, 1)),
            Fuse(inputs=("net", "row"), outputs=("sum",), rule="sum"),
        ),
        decisions={"sum": decision},
    )


def find_drifted_indices(model, cases):
    results = list(model.predict_many(cases))
    assert all(result.review == bool(result.reasons) for result in results)
    return [index for index, result in enumerate(results) if "drift" in result.reason_codes]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("ooo", []),
        ("ooo...", [3, 4]),  # 3 of 5 is exactly 60%
        (".o" * 12, []),
        ("." * 30 + "o" * 10 + "." * 8, range(39, 46)),  # 10 of the last 16
        ("oeeoeeoee.e", [9]),
        ("orrorrorr.r", [9]),
    ],
)
def test_image_needs_review_from_60_percent_outliers(bundle_path, pattern, expected):
    model = bcsdk.load(bundle_path, threads=2)
    assert find_drifted_indices(model, map(CASES.get, pattern)) == list(expected)


def test_calls_do_not_share_a_window(bundle_path):
    model = bcsdk.load(bundle_path)
    assert find_drifted_indices(model, [CASES["o"]] * 8) == [3, 4, 5, 6, 7]
    assert find_drifted_indices(model, [CASES["."]]) == []
    assert not model.predict(CASES["."]).review


def test_node_monitors_drift_and_server_does_not(bundle_path):
    with start_server(bundle_path) as server:
        node = bcsdk.load(bundle_path, cloud=server.url)
        assert find_drifted_indices(node, map(CASES.get, "ooo...")) == [3, 4]
        assert not [node.predict(CASES[key]) for key in "oooooo."][-1].review


@pytest.mark.parametrize("is_stream", [False, True])
def test_infer_monitors_directory_and_stream(bundle_path, tmp_path, is_stream):
    paths = [tmp_path / f"{index}.png" for index in range(6)]
    for path, key in zip(paths, "ooo...", strict=True):
        save_image(CASES[key], path)
    lines = "".join(json.dumps({"image": str(path)}) + "\n" for path in paths)
    completed = run_cli("infer", bundle_path, "-" if is_stream else tmp_path, input=lines)
    codes = [json.loads(line)["reason_codes"] for line in completed.stdout.splitlines()]
    assert codes == [["size_outlier"]] * 3 + [["drift"]] * 2 + [[]]


@pytest.mark.parametrize("profile", ["exact", "fast"])
def test_flags_of_format_1_bundle_are_monitored(profile):
    directory = Path(__file__).parents[2] / "compatibility/released"
    model = bcsdk.load(directory / "fast.bcsdk", profile=profile)
    noise = np.random.default_rng(0).integers(0, [60, 255, 90], (64, 64, 3), np.uint8)
    assert find_drifted_indices(model, [noise] * 3 + [directory / "images/0.jpg"] * 3) == [3, 4]
