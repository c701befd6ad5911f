"""The weighted bootstrap of a binary classifier's metrics, compiled by Numba."""

import operator
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bcsdk_kernels.cpu import resolve_thread_count
from bcsdk_kernels.floats import to_float_array
from bcsdk_kernels.jit import jit, run_in_chunks

type Float64Array = NDArray[np.float64]
type CountArray = NDArray[np.uint32]

THRESHOLDS = tuple(percent / 100 for percent in range(5, 100, 5))
MAX_RESAMPLES = 1_000_000
_MIN_DRAWS_PER_THREAD = 250_000


@dataclass(frozen=True)
class Bootstrap:
    """The result of `bootstrap`. A metric that is undefined for a resample is NaN.

    Attributes:
        auc: The area under the ROC curve, with shape (resamples,).
        pr_auc: The average precision, with shape (resamples,).
        brier: The Brier score, with shape (resamples,).
        thresholds: The decision thresholds. A score equal to a threshold is predicted positive.
        net_benefit: Shape (resamples, thresholds).
        sensitivity: Shape (resamples, thresholds).
        specificity: Shape (resamples, thresholds).
        accuracy: Shape (resamples, thresholds).
    """

    auc: Float64Array
    pr_auc: Float64Array
    brier: Float64Array
    thresholds: Float64Array
    net_benefit: Float64Array
    sensitivity: Float64Array
    specificity: Float64Array
    accuracy: Float64Array


def bootstrap(
    labels: ArrayLike,
    scores: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    resamples: int = 1000,
    thresholds: ArrayLike = THRESHOLDS,
    seed: int = 0,
    threads: int | None = None,
    original: bool = False,
) -> Bootstrap:
    """Resample cases with replacement, and compute the metrics of each resample.

    The draws depend only on `seed` and on `groups` or the case count, so the results of two models
    are paired and can be subtracted row by row.

    Args:
        labels: 0 or 1 for each case.
        scores: The probability of label 1 for each case.
        weights: A non-negative weight for each case, which it keeps when drawn. The default is 1.
        groups: A group identifier for each case, such as a patient ID. Whole groups are drawn.
        resamples: The number of resamples, at most 1,000,000.
        thresholds: Decision thresholds in [0, 1), in any order.
        seed: A non-negative random seed.
        threads: The maximum thread count. The default is `available_threads()`.
        original: Whether to prepend a row with the metrics of the original data. If true,
            `resamples` may be 0.

    Returns:
        The metrics, with one row per resample.

    Raises:
        TypeError: A numeric argument does not contain real numbers.
        ValueError: An array has the wrong shape, or a value is missing or out of range.
    """
    labels = _to_case_vector("labels", labels)
    case_count = len(labels)
    scores = _to_case_vector("scores", scores, case_count)
    weights = (
        np.ones(case_count) if weights is None else _to_case_vector("weights", weights, case_count)
    )
    thresholds = to_float_array("thresholds", thresholds).astype(np.float64).ravel()
    for requirement, values, is_valid in (
        ("labels must be 0 or 1", labels, (labels == 0) | (labels == 1)),
        ("scores must be in [0, 1]", scores, (scores >= 0) & (scores <= 1)),
        ("weights must be finite and non-negative", weights, (weights >= 0) & (weights < np.inf)),
        ("thresholds must be in [0, 1)", thresholds, (thresholds >= 0) & (thresholds < 1)),
    ):
        _validate_values(requirement, values, is_valid)
    if not weights.any():
        raise ValueError("bootstrap requires at least one case with a weight above 0")
    group_indices, group_count = _encode_groups(groups, case_count)
    states = _create_generator_states(resamples, seed, original)

    # Sort once: a resample changes how often each case counts, but not the order of the cases.
    order = np.argsort(-scores, kind="stable")
    labels = labels[order]
    scores = scores[order]
    group_indices = group_indices[order]
    weights = weights[order] / weights.max()
    terms = np.stack(
        [weights * labels, weights * (1 - labels), weights * (scores - labels) ** 2], axis=1
    )
    is_last_of_tie = np.append(scores[1:] != scores[:-1], True)
    positive_counts = np.searchsorted(-scores, -thresholds, side="right")
    stops, stop_indices = np.unique(np.append(positive_counts, case_count), return_inverse=True)

    sums = np.empty((len(states), 3))
    positives = np.empty((len(states), len(stops), 2))
    run_in_chunks(
        lambda rows: _sweep_thresholds(
            states[rows],
            group_count,
            group_indices,
            terms,
            is_last_of_tie,
            stops,
            sums[rows],
            positives[rows],
        ),
        len(states),
        _MIN_DRAWS_PER_THREAD // case_count,
        resolve_thread_count(threads),
    )
    return _compute_metrics(sums, positives[:, stop_indices], thresholds)


