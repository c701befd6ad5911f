"""A map is drawn over the pixels that caused it, whatever the preprocessing."""

import typing

import cv2
import numpy as np
import onnx
import pytest
from PIL import Image

import bcsdk
from bcsdk import stages
from bcsdk.bundle.input_spec import ImageInput, InputSpec
from bcsdk.bundle.manifest import Decision, OperatingPoint
from bcsdk_export import synthetic
from support.bundles import write_image_bundle
from support.tissue import save_image

# The evidence for malignancy is the amount by which each pixel's green value exceeds 200.
GRAPH = """
<ir_version: 9, opset_import: ["" : 17]>
net (uint8[n, 32, 32, {channels}] pixels) => (float[n, 2] probabilities)
<int64[1] green = {{{green}}}, float level = {{200}}, float[1, 2] head = {{0, {weight}}}> {{
    one = Gather <axis = 3> (pixels, green)
    floats = Cast <to = 1> (one)
    above = Sub (floats, level)
    bright = Relu (above)
    mean = ReduceMean <axes = [1, 2], keepdims = 0> (bright)
    logits = MatMul (mean, head)
    probabilities = Softmax (logits)
}}
"""
RESIZE = stages.Resize(inputs=("image",), outputs=("prepared",), width=32, height=32, method="area")
COLOR = ImageInput(subject="any", color=True)
GRAYSCALE = ImageInput(subject="any", color=False)


def write_test_bundle(preprocessing, spec=COLOR, tiled=False, weights=(1,)):
    channels, green = (3, 1) if spec.color else (1, 0)
    files = {}
    members = {}
    for index, weight in enumerate(weights):
        graph = onnx.parser.parse_model(GRAPH.format(channels=channels, green=green, weight=weight))
        files[f"{index}.onnx"] = graph.SerializeToString()
        members[f"net{index}"] = f"net{index}"
    networks = [
        stages.Network(inputs=("prepared",), outputs=(name,), file=file, tiled=tiled)
        for name, file in zip(members, files, strict=True)
    ]
    fuse = stages.Fuse(inputs=(*members,), outputs=("sum",), rule="sum")
    points = {"standard": OperatingPoint(0.5, (0.5, 0.5))}
    decisions = {"sum": Decision(probabilities="sum", operating_points=points, members=members)}
    graph = (*preprocessing, *networks, fuse)
    return write_image_bundle(
        "m.bcsdk", None, files, stages=graph, decisions=decisions, inputs=InputSpec(spec)
    )


def make_dark_noise(width, height):
    return np.random.default_rng(0).integers(60, 160, (height, width, 3), np.uint8)


def draw_spot(pixels, x, y, radius=12):
    return cv2.circle(pixels, (x, y), radius, (255, 255, 255), cv2.FILLED)


def read_orange_levels(case, file=None):
    overlay = bcsdk.read_image(case["path"] / (file or case["maps"]["consensus"])).astype(int)
    return (overlay[..., 0] - overlay[..., 2]) * (overlay != (255, 220, 0)).any(axis=2)


def find_evidence_center(case):
    """Return the centroid of the orange pixels, in the coordinates of the original image."""
    levels = read_orange_levels(case)
    return np.argwhere(levels > 60).mean(axis=0)[::-1] * case["maps"]["width"] / levels.shape[1]


@pytest.mark.parametrize("side", [1024, 150])
def test_box_is_drawn_at_its_position_in_image(run_explain, tmp_path, side):
    save_image(
        draw_spot(draw_spot(make_dark_noise(500, 300), 400, 80), 60, 250), tmp_path / "a.png"
    )
    boxes = "--roi", "300,40,160,200", "--roi", "0,200,100,100"
    first, second = run_explain(write_test_bundle([RESIZE]), "a.png", *boxes, "--max-side", side)
    assert find_evidence_center(first) == pytest.approx((400, 80), abs=4)
    assert find_evidence_center(second) == pytest.approx((60, 250), abs=4)
    assert read_orange_levels(first).shape == ((300, 500) if side > 500 else (90, 150))
    assert first["maps"]["networks"]["net0"]["views"][0]["place"] == [300, 40, 160, 200]


def test_map_covers_box_and_its_margin(run_explain, tmp_path):
    save_image(draw_spot(make_dark_noise(500, 300), 400, 80), tmp_path / "a.png")
    spec = ImageInput(subject="any", color=True, box_margin=0.5)
    (case,) = run_explain(write_test_bundle([RESIZE], spec), "a.png", "--roi", "300,40,80,100")
    assert case["maps"]["box"] == [250, 0, 180, 190]
    assert find_evidence_center(case) == pytest.approx((400, 80), abs=4)


