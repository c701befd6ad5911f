"""The training objective."""

from collections.abc import Sequence
from itertools import combinations

import torch
from torch import Tensor
from torch.nn import functional


def compute_focal_loss(
    logits: Tensor, labels: Tensor, gamma: float, class_weights: Tensor
) -> Tensor:
    """Return the mean of `-weight * (1 - p)**gamma * log(p)`; gamma 0 is cross-entropy."""
    cross_entropy = functional.cross_entropy(logits, labels, reduction="none")
    # For gamma < 1, the derivative of the power is infinite at p = 1.
    error_probability = (-torch.expm1(-cross_entropy)).clamp_min(1e-12)
    return (class_weights[labels] * error_probability**gamma * cross_entropy).mean()


def compute_similarity(logits: Sequence[Tensor]) -> Tensor:
    """Return the mean pairwise cosine similarity of the probabilities; 0 for one member."""
    pairs = combinations([member.softmax(1) for member in logits], 2)
    cosines = [functional.cosine_similarity(first, second).mean() for first, second in pairs]
    return torch.stack(cosines).mean() if cosines else logits[0].new_zeros(())
