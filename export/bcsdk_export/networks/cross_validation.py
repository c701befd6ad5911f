"""Cross-validates networks and a linear probe, then trains the networks for the bundle."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
from msgspec import Meta
from torch import nn

from bcsdk.types import Array, StrictStruct
from bcsdk_export.common.checkpoints import CheckpointStore
from bcsdk_export.common.config import NonNegativeFloat, ProperFraction
from bcsdk_export.common.progress import track_progress
from bcsdk_export.data.images import ImageSet
from bcsdk_export.data.splits import DataSplit, split_validation
from bcsdk_export.networks.augment import Augmentation
from bcsdk_export.networks.backbones import Backbone
from bcsdk_export.networks.linear_probe import initialize_head, run_linear_probe
from bcsdk_export.networks.loaders import create_loader, extract_features, predict
from bcsdk_export.networks.network import ImageClassifier
from bcsdk_export.networks.schedule import Schedule
from bcsdk_export.networks.trainer import fit

_MAX_RIDGE_ROWS = 20_000  # images times views; bounds the memory used to initialize a head


class TrainingConfig(StrictStruct, frozen=True, kw_only=True):
    """The `[training]` table of a recipe's config."""

    schedule: Schedule
    augmentation: Augmentation
    pretrained: bool = True
    trainable: Annotated[int, Meta(ge=0)] | Literal["all"] = "all"  # the backbone's last blocks
    views: Annotated[int, Meta(ge=0)] = 0  # cached per image; 0 augments on every load
    multiscale: bool = False  # whether the head reads every stage, or only the last
    dropout: ProperFraction = 0.0
    ridge_start: NonNegativeFloat = 0.0  # the shrinkage of the initial head; 0 makes it random

    def create_network(
        self,
        backbone: Backbone,
        class_count: int,
        neck: Sequence[nn.Module] = (),
        norm: bool = False,
    ) -> ImageClassifier:
        """Return a classifier on `backbone` with these settings."""
        return ImageClassifier(
            backbone,
            class_count,
            trainable=None if self.trainable == "all" else self.trainable,
            neck=neck,
            taps=backbone.stages if self.multiscale else (),
            dropout=self.dropout,
            norm=norm or self.ridge_start > 0,
        )


@dataclass(frozen=True)
class OutOfFoldPredictions:
    """Probabilities from each image's fold, or for the test set from the final networks.

    The last two axes are members and classes.
    """

    trained: Array  # per image
    initial: Array  # per image, before the first epoch
    probe: Array  # per case, from the last stage's frozen features of its first image


class CrossValidation:
    """`case_indices` gives each image's case, in ascending order: a case may have several tiles."""

    def __init__(
        self,
        networks: Sequence[ImageClassifier],
        images: Array,
        case_indices: Array,
        data: ImageSet,
        config: TrainingConfig,
        checkpoints: CheckpointStore,
        seed: int,
    ) -> None:
        self._networks = networks
        self._case_indices = case_indices
        self._data = data
        self._config = config
        self._checkpoints = checkpoints
        self._seed = seed
        self._image_labels = data.truth.labels[case_indices]
        cache_directory = checkpoints.feature_cache_directory
        self._loader = create_loader(
            networks, images, config.augmentation, config.views, seed, cache_directory
        )
        self._initial_states = [network.copy_tail_state() for network in networks]
        # Every added module starts as the identity, so these are the pretrained features.
        first_images = np.unique(case_indices, return_index=True)[1]
        self._frozen_features = [
            predict(network, self._loader, first_images)[1][:, -network.channels :]
            for network in networks
        ]

    def run(self, split: DataSplit) -> OutOfFoldPredictions:
        """Run each fold. With a test set, the networks end trained on the development set."""
        shape = len(self._networks), self._networks[0].class_count
        counts = len(self._case_indices), len(self._case_indices), len(self._data.images)
        predictions = OutOfFoldPredictions(*(np.full((count, *shape), np.nan) for count in counts))
        folds = [*split.folds, (split.development, split.test)] if len(split.test) else split.folds
        for index, (train, held_out) in enumerate(track_progress(folds, "folds and final model")):
            name = f"fold-{index}"
            compute = functools.partial(self.run_fold, train, held_out, name)
            # Only a fold's predictions are needed, but the bundle needs the final run's weights.
            if index < len(split.folds):
                fold = self._checkpoints.get_or_compute(name, compute)
                (self._checkpoints.directory / f"{name}.pt").unlink(missing_ok=True)
            else:
                fold = compute()
            rows = self._get_image_rows(held_out)
            predictions.trained[rows] = fold.trained
            predictions.initial[rows] = fold.initial
            predictions.probe[held_out] = fold.probe
        return predictions

    def run_fold(self, train: Array, held_out: Array, name: str) -> OutOfFoldPredictions:
        """Train from the initial weights on the cases `train`, and predict the cases `held_out`."""
        labels = self._data.truth.labels
        probes = [
            run_linear_probe(features[train], labels[train], features[held_out])
            for features in self._frozen_features
        ]
        validation = train[:0]
        if self._config.schedule.needs_validation:
            train, validation = split_validation(labels, self._data.groups, train, self._seed)
        rows = self._get_image_rows(train)
        for network, state in zip(self._networks, self._initial_states, strict=True):
            network.load_tail_state(state)
            if self._config.ridge_start:
                self._initialize_head(network, rows)
        initial = self._predict_cases(held_out)
        fit(
            self._networks,
            self._loader,
            self._image_labels,
            rows,
            self._config.schedule,
            validation=self._get_image_rows(validation),
            seed=self._seed,
            checkpoint=self._checkpoints.directory / f"{name}.pt",
        )
        return OutOfFoldPredictions(self._predict_cases(held_out), initial, np.stack(probes, 1))

    def _initialize_head(self, network: ImageClassifier, rows: Array) -> None:
        max_rows = _MAX_RIDGE_ROWS // self._loader.view_count
        rows = np.sort(np.random.default_rng(self._seed).permutation(rows)[:max_rows])
        features = extract_features(network, self._loader, rows)
        labels = np.tile(self._image_labels[rows], self._loader.view_count)
        initialize_head(network.head, features, labels, self._config.ridge_start)

    def _predict_cases(self, cases: Array) -> Array:
        rows = self._get_image_rows(cases)
        return np.stack([predict(network, self._loader, rows)[0] for network in self._networks], 1)

    def _get_image_rows(self, cases: Array) -> Array:
        return np.flatnonzero(np.isin(self._case_indices, cases))
