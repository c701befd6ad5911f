import subprocess
import sys

import cv2
import numpy as np
import pytest
import skimage.morphology
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from bcsdk_kernels.morphology import closing, dilate, disk, erode, gradient, opening, top_hat
from bcsdk_kernels.nonflat import dilate_nonflat, erode_nonflat

OPERATIONS = {
    erode: cv2.MORPH_ERODE,
    dilate: cv2.MORPH_DILATE,
    opening: cv2.MORPH_OPEN,
    closing: cv2.MORPH_CLOSE,
    gradient: cv2.MORPH_GRADIENT,
    top_hat: cv2.MORPH_TOPHAT,
}
DTYPES = [np.uint8, np.uint16, np.float32]


def make_noise(shape, dtype=np.uint8):
    """Return Gaussian noise, for which the extrema of large windows still vary with position."""
    values = np.random.default_rng(shape).normal(0, 1, shape)
    if dtype == np.float32:
        return values.astype(dtype)
    return (np.clip(0.5 + values / 8, 0, 1) * np.iinfo(dtype).max).astype(dtype)


def make_ones(*shape):
    return np.ones(shape, np.uint8)


FOOTPRINTS = {
    "point": make_ones(1, 1),
    "cross": disk(1),
    "disk": disk(7),
    "large disk": disk(25),
    "square": make_ones(3, 3),
    "even": make_ones(2, 4),
    "large square": make_ones(51, 51),
    "row": make_ones(1, 150),
    "column": make_ones(150, 1),
    "ellipse": cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (12, 40)),
    "ring": disk(20) - np.pad(disk(12), 8),
    "diagonal": np.eye(11, dtype=np.uint8),
    "slant": np.triu(np.tril(make_ones(40, 40), 12), -12),
    "corner": np.pad(make_ones(1, 1), ((0, 6), (8, 0))),
    "scatter": (make_noise((9, 14)) > 128).astype(np.uint8),
}


def assert_matches_opencv(image, footprint, threads=None):
    for operation, opencv_code in OPERATIONS.items():
        actual = operation(image, footprint, threads=threads)
        expected = cv2.morphologyEx(image, opencv_code, footprint).reshape(image.shape)
        assert actual.dtype == image.dtype
        np.testing.assert_array_equal(actual, expected, operation.__name__)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", FOOTPRINTS)
def test_morphology_matches_opencv(isa, dtype, name):
    assert_matches_opencv(make_noise((90, 101), dtype), FOOTPRINTS[name])


