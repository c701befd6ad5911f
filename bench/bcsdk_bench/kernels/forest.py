"""The forest kernel, compared with the training libraries, ONNX Runtime and TL2cgen."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bcsdk_bench.kernels.benchmark import KernelBenchmark
from bcsdk_bench.measurement.timing import compute_max_difference
from bcsdk_export.forests.packed import ForestModel, LinkFunction, Tree, pack_forest
from bcsdk_kernels.forest import Forest

type Dataset = tuple[NDArray[np.float32], NDArray[np.int64]]  # rows and labels
type DatasetFactory = Callable[[int, int], Dataset]  # takes the row count and the seed

_FEATURE_COUNT = 30
_BULK_ROW_COUNT = 20_000


def create_benchmarks(thread_count: int, with_peers: bool) -> Iterator[KernelBenchmark]:
    """Yield a bulk and a single-row benchmark for each model. Only peers need trained models."""
    if not with_peers:
        rows = _create_continuous_data(_BULK_ROW_COUNT, seed=1)[0]
        for tree_count, leaf_count in ((300, 64), (50, 1000)):
            forest = Forest(pack_forest(_create_untrained_ensemble(tree_count, leaf_count)))
            for label, batch in ((f"{_BULK_ROW_COUNT} rows", rows), ("1 row", rows[:1])):
                case = f"{tree_count} untrained trees of {leaf_count} leaves, {label}"
                yield KernelBenchmark("forest", case, partial(forest.predict, batch, thread_count))
        return

    from bcsdk_bench.kernels.forest_peers import create_peer_calls
    from bcsdk_export.forests import compile_forest

    for spec in _MODEL_SPECS:
        model = spec.train_model()
        forest = Forest(compile_forest(model))
        rows = spec.create_data(_BULK_ROW_COUNT, 1)[0]
        # One row gains nothing from a thread pool, and waking one would only slow the peers.
        for label, batch, batch_thread_count, target_speedup in (
            (f"{_BULK_ROW_COUNT} rows", rows, thread_count, spec.bulk_target_speedup),
            ("1 row", rows[:1], 1, 1.0),
        ):
            yield KernelBenchmark(
                "forest",
                f"{spec.name}, {label}",
                partial(forest.predict, batch, batch_thread_count),
                create_peer_calls(model, spec.library, batch, batch_thread_count),
                target_speedup,
                compute_error=_compute_positive_class_error,
            )


def _compute_positive_class_error(kernel_output: Any, peer_output: Any) -> float:
    peer_probabilities = np.reshape(peer_output, (len(kernel_output), -1))[:, -1]
    return compute_max_difference(kernel_output[:, 1], peer_probabilities)


def _create_continuous_data(row_count: int, seed: int) -> Dataset:
    """Return continuous features with noisy labels, on which unpruned trees grow deep."""
    rng = np.random.default_rng(seed)
    rows = rng.standard_normal((row_count, _FEATURE_COUNT), np.float32)
    weights = 1 / np.arange(1, _FEATURE_COUNT + 1)
    scores = rows @ weights + rows[:, 1] * rows[:, 2] + np.sin(3 * rows[:, 3])
    return rows, (scores + rng.standard_normal(row_count) > 0).astype(np.int64)


def _create_coded_data(row_count: int, seed: int) -> Dataset:
    """Return small integers with missing values, as in a survey. Column 0 is categorical."""
    rows, labels = _create_continuous_data(row_count, seed)
    codes = np.clip(np.floor(2 * rows[:, :12] + 4), 0, 8)
    codes[:, 0] = codes[:, 0] * 4 % 9
    codes[np.random.default_rng(seed).random(codes.shape) < 0.15] = np.nan
    return codes, labels


@cache
def _train_lightgbm(create_data: DatasetFactory, *categorical_columns: int) -> Any:
    from lightgbm import LGBMClassifier

    model = LGBMClassifier(n_estimators=300, n_jobs=1, verbose=-1)
    return model.fit(*create_data(20_000, 0), categorical_feature=list(categorical_columns))


@cache
def _train_xgboost(tree_count: int, max_depth: int) -> Any:
    from xgboost.sklearn import XGBClassifier

    model = XGBClassifier(
        n_estimators=tree_count, max_depth=max_depth, learning_rate=0.05, n_jobs=1
    )
    return model.fit(*_create_continuous_data(20_000, 0))


@cache
def _train_random_forest(tree_count: int, row_count: int) -> Any:
    from sklearn.ensemble import RandomForestClassifier

    model = RandomForestClassifier(tree_count, random_state=0)
    return model.fit(*_create_continuous_data(row_count, 0))


class _ForestSpec(NamedTuple):
    name: str
    library: str
    train_model: Callable[[], Any]
    create_data: DatasetFactory = _create_continuous_data
    bulk_target_speedup: float = 3


_MODEL_SPECS = (
    _ForestSpec(
        "LightGBM 300 x 31 leaves", "LightGBM", partial(_train_lightgbm, _create_continuous_data)
    ),
    _ForestSpec(
        "LightGBM 300 x 31 leaves on codes",
        "LightGBM",
        partial(_train_lightgbm, _create_coded_data, 0),
        _create_coded_data,
        bulk_target_speedup=5,
    ),
    _ForestSpec("XGBoost 300 x depth 6", "XGBoost", partial(_train_xgboost, 300, 6)),
    _ForestSpec("XGBoost 100 x depth 10", "XGBoost", partial(_train_xgboost, 100, 10)),
    _ForestSpec(
        "random forest 100 x unpruned on 600",
        "scikit-learn",
        partial(_train_random_forest, 100, 600),
    ),
    _ForestSpec(
        "random forest 50 x unpruned on 10000",
        "scikit-learn",
        partial(_train_random_forest, 50, 10_000),
    ),
)


def _create_untrained_ensemble(tree_count: int, leaf_count: int) -> ForestModel:
    """Return balanced trees with random splits, for installations without a training library."""
    rng = np.random.default_rng(0)
    node_count = 2 * leaf_count - 1
    children = np.arange(1, 2 * node_count + 1, dtype=np.int32).reshape(node_count, 2)
    children[leaf_count - 1 :] = -1
    trees = [
        Tree(
            children,
            feature=rng.integers(_FEATURE_COUNT, size=node_count, dtype=np.int32),
            threshold=rng.standard_normal(node_count).round(2),
            missing_right=np.zeros(node_count, bool),
            cover=np.zeros(node_count),
            values=rng.normal(0, 0.1, (node_count, 1)),
        )
        for _ in range(tree_count)
    ]
    return ForestModel(_FEATURE_COUNT, trees, np.zeros(1), LinkFunction.BINARY_SIGMOID)
