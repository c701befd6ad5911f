"""A linear SVM on standardized features, stored as one weight vector."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit
from sklearn.svm import LinearSVC

from bcsdk.types import Array
from bcsdk_export.converters.onnx_builder import OnnxGraphBuilder
from bcsdk_export.converters.sklearn import add_softmax_layer, convert_to_onnx
from bcsdk_export.training.calibration import to_binary_probabilities

_LOGIT_SCALE = 4.0  # from a margin to approximate log odds; calibration sets the final scale
# Relative to the mean deviation, so that a feature that is almost always 0 is not amplified.
_MIN_RELATIVE_DEVIATION = 0.05


@dataclass(frozen=True)
class LinearSvm:
    """`rows @ weights + bias` is the log odds of malignancy."""

    weights: Array
    bias: float

    @property
    def n_features_in_(self) -> int:
        return len(self.weights)

    def predict_proba(self, rows: Array) -> Array:
        return to_binary_probabilities(expit(rows @ self.weights + self.bias))


def fit_svm(views: Array, labels: Array, cost: float, seed: int) -> LinearSvm:
    """Fit on (views, cases, features).

    `cost` is C times the view count times the feature count, so it is independent of both.
    """
    rows = views.reshape(-1, views.shape[2]).astype(np.float64)
    mean = rows.mean(axis=0)
    deviation = rows.std(axis=0)
    deviation = deviation.clip(min=_MIN_RELATIVE_DEVIATION * deviation.mean() or 1.0)
    rows -= mean
    rows /= deviation
    svm = LinearSVC(C=cost / len(views) / len(mean), dual=True, tol=0.01, random_state=seed)
    svm.fit(rows, np.tile(labels, len(views)))
    weights = _LOGIT_SCALE * svm.coef_[0] / deviation
    return LinearSvm(weights, float(_LOGIT_SCALE * svm.intercept_[0] - weights @ mean))


@convert_to_onnx.register
def _convert_linear_svm(model: LinearSvm, graph: OnnxGraphBuilder, rows: str) -> str:
    return add_softmax_layer(graph, rows, model.weights[:, None], np.array([model.bias]))
