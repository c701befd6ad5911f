"""The weighted bootstrap, compared with a loop over scikit-learn's metrics."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from bcsdk.system.packages import is_installed
from bcsdk_bench.kernels.benchmark import KernelBenchmark
from bcsdk_kernels.floats import FloatArray

# Case count and resample count. For 100,000 cases, the loop is too slow to run 1,000 resamples.
_INPUT_SIZES = [(569, 1000), (5000, 1000), (100_000, 50)]


def create_benchmarks(thread_count: int, with_peers: bool) -> Iterator[KernelBenchmark]:
    """Yield a benchmark for each input size, or none if Numba is not installed."""
    if not is_installed("numba"):
        return
    from bcsdk_kernels.resampling import resample_counts

    rng = np.random.default_rng(0)
    for case_count, resample_count in _INPUT_SIZES:
        labels = rng.random(case_count) < 0.3
        scores = 1 / (1 + np.exp(rng.normal(1 - 2 * labels, 1.5)))
        data = labels, scores, rng.uniform(1, 20, case_count)
        peer_calls = {}
        if with_peers:
            # The loop receives the kernel's resamples, so that the outputs are comparable.
            counts = resample_counts(case_count, resamples=resample_count)
            peer_calls["scikit-learn"] = partial(_run_sklearn_loop, *data, counts)
        yield KernelBenchmark(
            "bootstrap",
            f"{case_count} cases, {resample_count} resamples",
            partial(_run_kernel, *data, resample_count, thread_count),
            peer_calls,
            target_speedup=30,
        )


def _run_kernel(
    labels: np.ndarray,
    scores: FloatArray,
    weights: FloatArray,
    resample_count: int,
    thread_count: int,
) -> FloatArray:
    from bcsdk_kernels.resampling import bootstrap

    result = bootstrap(
        labels, scores, weights=weights, resamples=resample_count, threads=thread_count
    )
    return np.column_stack([result.auc, result.pr_auc, result.brier, result.net_benefit])


def _run_sklearn_loop(
    labels: np.ndarray, scores: FloatArray, weights: FloatArray, counts: np.ndarray
) -> FloatArray:
    """Sorting the cases once, and weighting them by their counts, reduces scikit-learn's work."""
    import sklearn
    from sklearn import metrics

    from bcsdk_kernels.resampling import THRESHOLDS

    order = np.argsort(-scores)
    labels, scores, weights = (array[order] for array in (labels, scores, weights))
    thresholds = np.array(THRESHOLDS)[:, None]
    benefits = (scores >= thresholds) * np.where(labels, 1, -thresholds / (1 - thresholds))
    functions = metrics.roc_auc_score, metrics.average_precision_score, metrics.brier_score_loss
    rows = []
    with sklearn.config_context(assume_finite=True, skip_parameter_validation=True):
        for draw_counts in counts:
            weight = weights * draw_counts[order]
            values = [function(labels, scores, sample_weight=weight) for function in functions]
            rows.append([*values, *(benefits @ weight / weight.sum())])
    return np.array(rows)
