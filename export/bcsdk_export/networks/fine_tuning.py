"""Repeated fine-tuning of the same backbones with different rows and settings, for a search."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from msgspec.structs import replace
from torch import Tensor

from bcsdk.types import Array
from bcsdk_export.common.checkpoints import CheckpointStore
from bcsdk_export.data.images import ImageSet
from bcsdk_export.data.splits import split_validation
from bcsdk_export.networks.backbones import Backbone
from bcsdk_export.networks.cross_validation import TrainingConfig
from bcsdk_export.networks.linear_probe import initialize_head
from bcsdk_export.networks.loaders import BatchLoader, create_loader, extract_features, predict
from bcsdk_export.networks.network import ImageClassifier
from bcsdk_export.networks.trainer import fit

type _States = list[dict[str, Tensor]]  # one per network


@dataclass(frozen=True)
class NetworkGroup:
    """Networks that share a loader."""

    networks: list[ImageClassifier]
    loader: BatchLoader

    def predict(self, rows: Array) -> Array:
        """Return the networks' probabilities, concatenated along the columns."""
        return np.hstack([predict(network, self.loader, rows)[0] for network in self.networks])


@dataclass
class FineTuner:
    """Caches what is independent of the schedule: the trunks' outputs and the initial heads."""

    backbones: Sequence[Backbone]
    pixels: Array
    data: ImageSet
    checkpoints: CheckpointStore
    seed: int
    _groups: dict[object, tuple[NetworkGroup, _States]] = field(default_factory=dict, init=False)
    _heads: dict[tuple[object, bytes], _States] = field(default_factory=dict, init=False)

    def train(self, config: TrainingConfig, rows: Array) -> NetworkGroup:
        """Train on `rows`. This reuses the group last returned for the same `config.trainable`."""
        group = self._reset_group(config)
        labels = self.data.truth.labels
        validation = None
        if config.schedule.needs_validation:
            rows, validation = split_validation(labels, self.data.groups, rows, self.seed)
        if config.ridge_start:
            self._initialize_heads(group, config, rows)
        fit(
            group.networks,
            group.loader,
            labels,
            rows,
            config.schedule,
            validation=validation,
            seed=self.seed,
        )
        return group

    def _reset_group(self, config: TrainingConfig) -> NetworkGroup:
        if config.trainable not in self._groups:
            networks = [config.create_network(copy.deepcopy(b), 2) for b in self.backbones]
            cache_directory = self.checkpoints.feature_cache_directory
            loader = create_loader(
                networks, self.pixels, config.augmentation, config.views, self.seed, cache_directory
            )
            states = [network.copy_tail_state() for network in networks]
            self._groups[config.trainable] = NetworkGroup(networks, loader), states
        group, states = self._groups[config.trainable]
        for network, state in zip(group.networks, states, strict=True):
            network.load_tail_state(state)
            network.head.dropout.p = config.dropout
        return group

    def _initialize_heads(self, group: NetworkGroup, config: TrainingConfig, rows: Array) -> None:
        if (key := (config.trainable, rows.tobytes())) not in self._heads:
            labels = np.tile(self.data.truth.labels[rows], group.loader.view_count)
            for network in group.networks:
                features = extract_features(network, group.loader, rows)
                initialize_head(network.head, features, labels, config.ridge_start)
            self._heads[key] = [copy.deepcopy(n.head.state_dict()) for n in group.networks]
        for network, state in zip(group.networks, self._heads[key], strict=True):
            network.head.load_state_dict(state)


def apply_hyperparameters(
    config: TrainingConfig, learning_rate: float, batch_size: int, dropout: float, trainable: int
) -> TrainingConfig:
    """Return `config` with these values. Later phases keep their ratio to the first one's rate."""
    phases = config.schedule.phases
    scale = learning_rate / phases[0].learning_rate
    phases = tuple(replace(phase, learning_rate=scale * phase.learning_rate) for phase in phases)
    schedule = replace(config.schedule, phases=phases, batch_size=batch_size)
    return replace(config, schedule=schedule, dropout=dropout, trainable=trainable)
