"""A slide's files, and its checkpoint."""

import json
import os
import shutil

import numpy as np
import pytest
from PIL import Image

import bcsdk
from bcsdk.runtime.slides.tiles import TilePredictor
from bcsdk.system.cache import get_cache_path
from support.slides import (
    NORMAL_MAP,
    TUMOR_MAP,
    damage_tile,
    draw_slide,
    read_tiles,
    write_slide_bundle,
    write_tiff,
)

OUTPUT_NAMES = "heatmap.png", "tiles.csv", "tiles.geojson"


def read_outputs(directory):
    return [(directory / name).read_bytes() for name in OUTPUT_NAMES]


@pytest.fixture
def block_log(monkeypatch, small_blocks):
    """Lists the predicted blocks. The run is interrupted once it has `interrupt_at` of them."""

    class BlockLog(list):
        interrupt_at = None

    log = BlockLog()
    predict_block = TilePredictor.predict_block

    def log_block(predictor, block):
        if len(log) == log.interrupt_at:
            log.interrupt_at = None
            raise KeyboardInterrupt
        log.append((block.rows[0], block.columns[0]))
        return predict_block(predictor, block)

    monkeypatch.setattr(TilePredictor, "predict_block", log_block)
    return log


def test_geojson_has_a_qupath_tile_for_each_csv_row(model, slide_path, tmp_path, small_blocks):
    model.predict_slide(slide_path, tmp_path)
    csv_text = (tmp_path / "tumor/tiles.csv").read_text()
    assert csv_text.startswith("minx,miny,width,height,probability,label,review\n")
    collection = json.loads((tmp_path / "tumor/tiles.geojson").read_text())
    assert collection["type"] == "FeatureCollection"
    tiles = read_tiles(tmp_path / "tumor").items()
    for feature, ((x, y), row) in zip(collection["features"], tiles, strict=True):
        ring = [[x, y], [x + 32, y], [x + 32, y + 32], [x, y + 32], [x, y]]
        assert feature["geometry"] == {"type": "Polygon", "coordinates": [ring]}
        properties = feature["properties"]
        assert (feature["type"], properties["objectType"]) == ("Feature", "tile")
        assert properties["classification"]["name"] == row["label"]
        assert properties["measurements"] == {"probability": float(row["probability"]), "review": 0}


def test_blank_slide_has_empty_outputs(model, tmp_path):
    path = write_tiff(tmp_path / "a.tif", draw_slide(NORMAL_MAP.replace("b", ".")))
    assert model.predict_slide(path, tmp_path).slide["tile_count"] == 0
    assert read_tiles(tmp_path / "a") == {}
    assert json.loads((tmp_path / "a/tiles.geojson").read_text())["features"] == []


def test_class_names_stay_text(tmp_path, slide_path):
    classes = "=1+1", 'a "b", c'
    path = write_slide_bundle(tmp_path / "b.bcsdk", classes=classes, malignant=classes[1:])
    bcsdk.load(path, threads=1).predict_slide(slide_path, tmp_path)
    assert {row["label"] for row in read_tiles(tmp_path / "tumor").values()} == {
        "'=1+1",
        classes[1],
    }
    features = json.loads((tmp_path / "tumor/tiles.geojson").read_text())["features"]
    assert {item["properties"]["classification"]["name"] for item in features} == set(classes)


