"""The Forest class, on synthetic forests with known outputs."""

import dataclasses
import functools
import struct
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bcsdk_bench.kernels.forest import create_benchmarks
from bcsdk_export.forests.packed import ForestModel, LinkFunction, Tree, pack_forest
from bcsdk_kernels.forest import Forest


def make_stump(threshold, left, right):
    return Tree(
        children=np.array([[1, 2], [-1, -1], [-1, -1]]),
        feature=np.array([1, 0, 0]),
        threshold=np.array([threshold, 0, 0.0]),
        missing_right=np.array([True, False, False]),
        cover=np.array([5.0, 2, 3]),
        values=np.array([[0.0], [left], [right]]),
    )


def pack_regressor(trees):
    return pack_forest(ForestModel(2, trees, np.zeros(1), LinkFunction.IDENTITY))


PACKED = pack_regressor([make_stump(0.5, 1, 2), make_stump(2, 10, 20)])
ROWS = np.array([[9, 0], [9, 1], [9, 3]])


def test_packed_bytes_match_documented_format():
    assert pack_regressor([make_stump(0.5, 1, 2)]) == (
        struct.pack("<8s4I4B2dI", b"BCFOREST", 1, 2, 1, 1, 0, 0, 64, 64, 1.0, 0.0, 1)
        + struct.pack("<2I3B3fI3d", 3, 0, 5, 0, 0, 5, 2, 3, 1, 0.5, 1, 2)
    )


@pytest.mark.parametrize(
    "rows",
    [
        ROWS,
        ROWS.tolist(),
        ROWS.astype(">f4"),
        ROWS.astype(np.float16),
        np.asfortranarray(ROWS, np.float32),
        np.repeat(ROWS.astype(float), 2, axis=1)[:, ::2],
        np.frombuffer(b"." + ROWS.astype(float).tobytes(), offset=1).reshape(3, 2),
    ],
)
def test_predict_accepts_any_numeric_layout(rows):
    forest = Forest(PACKED)
    assert (forest.features, forest.outputs) == (2, 1)
    assert forest.predict(rows).tolist() == [[11], [12], [22]]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_predict_does_not_copy_contiguous_rows(dtype):
    forest = Forest(PACKED)
    rows = np.zeros((100_000, 2), dtype)
    tracemalloc.start()
    outputs = forest.predict(rows)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < outputs.nbytes + rows.nbytes / 2


@pytest.mark.parametrize("shape", [(), (2,), (4, 3), (1, 2, 2)])
def test_predict_rejects_wrong_shape(shape):
    with pytest.raises(ValueError, match=r"rows must have shape \(n, 2\); got \("):
        Forest(PACKED).predict(np.zeros(shape))


@pytest.mark.parametrize("rows", [[["a", "b"]], np.array([["1", "2"]]), np.ones((1, 2), complex)])
def test_predict_rejects_non_real_rows(rows):
    with pytest.raises((TypeError, ValueError), match=r"convert|cast"):
        Forest(PACKED).predict(rows)


@functools.cache
def build_counting_forest(threshold_count):
    return Forest(
        pack_regressor([make_stump(threshold, 0, 1) for threshold in range(threshold_count)])
    )


@pytest.mark.parametrize("threshold_count", [8, 9, 80, 81, 254, 255, 256, 511, 32767, 32768])
def test_predict_distinguishes_every_threshold(threshold_count, isa):
    forest = build_counting_forest(threshold_count)
    values = np.r_[
        np.arange(-1, 520, 0.5), threshold_count - 1, threshold_count, np.inf, -np.inf, np.nan
    ]
    expected = np.searchsorted(np.arange(threshold_count), values)  # NaN sorts last, and goes right
    assert (forest.predict(np.c_[values, values])[:, 0] == expected).all()


@pytest.mark.parametrize("max_category", [0, 61, 62, 125, 126, 253, 254, 100_000])
def test_predict_distinguishes_every_category(max_category, isa):
    categories = np.unique(np.r_[0 : min(max_category, 300) : 3, max_category])
    forest = Forest(
        pack_regressor([dataclasses.replace(make_stump(0, 0, 1), category_sets={0: categories})])
    )
    values = np.r_[-2:300, max_category, max_category + 1, 2**24, 2**32, np.nan]
    expected = np.isin(values, categories) | np.isnan(values)
    assert (forest.predict(np.c_[values, values])[:, 0] == expected).all()


@pytest.mark.parametrize("scale", [1e-30, 1e-3, 1, 1e4, 1e30])
def test_predict_preserves_precision_at_any_leaf_scale(scale, isa):
    rng = np.random.default_rng(0)
    thresholds = rng.normal(size=600)
    leaves = rng.normal(size=(600, 2)) * scale
    forest = Forest(
        pack_regressor(
            [
                make_stump(threshold, *pair)
                for threshold, pair in zip(thresholds, leaves, strict=True)
            ]
        )
    )
    rows = rng.normal(size=(100, 2))
    expected = np.where(rows[:, 1:] > thresholds, leaves[:, 1], leaves[:, 0]).sum(axis=1)
    tolerance = max(1e-8 * min(1, 600 * scale), 1e-10 * scale)
    np.testing.assert_allclose(forest.predict(rows)[:, 0], expected, rtol=0, atol=tolerance)


def test_predict_is_independent_of_thread_count(isa):
    forest = Forest(
        pack_regressor(
            [make_stump(threshold, 0, threshold) for threshold in np.linspace(-2, 2, 40)]
        )
    )
    rows = np.random.default_rng(0).normal(size=(50_001, 2))
    expected = forest.predict(rows, threads=1)
    with ThreadPoolExecutor(4) as pool:
        for outputs in pool.map(lambda threads: forest.predict(rows, threads), [1, 2, 3, 7]):
            np.testing.assert_array_equal(outputs, expected)


def test_forest_rejects_truncated_and_trailing_bytes():
    for packed in [PACKED[:size] for size in range(len(PACKED))] + [PACKED + b"\0"]:
        with pytest.raises(ValueError, match="corrupt"):
            Forest(packed)


def test_forest_rejects_newer_format_version():
    with pytest.raises(ValueError, match="version 1; got version 2"):
        Forest(PACKED[:8] + b"\2" + PACKED[9:])


@given(st.dictionaries(st.integers(16, len(PACKED) - 1), st.integers(0, 255), max_size=4))
def test_forest_rejects_or_runs_corrupted_bytes(changes):
    packed = bytes(changes.get(offset, byte) for offset, byte in enumerate(PACKED))
    try:
        forest = Forest(packed)
    except ValueError as error:
        assert "corrupt" in str(error)
    else:
        assert not np.isnan(forest.predict(np.zeros((70, 2)))).any()


def test_forest_benchmarks_run_without_peers():
    outputs = [
        benchmark.run_kernel() for benchmark in create_benchmarks(thread_count=1, with_peers=False)
    ]
    assert [len(output) for output in outputs] == [20_000, 1] * 2
    assert outputs[0].std(axis=0).min() > 0
