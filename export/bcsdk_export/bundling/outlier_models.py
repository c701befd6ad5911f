"""Fits the parameters and limits of outlier scores, with cross-validation by patient."""

from typing import NamedTuple

import numpy as np
from sklearn.linear_model import Ridge
from sklearn.model_selection import GroupKFold
from sklearn.utils.extmath import randomized_svd

from bcsdk.stages.outliers import HistologyModel
from bcsdk.types import Array
from bcsdk_export.data.splits import Fold
from bcsdk_kernels.stages import compute_histology_distances, compute_squared_distance

_MAX_COMPONENTS = 32
# A network's pooled features start with those of its first stages, which encode color. Thousands
# of later features would mask them, so they also get a model of their own.
_EARLY_FEATURE_COUNT = 128
_MAX_FOLDS = 5
# A limit is this margin times this quantile of the held-out scores.
_LIMIT_MARGIN = 1.1
_LIMIT_QUANTILE = 0.98
_MIN_STAIN_LIMIT = 0.2  # H&E itself reaches this, however uniform a small training set is

_WHITENED_FEATURE_COUNT = 272  # of histology: EfficientNet-B0's first four pooled stages
_SHRINKAGE = 0.01  # added to the diagonal of a correlation matrix
# Of the mean deviation. Without it, rounding errors in a constant feature would be outliers.
_MIN_DEVIATION_FRACTION = 0.01
_RIDGE_PENALTY_PER_FEATURE = 0.1
_RIDGE_DEVIATION_FRACTION = 0.2  # of the mean deviation, added to each feature's
_DISTANCE_QUANTILE = 0.95  # each histology distance is divided by this held-out quantile
_HISTOLOGY_LIMIT_QUANTILE = 0.97


class HistologySamples(NamedTuple):
    """Measurements of training images, with one row per image."""

    features: Array
    colors: Array
    groups: Array
    zoomed_indices: Array  # the images that were also measured at other magnifications
    zoomed_features: Array  # (zoomed images, 2, features): at half and at twice the magnification


def fit_histology_model(samples: HistologySamples) -> tuple[HistologyModel, float]:
    """Return a `HistologyOutlier` stage's model, and the fraction of held-out cases flagged."""
    case_count = len(samples.features)
    held_out = np.empty((case_count, len(HistologyModel._fields)))
    for train, validation in _create_folds(samples.groups):
        held_out[validation] = compute_histology_distances(
            _fit_histology_distances(samples, train),
            samples.features[validation],
            samples.colors[validation],
        )
    quantiles = np.quantile(held_out, _DISTANCE_QUANTILE, axis=0) + 1e-12
    scores = (held_out / quantiles).sum(axis=1)
    limit = np.quantile(scores, _HISTOLOGY_LIMIT_QUANTILE) + 1e-12
    model = _fit_histology_distances(samples, np.arange(case_count))
    # Scale each distance, so that their sum is 1 at the limit.
    for matrix, quantile in zip(model, quantiles, strict=True):
        scaled_rows = matrix[1] if matrix is model.subspace else matrix[1:]
        scaled_rows /= np.sqrt(quantile * limit)
    return model, float(np.mean(scores > limit))


def _fit_histology_distances(samples: HistologySamples, rows: Array) -> HistologyModel:
    is_selected = np.isin(samples.zoomed_indices, rows)
    return HistologyModel(
        early=_fit_whitening(samples.features[rows, :_WHITENED_FEATURE_COUNT]),
        subspace=_fit_ppca(samples.features[rows]),
        color=_fit_whitening(samples.colors[rows]),
        magnification=_fit_magnification(
            samples.features[samples.zoomed_indices[is_selected]],
            samples.zoomed_features[is_selected],
        ),
    )