@pytest.mark.parametrize("stride", [32, 8])
def test_heatmap_colors_lie_over_their_tiles(model, slide_path, tmp_path, stride):
    damage_tile(slide_path, 4, 1)
    model.predict_slide(slide_path, tmp_path, stride=stride)
    pixels = np.asarray(Image.open(tmp_path / "tumor/heatmap.png"), int)
    side = pixels.shape[1] // 12
    glass, benign, malignant, damaged = (
        pixels[row * side + side // 2, column * side + side // 2]
        for row, column in ((0, 10), (6, 6), (3, 4), (8, 3))
    )
    assert np.ptp(glass) == 0 and glass[0] > 230
    assert benign[2] > benign[0] + 50 and malignant[0] > malignant[2] + 80
    assert damaged.max() < 50
    legend = pixels[12 * side :]
    assert {(44, 96, 190), (190, 0, 25)} <= set(map(tuple, legend.reshape(-1, 3).tolist()))


def test_slides_with_one_stem_get_separate_directories(model, slide_path, tmp_path, caplog):
    other_path = write_tiff(tmp_path / "tumor.tiff", draw_slide(NORMAL_MAP))
    for path in (slide_path, other_path, other_path, slide_path):
        model.predict_slide(path, tmp_path / "out")
    labels = {
        directory.name: {row["label"] for row in read_tiles(directory).values()}
        for directory in (tmp_path / "out").iterdir()
    }
    assert labels == {"tumor": {"benign", "malignant"}, "tumor-2": {"benign"}}
    assert "out/tumor-2" in caplog.text


def test_stem_of_dots_stays_inside_the_output_directory(model, slide_path, tmp_path):
    model.predict_slide(slide_path.rename(tmp_path / "...tif"), tmp_path / "out")
    assert len([*tmp_path.glob("out/*/tiles.csv")]) == 1


def test_outputs_do_not_depend_on_blocks_or_threads(bundle_path, slide_path, tmp_path, request):
    expected = bcsdk.load(bundle_path, threads=1).predict_slide(
        slide_path, tmp_path / "a", stride=16
    )
    request.getfixturevalue("small_blocks")
    actual = bcsdk.load(bundle_path, threads=3).predict_slide(slide_path, tmp_path / "b", stride=16)
    assert actual == expected
    assert read_outputs(tmp_path / "b/tumor") == read_outputs(tmp_path / "a/tumor")


@pytest.mark.parametrize("torn_byte_count", [0, 5])
def test_interrupted_slide_resumes(model, slide_path, tmp_path, block_log, torn_byte_count):
    expected = model.predict_slide(slide_path, tmp_path / "a")
    blocks = list(block_log)
    block_log.clear()
    block_log.interrupt_at = 7
    with pytest.raises(KeyboardInterrupt):
        model.predict_slide(slide_path, tmp_path / "b")
    directory = tmp_path / "b/tumor"
    assert sorted(os.listdir(directory)) == [".checkpoint", ".slide"]
    checkpoint_path = directory / ".checkpoint"
    os.truncate(checkpoint_path, checkpoint_path.stat().st_size - torn_byte_count)
    assert model.predict_slide(slide_path, tmp_path / "b") == expected
    assert block_log[7:] == blocks[6 if torn_byte_count else 7 :]
    assert read_outputs(directory) == read_outputs(tmp_path / "a/tumor")
    assert sorted(os.listdir(directory)) == [".slide", *OUTPUT_NAMES]


def test_slide_without_outputs_resumes_from_the_cache(model, slide_path, block_log):
    block_log.interrupt_at = 7
    with pytest.raises(KeyboardInterrupt):
        model.predict(slide_path)
    assert model.predict(slide_path).slide["tile_count"] == 64
    assert len(block_log) == len(set(block_log))
    assert os.listdir(get_cache_path("slides")) == []


@pytest.mark.parametrize("change", ["slide", "stride", "operating point"])
def test_checkpoint_of_another_run_is_ignored(bundle_path, slide_path, tmp_path, block_log, change):
    block_log.interrupt_at = 7
    with pytest.raises(KeyboardInterrupt):
        bcsdk.load(bundle_path, threads=1).predict_slide(slide_path, tmp_path / "a")
    if change == "slide":
        other_path = write_tiff(tmp_path / "b.tif", draw_slide(TUMOR_MAP.replace("MMM", "bbb")))
        shutil.copy(other_path, slide_path)
    point = "screening" if change == "operating point" else None
    model = bcsdk.load(bundle_path, threads=1, operating_point=point)
    for name in "ab":
        model.predict_slide(slide_path, tmp_path / name, stride=24 if change == "stride" else None)
    assert read_outputs(tmp_path / "a/tumor") == read_outputs(tmp_path / "b/tumor")
