"""The fusion rules in NumPy."""

import numpy as np

from bcsdk_bench.baselines.backend import Array

_LOGISTIC_FLOOR = 1e-7


def fuse_with_numpy(probabilities: Array, rule: str, parameters: dict[str, Array]) -> Array:
    """Fuse (cases, members, classes) probabilities. Skip missing members, and validate nothing.

    With cases on the last axis, NumPy's inner loops are long, which saves more than the copy costs.
    """
    p = probabilities.transpose(1, 2, 0).copy()
    is_missing = np.logical_or.reduce(np.isnan(p), axis=1, keepdims=True)
    np.copyto(p, 1 if rule in ("product", "logistic") else 0, where=is_missing)
    scores = _compute_scores(p, ~is_missing[:, 0], rule, parameters)
    scores /= scores.sum(axis=0)
    return scores.T


def _compute_scores(p: Array, is_present: Array, rule: str, parameters: dict[str, Array]) -> Array:
    if rule == "sum":
        scores = p.sum(axis=0)
    elif rule == "product":
        scores = p.prod(axis=0)
    elif rule == "max":
        scores = p.max(axis=0)
    elif rule == "mean_square":
        scores = np.einsum("mcn,mcn->cn", p, p)
    elif rule == "weighted":
        scores = np.einsum("m,mcn->cn", parameters["weights"], p)
    elif rule == "logistic":
        np.log(np.maximum(p, _LOGISTIC_FLOOR, out=p), out=p)
        scores = np.einsum("m,mcn->cn", parameters["weights"], p) + parameters["bias"][:, None]
        np.exp(scores - scores.max(axis=0), out=scores)
    elif rule == "majority":
        counts = _compute_votes(p, is_present).sum(axis=0, dtype=p.dtype)
        is_tied = counts == counts.max(axis=0)
        mass = p.sum(axis=0) * is_tied
        scores = counts * ~is_tied + mass * ((counts * is_tied).sum(axis=0) / mass.sum(axis=0))
    else:
        confidence = np.exp(np.einsum("mcn,mcn->mn", p, np.log(np.maximum(p, 1e-30)))) * is_present
        f1 = np.einsum(
            "mc,mcn->mn", parameters["f1"], _compute_votes(p, is_present).astype(p.dtype)
        )
        a, b = parameters.get("weights", (0.6, 0.4))
        weights = confidence * (a / confidence.sum(axis=0)) + f1 * (b / f1.sum(axis=0))
        scores = np.einsum("mn,mcn->cn", weights, p)
    return np.asarray(scores)


def _compute_votes(p: Array, is_present: Array) -> Array:
    """Comparing with the maximum is much faster than argmax over a short axis."""
    return np.asarray((p == p.max(axis=1, keepdims=True)) & is_present[:, None])