def _fit_whitening(values: Array) -> Array:
    """Return the mean, and the projection whose squared norm is a shrunk Mahalanobis distance."""
    mean = values.mean(axis=0, dtype=np.float64)
    deviation = values.std(axis=0, dtype=np.float64)
    deviation = np.maximum(deviation, _MIN_DEVIATION_FRACTION * deviation.mean() + 1e-9)
    scores = (values - mean) / deviation
    correlation = scores.T @ scores / max(len(scores) - 1, 1) + _SHRINKAGE * np.eye(len(mean))
    return np.vstack([mean, np.linalg.inv(np.linalg.cholesky(correlation)) / deviation])


def _fit_magnification(features: Array, zoomed_features: Array) -> Array:
    """Return the mean, and the weights of a ridge regression of log2 of the magnification."""
    if not len(features):
        return np.zeros((2, features.shape[1]))
    values = np.vstack([zoomed_features[:, 0], features, zoomed_features[:, 1]], dtype=np.float64)
    mean = values.mean(axis=0)
    deviation = values.std(axis=0)
    deviation += _RIDGE_DEVIATION_FRACTION * deviation.mean() + 1e-12
    ridge = Ridge(_RIDGE_PENALTY_PER_FEATURE * len(mean), fit_intercept=False)
    ridge.fit((values - mean) / deviation, np.repeat([-1, 0, 1], len(features)))
    return np.vstack([mean, ridge.coef_ / deviation])


def fit_distance(features: Array, groups: Array) -> tuple[Array, float]:
    """Return a `FeatureOutlier` stage's parameters, and the fraction of held-out cases flagged."""
    case_count, feature_count = features.shape
    widths = sorted({feature_count, min(feature_count, _EARLY_FEATURE_COUNT)}, reverse=True)
    tables = np.zeros((len(widths), _MAX_COMPONENTS + 2, feature_count), np.float32)
    distances = []
    folds = _create_folds(groups)
    for table, width in zip(tables, widths, strict=True):
        held_out = np.empty(case_count)
        for train, validation in folds:
            parameters = _fit_ppca(features[train, :width])
            held_out[validation] = compute_squared_distance(
                parameters, features[validation, :width]
            )
        parameters = _fit_ppca(features[:, :width])
        quantile = np.quantile(held_out, _LIMIT_QUANTILE) + 1e-12
        table[: len(parameters), :width] = parameters
        table[1] /= np.sqrt(quantile)
        distances.append(held_out / quantile)
    scores = np.max(distances, axis=0)
    limit = _LIMIT_MARGIN * np.quantile(scores, _LIMIT_QUANTILE) + 1e-12
    tables[:, 1] /= np.sqrt(limit)
    return tables, float(np.mean(scores > limit))


def _fit_ppca(features: Array) -> Array:
    """Fit probabilistic PCA. Return the rows: mean, scale, and the weighted components."""
    mean = features.mean(axis=0)
    deviation = features.std(axis=0)
    # Without the mean deviation, a feature that is rarely active would dominate the others.
    scale = 1 / (deviation + deviation.mean() + 1e-12)
    scores = (features - mean) * scale
    rank = min(_MAX_COMPONENTS, min(scores.shape) // 2)
    _, singular_values, components = randomized_svd(scores, rank, random_state=0)
    residual = max(np.square(scores).sum() - np.square(singular_values).sum(), 0)
    noise = residual / (scores.shape[1] - rank)
    weights = singular_values / np.sqrt(singular_values**2 + noise + 1e-12)
    return np.vstack([mean, scale, components * weights[:, None]]).astype(np.float32)


def fit_stain_limit(deviations: Array, groups: Array) -> tuple[float, float]:
    """Return a `StainOutlier` stage's limit, and the fraction of held-out cases flagged."""

    def compute_limit(values: Array) -> float:
        return max(_LIMIT_MARGIN * float(np.quantile(values, _LIMIT_QUANTILE)), _MIN_STAIN_LIMIT)

    flagged_count = sum(
        np.count_nonzero(deviations[validation] > compute_limit(deviations[train]))
        for train, validation in _create_folds(groups)
    )
    return compute_limit(deviations), flagged_count / len(deviations)


def _create_folds(groups: Array) -> list[Fold]:
    return list(GroupKFold(min(_MAX_FOLDS, len(np.unique(groups)))).split(groups, groups=groups))
