"""The three classifiers of `mammo-fusion`."""

import functools
import itertools
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
import torch
from msgspec import Meta
from torch import nn

from bcsdk.stages import LbpHistogram
from bcsdk.types import Array, StrictStruct
from bcsdk_export.common.checkpoints import CheckpointStore
from bcsdk_export.common.config import InputSize, PositiveFloat, PositiveInt, ProperFraction
from bcsdk_export.common.progress import track_progress
from bcsdk_export.common.threads import create_training_context
from bcsdk_export.converters.members import SklearnMember
from bcsdk_export.data.splits import DataSplit
from bcsdk_export.networks.augment import Augmentation
from bcsdk_export.networks.backbones import Backbone, Block
from bcsdk_export.networks.cross_validation import CrossValidation, TrainingConfig
from bcsdk_export.networks.loaders import create_loader, extract_features
from bcsdk_export.networks.member import TorchMember
from bcsdk_export.networks.network import ImageClassifier
from bcsdk_export.networks.schedule import Phase, Schedule
from bcsdk_export.recipes.mammo_fusion.svm import LinearSvm, fit_svm
from bcsdk_export.recipes.preprocessing import ImageTask
from bcsdk_export.training.job import Job

_FILTER_COUNTS = 8, 16, 32


class LbpConfig(StrictStruct, frozen=True, kw_only=True):
    """The `[lbp]` table."""

    points: Annotated[int, Meta(ge=1, le=12)] = 8
    radii: Annotated[tuple[PositiveFloat, ...], Meta(min_length=1, max_length=32)] = (4.0, 12.0)
    method: Literal["default", "ror", "uniform", "nri_uniform"] = "nri_uniform"
    cells: Annotated[int, Meta(ge=1, le=16)] = 3
    views: Annotated[int, Meta(ge=1, le=8)] = 8  # the four rotations, then their mirror images
    cost: PositiveFloat = 0.8

    def __post_init__(self) -> None:
        if self.method == "default" and self.points > 8:
            raise ValueError(f'method = "default" supports at most 8 points; got {self.points}')
        self.create_stage("pixels").build(create_training_context())  # validates the bin count

    def create_stage(self, source: str) -> LbpHistogram:
        """Return the stage that computes the histograms of the value `source`."""
        fields = {name: getattr(self, name) for name in ("points", "radii", "method", "cells")}
        return LbpHistogram(inputs=(source,), outputs=("texture",), **fields)


class BackboneConfig(StrictStruct, frozen=True, kw_only=True):
    """The `[features]` table."""

    backbone: str = "resnet50.a1_in1k"
    pretrained: bool = True
    multiscale: bool = True  # whether the SVM reads every stage, or only the last
    views: PositiveInt = 4
    augmentation: Augmentation = Augmentation(quarter_turns=True)
    cost: PositiveFloat = 1.2


class CnnConfig(StrictStruct, frozen=True, kw_only=True):
    """The `[cnn]` table."""

    size: InputSize = 48
    activation: Literal["relu", "leaky_relu"] = "relu"
    dropout: ProperFraction = 0.5
    augmentation: Augmentation = Augmentation(quarter_turns=True)
    schedule: Schedule = Schedule(
        (Phase(50, 3e-3),), batch_size=32, weight_decay=0.05, decay="cosine", decay_epochs=50
    )


