"""Calibration, thresholds and review bands, all fitted on held-out predictions."""

from collections.abc import Sequence

import numpy as np
from msgspec import field
from scipy.optimize import minimize
from scipy.special import expit, log_softmax, logit

from bcsdk.bundle.manifest import OperatingPoint
from bcsdk.stages import Fuse
from bcsdk.types import Array, StrictStruct
from bcsdk_export.common.config import PositiveFraction
from bcsdk_export.common.threads import create_training_context
from bcsdk_export.data.splits import DataSplit, Fold
from bcsdk_export.metrics.classification import STANDARD_THRESHOLD
from bcsdk_kernels import LOGISTIC_FLOOR

# The floor for calibrating a majority vote: zero votes is weaker evidence than a probability of 0.
VOTE_FLOOR = 0.1

_MIN_WEIGHT = 0.01  # positive, so that calibration never inverts a member
_EPSILON = 1e-9


class OperatingTargets(StrictStruct, frozen=True, kw_only=True):
    """The `[targets]` table of every recipe's config."""

    sensitivity: PositiveFraction = 0.95  # of the screening operating point
    specificity: PositiveFraction = 0.95  # of the confirming operating point
    # The review band widens until it contains this fraction of the errors, or of all cases.
    errors_reviewed: PositiveFraction = 0.8
    max_review_fraction: PositiveFraction = field(default=0.2, name="most_reviewed")


def fit_logistic(
    members: Array,
    labels: Array,
    inputs: Sequence[str],
    output: str,
    *,
    floor: float = 0.0,
    weights: Array | None = None,
) -> Fuse:
    """Fit logistic regression on the log of held-out (cases, members, classes) probabilities.

    With one member this is Platt scaling, or for more than two classes a temperature and biases.
    """
    logs = np.log(np.maximum(members.astype(np.float64), max(floor, LOGISTIC_FLOOR)))
    logs = logs.transpose(1, 2, 0).copy()  # cases last, so that NumPy's inner loops are long
    member_count, class_count, _ = logs.shape
    one_hot = np.arange(class_count)[:, None] == labels
    case_weights = np.ones(len(labels)) if weights is None else weights / weights.mean()
    initial = np.concatenate([np.full(member_count, 1 / member_count), np.zeros(class_count)])

    def compute_loss(theta: Array) -> tuple[float, Array]:
        logits = np.einsum("m,mcn->cn", theta[:member_count], logs) + theta[member_count:, None]
        scores = log_softmax(logits, 0)
        residuals = (np.exp(scores) - one_hot) * case_weights
        gradient = np.concatenate([np.einsum("cn,mcn->m", residuals, logs), residuals.sum(axis=1)])
        # A unit Gaussian prior at the unweighted mean keeps the weights finite on separable data.
        offset = theta - initial
        loss = -case_weights @ (scores * one_hot).sum(axis=0) + offset @ offset / 2
        return loss, gradient + offset

    bounds = [(_MIN_WEIGHT, None)] * member_count + [(None, None)] * class_count
    theta = minimize(compute_loss, initial, jac=True, method="L-BFGS-B", bounds=bounds).x.tolist()
    return Fuse(
        inputs=tuple(inputs),
        outputs=(output,),
        rule="logistic",
        weights=tuple(theta[:member_count]),
        bias=tuple(theta[member_count:]),
        floor=floor,
    )


def apply_fusion(stage: Fuse, members: Array) -> Array:
    """Run a fusion stage on (cases, members, classes) probabilities, as the runtime does."""
    return np.asarray(stage.build(create_training_context())(*members.swapaxes(0, 1)))


def cross_fit(members: Array, labels: Array, folds: Sequence[Fold]) -> Array:
    """Fuse each fold's rows with a `fit_logistic` on its training rows. Other rows are NaN.

    Report these probabilities, so that no metric depends on a calibration fitted on its own case.
    """
    fused = np.full((len(labels), members.shape[2]), np.nan)
    for train, validation in folds:
        stage = fit_logistic(members[train], labels[train], ("members",), "fused")
        fused[validation] = apply_fusion(stage, members[validation])
    return fused


def calibrate_held_out(probabilities: Array, labels: Array, split: DataSplit) -> Array:
    """Cross-fit the calibration of one model's (cases, classes) output, test set included."""
    folds = [*split.folds, (split.development, split.test)]
    return cross_fit(probabilities[:, None], labels, folds)


def to_binary_probabilities(malignancy: Array) -> Array:
    """Return (benign, malignant) columns from the probabilities of malignancy."""
    return np.stack([1 - malignancy, malignancy], axis=1)


def fit_capped_threshold(benign_scores: Array, max_false_positive_rate: float) -> float:
    """Return the standard threshold, raised if necessary to cap the expected false positive rate.

    A new benign case exceeds the k-th highest of n held-out scores with probability k / (n + 1).
    """
    rank = max(int(max_false_positive_rate * (len(benign_scores) + 1)), 1)
    threshold = np.sort(benign_scores)[-rank] + _EPSILON
    return float(np.clip(threshold, STANDARD_THRESHOLD, 1 - _EPSILON))


def fit_operating_points(
    malignancy: Array,
    is_malignant: Array,
    targets: OperatingTargets,
    standard: float = STANDARD_THRESHOLD,
) -> dict[str, OperatingPoint]:
    """Return thresholds and review bands from held-out probabilities of malignancy."""
    is_malignant = is_malignant.astype(bool)
    screening = np.quantile(malignancy[is_malignant], 1 - targets.sensitivity, method="lower")
    confirming = np.quantile(malignancy[~is_malignant], targets.specificity, method="higher")
    # The epsilon keeps ties on the intended side: a vote gives many cases the same probability.
    thresholds = {
        "standard": standard,
        "screening": min(max(float(screening - _EPSILON), 0.0), standard),
        "confirming": min(max(float(confirming + _EPSILON), standard), 1.0),
    }
    return {
        name: OperatingPoint(value, _fit_review_band(malignancy, is_malignant, value, targets))
        for name, value in thresholds.items()
    }


def _fit_review_band(
    malignancy: Array, is_malignant: Array, threshold: float, targets: OperatingTargets
) -> tuple[float, float]:
    """Return a band that is symmetric about `threshold` in log odds."""
    center = logit(np.clip(threshold, _EPSILON, 1 - _EPSILON))
    distances = np.abs(logit(np.clip(malignancy, _EPSILON, 1 - _EPSILON)) - center)
    error_distances = distances[(malignancy >= threshold) != is_malignant]
    max_width = np.quantile(distances, targets.max_review_fraction)
    width = np.quantile(error_distances, targets.errors_reviewed) if len(error_distances) else 0.0
    # Even a model without held-out errors is uncertain between 0.4 and 0.6.
    width = min(max(width, logit(0.6)), max_width)
    return float(expit(center - width)), float(expit(center + width))