@pytest.mark.parametrize("dtype", DTYPES)
def test_morphology_matches_sliding_window_around_vector_width(isa, dtype):
    for width in (1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129):
        image = make_noise((6, width), dtype)
        for footprint in (make_ones(3, 3), disk(1), disk(5)):
            # For a disk or a square, edge padding adds no new value to any window.
            padded = np.pad(image, len(footprint) // 2, "edge")
            windows = np.lib.stride_tricks.sliding_window_view(padded, footprint.shape)
            neighborhoods = windows[..., footprint == 1]
            np.testing.assert_array_equal(erode(image, footprint), neighborhoods.min(-1))
            np.testing.assert_array_equal(dilate(image, footprint), neighborhoods.max(-1))


@given(
    shape=st.tuples(st.integers(1, 50), st.integers(1, 80), st.integers(1, 4)),
    size=st.tuples(st.integers(1, 45), st.integers(1, 45)),
    density=st.sampled_from([0, 0.05, 0.5, 0.97, 1]),
    dtype=st.sampled_from(DTYPES),
    seed=st.integers(0, 999),
)
def test_morphology_matches_opencv_for_random_footprints(shape, size, density, dtype, seed):
    rng = np.random.default_rng(seed)
    footprint = (rng.random(size) < density).astype(np.uint8)
    footprint.flat[rng.integers(footprint.size)] = 1
    assert_matches_opencv(make_noise(shape, dtype), footprint)


@pytest.mark.parametrize("name", FOOTPRINTS)
def test_morphology_matches_opencv_for_single_pixel(name):
    assert_matches_opencv(np.array([[7]], np.uint8), FOOTPRINTS[name])


@pytest.mark.parametrize("footprint", [disk(9), make_ones(40, 21)])
def test_morphology_matches_opencv_with_multiple_threads(footprint):
    assert_matches_opencv(make_noise((1000, 800), np.float32), footprint, threads=3)


def test_disk_matches_scikit_image():
    for radius in (0, 1, 2, 7, 25):
        np.testing.assert_array_equal(disk(radius), skimage.morphology.disk(radius))
    with pytest.raises(ValueError, match="0 to 2047"):
        disk(-1)


def test_erode_is_independent_of_layout_and_footprint_dtype():
    image = make_noise((30, 50), np.uint16)
    footprint = FOOTPRINTS["scatter"]
    read_only = np.broadcast_to(image, image.shape)
    for view in (image[::-2, 1::3], image.T, image.astype(">u2"), read_only):
        expected = cv2.erode(np.array(view, np.uint16, order="C"), footprint)
        np.testing.assert_array_equal(erode(view, footprint), expected)
    weighted = footprint * (make_noise(footprint.shape) | 1)
    equivalent_footprints = (
        footprint == 1,
        footprint * 1.0,
        footprint.tolist(),
        footprint.T.copy().T,
        weighted,
    )
    for equivalent in equivalent_footprints:
        np.testing.assert_array_equal(erode(image, equivalent), cv2.erode(image, footprint))


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_morphology_rejects_non_finite_image(isa, value):
    for index in (0, 777, -1):
        image = make_noise((40, 37), np.float32)
        image.flat[index] = value
        for operation in (*OPERATIONS, erode_nonflat, dilate_nonflat):
            with pytest.raises(ValueError, match="must be finite"):
                operation(image, disk(1))


@pytest.mark.parametrize(
    ("image", "footprint", "error", "message"),
    [
        (np.zeros((4, 4)), disk(1), TypeError, "uint8 or uint16 or float32; got float64"),
        (make_ones(4), disk(1), ValueError, r"got shape \(4,\)"),
        (make_ones(0, 4), disk(1), ValueError, "not empty"),
        (make_ones(4, 4), 3, ValueError, "2-D"),
        (make_ones(4, 4), make_ones(0, 3), ValueError, "2-D"),
        (make_ones(4, 4), make_ones(1, 4097), ValueError, "4096"),
        (make_ones(4, 4), 0 * disk(1), ValueError, "all zeros"),
        (make_ones(4, 4), disk(1) / 2, ValueError, "erode_nonflat"),
        (make_ones(4, 4), [["a"]], TypeError, "booleans or numbers"),
    ],
)
def test_erode_rejects_invalid_arguments(image, footprint, error, message):
    with pytest.raises(error, match=message):
        erode(image, footprint)


@given(
    shape=st.tuples(st.integers(1, 12), st.integers(1, 70)),
    size=st.tuples(st.sampled_from([1, 3, 5, 9]), st.sampled_from([1, 3, 5, 9])),
)
def test_nonflat_matches_scipy(shape, size):
    image = make_noise(shape, np.float32).astype(float)
    element = make_noise(size, np.float32).astype(float)
    # SciPy mirrors the element of a dilation.
    dilated = ndimage.grey_dilation(
        image, structure=element[::-1, ::-1], mode="constant", cval=-np.inf
    )
    eroded = ndimage.grey_erosion(image, structure=element, mode="constant", cval=np.inf)
    np.testing.assert_array_equal(dilate_nonflat(image, element), dilated)
    np.testing.assert_array_equal(erode_nonflat(image, element), eroded)


@pytest.mark.parametrize("name", ["disk", "even", "scatter"])
def test_nonflat_with_zero_heights_matches_flat(name):
    image = make_noise((600, 500))
    footprint = FOOTPRINTS[name]
    element = np.where(footprint, 0, -np.inf)
    for nonflat, flat in ((erode_nonflat, erode), (dilate_nonflat, dilate)):
        result = nonflat(image, element, threads=3)
        assert result.dtype == np.float32
        np.testing.assert_array_equal(result, flat(image, footprint))


def test_nonflat_accepts_one_element_per_channel():
    feature_maps = make_noise((2, 3, 7, 9), np.float32)
    elements = make_noise((3, 3, 3), np.float32)
    expected = [
        [dilate_nonflat(*pair) for pair in zip(sample, elements, strict=True)]
        for sample in feature_maps
    ]
    np.testing.assert_array_equal(dilate_nonflat(feature_maps, elements), expected)


@pytest.mark.parametrize(
    ("image", "element", "error", "message"),
    [
        (make_ones(4), make_ones(3, 3), ValueError, "height, width"),
        (make_ones(4, 4), make_ones(0, 3), ValueError, "not empty"),
        (make_ones(2, 4, 4), make_ones(3, 3, 3), ValueError, "broadcast"),
        (make_ones(4, 4), [[np.nan]], ValueError, "finite or -inf"),
        (make_ones(4, 4) * 1j, make_ones(3, 3), TypeError, "real numbers"),
    ],
)
def test_nonflat_rejects_invalid_arguments(image, element, error, message):
    with pytest.raises(error, match=message):
        erode_nonflat(image, element)


def test_native_image_kernels_do_not_import_numba_opencv_or_scipy():
    script = (
        "import sys; from bcsdk_kernels import morphology, stain, texture;"
        "assert not {'numba', 'cv2', 'scipy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
