"""Linear models on a network's pooled features: a baseline, and an initializer for its head."""

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.class_weight import compute_sample_weight
from torch import nn

from bcsdk.types import Array
from bcsdk_export.networks.network import Head

_PROBE_C = 0.1
# Scales the ridge targets from 0 and 1 to approximate logits. Calibration sets the final scale.
_LOGIT_SCALE = 6.0


def run_linear_probe(features: Array, labels: Array, held_out_features: Array) -> Array:
    """Fit logistic regression, and return its probabilities for `held_out_features`."""
    model = make_pipeline(StandardScaler(), LogisticRegression(C=_PROBE_C, max_iter=1000))
    return np.asarray(model.fit(features, labels).predict_proba(held_out_features))


@torch.no_grad()
def initialize_head(head: Head, features: Array, labels: Array, shrinkage: float) -> None:
    """Set a head that has batch norm to the ridge regression of `labels` on `features`.

    A few epochs from random weights do not reach this solution. The batch norm statistics are
    then frozen, because the weights are valid only for them.
    """
    assert isinstance(head.norm, nn.BatchNorm1d)
    mean = features.mean(axis=0)
    variance = features.var(axis=0)
    scores = (features - mean) / np.sqrt(variance + head.norm.eps)
    targets = _LOGIT_SCALE * np.eye(max(head.linear.out_features, 2), dtype=np.float32)[labels]
    if head.linear.out_features == 1:
        targets = targets[:, 1] - targets[:, 0]
    ridge = Ridge(shrinkage * features.shape[1], copy_X=False)
    ridge.fit(scores, targets, compute_sample_weight("balanced", labels))

    head.norm.reset_parameters()
    for tensor, values in (
        (head.norm.get_buffer("running_mean"), mean),
        (head.norm.get_buffer("running_var"), variance),
        (head.linear.weight, ridge.coef_),
        (head.linear.bias, ridge.intercept_),
    ):
        tensor.copy_(torch.tensor(values))
    head.has_frozen_statistics = True
