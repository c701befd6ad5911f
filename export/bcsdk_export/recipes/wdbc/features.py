"""The features of `wdbc`: measurements and autoencoder latents, selected by consensus."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPRegressor
from sklearn.preprocessing import StandardScaler
from xgboost.sklearn import XGBClassifier

from bcsdk.types import Array
from bcsdk_export.converters.onnx_builder import OnnxGraphBuilder
from bcsdk_export.converters.sklearn import convert_to_onnx

_HIDDEN_WIDTH = 24

type _Layers = list[tuple[Array, Array]]  # weights and bias


@dataclass(frozen=True)
class HybridFeatures:
    """Transforms rows of measurements to the selected columns of [z-scores, latents]."""

    scaler: StandardScaler
    encoder: _Layers  # a ReLU layer and a linear layer, or empty
    selected: Array

    @property
    def n_features_in_(self) -> int:
        return int(self.scaler.n_features_in_)

    def transform(self, rows: Array) -> Array:
        return _append_latents(self.scaler.transform(rows), self.encoder)[:, self.selected]

    def match_selection(self, rows: Array, reference_features: Array) -> Self:
        """Return a copy that selects the columns closest to `reference_features` on `rows`."""
        candidates = _append_latents(self.scaler.transform(rows), self.encoder)
        distances = np.abs(candidates[:, :, None] - reference_features[:, None, :]).max(axis=0)
        return replace(self, selected=distances.argmin(axis=0))


def fit_hybrid_features(
    scaler: StandardScaler,
    scores: Array,
    labels: Array,
    latent_count: int,
    feature_count: int,
    seed: int,
) -> HybridFeatures:
    """Fit the encoder and the selection on `scores`, which `scaler` has already transformed."""
    encoder = _fit_encoder(scores, latent_count, seed) if latent_count else []
    importances = _compute_importances(_append_latents(scores, encoder), labels, seed)
    ranking = np.argsort(-importances, kind="stable")
    return HybridFeatures(scaler, encoder, np.sort(ranking[:feature_count]))


def _fit_encoder(scores: Array, latent_count: int, seed: int) -> _Layers:
    autoencoder = MLPRegressor(
        hidden_layer_sizes=(_HIDDEN_WIDTH, latent_count, _HIDDEN_WIDTH),
        learning_rate_init=0.01,
        max_iter=150,
        random_state=seed,
    ).fit(scores, scores)
    encoder = list(zip(autoencoder.coefs_[:2], autoencoder.intercepts_[:2], strict=True))
    # The latents are taken before their ReLU, so that none is constant, and are standardized like
    # the measurements.
    latents = _append_latents(scores, encoder)[:, -latent_count:]
    weights, bias = encoder[1]
    deviation = latents.std(axis=0).clip(min=1e-6)
    encoder[1] = weights / deviation, (bias - latents.mean(axis=0)) / deviation
    return encoder


def _append_latents(scores: Array, encoder: _Layers) -> Array:
    if not encoder:
        return scores
    (first, first_bias), (second, second_bias) = encoder
    return np.hstack([scores, np.maximum(scores @ first + first_bias, 0) @ second + second_bias])


def _compute_importances(rows: Array, labels: Array, seed: int) -> Array:
    """Return the sum of three models' feature importances, each scaled to a maximum of 1."""
    lasso = LogisticRegression(l1_ratio=1, solver="liblinear", random_state=seed)
    forest = RandomForestClassifier(random_state=seed)
    booster = XGBClassifier(importance_type="gain", n_jobs=1, random_state=seed)
    importances = [
        np.abs(lasso.fit(rows, labels).coef_[0]),
        forest.fit(rows, labels).feature_importances_,
        booster.fit(rows, labels).feature_importances_,
    ]
    return np.asarray(np.sum([values / (values.max() or 1) for values in importances], axis=0))


@convert_to_onnx.register
def _convert_hybrid_features(model: HybridFeatures, graph: OnnxGraphBuilder, rows: str) -> str:
    # ONNX Runtime's latency for one row grows with the node count, so scaling, concatenation and
    # selection are all folded into the encoder's matrix products.
    def add_scaled_affine(weights: Array, bias: Array) -> str:
        scaled = weights / model.scaler.scale_[:, None]
        return graph.add_affine(rows, scaled, bias - model.scaler.mean_ @ scaled)

    width = model.n_features_in_
    if not model.encoder:
        return add_scaled_affine(np.eye(width)[:, model.selected], np.zeros(len(model.selected)))
    first, (second, second_bias) = model.encoder
    selection = np.eye(width + len(second_bias))[:, model.selected]
    measurements = add_scaled_affine(selection[:width], second_bias @ selection[width:])
    hidden = graph.add_node("Relu", add_scaled_affine(*first))
    return graph.add_affine(hidden, second @ selection[width:], measurements)
