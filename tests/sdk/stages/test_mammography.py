"""The breast, filter and texture stages, against SciPy and scikit-image."""

import msgspec
import numpy as np
import pytest
from scipy import ndimage
from skimage.feature import local_binary_pattern
from skimage.morphology import disk

from bcsdk import InputError, stages
from bcsdk_export.common.threads import create_training_context
from bcsdk_export.synthetic import generate_breast

NOISE = np.random.default_rng(0).integers(0, 256, (40, 52), np.uint8)


def run_stage(kind, image, **parameters):
    """Decode a stage from its manifest entry, and apply it to `image`."""
    entry = {"kind": kind, "inputs": ["image"], "outputs": ["out"], **parameters}
    return msgspec.convert(entry, stages.AnyStage).build(create_training_context(1))(image)


@pytest.mark.parametrize("scale", [1, 5])
def test_breast_crop_removes_labels_and_film_edges(scale):
    clean = generate_breast(200 * scale + 1, 260 * scale + 3, 0)
    film = np.maximum(clean, 9)
    film[15 * scale : 45 * scale, 150 * scale : 190 * scale] = 255  # a label
    film[130 * scale : 132 * scale] = 250  # a scratch that joins the breast to the film's edge
    film[:, -3 * scale :] = 255
    actual = run_stage("breast", film)
    rows, columns = ndimage.find_objects((clean > 0).astype(int))[0]
    margin = np.subtract(actual.shape, (rows.stop - rows.start, columns.stop))
    assert (margin >= 0).all() and (margin <= 14 * scale).all()
    assert actual[0, -1] == 0 and actual.max() < 255
    assert (actual > 9).sum() == pytest.approx((clean > 9).sum(), rel=0.01)


@pytest.mark.parametrize("level", [255, 140])
@pytest.mark.parametrize(
    "widths",
    [((30, 30), (30, 30)), ((0, 0), (0, 300)), ((0, 0), (40, 0)), ((50, 0), (0, 0))],
    ids=["border", "wide strip", "chest wall", "top"],
)
def test_breast_crop_excludes_frame(widths, level):
    clean = generate_breast(600, 780, 0)
    expected = run_stage("breast", clean)
    actual = run_stage("breast", np.pad(clean, widths, constant_values=level))
    np.testing.assert_allclose(actual.shape, expected.shape, rtol=0.04)
    assert actual.sum() == pytest.approx(expected.sum(), rel=0.04)


def test_breast_crop_excludes_white_wedge_but_not_saturated_tissue():
    clean = generate_breast(600, 780, 0)
    clean[330:450, :150] = 255
    rows, columns = np.indices(clean.shape)
    actual = run_stage("breast", np.where(columns > 430 + rows // 8, 255, clean))
    assert (actual == 255).sum() == (clean == 255).sum()
    assert actual.sum() == pytest.approx(clean.sum(), rel=0.02)


def test_breast_crop_rejects_white_background():
    with pytest.raises(InputError, match="white background"):
        run_stage("breast", ~generate_breast(600, 780, 0))


def test_breast_crop_rejects_specks():
    specks = np.zeros((200, 200), np.uint8)
    specks[::20, ::20] = 255
    with pytest.raises(InputError, match="no breast"):
        run_stage("breast", specks)


def test_filters_match_scipy():
    smooth = ndimage.gaussian_filter(NOISE.astype(float), 1.5, mode="mirror")
    np.testing.assert_allclose(run_stage("gaussian", NOISE, sigma=1.5), smooth, atol=1.5)
    median = ndimage.median_filter(NOISE, 5, mode="nearest")
    np.testing.assert_array_equal(run_stage("median", NOISE, radius=2), median)
    np.testing.assert_allclose(run_stage("stretch", NOISE // 5 + 70), NOISE // 5 * 5, atol=0.5)


@pytest.mark.parametrize(
    ("operation", "reference"),
    [
        ("erode", ndimage.grey_erosion),
        ("dilate", ndimage.grey_dilation),
        ("opening", ndimage.grey_opening),
        ("closing", ndimage.grey_closing),
        ("gradient", ndimage.morphological_gradient),
        ("top_hat", ndimage.white_tophat),
    ],
)
def test_morphology_matches_scipy(operation, reference):
    for name, footprint in (("disk", disk(2)), ("square", np.ones((5, 5)))):
        actual = run_stage("morphology", NOISE, operation=operation, radius=2, footprint=name)
        np.testing.assert_array_equal(actual, reference(NOISE, footprint=footprint))


def test_lbp_features_are_square_roots_of_cell_frequencies():
    expected = [
        np.bincount(cell.ravel().astype(int), minlength=6) / cell.size
        for radius in (1, 3)
        for half in np.vsplit(local_binary_pattern(NOISE, 4, radius, "uniform"), 2)
        for cell in np.hsplit(half, 2)
    ]
    actual = run_stage("lbp_histogram", NOISE, points=4, radii=[1, 3], cells=2)
    np.testing.assert_allclose(actual**2, np.ravel(expected), atol=1e-6)
