"""A compact network: the first stages of a pretrained CNN, fine-tuned end to end."""

from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import torch
from msgspec import Meta

from bcsdk.types import Array, StrictStruct
from bcsdk_export.common.config import InputSize, NonNegativeFloat, PositiveInt
from bcsdk_export.networks.backbones import load_backbone
from bcsdk_export.networks.batch_augment import BatchAugmentation, create_batch_loader
from bcsdk_export.networks.linear_probe import initialize_head
from bcsdk_export.networks.loaders import predict
from bcsdk_export.networks.network import ImageClassifier
from bcsdk_export.networks.schedule import Schedule
from bcsdk_export.networks.trainer import fit

_RIDGE_VIEW_COUNT = 3  # the original images, and two augmented copies


class CompactTrainingConfig(StrictStruct, frozen=True, kw_only=True):
    """The `[training]` table of `lymph-node` and `mammo-mass`."""

    backbone: str
    last_stage: PositiveInt  # the later stages, which hold most of the weights, are removed
    size: InputSize
    schedule: Schedule
    augmentation: BatchAugmentation
    pretrained: bool = True
    trainable: Annotated[int, Meta(ge=0)] | Literal["all"] = "all"  # the last remaining blocks
    multiscale: bool = False  # whether the head reads every stage, or only the last
    # The shrinkage of the initial head; 0 makes it random. A fitted head is valid only for the
    # pretrained batch norm statistics, so those are then frozen.
    ridge_start: NonNegativeFloat = 0.0


def train_compact_network(
    config: CompactTrainingConfig,
    pixels: Array,
    labels: Array,
    rows: Array,
    seed: int,
    checkpoint: Path,
) -> ImageClassifier:
    """Return a binary classifier trained on `rows`. It resumes from `checkpoint`, as `fit` does."""
    torch.manual_seed(seed)
    backbone = load_backbone(config.backbone, config.pretrained).truncate_after(config.last_stage)
    network = ImageClassifier(
        backbone,
        2,
        trainable=None if config.trainable == "all" else config.trainable,
        taps=backbone.stages if config.multiscale else (),
        norm=config.ridge_start > 0,
        update_statistics=config.ridge_start == 0,
    )
    loader = create_batch_loader(pixels, config.augmentation)
    if config.ridge_start:
        features = [predict(network, loader, rows, view)[1] for view in range(_RIDGE_VIEW_COUNT)]
        view_labels = np.tile(labels[rows], _RIDGE_VIEW_COUNT)
        initialize_head(network.head, np.concatenate(features), view_labels, config.ridge_start)
    fit([network], loader, labels, rows, config.schedule, seed=seed, checkpoint=checkpoint)
    return network
