"""Entropic optimal transport, and its use to fuse an image probability with a risk probability."""

import math
import operator
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bcsdk_kernels import _native
from bcsdk_kernels.cpu import resolve_thread_count
from bcsdk_kernels.floats import FloatArray, to_float_array

type Blend = float | Literal["confidence"]


@dataclass(frozen=True)
class Transport:
    """The result of `sinkhorn`. All fields except `plan` have the batch shape (...).

    Attributes:
        plan: The transport plans, with shape (..., rows, columns).
        converged: Whether the plan is for the requested `reg` and `error <= tolerance`.
        error: The L1 distance of both marginals from `a` and `b`, divided by the total mass.
        iterations: The number of passes over the matrix; 0 for a 2x2 problem, which is solved in
            closed form.
    """

    plan: FloatArray
    converged: NDArray[np.bool_]
    error: NDArray[np.float64]
    iterations: NDArray[np.int64]


def sinkhorn(
    a: ArrayLike,
    b: ArrayLike,
    cost: ArrayLike,
    reg: float,
    *,
    tolerance: float | None = None,
    max_iterations: int = 20_000,
    threads: int | None = None,
) -> Transport:
    """Minimize `<plan, cost> - reg * entropy(plan)` over plans with marginals `a` and `b`.

    The leading axes of `a`, `b` and `cost` broadcast to a batch of problems.

    Args:
        a: The non-negative row sums, with shape (..., rows).
        b: The non-negative column sums, with shape (..., columns). They must have the same total
            as `a`, within a relative 1e-5.
        cost: Finite costs, with shape (..., rows, columns).
        reg: The positive regularization, in the units of `cost`.
        tolerance: The maximum `error` of a converged plan. The default is 1e-5 for float32 plans
            and 1e-9 for float64 plans.
        max_iterations: The maximum number of passes over each matrix.
        threads: The maximum thread count. The default is `available_threads()`.

    Returns:
        The plans, which are float32 if all three arrays are and otherwise float64, and their
        convergence. Failure to converge does not raise: check `converged`.

    Raises:
        TypeError: An array does not contain real numbers.
        ValueError: The shapes do not match, or a value is out of range.
    """
    a = to_float_array("a", a)
    b = to_float_array("b", b)
    cost = to_float_array("cost", cost)
    if not (a.ndim and b.ndim and cost.shape[-2:] == (a.shape[-1], b.shape[-1])):
        raise ValueError(
            "a, b and cost must have shapes (..., rows), (..., columns) and "
            f"(..., rows, columns); got {a.shape}, {b.shape} and {cost.shape}"
        )
    batch_shape: tuple[int, ...] = ()
    if a.ndim + b.ndim + cost.ndim > 4:
        batch_shape = _broadcast_shapes(
            "the leading axes of a, b and cost", a.shape[:-1], b.shape[:-1], cost.shape[:-2]
        )
        a, b = (_broadcast_to_batch(marginal, batch_shape, 1) for marginal in (a, b))
        cost = _broadcast_to_batch(cost, batch_shape, 2)
    is_float32 = a.itemsize == b.itemsize == cost.itemsize == 4
    if tolerance is None:
        tolerance = 1e-5 if is_float32 else 1e-9
    limits = float(tolerance), operator.index(max_iterations), resolve_thread_count(threads)
    return Transport(*_native.sinkhorn(a, b, cost, batch_shape, float(reg), *limits, is_float32))