def resample_counts(
    cases: int, *, groups: ArrayLike | None = None, resamples: int = 1000, seed: int = 0
) -> CountArray:
    """Count how often `bootstrap` draws each case, for use as weights in other metrics.

    Args:
        cases: The number of cases.
        groups: See `bootstrap`.
        resamples: See `bootstrap`.
        seed: See `bootstrap`.

    Returns:
        Counts with shape (resamples, cases).

    Raises:
        ValueError: `groups` has the wrong shape or a missing value, or `resamples` or `seed` is
            out of range.
    """
    group_indices, group_count = _encode_groups(groups, cases)
    states = _create_generator_states(resamples, seed)
    counts = np.empty((resamples, group_count), np.uint32)
    for state, row in zip(states, counts, strict=True):
        _draw_counts(state, row)
    return counts[:, group_indices]


def resample_sums(
    cells: ArrayLike,
    values: ArrayLike,
    size: int,
    *,
    groups: ArrayLike | None = None,
    resamples: int = 1000,
    seed: int = 0,
    threads: int | None = None,
    original: bool = False,
) -> Float64Array:
    """Compute `np.bincount(cells, values, size)` for each resample of `bootstrap`.

    Args:
        cells: The bin index of each case, in [0, size).
        values: The value that each case adds to its bin.
        size: The number of bins.
        groups: See `bootstrap`.
        resamples: See `bootstrap`.
        seed: See `bootstrap`.
        threads: The maximum thread count. The default is `available_threads()`.
        original: Whether to prepend a row with the sums of the original data.

    Returns:
        Sums with one row per resample and `size` columns.

    Raises:
        TypeError: `cells` or `values` does not contain real numbers.
        ValueError: An array has the wrong shape, or a value is missing or out of range.
    """
    # The copy is contiguous and writable, so Numba compiles one specialization for all inputs.
    case_values = _to_case_vector("values", values).copy()
    cells = _to_case_vector("cells", cells, len(case_values))
    _validate_values(
        f"cells must be integers in [0, {size})", cells, np.isin(cells, np.arange(size))
    )
    cell_indices = cells.astype(np.uint32)
    group_indices, group_count = _encode_groups(groups, len(case_values))
    states = _create_generator_states(resamples, seed, original)
    sums = np.zeros((len(states), size))
    run_in_chunks(
        lambda rows: _accumulate_cells(
            states[rows], group_count, group_indices, cell_indices, case_values, sums[rows]
        ),
        len(states),
        _MIN_DRAWS_PER_THREAD // max(len(case_values), 1),
        resolve_thread_count(threads),
    )
    return sums


def _compute_metrics(
    sums: Float64Array, positives: Float64Array, thresholds: Float64Array
) -> Bootstrap:
    """Normalize the outputs of `_sweep_thresholds`.

    `positives` has the (true, false) positive weights at each threshold, followed by those with
    every case predicted positive, which are the class totals.
    """
    true_positives = positives[:, :-1, 0]
    false_positives = positives[:, :-1, 1]
    positive_total = positives[:, -1:, 0]
    negative_total = positives[:, -1:, 1]
    total = positive_total + negative_total
    with np.errstate(invalid="ignore"):  # 0 / 0 in a resample that has only one class
        return Bootstrap(
            auc=np.minimum(sums[:, 0] / (2 * positive_total * negative_total)[:, 0], 1),
            pr_auc=np.minimum(sums[:, 1] / positive_total[:, 0], 1),
            brier=sums[:, 2] / total[:, 0],
            thresholds=thresholds,
            net_benefit=(true_positives - false_positives * (thresholds / (1 - thresholds)))
            / total,
            sensitivity=true_positives / positive_total,
            specificity=1 - false_positives / negative_total,
            accuracy=(true_positives + (negative_total - false_positives)) / total,
        )


def _to_case_vector(name: str, values: ArrayLike, case_count: int | None = None) -> Float64Array:
    array = to_float_array(name, values)
    _validate_shape(name, array.shape, case_count)
    return array.astype(np.float64, copy=False)


def _validate_shape(name: str, shape: tuple[int, ...], case_count: int | None) -> None:
    if len(shape) != 1 or case_count not in (None, shape[0]):
        expected = "cases" if case_count is None else case_count
        raise ValueError(f"{name} must have one value per case, shape ({expected},); got {shape}")


