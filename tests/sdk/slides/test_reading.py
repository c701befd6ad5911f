"""Formats, levels, resolutions and damaged files."""

import numpy as np
import openslide
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import bcsdk
from bcsdk.slides.reader import Slide
from support.slides import (
    COLORS,
    NORMAL_MAP,
    PATIENT_NAME,
    SLIDE_WRITERS,
    TUMOR_MAP,
    create_label,
    damage_tile,
    draw_slide,
    list_positions,
    read_tiles,
    write_mrxs,
    write_slide_bundle,
    write_svs,
    write_tiff,
)


def assert_tiles_match(directory, tile_map, side):
    actual = {position: row["label"] for position, row in read_tiles(directory).items()}
    expected = dict.fromkeys(list_positions(tile_map, "b", side), "benign")
    assert actual == expected | dict.fromkeys(list_positions(tile_map, "M", side), "malignant")


def read_with_openslide(path, level, box):
    with openslide.OpenSlide(path) as slide:
        location = [round(edge * slide.level_downsamples[level]) for edge in box[:2]]
        region = slide.read_region(location, level, box[2:])
    return np.asarray(Image.alpha_composite(Image.new("RGBA", box[2:], "white"), region))[..., :3]


@pytest.mark.parametrize("suffix", SLIDE_WRITERS)
def test_each_format_gives_the_drawn_tiles(model, tmp_path, suffix, capfd):
    path = SLIDE_WRITERS[suffix](tmp_path / f"a.{suffix}", draw_slide(TUMOR_MAP, 2), 0.5)
    result = model.predict_slide(path, tmp_path / "out")
    assert (result.label, result.review) == ("malignant", False)
    assert result.slide == {
        "mpp": 0.5,
        "tile_count": 64,
        "positive_tile_count": 7,
        "largest_region_mm": 0.096,
        "damaged_tile_count": 0,
        "outlier_tile_count": 0,
    }
    assert_tiles_match(tmp_path / "out/a", TUMOR_MAP, 64)
    assert model.predict(path) == result
    written = b"".join(file.read_bytes() for file in (tmp_path / "out/a").iterdir())
    assert PATIENT_NAME.encode() not in written + result.to_json().encode()
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("writer", [write_tiff, write_svs])
def test_direct_reading_equals_openslide(tmp_path, writer):
    path = writer(tmp_path / "a.svs", draw_slide(TUMOR_MAP)[40:340, 30:])
    with Slide(str(path)) as slide:
        assert [*slide._jpeg_levels] == [0, 1]

        @given(st.integers(0, 1), st.tuples(*[st.integers(0, 360)] * 2, *[st.integers(1, 200)] * 2))
        def compare_region(level, box):
            expected = read_with_openslide(path, level, box)
            np.testing.assert_array_equal(slide.read_region(slide.levels[level], box), expected)

        compare_region()


@pytest.mark.parametrize("name", ["CMU-1-Small-Region.svs", "camelyon16_train_tumor_093.tif"])
def test_direct_reading_of_real_slides_equals_openslide(real_data, name):
    path = real_data / "wsi" / name
    box = 300, 500, 900, 700
    with Slide(str(path)) as slide:
        assert slide._jpeg_levels
        actual = slide.read_region(slide.levels[0], box)
    np.testing.assert_array_equal(actual, read_with_openslide(path, 0, box))


@pytest.mark.parametrize(
    ("scale", "downsamples", "expected_level"),
    [(4, (1, 2, 4, 8), 2), (3.75, (1, 4), 1), (3, (1, 2, 4), 1), (2, (1, 4), 0), (1, (1,), 0)],
)
def test_tiles_come_from_the_coarsest_sufficient_level(
    model, tmp_path, monkeypatch, scale, downsamples, expected_level
):
    path = write_tiff(tmp_path / "a.tif", draw_slide(TUMOR_MAP, scale), 1 / scale, downsamples)
    levels = []
    read_region = Slide.read_region
    monkeypatch.setattr(
        Slide,
        "read_region",
        lambda s, level, box: levels.append(level) or read_region(s, level, box),
    )
    model.predict_slide(path, tmp_path)
    assert levels[-1].number == expected_level
    assert_tiles_match(tmp_path / "a", TUMOR_MAP, round(32 * scale))


def test_tile_probabilities_equal_those_of_single_images(model, tmp_path, small_blocks):
    pixels = draw_slide(TUMOR_MAP)
    model.predict_slide(
        write_tiff(tmp_path / "a.tif", pixels, compression="zlib"), tmp_path, stride=20
    )
    tiles = read_tiles(tmp_path / "a")
    assert len(tiles) > 150
    for (x, y), row in tiles.items():
        expected = model.predict(pixels[y : y + 32, x : x + 32])
        assert (x % 20, y % 20, row["width"], row["height"]) == (0, 0, "32", "32")
        assert float(row["probability"]) == pytest.approx(expected.probability, abs=2e-6)
        assert (row["label"], row["review"]) == (expected.label, str(expected.review).lower())


def test_tile_size_defaults_to_that_of_the_resize_stage(tmp_path, slide_path):
    model = bcsdk.load(write_slide_bundle(tmp_path / "b.bcsdk", tile_size=None, mpp=2.0), threads=1)
    model.predict_slide(slide_path, tmp_path)
    assert_tiles_match(tmp_path / "tumor", TUMOR_MAP, 32)