def sinkhorn_fusion(
    p: ArrayLike,
    q: ArrayLike,
    *,
    up: float = 0.5,
    down: float = 0.2,
    reg: float = 0.15,
    blend: Blend = 0.1,
    false_negative: float = 1.8,
    false_positive: float = 1.2,
    threads: int | None = None,
) -> FloatArray:
    """Fuse malignancy probabilities as `p + up * T[0, 1] - down * T[1, 0]`, with T = `fusion_plan`.

    Args:
        p: The image model's probabilities, with NaN for a missing value.
        q: The risk model's probabilities, with NaN for a missing value. Broadcasts with `p`.
        up: The weight of the mass transported from benign to malignant.
        down: The weight of the mass transported from malignant to benign. Requires
            `1 >= up >= down >= 0`.
        reg: See `fusion_plan`.
        blend: See `fusion_plan`.
        false_negative: See `fusion_plan`.
        false_positive: See `fusion_plan`.
        threads: The maximum thread count. The default is `available_threads()`.

    Returns:
        The fused probabilities, float32 if both inputs are and otherwise float64. Where one input
        is NaN, the result is the other input.

    Raises:
        TypeError: `p` or `q` does not contain real numbers.
        ValueError: `p` and `q` do not broadcast, or a value is out of range.
    """
    return _solve_pairs(p, q, reg, blend, false_negative, false_positive, threads, up=up, down=down)


def fusion_plan(
    p: ArrayLike,
    q: ArrayLike,
    *,
    reg: float = 0.15,
    blend: Blend = 0.1,
    false_negative: float = 1.8,
    false_positive: float = 1.2,
    threads: int | None = None,
) -> FloatArray:
    """Compute the 2x2 plans that transport `(1 - p, p)` to `(1 - q, q)` in `sinkhorn_fusion`.

    The cost is `blend` times the squared differences of the two distributions, plus `1 - blend`
    times the misclassification cost.

    Args:
        p: The image model's malignancy probabilities.
        q: The risk model's malignancy probabilities. Broadcasts with `p`.
        reg: The positive regularization.
        blend: A number in [0, 1], or "confidence" for `|2p - 1| / (|2p - 1| + |2q - 1|)`.
        false_negative: The cost of transporting mass from malignant to benign.
        false_positive: The cost of transporting mass from benign to malignant.
        threads: The maximum thread count. The default is `available_threads()`.

    Returns:
        Shape (..., 2, 2), and NaN where `p` or `q` is NaN. Rows are the image model's classes and
        columns are the risk model's; index 0 is benign and index 1 is malignant.

    Raises:
        TypeError: `p` or `q` does not contain real numbers.
        ValueError: `p` and `q` do not broadcast, or a value is out of range.
    """
    return _solve_pairs(
        p, q, reg, blend, false_negative, false_positive, threads, return_plans=True
    )


def _solve_pairs(
    p: ArrayLike,
    q: ArrayLike,
    reg: float,
    blend: Blend,
    false_negative: float,
    false_positive: float,
    threads: int | None,
    *,
    up: float = 0.0,
    down: float = 0.0,
    return_plans: bool = False,
) -> FloatArray:
    p = to_float_array("p", p)
    q = to_float_array("q", q)
    if p.shape != q.shape:
        shape = _broadcast_shapes("p and q", p.shape, q.shape)
        p, q = (np.broadcast_to(array, shape) for array in (p, q))
    is_confidence_blend = isinstance(blend, str)
    if is_confidence_blend and blend != "confidence":
        raise ValueError(f"blend must be a number in [0, 1] or 'confidence'; got {blend!r}")
    return _native.sinkhorn_fusion(
        p,
        q,
        return_plans,
        float(reg),
        0.0 if is_confidence_blend else float(blend),
        is_confidence_blend,
        float(false_negative),
        float(false_positive),
        float(up),
        float(down),
        resolve_thread_count(threads),
    )


def _broadcast_shapes(description: str, *shapes: tuple[int, ...]) -> tuple[int, ...]:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise ValueError(
            f"{description} must broadcast together; got {', '.join(map(str, shapes))}"
        ) from None


def _broadcast_to_batch(
    array: FloatArray, batch_shape: tuple[int, ...], problem_ndim: int
) -> FloatArray:
    """Return `array` for one problem or for the full batch, the two forms that the kernel takes."""
    if math.prod(array.shape[:-problem_ndim]) == 1:
        return array
    return np.broadcast_to(array, batch_shape + array.shape[-problem_ndim:])