def _validate_values(requirement: str, values: Float64Array, is_valid: NDArray[np.bool_]) -> None:
    if not is_valid.all():
        index = is_valid.argmin()
        raise ValueError(f"{requirement}; got {values[index]} at index {index}")


def _encode_groups(groups: ArrayLike | None, case_count: int) -> tuple[CountArray, int]:
    """Return each case's group index, and the group count. By default each case is a group."""
    if groups is None:
        return np.arange(case_count, dtype=np.uint32), case_count
    names = np.asarray(groups)
    _validate_shape("groups", names.shape, case_count)
    if names.dtype.kind in "fO" and any(name is None or name != name for name in names):
        raise ValueError("groups has a missing value; assign each such case a unique group")
    unique_names, group_indices = np.unique(names, return_inverse=True)
    return group_indices.astype(np.uint32), len(unique_names)


def _create_generator_states(
    resamples: int, seed: int, original: bool = False
) -> NDArray[np.uint64]:
    """Create one generator state per resample, so that draws do not depend on the thread count."""
    min_resamples = 0 if original else 1
    if not min_resamples <= operator.index(resamples) <= MAX_RESAMPLES:
        raise ValueError(
            f"resamples must be from {min_resamples} to {MAX_RESAMPLES:,}; got {resamples}"
        )
    if operator.index(seed) < 0:
        raise ValueError(f"seed must be non-negative; got {seed}")
    return np.append(
        np.zeros(int(original), np.uint64), np.random.PCG64(seed).random_raw(resamples)
    )


@jit
def _draw_counts(state: np.uint64, counts: CountArray) -> None:
    """Fill `counts` with the histogram of `len(counts)` uniform draws from SplitMix64.

    SplitMix64 is counter-based, so unlike NumPy's generators it vectorizes. `state == 0` selects
    the original data, in which every count is 1.
    """
    counts[:] = 0 if state else 1
    if not state:
        return
    group_count = len(counts)
    draws = np.empty(512, np.uint32)
    for start in range(0, group_count, len(draws)):
        draw_count = min(len(draws), group_count - start)
        for i in range(draw_count):
            z = state + np.uint64(start + i) * np.uint64(0x9E3779B97F4A7C15)
            z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
            z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
            # 52 bits, so that the product cannot round up to `group_count`.
            draws[i] = np.int64(z >> np.uint64(12)) * (group_count * 2.0**-52)
        for i in range(draw_count):
            counts[draws[i]] += 1


@jit
def _accumulate_cells(
    states: NDArray[np.uint64],
    group_count: int,
    group_indices: CountArray,
    cell_indices: CountArray,
    values: Float64Array,
    sums: Float64Array,
) -> None:
    counts = np.empty(group_count, np.uint32)
    for row in range(len(states)):
        _draw_counts(states[row], counts)
        for i in range(len(cell_indices)):
            sums[row, cell_indices[i]] += counts[group_indices[i]] * values[i]


@jit
def _sweep_thresholds(
    states: NDArray[np.uint64],
    group_count: int,
    group_indices: CountArray,
    terms: Float64Array,
    is_last_of_tie: NDArray[np.bool_],
    stops: NDArray[np.intp],
    sums: Float64Array,
    positives: Float64Array,
) -> None:
    """Accumulate the cases in descending score order, once per resample.

    `terms` has each case's positive weight, negative weight and weighted squared error. `sums`
    receives the unnormalized ROC area, average precision and squared error. `positives` receives
    the true and false positive weights of the cases before each index in `stops`.
    """
    counts = np.empty(group_count, np.uint32)
    for row, state in enumerate(states):
        _draw_counts(state, counts)
        true_positives = false_positives = previous_true = previous_false = 0.0
        roc_area = precision_sum = squared_error = 0.0
        start = np.uint64(0)  # unsigned, so that Numba omits its check for a negative index
        for column, stop in enumerate(stops):
            for i in range(start, np.uint64(stop)):
                count = counts[group_indices[i]]
                true_positives += count * terms[i, 0]
                false_positives += count * terms[i, 1]
                squared_error += count * terms[i, 2]
                if is_last_of_tie[i]:  # tied scores form one point of each curve
                    roc_area += (false_positives - previous_false) * (
                        true_positives + previous_true
                    )
                    precision_sum += (true_positives - previous_true) * (
                        true_positives / (true_positives + false_positives + 1e-300)
                    )
                    previous_true = true_positives
                    previous_false = false_positives
            start = np.uint64(stop)
            positives[row, column, 0] = true_positives
            positives[row, column, 1] = false_positives
        sums[row, 0] = roc_area
        sums[row, 1] = precision_sum
        sums[row, 2] = squared_error
