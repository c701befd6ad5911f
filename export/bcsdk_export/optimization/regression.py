"""Linear estimates of the teacher's members from the networks that have already run.

Their errors are cross-validated by patient. One member's probabilities are never used to estimate
another's, because members agree far better on their common training images than on new images.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import nnls
from sklearn.kernel_ridge import KernelRidge
from sklearn.model_selection import GroupKFold, cross_val_predict

from bcsdk.runtime.early_exit.eligibility import compute_log_odds
from bcsdk.stages import LinearEstimator
from bcsdk.stages.models import LOG_FLOOR
from bcsdk.types import Array
from bcsdk_export.bundling.outlier_detection import serialize_array
from bcsdk_export.optimization.sampling import ViewSamples
from bcsdk_export.optimization.teacher import CandidateNetwork, Teacher

_FOLD_COUNT = 5
_RIDGE_ALPHAS = (0.01, 0.05, 0.25, 1.5, 1e3)  # the last predicts almost only the mean


@dataclass(frozen=True)
class RidgeFit:
    """A linear map from features to (targets, classes), with the best alpha for each target."""

    out_of_fold: Array  # (views, targets, classes)
    weights: Array  # (features, targets, classes)
    bias: Array


def fit_ridge(features: Array, targets: Array, groups: Array) -> RidgeFit:
    """Fit `targets` of shape (views, targets, classes), selecting alphas by grouped folds."""
    center = features.mean(axis=0)
    std = features.std(axis=0)
    scale = 1 / ((std + std.mean() / 10 + 1e-12) * np.sqrt(features.shape[1]))
    standardized = (features - center) * scale
    kernel = (standardized @ standardized.T).astype(np.float64)
    mean = targets.mean(axis=0)
    centered = (targets - mean).reshape(len(targets), -1)
    folds = list(
        GroupKFold(min(_FOLD_COUNT, len(np.unique(groups)))).split(centered, groups=groups)
    )
    models = [KernelRidge(alpha, kernel="precomputed") for alpha in _RIDGE_ALPHAS]
    predictions = np.stack([cross_val_predict(m, kernel, centered, cv=folds) for m in models])
    predictions = predictions.reshape(len(models), *targets.shape) + mean
    best = np.square(predictions - targets).sum(axis=(1, 3)).argmin(axis=0)
    duals = {
        i: models[i].fit(kernel, centered).dual_coef_.reshape(targets.shape) for i in set(best)
    }
    dual = np.stack([duals[i][:, target] for target, i in enumerate(best)], axis=1)
    weights = np.tensordot(standardized * scale, dual, (0, 0))
    out_of_fold = np.stack([predictions[i, :, target] for target, i in enumerate(best)], axis=1)
    return RidgeFit(out_of_fold, weights, mean - np.tensordot(center, weights, 1))


def create_estimator_stage(
    teacher: Teacher,
    inputs: Sequence[str],
    outputs: Sequence[str],
    coefficients: list[Array],
    log_input_count: int = 0,
) -> LinearEstimator:
    """Create the stage, and add its file to `teacher.files`.

    `coefficients` holds each input's weights and then the bias, as (columns, outputs, classes).
    """
    file = f"fast/{outputs[0]}.npy"
    matrix = np.concatenate(coefficients)
    teacher.files[file] = serialize_array(matrix.reshape(len(matrix), -1))
    return LinearEstimator(
        inputs=tuple(inputs), outputs=tuple(outputs), file=file, log_input_count=log_input_count
    )


class MemberEstimator:
    """Estimates every member's log odds from a `state`: the networks that have run.

    A state contains at most one network per member, the one with the highest fidelity.
    """

    def __init__(self, teacher: Teacher, views: ViewSamples) -> None:
        self._teacher = teacher
        self._views = views
        self._groups = teacher.cohort.image_set.groups[views.rows]
        self.targets = compute_log_odds(views.stack_probabilities(teacher.members), LOG_FLOOR)
        self._mean = self.targets.mean(axis=0)
        self._fits: dict[CandidateNetwork, RidgeFit] = {}

    def predict_out_of_fold(self, state: Sequence[CandidateNetwork]) -> Array:
        """Return (views, members, classes) log odds from fits that exclude each view's patient."""
        log_odds: Array = np.zeros_like(self.targets) + self._mean
        for network, weights in zip(state, self._fit_blend_weights(state), strict=True):
            estimates = self._get_fit(network).out_of_fold + self._get_offsets(network)
            log_odds += weights[:, None] * (estimates - self._mean)
        return log_odds

    def create_stage(
        self, state: Sequence[CandidateNetwork], member_indices: Sequence[int], prefix: str
    ) -> LinearEstimator:
        """Create the stage that estimates the members at `member_indices`."""
        bias = self._mean.copy()
        class_count = bias.shape[1]
        feature_weights, log_weights = {}, {}
        for network, weights in zip(state, self._fit_blend_weights(state)[..., None], strict=True):
            fit = self._get_fit(network)
            bias += weights * (fit.bias - self._mean)
            feature_weights[network.feature_output] = weights * fit.weights
            if network.member_index in member_indices:
                log_weights[network.name] = np.zeros((class_count, *bias.shape))
                log_weights[network.name][:, network.member_index] = np.eye(class_count)
        input_weights = feature_weights | log_weights
        return create_estimator_stage(
            self._teacher,
            list(input_weights),
            [f"{prefix}_{self._teacher.members[index].name}" for index in member_indices],
            [array[:, member_indices] for array in (*input_weights.values(), bias[None])],
            len(log_weights),
        )

    def _fit_blend_weights(self, state: Sequence[CandidateNetwork]) -> Array:
        """Return the (networks, members) weight of each network's estimate of each member."""
        weights = np.array(
            [[n.member_index == i for i in range(len(self._mean))] for n in state], float
        )
        for index in np.flatnonzero(~weights.any(axis=0)):
            estimates = [self._get_fit(n).out_of_fold[:, index] - self._mean[index] for n in state]
            target = (self.targets[:, index] - self._mean[index]).ravel()
            weights[:, index] = nnls(np.stack(estimates, -1).reshape(len(target), -1), target)[0]
        return weights

    def _get_offsets(self, network: CandidateNetwork) -> Array:
        """Return the network's log odds at its member's index. Its fit learns only the residual."""
        offsets = np.zeros_like(self.targets)
        if network.member_index is not None:
            probabilities = self._views.values[network.name]
            offsets[:, network.member_index] = compute_log_odds(probabilities, LOG_FLOOR)
        return offsets

    def _get_fit(self, network: CandidateNetwork) -> RidgeFit:
        if network not in self._fits:
            residuals = self.targets - self._get_offsets(network)
            if network.kind == "bfloat16":  # it may run in FP32, which needs no correction
                residuals[:, network.member_index] = 0
            features = self._views.values[network.feature_output]
            self._fits[network] = fit_ridge(features, residuals, self._groups)
        return self._fits[network]