@pytest.mark.parametrize("glass", [(238, 226, 242), (0, 0, 0), (255, 255, 255)])
def test_glass_of_any_color_is_skipped(model, tmp_path, glass):
    path = write_tiff(tmp_path / "a.tif", draw_slide(TUMOR_MAP, colors=COLORS | {".": glass}))
    model.predict_slide(path, tmp_path)
    assert_tiles_match(tmp_path / "a", TUMOR_MAP, 32)


def test_omitted_stored_tiles_are_background(model, tmp_path):
    pixels = draw_slide(TUMOR_MAP)
    with tifffile.TiffFile(
        write_tiff(tmp_path / "a.tif", pixels, downsamples=[1]), mode="r+"
    ) as tiff:
        tag = tiff.pages[0].tags["TileByteCounts"]
        tag.overwrite((*tag.value[:-1], 0))
    result = model.predict_slide(tmp_path / "a.tif")
    assert (result.review, result.slide["tile_count"]) == (False, 64)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mpp": None}, "does not record"),
        ({"resolution": (72, 72), "resolutionunit": "inch"}, "352.8 um/px"),
        ({"resolution": (1e4, 2e4)}, "not square"),
        ({"mpp": 4}, "too coarse"),
        ({"mpp": 0.06}, "smaller than one tile"),
    ],
)
def test_bad_resolution_is_an_error_that_names_the_option(model, tmp_path, options, message):
    path = write_tiff(tmp_path / "a.tif", draw_slide(TUMOR_MAP), **options)
    with pytest.raises(bcsdk.InputError, match=f"{message}.*--mpp"):
        model.predict(path)
    assert model.predict_slide(path, mpp=1).slide["tile_count"] == 64


def test_coarse_slide_needs_review(model, tmp_path):
    result = model.predict(write_tiff(tmp_path / "a.tif", draw_slide(TUMOR_MAP, 0.5), 2, [1]))
    assert (result.label, result.reason_codes) == ("malignant", ["low_resolution"])


@pytest.mark.parametrize("compression", ["jpeg", "zlib"])
@pytest.mark.parametrize("threads", [1, 2])
def test_damaged_tile_is_counted_and_costs_no_other(
    bundle_path, tmp_path, small_blocks, compression, threads, capfd
):
    path = write_tiff(tmp_path / "a.tif", draw_slide(TUMOR_MAP), compression=compression)
    damage_tile(path, 3, 2)
    result = bcsdk.load(bundle_path, threads=threads).predict_slide(path, tmp_path)
    assert (result.label, result.reason_codes) == ("malignant", ["damaged_tiles"])
    lost = {(x, y) for x in (128, 160) for y in (192, 224)}
    assert read_tiles(tmp_path / "a").keys() == {*list_positions(TUMOR_MAP, "bM")} - lost
    assert result.slide["damaged_tile_count"] == 4
    assert capfd.readouterr().err == ""


def test_damaged_thumbnail_level_hides_no_tissue(model, tmp_path, monkeypatch):
    monkeypatch.setattr("bcsdk.slides.tissue._MAX_THUMBNAIL_SIDE", 256)
    path = write_tiff(tmp_path / "a.tif", draw_slide(TUMOR_MAP))
    expected = model.predict(path)
    damage_tile(path, 1, 1, level=1)
    assert model.predict(path) == expected


def test_truncated_pyramid_is_not_read_as_one_image(model, slide_path):
    with tifffile.TiffFile(slide_path) as tiff:
        size_bytes = tiff.pages[1].offset
    slide_path.write_bytes(slide_path.read_bytes()[:size_bytes])
    (result,) = model.predict_many([slide_path])
    assert result.error_code == "corrupt_file"


@pytest.mark.parametrize("fraction", [0, 0.001, 0.3])
def test_truncated_slide_is_an_error(model, tmp_path, fraction):
    path = write_svs(tmp_path / "a.svs", draw_slide(TUMOR_MAP))
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    (result,) = model.predict_many([path])
    assert result.error_code == "corrupt_file"


@pytest.mark.parametrize(
    ("shape", "description"), [((96, 96), "label 96x96"), ((48, 96), "photograph")]
)
def test_tiled_label_is_not_a_level(tmp_path, shape, description):
    path = write_tiff(tmp_path / "a.tif", draw_slide(NORMAL_MAP))
    label = create_label()[: shape[0]]
    options = {"tile": (64, 64), "subfiletype": 1, "metadata": None, "append": True}
    tifffile.imwrite(path, label, description=description, **options)
    assert openslide.OpenSlide(path).level_count == 3
    with Slide(str(path)) as slide:
        assert [level.number for level in slide.levels] == [0, 1]


def test_scanned_area_is_the_origin_of_the_geojson_only(model, tmp_path):
    path = write_mrxs(tmp_path / "a.mrxs", draw_slide(TUMOR_MAP), margin_tile_count=5)
    model.predict_slide(path, tmp_path / "out")
    expected = list_positions(TUMOR_MAP, "bM")
    assert [*read_tiles(tmp_path / "out/a")] == [(x + 320, y + 320) for x, y in expected]
    assert '"coordinates":[[[64,64],' in (tmp_path / "out/a/tiles.geojson").read_text()


def test_small_tiled_tiff_is_one_image(model, tmp_path):
    path = write_tiff(tmp_path / "a.tif", draw_slide("M"), downsamples=[1])
    result = model.predict(path)
    assert (result.label, result.slide) == ("malignant", None)
