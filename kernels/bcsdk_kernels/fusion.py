"""Decision fusion: combine the class probabilities of several members into one row per case."""

import functools
from collections.abc import Callable, Mapping

import numpy as np
from numpy.typing import ArrayLike

from bcsdk_kernels import _native
from bcsdk_kernels.cpu import resolve_thread_count
from bcsdk_kernels.floats import FloatArray, to_float_array

type FusionRule = str | Callable[..., ArrayLike]

# In the order of the C enum bcsdk_rule.
RULES = ("sum", "product", "majority", "max", "weighted", "logistic", "entropy_f1")

# The logistic rule clamps probabilities to at least this before the logarithm. Code that fits its
# weights must do the same.
LOGISTIC_FLOOR: float = _native.LOGISTIC_FLOOR

_PARAMETER_AXES = {"weights": ("members",), "bias": ("classes",), "f1": ("members", "classes")}
# The parameters that each rule accepts. The first one is required.
_RULE_PARAMETERS = {
    "weighted": ("weights",),
    "logistic": ("weights", "bias"),
    "entropy_f1": ("f1", "weights"),
}


def build_member_fusion(
    rule: str, floor: float, threads: int, **parameters: ArrayLike | None
) -> Callable[..., FloatArray]:
    """Build a function that fuses one (cases, classes) array per member, or None if it is missing.

    Probabilities are clamped to at least `floor`.
    """
    return _create_native_fusion(rule, parameters, threads).bind(floor)


class Fusion:
    """A fusion rule whose parameters are validated once, for use on many arrays.

    Args:
        rule: One of `RULES`, or a function; see `fuse`.
        weights: See `fuse`.
        bias: See `fuse`.
        f1: See `fuse`.
        threads: The maximum thread count. The default is `available_threads()`.

    Raises:
        TypeError: A parameter is not numeric, or a function `rule` has the wrong signature.
        ValueError: `rule` is unknown, or a parameter is missing, invalid or unused by `rule`.
    """

    __slots__ = ("_run",)
    _run: Callable[[FloatArray], FloatArray]

    def __init__(
        self,
        rule: FusionRule = "product",
        *,
        weights: ArrayLike | None = None,
        bias: ArrayLike | None = None,
        f1: ArrayLike | None = None,
        threads: int | None = None,
    ) -> None:
        thread_count = resolve_thread_count(threads)
        parameters = {"weights": weights, "bias": bias, "f1": f1}
        if callable(rule):
            from bcsdk_kernels.rules import compile_rule  # imports Numba

            _validate_parameters(rule, parameters)
            self._run = compile_rule(rule, Fusion("sum", threads=thread_count), thread_count)
        else:
            self._run = _create_native_fusion(rule, parameters, thread_count).run

    def __call__(self, probabilities: ArrayLike) -> FloatArray:
        """Apply the rule.

        Args:
            probabilities: Shape (cases, members, classes); see `fuse`.

        Returns:
            Shape (cases, classes); see `fuse`.

        Raises:
            TypeError: `probabilities` is not numeric, or Numba cannot compile the rule.
            ValueError: `probabilities` has the wrong shape or a value outside [0, 1].
        """
        return self._run(to_float_array("probabilities", probabilities))


def fuse(
    probabilities: ArrayLike,
    rule: FusionRule = "product",
    *,
    weights: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    f1: ArrayLike | None = None,
    threads: int | None = None,
) -> FloatArray:
    """Fuse the class probabilities of several members.

    Args:
        probabilities: Shape (cases, members, classes). A member with a NaN or a masked value is
            missing from that case.
        rule: One of `RULES`, or a function that Numba can compile. The function receives the
            (members, classes) rows of the members present in one case, and their indices if it
            takes a second argument. It returns one non-negative score per class.
        weights: Shape (members,), required by "weighted" and "logistic". For "entropy_f1", the
            optional weights of (confidence, performance), by default (0.6, 0.4).
        bias: Shape (classes,), optional for "logistic".
        f1: Shape (members, classes), required by "entropy_f1".
        threads: The maximum thread count. The default is `available_threads()`.

    Returns:
        Shape (cases, classes), float32 for float32 input and otherwise float64. Each row sums to
        1, or is NaN if all members are missing.

    Raises:
        TypeError: An array is not numeric, or Numba cannot compile `rule`.
        ValueError: `probabilities` has the wrong shape or a value outside [0, 1], `rule` is
            unknown, or a parameter is missing, invalid or unused by `rule`.
    """
    if isinstance(rule, str) and weights is None and bias is None and f1 is None:
        return _get_cached_fusion(rule, threads)(probabilities)
    return Fusion(rule, weights=weights, bias=bias, f1=f1, threads=threads)(probabilities)


@functools.lru_cache(maxsize=32)
def _get_cached_fusion(rule: str, threads: int | None) -> Fusion:
    return Fusion(rule, threads=threads)


def _create_native_fusion(
    rule: str, parameters: Mapping[str, ArrayLike | None], thread_count: int
) -> _native.Fusion:
    if rule not in RULES:
        raise ValueError(f"rule must be a function or one of {', '.join(RULES)}; got {rule!r}")
    arrays, axis_sizes = _validate_parameters(rule, parameters)
    weights, bias, f1 = (arrays.get(name, np.empty(0)) for name in _PARAMETER_AXES)
    shape = axis_sizes.get("members", 0), axis_sizes.get("classes", 0)
    return _native.Fusion(RULES.index(rule), *shape, weights, bias, f1, thread_count)


def _validate_parameters(
    rule: FusionRule, parameters: Mapping[str, ArrayLike | None]
) -> tuple[dict[str, FloatArray], dict[str, int]]:
    """Return the provided parameters as arrays, and the axis sizes that they determine."""
    accepted = _RULE_PARAMETERS.get(rule, ()) if isinstance(rule, str) else ()
    if accepted and parameters.get(accepted[0]) is None:
        raise ValueError(
            f"rule={rule!r} requires {accepted[0]}, with shape {_format_shape(accepted[0])}"
        )
    arrays: dict[str, FloatArray] = {}
    axis_sizes: dict[str, int] = {}
    for name, axes in _PARAMETER_AXES.items():
        if (values := parameters.get(name)) is None:
            continue
        if name not in accepted:
            rules = ", ".join(key for key, names in _RULE_PARAMETERS.items() if name in names)
            raise ValueError(f"{name} is only accepted by these rules: {rules}; got rule={rule!r}")
        array = arrays[name] = to_float_array(name, values)
        if rule == "entropy_f1" and name == "weights":
            if array.shape != (2,):
                raise ValueError(
                    f"weights must be (confidence, performance); got shape {array.shape}"
                )
        elif array.ndim != len(axes) or not array.size:
            raise ValueError(f"{name} must have shape {_format_shape(name)}; got {array.shape}")
        else:
            axis_sizes.update(zip(axes, array.shape, strict=True))
    return arrays, axis_sizes


def _format_shape(parameter_name: str) -> str:
    return f"({', '.join(_PARAMETER_AXES[parameter_name])})"
