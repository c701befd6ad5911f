"""Trains one compact network for each of the first folds, and bundles their calibrated mean.

No network is trained only to be measured: each one's validation fold calibrates the bundle, and the
test set measures the bundle itself.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from bcsdk.bundle.manifest import Decision
from bcsdk.stages import Fuse
from bcsdk.types import StrictStruct
from bcsdk_export.bundling.builder import TrainingResult
from bcsdk_export.common.config import FoldCount, PositiveInt
from bcsdk_export.common.progress import track_progress
from bcsdk_export.data.splits import DataSplit
from bcsdk_export.networks.batch_augment import create_batch_loader
from bcsdk_export.networks.compact import CompactTrainingConfig, train_compact_network
from bcsdk_export.networks.loaders import predict
from bcsdk_export.networks.member import TorchMember
from bcsdk_export.recipes.preprocessing import ImageTask
from bcsdk_export.training.calibration import (
    OperatingTargets,
    apply_fusion,
    fit_logistic,
    fit_operating_points,
)
from bcsdk_export.training.job import Job
from bcsdk_export.training.model_card import assign_roles, split_predictions


class EnsembleConfig(StrictStruct, frozen=True, kw_only=True):
    """The keys that `lymph-node` and `mammo-mass` share."""

    training: CompactTrainingConfig
    folds: FoldCount
    members: PositiveInt  # networks in the bundle; each is trained without a different fold
    targets: OperatingTargets = OperatingTargets()
    credit: str = ""  # the source of the data, for the model card
    notes: tuple[str, ...] = ()  # for the model card, such as its license and limits

    def __post_init__(self) -> None:
        if self.members > self.folds:
            raise ValueError(f"members must be at most folds, {self.folds}; got {self.members}")


def train_ensemble[C: EnsembleConfig](
    job: Job[C], task: ImageTask, source: str, outcome: str, notes: Sequence[str] = ()
) -> TrainingResult:
    """Train on the value `source` of `task`. `outcome` and `notes` are for the model card."""
    config = job.config
    builder = task.builder
    truth = task.data.truth
    split = job.plan_split(truth, config.folds)
    folds = split.folds[: config.members]
    pixels = task.data.prepare_images(builder.stages, source)
    pixels = pixels if task.data.spec.color else pixels[..., None]
    loader = create_batch_loader(pixels, config.training.augmentation)
    checkpoints = job.open_checkpoints(task.data.digest, split, config.training)

    probabilities = np.full((len(pixels), 2), np.nan)
    names = []
    test_outputs = []
    for index, (train, validation) in enumerate(track_progress(folds, "networks")):
        name = f"network{index + 1}"
        checkpoint = checkpoints.directory / f"{name}.pt"
        network = train_compact_network(
            config.training, pixels, truth.labels, train, job.seed + index, checkpoint
        )
        outputs = predict(network, loader, np.concatenate([validation, split.test]))[0]
        probabilities[validation] = outputs[: len(validation)]
        test_outputs.append(outputs[len(validation) :])
        names.append(builder.add_member(TorchMember(network, pixels.shape[1:]), source, name))

    rows = np.sort(np.concatenate([validation for _, validation in folds]))
    labels = truth.labels[rows]
    calibration = fit_logistic(probabilities[rows, None], labels, names[:1], builder.name)
    malignancy = apply_fusion(calibration, probabilities[rows, None])[:, 1]
    fusion = _spread_calibration(calibration, names)
    builder.decisions[builder.name] = Decision(
        probabilities=builder.add_stages(fusion),
        operating_points=fit_operating_points(malignancy, labels, config.targets),
        flags=task.flags,
    )
    if len(split.test):
        probabilities[split.test] = apply_fusion(fusion, np.stack(test_outputs, 1))

    predictions = assign_roles({builder.name: probabilities})
    held_out = split_predictions(predictions, truth, DataSplit(rows, split.test, folds))
    method = (
        f"Of {len(split.development)} development images in {config.folds} folds, each network "
        f"was trained on all folds but one. The row {builder.name} measures one uncalibrated "
        f"network at a time on the {len(rows)} images of those validation folds, which then "
        f"calibrated the bundle. The reserved row measures the bundle on a test set of "
        f"{len(split.test)} more images. Both have 95% intervals."
    )
    return task.create_result(
        split,
        held_out,
        job.metadata,
        config.credit,
        outcome=outcome,
        method=method,
        notes=(*notes, *config.notes),
    )


def redirect_untrained_job[C: EnsembleConfig](job: Job[C], data_path: str) -> Job[C]:
    """Return a minimized `job` that reads `data_path`, and has a fold for each member again."""
    config = replace(job.config, folds=max(job.config.folds, job.config.members))
    return dataclasses.replace(job, config=config, data_path=data_path)


def _spread_calibration(calibration: Fuse, names: Sequence[str]) -> Fuse:
    """Return a stage that applies one network's `calibration` to the mean log odds of `names`."""
    assert calibration.weights
    weights = (calibration.weights[0] / len(names),) * len(names)
    return replace(calibration, inputs=tuple(names), weights=weights)