@dataclass(frozen=True)
class BranchTrainer:
    """Each public method trains a branch and adds it to the builder as the value `NAME_raw`.

    It returns the held-out (cases, 2) probabilities.
    """

    task: ImageTask
    split: DataSplit
    job: Job[Any]

    def train_lbp(self, source: str, pixels: Array, config: LbpConfig) -> Array:
        """Train an SVM on the LBP histograms of `pixels`, which is the value `source`."""
        builder = self.task.builder
        stage = config.create_stage(source)
        compute_histogram = builder.build_reference(stage)
        views = [
            np.rot90(p, turns, (1, 2)) for p in (pixels, pixels[:, ::-1]) for turns in range(4)
        ]
        features = np.array([list(map(compute_histogram, view)) for view in views[: config.views]])
        checkpoints = self._open_checkpoints(pixels, config)
        held_out, svm = self._cross_validate_svm("lbp", features, config.cost, checkpoints)
        builder.add_member(SklearnMember((svm,)), builder.add_stages(stage), "lbp_raw")
        return held_out

    def train_backbone(
        self, source: str, pixels: Array, backbone: Backbone, config: BackboneConfig
    ) -> Array:
        """Train an SVM on the frozen features of `pixels`, which is the value `source`."""
        pixels = pixels[..., None]
        name = backbone.short_name
        taps = backbone.stages if config.multiscale else ()
        network = ImageClassifier(backbone, 2, trainable=0, taps=taps)
        checkpoints = self._open_checkpoints(pixels, config)
        cache_directory = checkpoints.feature_cache_directory
        loader = create_loader(
            [network], pixels, config.augmentation, config.views, self.job.seed, cache_directory
        )
        features = extract_features(network, loader, np.arange(len(pixels)))
        features = features.reshape(config.views, len(pixels), -1)
        held_out, svm = self._cross_validate_svm(name, features, config.cost, checkpoints)
        with torch.no_grad():  # the SVM is linear, so it becomes the network's last layer
            network.head.linear.weight.copy_(torch.tensor(svm.weights))
            network.head.linear.bias.fill_(svm.bias)
        self.task.builder.add_member(TorchMember(network, pixels.shape[1:]), source, f"{name}_raw")
        return held_out

    def train_cnn(self, config: CnnConfig) -> Array:
        """Train the small CNN from scratch, on its own input size."""
        data = self.task.data
        source = self.task.add_resize("cnn_pixels", config.size)
        pixels = data.prepare_images(self.task.builder.stages, source)[..., None]
        training = TrainingConfig(
            schedule=config.schedule, augmentation=config.augmentation, dropout=config.dropout
        )
        checkpoints = self._open_checkpoints(pixels, config)
        torch.manual_seed(self.job.seed)
        network = training.create_network(create_small_cnn(config.size, config.activation), 2)
        outputs = CrossValidation(
            [network], pixels, np.arange(len(pixels)), data, training, checkpoints, self.job.seed
        ).run(self.split)
        self.task.builder.add_member(TorchMember(network, pixels.shape[1:]), source, "cnn_raw")
        return outputs.trained[:, 0]

    def _open_checkpoints(self, pixels: Array, config: StrictStruct) -> CheckpointStore:
        data = self.task.data
        return self.job.open_checkpoints(data.digest, data.spec, self.split, pixels.shape, config)

    def _cross_validate_svm(
        self, name: str, views: Array, cost: float, checkpoints: CheckpointStore
    ) -> tuple[Array, LinearSvm]:
        """Return the held-out probabilities, and the SVM fitted on the whole development set."""
        labels = self.task.data.truth.labels
        probabilities = np.full((len(labels), 2), np.nan)
        folds = [*self.split.folds, (self.split.development, self.split.test)]
        for index, (train, held_out) in enumerate(track_progress(folds, f"SVM on {name}")):
            fit = functools.partial(fit_svm, views[:, train], labels[train], cost, self.job.seed)
            svm = checkpoints.get_or_compute(f"svm-{name}-{index}", fit)
            probabilities[held_out] = svm.predict_proba(views[0, held_out])
        return probabilities, svm


def create_small_cnn(size: int, activation: str) -> Backbone:
    """Return the paper's three convolution blocks, for square inputs of `size` pixels."""
    blocks = []
    for stage, (in_channels, out_channels) in enumerate(itertools.pairwise((3, *_FILTER_COUNTS))):
        layers = nn.Sequential(
            nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False),
            nn.BatchNorm2d(out_channels),
            nn.ReLU() if activation == "relu" else nn.LeakyReLU(),
            nn.MaxPool2d(2),
        )
        blocks.append(Block(layers, stage, out_channels))
    # The fully connected layer reads the whole feature map, so each position becomes a channel.
    width = _FILTER_COUNTS[-1] * (size >> len(_FILTER_COUNTS)) ** 2
    flatten = nn.Sequential(nn.Flatten(), nn.Unflatten(1, (width, 1, 1)))
    return Backbone("cnn", [*blocks, Block(flatten, len(_FILTER_COUNTS), width)])
