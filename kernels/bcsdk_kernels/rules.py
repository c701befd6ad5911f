"""Compilation of user-defined fusion rules with Numba."""

import functools
import inspect
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from bcsdk_kernels.floats import FloatArray
from bcsdk_kernels.jit import jit, numba, run_in_chunks

_MIN_CASES_PER_THREAD = 10_000


def compile_rule(
    rule: Callable[..., ArrayLike],
    sum_rule: Callable[[FloatArray], FloatArray],
    thread_count: int,
) -> Callable[[FloatArray], FloatArray]:
    """Return a function that fuses an array with `rule`. `sum_rule` is the built-in sum rule."""
    kernel = _build_kernel(getattr(rule, "py_func", rule))

    def fuse_cases(probabilities: FloatArray) -> FloatArray:
        # The sum rule validates the shape and the values, and sets cases with no member to NaN.
        fused = sum_rule(probabilities)
        cases = np.require(probabilities, requirements=["C", "A"])
        try:
            run_in_chunks(
                lambda chunk: kernel(cases[chunk], fused[chunk]),
                len(cases),
                _MIN_CASES_PER_THREAD,
                thread_count,
            )
        except (numba.core.errors.NumbaError, numba.core.errors.UnsupportedBytecodeError) as error:
            raise TypeError(
                "rule must return a 1-D array and use only Python and NumPy features that Numba "
                f"supports; compiling {rule.__name__} failed: {error}"
            ) from None
        return fused

    return fuse_cases


@functools.lru_cache(maxsize=32)
def _build_kernel(rule: Callable[..., FloatArray]) -> Callable[[FloatArray, FloatArray], None]:
    if not inspect.isfunction(rule):
        raise TypeError(f"rule must be defined with def or lambda; got {rule!r}")
    argument_count = rule.__code__.co_argcount - len(rule.__defaults__ or ())
    if argument_count not in (1, 2):
        raise TypeError(
            "rule must accept (probabilities) or (probabilities, members); "
            f"{rule.__name__} requires {argument_count} arguments"
        )
    compiled_rule = jit(rule, trusted=False)
    compute_scores = (
        compiled_rule
        if argument_count == 2
        else jit(lambda rows, _: compiled_rule(rows), trusted=False)
    )

    def apply_rule(probabilities: FloatArray, fused: FloatArray) -> None:
        case_count, member_count, class_count = probabilities.shape
        # The rule receives a copy, so it may modify its argument.
        rows = np.empty((member_count, class_count), probabilities.dtype)
        member_indices = np.empty(member_count, np.int64)
        for case in range(case_count):
            present_count = 0
            for member in range(member_count):
                is_missing = False
                for class_index in range(class_count):
                    probability = probabilities[case, member, class_index]
                    is_missing |= np.isnan(probability)
                    rows[present_count, class_index] = min(max(probability, 0), 1)
                member_indices[present_count] = member
                present_count += not is_missing
            if not present_count:
                continue
            # Each slice costs two atomic reference count updates, so complete cases avoid slicing.
            if present_count == member_count:
                scores = compute_scores(rows, member_indices)
            else:
                scores = compute_scores(rows[:present_count], member_indices[:present_count])
            if len(scores) != class_count:
                raise ValueError("rule must return one score per class")
            total = 0.0
            for class_index in range(class_count):
                total += scores[class_index]
                if not (scores[class_index] >= 0 and total < np.inf):
                    raise ValueError("rule must return finite, non-negative scores")
            for class_index in range(class_count):
                fused[case, class_index] = (
                    scores[class_index] / total if total > 0 else 1 / class_count
                )

    return jit(apply_rule, trusted=False)
