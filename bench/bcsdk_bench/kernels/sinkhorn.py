"""Entropic transport compared with POT, and 2x2 fusion compared with POT and NumPy."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from bcsdk_bench.kernels.benchmark import KernelBenchmark
from bcsdk_kernels.floats import FloatArray
from bcsdk_kernels.transport import sinkhorn, sinkhorn_fusion

# Matrix side and regularization, for a cost matrix whose maximum is 1.
_STANDARD_PROBLEMS = [(side, epsilon) for side in (16, 64, 256, 1024) for epsilon in (0.1, 0.01)]
# POT's log-domain solver needs minutes for larger or less regularized problems.
_LOG_DOMAIN_PROBLEMS = [(16, 1e-3), (64, 1e-3), (256, 1e-3)]
_CHUNK_SIZE = 8192  # NumPy's temporaries of this length stay in the CPU cache


def create_benchmarks(thread_count: int, with_peers: bool) -> Iterator[KernelBenchmark]:
    """Yield the benchmarks of `sinkhorn_fusion`, then those of `sinkhorn`."""
    # POT solves one problem per call, so 100 problems are representative of its throughput.
    for case_count, dtype, peer, fuse, target_speedup in (
        (100, np.float64, "POT", _fuse_with_pot, 1000),
        (1, np.float64, "NumPy", _fuse_in_closed_form, None),
        (10_000, np.float32, "NumPy", _fuse_in_closed_form, 3),
        (1_000_000, np.float64, "NumPy", _fuse_in_closed_form, 3),
    ):
        p, q = np.random.default_rng(0).uniform(0.01, 0.99, (2, case_count)).astype(dtype)
        yield KernelBenchmark(
            "sinkhorn_fusion",
            f"{case_count} {p.dtype}",
            partial(sinkhorn_fusion, p, q, threads=thread_count),
            {peer: partial(fuse, p, q)} if with_peers else {},
            target_speedup,
        )
    for problems, method, target_speedup in (
        (_STANDARD_PROBLEMS, "sinkhorn", 2),
        (_LOG_DOMAIN_PROBLEMS, "sinkhorn_log", 10),
    ):
        for side, regularization in problems:
            problem = (*_create_problem(side), regularization)
            yield KernelBenchmark(
                "sinkhorn",
                f"{side}x{side}, reg {regularization}",
                partial(_solve_with_kernel, *problem, thread_count),
                {f"POT {method}": partial(_solve_with_pot, *problem, method)} if with_peers else {},
                target_speedup,
            )


def _create_problem(side: int) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return two marginals, and the scaled squared distances between two random point clouds."""
    rng = np.random.default_rng(side)
    cost = ((rng.random((side, 1, 2)) - rng.random((side, 2))) ** 2).sum(axis=-1)
    return rng.dirichlet(np.ones(side)), rng.dirichlet(np.ones(side)), cost / cost.max()


def _solve_with_kernel(
    a: FloatArray, b: FloatArray, cost: FloatArray, regularization: float, thread_count: int
) -> FloatArray:
    return sinkhorn(a, b, cost, regularization, threads=thread_count).plan


def _solve_with_pot(
    a: FloatArray, b: FloatArray, cost: FloatArray, regularization: float, method: str
) -> FloatArray:
    """POT stops at an L2 error of 1e-9, which is earlier than the kernel's L1 error of 1e-9."""
    import ot

    plan: FloatArray = ot.sinkhorn(a, b, cost, regularization, method, numItermax=100_000)
    return plan


def _fuse_with_pot(p: FloatArray, q: FloatArray) -> FloatArray:
    a, b = (np.stack([1 - values, values], axis=1) for values in (p, q))
    costs = 0.1 * (a[:, :, None] - b[:, None]) ** 2 + 0.9 * np.array([[0, 1.2], [1.8, 0]])
    problems = zip(a, b, costs, strict=True)
    plans = np.array([_solve_with_pot(*problem, 0.15, "sinkhorn") for problem in problems])
    fused: FloatArray = p + 0.5 * plans[:, 0, 1] - 0.2 * plans[:, 1, 0]
    return fused


def _fuse_in_closed_form(p: FloatArray, q: FloatArray) -> FloatArray:
    """Fuse in chunks, without validation or support for missing values."""
    if len(p) > 2 * _CHUNK_SIZE:
        chunks = (slice(start, start + _CHUNK_SIZE) for start in range(0, len(p), _CHUNK_SIZE))
        return np.concatenate([_fuse_in_closed_form(p[chunk], q[chunk]) for chunk in chunks])
    k = np.exp((p - 0.5) * (q - 0.5) * (-0.8 / 0.15) - 2.7 / 0.15)
    difference = q - p
    distance = np.abs(difference)
    linear = distance + k * (1 - distance)
    constant = k * np.minimum(p, q) * (1 - np.maximum(p, q))
    half_mass = constant / (linear + np.sqrt(linear * linear + 4 * (1 - k) * constant))
    fused: FloatArray = p + 0.6 * half_mass + 0.35 * difference + 0.15 * distance
    return fused
