"""The stage kernels that replace a library's calls, against that library."""

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage

from bcsdk_kernels import disk, stages
from support.images import make_noise

SIDES = st.integers(1, 90)
SEEDS = st.integers(0, 1000)


def make_blobs(shape, seed):
    """Return dark and bright regions with holes and thin bridges, and no level near white."""
    noise = np.random.default_rng(seed).normal(size=shape)
    return np.uint8(ndimage.gaussian_filter(noise, 2) > 0.03) * 120 + make_noise(shape, 20, seed)


@pytest.mark.parametrize("method", ["BILINEAR", "BICUBIC"])
def test_antialiased_resize_equals_pillow(isa, method):
    rng = np.random.default_rng(0)
    for seed in range(100):
        height, width, new_height, new_width = rng.integers(1, 90, 4).tolist()
        image = make_noise((height, width, 3) if seed % 2 else (height, width), seed=seed)
        expected = Image.fromarray(image).resize((new_width, new_height), Image.Resampling[method])
        actual = stages.resize_antialiased(image, new_width, new_height, 0, method == "BICUBIC")
        np.testing.assert_array_equal(actual, expected)


@given(SIDES, SIDES)
def test_center_crop_equals_pillow(height, width):
    image = make_noise((height, width, 3))
    scaled_width, scaled_height, left, top = stages.get_crop_window(width, height, 20, 17, 24)
    assert min(scaled_width, scaled_height) == 24
    assert (left, top) == (round((scaled_width - 20) / 2), round((scaled_height - 17) / 2))
    scaled = Image.fromarray(image).resize((scaled_width, scaled_height), Image.Resampling.BICUBIC)
    expected = np.asarray(scaled)[top : top + 17, left : left + 20]
    np.testing.assert_array_equal(stages.resize_antialiased(image, 20, 17, 24, True), expected)


def test_convert_image_rounds_every_level():
    levels = np.arange(65536, dtype=np.uint16).reshape(256, 256)
    np.testing.assert_array_equal(stages.convert_image(levels, False), np.rint(levels / 257))


@pytest.mark.parametrize(
    "index", [np.s_[2:9, 3:20], np.s_[::-1], np.s_[:, ::2], np.s_[..., ::-1], np.s_[:1, :1]]
)
def test_convert_image_reads_any_strides(index):
    view = make_noise((12, 30, 3))[index]
    np.testing.assert_array_equal(stages.convert_image(view, False), view)
    np.testing.assert_array_equal(stages.convert_image(view, True), view[..., 1])


@given(SEEDS)
def test_tissue_mask_equals_opencv(seed):
    image = np.stack(
        [make_noise((50, 61)), make_blobs((50, 61), seed) + 100, make_noise((50, 61))], 2
    )
    level, expected = cv2.threshold(image[..., 1], 0, 255, cv2.THRESH_BINARY_INV | cv2.THRESH_OTSU)
    assert level >= 115
    for operation in (cv2.MORPH_CLOSE, cv2.MORPH_OPEN):
        expected = cv2.morphologyEx(expected, operation, disk(2))
    whitened, mask = stages.mask_tissue(image, 115, 2, 0.0, True)
    np.testing.assert_array_equal(mask, expected)
    np.testing.assert_array_equal(whitened, np.where(expected[..., None], image, 255))


@given(SEEDS)
def test_breast_crop_keeps_largest_opencv_contour(seed):
    image = make_blobs((70, 90), seed)
    smooth = cv2.medianBlur(image, 3)
    otsu, _ = cv2.threshold(smooth, 0, 255, cv2.THRESH_OTSU)
    background = np.median(smooth[smooth <= otsu])
    foreground = np.uint8(smooth > background + (otsu - background) / 4)
    contours, _ = cv2.findContours(foreground, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    largest = max(contours, key=cv2.contourArea)
    mask = cv2.drawContours(np.zeros_like(image), [largest], 0, 255, cv2.FILLED)
    actual, box = stages.crop_breast(image, 0.0)
    x, y, width, height = box
    assert box == cv2.boundingRect(mask)
    np.testing.assert_array_equal(actual, (image & mask)[y : y + height, x : x + width])


@pytest.mark.parametrize("shape", [(1, 2, 1), (2, 7, 33), (3, 12, 64)])
def test_squared_distance_matches_numpy(isa, shape):
    rng = np.random.default_rng(0)
    matrices = rng.normal(size=shape)
    features = rng.normal(size=(5, shape[2]))
    offsets = (features[:, None] - matrices[:, 0]) * matrices[:, 1]
    projections = np.einsum("ntd,tkd->ntk", offsets, matrices[:, 2:])
    expected = ((offsets**2).sum(2) - (projections**2).sum(2)).max(1)
    np.testing.assert_allclose(stages.compute_squared_distance(matrices, features), expected, 1e-4)
    with pytest.raises(ValueError, match="features must have"):
        stages.compute_squared_distance(matrices, np.zeros((1, shape[2] + 1)))


def test_kernels_reject_other_formats():
    with pytest.raises(TypeError, match="uint8 or uint16"):
        stages.compute_stain_deviation(np.zeros((9, 9, 3)))
    with pytest.raises(ValueError, match="must be RGB"):
        stages.compute_color_statistics(make_noise((9, 9)))
    with pytest.raises(ValueError, match="channel_count must be 1; got 3"):
        stages.crop_breast(make_noise((9, 9, 3)), 0.0)
