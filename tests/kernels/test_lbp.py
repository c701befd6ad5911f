import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from skimage.feature import local_binary_pattern

from bcsdk_bench.kernels.synthetic_images import create_grayscale_texture
from bcsdk_kernels.texture import METHODS, lbp, lbp_histogram

WEIGHT_SCALE = 1 << 15
POSITION_SCALE = 100_000


def make_noise(shape, dtype=np.uint8, level_count=None):
    """Return random pixels. A small `level_count` makes ties and uniform patterns common."""
    rng = np.random.default_rng(shape)
    max_value = np.iinfo(dtype).max
    level_count = level_count or max_value + 1
    return (rng.integers(0, level_count, shape) * (max_value // (level_count - 1))).astype(dtype)


def get_sample_corners(image, point, points, radius):
    """Return a point's four pixels, inner first, and its fractional offsets in POSITION_SCALE."""
    angle = 2 * math.pi * point / points
    offsets = (-radius * math.sin(angle), radius * math.cos(angle))
    (y, y_fraction), (x, x_fraction) = (
        divmod(round(abs(offset) * POSITION_SCALE), POSITION_SCALE) for offset in offsets
    )
    down, right = (-1 if offset < 0 else 1 for offset in offsets)
    pad = math.ceil(radius) + 1
    padded = np.pad(image.astype(np.int64), pad)
    height, width = image.shape
    return [
        padded[pad + down * (y + i) :, pad + right * (x + j) :][:height, :width]
        for i, j in itertools.product((0, 1), repeat=2)
    ], (y_fraction, x_fraction)


def compute_reference_bits(image, points, radius):
    bits = []
    for point in range(points):
        pixels, (y_fraction, x_fraction) = get_sample_corners(image, point, points, radius)
        row, column = (
            (fraction * WEIGHT_SCALE + POSITION_SCALE // 2) // POSITION_SCALE
            for fraction in (y_fraction, x_fraction)
        )
        outer_weight = (
            y_fraction * x_fraction * WEIGHT_SCALE + POSITION_SCALE**2 // 2
        ) // POSITION_SCALE**2
        outer_weight = min(max(outer_weight, row + column - WEIGHT_SCALE), row, column)
        weights = (
            WEIGHT_SCALE - row - column + outer_weight,
            column - outer_weight,
            row - outer_weight,
            outer_weight,
        )
        sample = sum(weight * pixel for weight, pixel in zip(weights, pixels, strict=True))
        bits.append(sample >= WEIGHT_SCALE * image.astype(np.int64))
    return np.stack(bits, -1)


def compute_reference_codes(image, points, radius, method):
    bits = compute_reference_bits(image, points, radius)
    powers = 1 << np.arange(points)
    if method == "default":
        return bits @ powers
    if method == "ror":
        return np.min([np.roll(bits, rotation, -1) @ powers for rotation in range(points)], 0)
    one_count = bits.sum(-1)
    rising_edges = bits & ~np.roll(bits, 1, -1)
    uniform = rising_edges.sum(-1) <= 1
    if method == "uniform":
        return np.where(uniform, one_count, points + 1)
    codes = np.where(
        one_count == 0, 0, 1 + (one_count - 1) * points + -rising_edges.argmax(-1) % points
    )
    return np.where(uniform, codes, points * (points - 1) + 2)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("method", METHODS)
def test_lbp_matches_integer_reference_around_vector_width(isa, dtype, method):
    widths = (1, 2, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 130)
    circles = itertools.cycle([(8, 1), (16, 2), (24, 3), (17, 1.5)])
    for width, (points, radius) in zip(widths, circles, strict=False):
        for level_count in (2, None):
            image = make_noise((5, width), dtype, level_count)
            np.testing.assert_array_equal(
                lbp(image, points, radius, method),
                compute_reference_codes(image, points, radius, method),
            )


@pytest.mark.parametrize("points", range(1, 25))
def test_lbp_matches_reference_for_every_point_count(isa, points):
    image = create_grayscale_texture(35)
    for method in METHODS:
        np.testing.assert_array_equal(
            lbp(image, points, 2, method), compute_reference_codes(image, points, 2, method)
        )


@given(
    shape=st.tuples(st.integers(1, 20), st.integers(1, 70)),
    points=st.integers(1, 24),
    radius=st.floats(1e-6, 90) | st.sampled_from([0.99999, 1.00001, 0.5, 2**0.5]),
    dtype=st.sampled_from([np.uint8, np.uint16]),
)
def test_lbp_matches_reference_for_any_radius(shape, points, radius, dtype):
    image = make_noise(shape, dtype)
    np.testing.assert_array_equal(
        lbp(image, points, radius, "default"),
        compute_reference_codes(image, points, radius, "default"),
    )


def test_lbp_samples_zero_when_radius_exceeds_image():
    image = make_noise((9, 9), level_count=2)
    np.testing.assert_array_equal(lbp(image, 8, 1e300, "default"), np.where(image == 0, 255, 0))


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize(("points", "radius"), [(4, 1), (8, 1), (12, 1.5), (16, 2), (24, 3)])
def test_lbp_matches_scikit_image_outside_rounding_bound(dtype, points, radius):
    for image in (make_noise((60, 70), dtype), create_grayscale_texture(70, dtype)):
        is_beyond_bound = []
        for point in range(points):
            pixels, (y_fraction, x_fraction) = get_sample_corners(image, point, points, radius)
            y_fraction /= POSITION_SCALE
            x_fraction /= POSITION_SCALE
            sample = np.tensordot(
                [
                    (1 - y_fraction) * (1 - x_fraction),
                    (1 - y_fraction) * x_fraction,
                    y_fraction * (1 - x_fraction),
                    y_fraction * x_fraction,
                ],
                pixels,
                1,
            )
            bound = np.ptp(pixels, axis=0) / 10_000 + 1e-9
            is_beyond_bound.append(
                (np.abs(sample - image) > bound) | (y_fraction == x_fraction == 0)
            )
        is_unambiguous = np.all(is_beyond_bound, 0)
        assert is_unambiguous.mean() > 0.9  # most other pixels are exact ties
        for method in METHODS:
            expected = local_binary_pattern(image, points, radius, method)
            actual = lbp(image, points, radius, method)
            np.testing.assert_array_equal(actual[is_unambiguous], expected[is_unambiguous])


@pytest.mark.parametrize("level", [0, 1, 77, 255, 32768, 65535])
def test_lbp_sets_bit_on_tie(isa, level):
    codes = lbp(np.full((9, 40), level, np.uint16), 24, 3, "default")
    assert (codes[3:-3, 3:-3] == 2**24 - 1).all()


@pytest.mark.parametrize("method", ["ror", "uniform"])
def test_rotation_invariant_codes_commute_with_rotation(method):
    image = make_noise((30, 41), level_count=4)
    np.testing.assert_array_equal(
        lbp(np.rot90(image), 16, 2, method), np.rot90(lbp(image, 16, 2, method))
    )


def test_lbp_returns_smallest_dtype():
    image = make_noise((4, 4))
    dtypes = [lbp(image, points, 1, "default").dtype for points in (8, 9, 16, 17)]
    assert dtypes == [np.uint8, np.uint16, np.uint16, np.uint32]
    assert lbp(image, 24).dtype == np.uint8


def count_cell_codes(codes, grid, bin_count):
    rows, columns = (
        np.arange(n + 1) * size // n for n, size in zip(grid, codes.shape, strict=True)
    )
    return [
        [
            np.bincount(codes[top:bottom, left:right].ravel(), minlength=bin_count)
            for left, right in itertools.pairwise(columns)
        ]
        for top, bottom in itertools.pairwise(rows)
    ]


@pytest.mark.parametrize(
    ("points", "method", "bin_count", "grid"),
    [
        (8, "uniform", 10, (1, 1)),
        (8, "uniform", 10, (3, 7)),
        (8, "uniform", 10, (29, 70)),
        (24, "uniform", 26, (1, 2)),
        (8, "nri_uniform", 59, (4, 4)),
        (24, "nri_uniform", 555, (2, 3)),
        (8, "ror", 256, (2, 2)),
        (17, "default", 2**17, (1, 2)),
    ],
)
def test_lbp_histogram_counts_codes(isa, points, method, bin_count, grid):
    image = make_noise((29, 70), level_count=3)
    counts = lbp_histogram(image, points, 2, method, grid)
    np.testing.assert_array_equal(
        counts, count_cell_codes(lbp(image, points, 2, method), grid, bin_count)
    )


def test_lbp_histogram_does_not_overflow_on_large_constant_cell(isa):
    assert lbp_histogram(np.zeros((700, 300), np.uint8))[0, 0, 8] == 700 * 300


def test_lbp_is_independent_of_thread_count():
    image = make_noise((1100, 1024))
    codes = lbp(image, 24, 3, threads=1)
    np.testing.assert_array_equal(lbp(image, 24, 3, threads=3), codes)
    counts = lbp_histogram(image, 24, 3, grid=(5, 3), threads=3)
    np.testing.assert_array_equal(counts, count_cell_codes(codes, (5, 3), 26))


def test_lbp_is_independent_of_memory_layout():
    image = make_noise((20, 50), np.uint16)
    unaligned = np.frombuffer(b"\0" + image.tobytes(), np.uint16, offset=1).reshape(image.shape)
    for view in (image[::-2, 1::3], image.T, image.astype(">u2"), unaligned):
        np.testing.assert_array_equal(lbp(view), compute_reference_codes(view, 8, 1, "uniform"))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"image": np.zeros((4, 4))}, TypeError, "uint8 or uint16; got float64"),
        ({"image": np.zeros((4, 4, 3), np.uint8)}, ValueError, "grayscale"),
        ({"image": np.zeros((0, 4), np.uint8)}, ValueError, "not empty"),
        ({"points": 0}, ValueError, "1 to 24"),
        ({"points": 25}, ValueError, "1 to 24"),
        ({"points": 8.5}, TypeError, "integer"),
        ({"radius": 0}, ValueError, "positive"),
        ({"radius": math.nan}, ValueError, "finite"),
        ({"method": "var"}, ValueError, "default, ror, uniform, nri_uniform"),
        ({"threads": 0}, ValueError, "at least 1"),
        ({"grid": (5, 1)}, ValueError, "grid must be from"),
        ({"grid": (0, 1)}, ValueError, "grid must be from"),
        ({"grid": 2}, ValueError, "rows, columns"),
        ({"grid": (2, 2), "points": 24, "method": "ror"}, ValueError, "fewer cells"),
    ],
)
def test_lbp_rejects_invalid_arguments(arguments, error, message):
    for function in [lbp_histogram] if "grid" in arguments else [lbp, lbp_histogram]:
        with pytest.raises(error, match=message):
            function(**{"image": np.zeros((4, 4), np.uint8), **arguments})
