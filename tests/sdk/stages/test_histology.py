"""The tissue mask, stain normalization and tiling stages."""

import cv2
import numpy as np
import pytest

import bcsdk_kernels
from bcsdk.errors import InputError
from bcsdk.stages import Macenko, TileGrid, Tiles, TissueMask
from bcsdk_export.common.threads import create_training_context
from bcsdk_export.synthetic import stained_tissue

TISSUE = np.minimum(stained_tissue(96, 64, 0), 200)
FULL_MASK = np.full(TISSUE.shape[:2], 255, np.uint8)


def run_stage(stage_class, *inputs, **parameters):
    return stage_class(inputs=("a",), outputs=("b",), **parameters).build(
        create_training_context()
    )(*inputs)


def test_tissue_mask_whitens_only_background():
    image = TISSUE.copy()
    image[:, 48:] = 235
    image[10, 70] = 0  # a speck of dust
    image[10, 10] = 235  # a pinhole
    masked, mask = run_stage(TissueMask, image)
    assert mask[:, :48].all()
    assert not mask[:, 48:].any()
    np.testing.assert_array_equal(masked[:, :48], image[:, :48])
    assert (masked[:, 48:] == 255).all()


def test_image_without_background_is_all_tissue():
    assert run_stage(TissueMask, TISSUE)[1].all()


def test_image_without_tissue_is_an_error():
    background = np.random.default_rng(0).integers(228, 240, TISSUE.shape, np.uint8)
    with pytest.raises(InputError, match="no tissue"):
        run_stage(TissueMask, background)


def test_pale_and_dark_slides_normalize_alike():
    concentrations = np.random.default_rng(0).uniform(0.15, 0.45, (64, 96, 2))
    density = concentrations @ [[0.65, 0.70, 0.29], [0.2, 0.8, 0.5]]
    dark = (240 * np.exp(-density)).round().astype(np.uint8)
    pale = (255 * np.exp(-density / 2)).round().astype(np.uint8)
    stage = Macenko(inputs=("a",), outputs=("b",))
    reference = bcsdk_kernels.StainReference(stage.hematoxylin, stage.eosin, (1.5, 0.8))
    expected = bcsdk_kernels.macenko(dark, reference)
    np.testing.assert_array_equal(run_stage(Macenko, dark, FULL_MASK), expected)
    assert cv2.absdiff(run_stage(Macenko, pale, FULL_MASK), expected).mean() < 4


def test_slide_with_saturated_channel_is_unchanged():
    image = TISSUE.copy()
    image[..., 2] = 255
    np.testing.assert_array_equal(run_stage(Macenko, image, FULL_MASK), image)


@pytest.mark.parametrize(("size", "max_tiles", "shape"), [(30, 9, (60, 90)), (16, 2, (32, 32))])
def test_grid_size_is_multiple_of_tile_size(size, max_tiles, shape):
    assert run_stage(TileGrid, TISSUE, size=size, max_tiles_per_side=max_tiles).shape == (*shape, 3)


def test_tiles_without_tissue_are_skipped():
    overview = TISSUE[::2, ::3]
    mask = FULL_MASK.copy()
    mask[:32] = mask[:, 34:64] = 0
    tiles = run_stage(Tiles, overview, TISSUE, mask)
    np.testing.assert_array_equal(tiles, [overview, TISSUE[32:, :32], TISSUE[32:, 64:]])
    assert len(run_stage(Tiles, overview, overview, FULL_MASK[:32, :32])) == 1
