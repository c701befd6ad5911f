"""The slide's one result, and its review reasons."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

import bcsdk
from bcsdk.bundle.manifest import Decision, OperatingPoint
from bcsdk.reasons import ReasonCode, format_reason
from bcsdk.slides.grid import TileGrid
from bcsdk.slides.reader import Level
from bcsdk.slides.records import REASON_BITS, create_record_type, iter_bands
from bcsdk.slides.summary import SlideAggregator
from bcsdk.stages import Join, Network, Resize, SizeOutlier
from support.slides import NORMAL_MAP, TUMOR_MAP, draw_slide, write_slide_bundle, write_tiff


def aggregate(probabilities, step=1, outlier_count=0):
    """Aggregate a matrix of probabilities, in which NaN is background, in bands of three rows."""
    rows, columns = np.nonzero(~np.isnan(probabilities))
    records = np.zeros(len(rows), create_record_type(2, 0))
    records["row"], records["column"] = rows, columns
    records["probability"] = probabilities[rows, columns]
    records["label"] = records["probability"] >= 0.5
    records["reasons"][:outlier_count] = REASON_BITS["stain_outlier"]
    grid = TileGrid(1.0, 0, 0, *probabilities.shape, 60, 60 // step, Level(0, 0, 0, 1), 60)
    aggregator = SlideAggregator(grid, [1])
    for band in iter_bands(records[:, None], 3):
        aggregator.add_records(band)
    return aggregator


@given(st.integers(0, 2**32), st.integers(1, 3), st.floats(0, 0.6))
def test_streaming_rule_equals_scipy_on_the_whole_matrix(seed, step, background_fraction):
    random = np.random.default_rng(seed)
    probabilities = random.random(random.integers(4, 24, 2)) ** random.uniform(0.3, 2)
    probabilities[random.random(probabilities.shape) < background_fraction] = np.nan
    aggregator = aggregate(probabilities, step)
    corners = np.zeros((step + 1,) * 2, bool)
    corners[::step, ::step] = True
    filled = np.nan_to_num(probabilities, nan=-1)
    expected = ndimage.minimum_filter(filled, footprint=corners, mode="constant", cval=-1).max()
    tile = aggregator.deciding_tile
    assert (-1 if tile is None else tile["probability"]) == expected
    boxes = ndimage.find_objects(ndimage.label(filled >= 0.5)[0])
    lengths = [(s.stop - s.start - 1) * 60 // step + 60 for box in boxes for s in box]
    assert aggregator.largest_region_mm == max(lengths, default=0) / 1000
    assert aggregator.positive_tile_count == (filled >= 0.5).sum()


@pytest.mark.parametrize(("outlier_count", "expected_count"), [(25, 0), (26, 1)])
def test_over_a_quarter_of_outliers_needs_review(outlier_count, expected_count):
    reasons = aggregate(np.zeros((10, 10)), outlier_count=outlier_count).list_review_reasons()
    assert reasons == [format_reason(ReasonCode.OUTLIER_TILES, "26 of 100")] * expected_count


@pytest.mark.parametrize(
    ("tile_map", "expected_label", "expected_codes"),
    [
        (NORMAL_MAP, "benign", []),
        (TUMOR_MAP.replace("MMM", "bbb"), "benign", []),
        (TUMOR_MAP.replace("MMM", "MMb"), "malignant", []),
        (TUMOR_MAP.replace("MMM", "MMb").replace("MMb", "Mbb", 1), "benign", []),
        (TUMOR_MAP.replace("M", "?"), None, ["borderline"]),
        (NORMAL_MAP.replace("bbbbbbbb", "bMMMMMMb", 1), "benign", ["narrow_region"]),
        (NORMAL_MAP.replace("b", "."), "benign", ["little_tissue"]),
        (TUMOR_MAP.replace("b", "."), "malignant", ["little_tissue"]),
    ],
    ids=["normal", "stray", "square", "corner", "borderline", "line", "blank", "scant"],
)
def test_label_and_reasons(model, tmp_path, tile_map, expected_label, expected_codes):
    result = model.predict(write_tiff(tmp_path / "a.tif", draw_slide(tile_map)))
    assert result.label == (expected_label or result.label)
    assert (result.review, result.reason_codes) == (bool(expected_codes), expected_codes)
    assert result.probabilities["malignant"] == result.probability
    assert sum(result.probabilities.values()) == pytest.approx(1)


@pytest.mark.parametrize("stride", [4, 11, 16, 24, 32, 64])
def test_stray_tile_does_not_decide_at_any_stride(model, tmp_path, stride):
    path = write_tiff(tmp_path / "a.tif", draw_slide(TUMOR_MAP.replace("MMM", "bbb")))
    assert model.predict_slide(path, stride=stride).label == "benign"


def test_stride_of_many_tiles_samples_the_slide(model, tmp_path):
    path = write_tiff(tmp_path / "a.tif", draw_slide("bb bb"))
    assert model.predict_slide(path, stride=700).slide["tile_count"] == 1


def test_operating_point_applies_to_the_slide(bundle_path, tmp_path):
    path = write_tiff(tmp_path / "a.tif", draw_slide(NORMAL_MAP))
    result = bcsdk.load(bundle_path, threads=1, operating_point="screening").predict(path)
    assert (result.label, result.slide["positive_tile_count"]) == ("malignant", 64)


def test_flagged_tiles_are_counted(tmp_path, slide_path):
    stages = (
        SizeOutlier(inputs=("image",), outputs=("size",), min_side=100, max_side=200),
        Join(inputs=("size",), outputs=("odd_size",)),
        Resize(inputs=("image",), outputs=("small",), width=16, height=16),
        Network(inputs=("small",), outputs=("net",), file="net.onnx"),
    )
    decision = Decision(
        probabilities="net",
        operating_points={"standard": OperatingPoint(0.5, (0.45, 0.55))},
        flags={"odd_size": format_reason(ReasonCode.SIZE_OUTLIER)},
    )
    path = write_slide_bundle(tmp_path / "b.bcsdk", stages=stages, decisions={"net": decision})
    result = bcsdk.load(path, threads=1).predict(slide_path)
    assert (result.reason_codes, result.slide["outlier_tile_count"]) == (["outlier_tiles"], 64)
