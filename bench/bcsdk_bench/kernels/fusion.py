"""The fusion rules, compared with NumPy."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from bcsdk.system.packages import is_installed
from bcsdk_bench.baselines.fusion import fuse_with_numpy
from bcsdk_bench.kernels.benchmark import KernelBenchmark
from bcsdk_kernels.floats import FloatArray
from bcsdk_kernels.fusion import RULES, Fusion

_INPUTS = [((1, 3, 2), np.float64), ((100_000, 3, 2), np.float32), ((100_000, 5, 4), np.float64)]


def create_benchmarks(thread_count: int, with_peers: bool) -> Iterator[KernelBenchmark]:
    """Yield a benchmark for each input shape and rule, including a rule that Numba compiles."""
    rng = np.random.default_rng(0)
    for (case_count, member_count, class_count), dtype in _INPUTS:
        p = rng.dirichlet(np.ones(class_count), (case_count, member_count)).astype(dtype)
        p[:, 1:][rng.random((case_count, member_count - 1)) < 0.05] = np.nan
        weights = rng.uniform(0.5, 1, member_count).astype(dtype)
        parameters_by_rule: dict[str, dict[str, FloatArray]] = {
            "weighted": {"weights": weights},
            "logistic": {"weights": weights, "bias": rng.normal(size=class_count).astype(dtype)},
            "entropy_f1": {"f1": rng.uniform(0.8, 1, (member_count, class_count)).astype(dtype)},
        }
        case = f"{case_count}x{member_count}x{class_count} {p.dtype}"
        for rule in RULES:
            parameters = parameters_by_rule.get(rule, {})
            yield KernelBenchmark(
                f"fuse {rule}",
                case,
                partial(Fusion(rule, threads=thread_count, **parameters), p),
                {"NumPy": partial(fuse_with_numpy, p, rule, parameters)} if with_peers else {},
                target_speedup=3,
            )
        if case_count > 1 and is_installed("numba"):
            yield KernelBenchmark(
                "fuse, a Python rule",
                case,
                partial(Fusion(_sum_squares, threads=thread_count), p),
                {"NumPy": partial(fuse_with_numpy, p, "mean_square", {})} if with_peers else {},
            )


def _sum_squares(probabilities: FloatArray) -> FloatArray:
    scores = np.zeros(probabilities.shape[1])
    for member_index in range(probabilities.shape[0]):
        for class_index in range(probabilities.shape[1]):
            scores[class_index] += probabilities[member_index, class_index] ** 2
    return scores
