"""Simulated pairs of an image and a risk record, on which fusion rules are fitted and compared.

No cohort has both modalities. Pairing by label makes them conditionally independent given the
diagnosis, which is not true of real patients, so every metric here is a simulation.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import msgspec
import numpy as np

from bcsdk.stages import Fuse, Sinkhorn
from bcsdk.types import Array
from bcsdk_export.common.threads import create_training_context
from bcsdk_export.data.bcsc import RiskRecords
from bcsdk_export.data.splits import Fold
from bcsdk_export.metrics.classification import GroundTruth
from bcsdk_export.metrics.predictions import EvaluationData, Prediction
from bcsdk_export.training.calibration import apply_fusion, fit_logistic, to_binary_probabilities
from bcsdk_export.training.model_card import assign_roles, get_fold_indices
from bcsdk_kernels.stages import shift_prior

_DROPOUT_PERCENTS = (0, 20, 50)
# The means and the standard deviation of the Gaussian prior on the fusion weights.
_PRIOR_UP = 0.5
_PRIOR_DOWN = 0.2
_PRIOR_IMAGE_WEIGHT = 0.5
_PRIOR_DEVIATION = 0.25  # two deviations in each direction span a weight's range
_WEIGHT_GRID = np.linspace(0, 1, 21).round(2).tolist()


@dataclass(frozen=True)
class SimulatedPairs:
    """Held-out (benign, malignant) probabilities of each modality, at its own prevalence."""

    cases: Array  # the index of each pair's image
    image: Array
    risk: Array
    truth: GroundTruth

    def take(self, rows: Array) -> Self:
        """Return the pairs that `rows` selects."""
        return replace(
            self,
            cases=self.cases[rows],
            image=self.image[rows],
            risk=self.risk[rows],
            truth=self.truth.take(rows),
        )

    def compute_loss(self, probabilities: Array, offsets: Sequence[float]) -> float:
        """Return a scaled Brier score, plus a penalty on the weights' `offsets` from the prior.

        Each patient counts once, regardless of her number of images and pairs. With a few dozen
        patients the prior dominates, and with hundreds the data does.
        """
        groups = self.cases if self.truth.groups is None else self.truth.groups
        _, patients, sizes = np.unique(groups, return_inverse=True, return_counts=True)
        error, image_error = (
            (values[:, 1] - self.truth.labels) ** 2 @ (1 / sizes[patients])
            for values in (probabilities, self.image)
        )
        variance = max(image_error / len(sizes), 1e-9)
        return float(error / variance + np.square(np.divide(offsets, _PRIOR_DEVIATION)).sum())

    def compute_brier_score(self, prediction: Prediction) -> float:
        """Return the mean squared error over all pairs."""
        return float(np.mean((prediction.probabilities[:, 1] - self.truth.labels) ** 2))


def simulate_pairs(
    image: Array, truth: GroundTruth, cases: Array, risk: Array, records: RiskRecords, seed: int
) -> SimulatedPairs:
    """Pair each of `cases` with a record of the same label, sampled in proportion to its weight."""
    generator = np.random.default_rng(seed)
    truth = truth.take(cases)
    sampled = np.empty(len(cases))
    for label in (0, 1):
        weights = records.weights * (records.labels == label)
        has_label = truth.labels == label
        sampled[has_label] = generator.choice(risk, has_label.sum(), p=weights / weights.sum())
    return SimulatedPairs(
        cases, to_binary_probabilities(image[cases]), to_binary_probabilities(sampled), truth
    )


def fit_sinkhorn(pairs: SimulatedPairs, stage: Sinkhorn) -> Sinkhorn:
    """Return `stage` with `up` and `down` fitted. If both are 0, it is the image model alone."""
    candidates = [
        msgspec.structs.replace(stage, up=up, down=down)
        for down, up in itertools.combinations_with_replacement(_WEIGHT_GRID, 2)
    ]
    return min(
        candidates,
        key=lambda candidate: pairs.compute_loss(
            _apply_sinkhorn(candidate, pairs),
            [candidate.up - _PRIOR_UP, candidate.down - _PRIOR_DOWN],
        ),
    )


def _apply_sinkhorn(stage: Sinkhorn, pairs: SimulatedPairs) -> Array:
    return np.asarray(stage.build(create_training_context())(pairs.image, pairs.risk))


def _stack_members(pairs: SimulatedPairs, stage: Sinkhorn) -> Array:
    """Shift the risk to the image model's prevalence for every rule, as Sinkhorn does."""
    shifted = shift_prior(pairs.risk[:, 1], stage.risk_prior, stage.image_prior)
    return np.stack([pairs.image, to_binary_probabilities(shifted)], axis=1)