def test_overlay_follows_exif_orientation(run_explain):
    exif = Image.Exif()
    exif[274] = 6  # a quarter turn clockwise
    Image.fromarray(draw_spot(make_dark_noise(200, 100), 30, 20, 8)).save(
        "a.jpg", exif=exif, quality=95
    )
    (case,) = run_explain(write_test_bundle([RESIZE]), "a.jpg")
    assert find_evidence_center(case) == pytest.approx((79, 30), abs=3)


@pytest.mark.parametrize("is_mirrored", [False, True])
def test_region_accounts_for_breast_crop(run_explain, is_mirrored):
    pixels = np.pad(synthetic.generate_breast(700, 800, 0) * 0.8, ((300, 50), (0, 200))).astype(
        np.uint8
    )
    pixels = draw_spot(pixels, 250, 560, 25)[:, :: -1 if is_mirrored else 1]
    cv2.imwrite("a.png", pixels.astype(np.uint16) * 257)
    crop = stages.BreastCrop(inputs=("image",), outputs=("breast",))
    resize = stages.Resize(
        inputs=("breast",), outputs=("prepared",), width=32, height=32, method="area"
    )
    (case,) = run_explain(write_test_bundle([crop, resize], GRAYSCALE), "a.png")
    assert find_evidence_center(case) == pytest.approx((649 if is_mirrored else 250, 560), abs=8)
    assert case["maps"]["networks"]["net0"]["views"][0]["place"][2] < 500


def test_region_accounts_for_center_crop(run_explain, tmp_path):
    save_image(draw_spot(make_dark_noise(600, 300), 210, 220), tmp_path / "a.png")
    crop = stages.PillowResize(
        inputs=("image",), outputs=("prepared",), width=32, height=32, shorter_side=40
    )
    (case,) = run_explain(write_test_bundle([crop]), "a.png")
    assert find_evidence_center(case) == pytest.approx((210, 220), abs=5)


def test_tiles_map_to_their_source_regions(run_explain, tmp_path):
    pixels = draw_spot(make_dark_noise(300, 240), 250, 120, 8)
    pixels[:80, :100] = 255, 190, 255  # the first tile is masked as background, and is no evidence
    save_image(pixels, tmp_path / "a.png")
    preprocessing = [
        stages.Resize(inputs=("image",), outputs=("overview",), width=32, height=32, method="area"),
        stages.TileGrid(inputs=("image",), outputs=("large",), size=32, max_tiles_per_side=3),
        stages.TissueMask(
            inputs=("large",), outputs=("grid", "mask"), background_level=170, whiten=False
        ),
        stages.Tiles(inputs=("overview", "grid", "mask"), outputs=("prepared",)),
    ]
    (case,) = run_explain(write_test_bundle(preprocessing, tiled=True), "a.png")
    assert find_evidence_center(case) == pytest.approx((250, 120), abs=3)
    views = case["maps"]["networks"]["net0"]["views"]
    tiles = [[x, y, 100, 80] for y in (0, 80, 160) for x in (0, 100, 200)]
    assert np.array([view["place"] for view in views]) == pytest.approx(
        np.array([[0, 0, 300, 240], *tiles[1:]])
    )
    mean = np.mean([1 / (1 + np.exp(-view["log_odds"])) for view in views])
    assert mean == pytest.approx(case["result"]["probability"], abs=1e-4)


def test_consensus_weights_networks_equally(run_explain, tmp_path):
    save_image(draw_spot(make_dark_noise(200, 200), 50, 50), tmp_path / "a.png")
    (case,) = run_explain(write_test_bundle([RESIZE], weights=(5, -0.1)), "a.png")
    assert (
        read_orange_levels(case, "net0.png")[50, 50]
        > 50
        > -50
        > read_orange_levels(case, "net1.png")[50, 50]
    )
    assert not read_orange_levels(case, "consensus.png").any()


def test_every_per_case_stage_except_features_outputs_image():
    kinds = {kind for kind in typing.get_args(stages.AnyStage) if kind.per_case}
    assert {kind for kind in kinds if not kind.outputs_image} == {
        stages.ColorStatistics,
        stages.LbpHistogram,
        stages.SizeOutlier,
        stages.StainOutlier,
    }