def _run_fold(train: SimulatedPairs, held_out: SimulatedPairs, stage: Sinkhorn) -> dict[str, Array]:
    def create_rule(name: str, weights: tuple[float, ...] | None = None) -> Fuse:
        return Fuse(inputs=stage.inputs, outputs=stage.outputs, rule=name, weights=weights)

    train_members = _stack_members(train, stage)
    members = _stack_members(held_out, stage)
    weighted = {weight: create_rule("weighted", (weight, 1 - weight)) for weight in _WEIGHT_GRID}
    best_weight = min(
        _WEIGHT_GRID,
        key=lambda weight: train.compute_loss(
            apply_fusion(weighted[weight], train_members), [weight - _PRIOR_IMAGE_WEIGHT]
        ),
    )
    rules = {
        "average": create_rule("sum"),
        "weighted": weighted[best_weight],
        "max": create_rule("max"),
        "logistic": fit_logistic(train_members, train.truth.labels, stage.inputs, stage.name),
        "product": create_rule("product"),
    }
    return {
        "sinkhorn": _apply_sinkhorn(fit_sinkhorn(train, stage), held_out),
        "image": members[:, 0],
        "risk": members[:, 1],
        **{name: apply_fusion(rule, members) for name, rule in rules.items()},
    }


def cross_validate_rules(
    pairs: SimulatedPairs, folds: Sequence[Fold], stage: Sinkhorn, seed: int
) -> EvaluationData:
    """Return each rule's predictions, fitted on the patients of the other folds."""
    fold_indices = get_fold_indices(folds, pairs.cases)
    models: dict[str, Array] = {}
    for index in range(len(folds)):
        mask = fold_indices == index
        for name, probabilities in _run_fold(pairs.take(~mask), pairs.take(mask), stage).items():
            models.setdefault(name, np.empty_like(pairs.image))[mask] = probabilities
    return EvaluationData(
        "",
        pairs.truth,
        assign_roles(models, models.keys() - {"risk"}, ["image"]),
        folds=fold_indices,
        warnings=[
            "These metrics are a simulation: each case is a held-out image paired with a held-out "
            "risk record of another person with the same label."
        ],
        per_patient=False,  # a mean over a patient's pairs would cancel the records' noise
        transport_plan=stage.compute_plans(pairs.image[:, 1], pairs.risk[:, 1]).mean(axis=0),
        dropout=_simulate_dropout(pairs, models["sinkhorn"], seed),
    )


def _simulate_dropout(
    pairs: SimulatedPairs, fused: Array, seed: int
) -> dict[str, dict[int, Prediction]]:
    """Predict as the bundle does when a modality is missing from some cases.

    A single modality's output is unchanged, and risk never makes a malignant image benign.
    """
    label_scores = to_binary_probabilities(np.maximum(fused[:, 1], pairs.image[:, 1]))
    draws = np.random.default_rng(seed).random((len(fused), 1)) * 100

    def create_prediction(percent: int, remaining: Array) -> Prediction:
        labels, _ = pairs.truth.classify_cases(np.where(draws < percent, remaining, label_scores))
        return Prediction(np.where(draws < percent, remaining, fused), "whole", labels=labels)

    return {
        dropped: {percent: create_prediction(percent, remaining) for percent in _DROPOUT_PERCENTS}
        for dropped, remaining in (("records", pairs.image), ("images", pairs.risk))
    }
