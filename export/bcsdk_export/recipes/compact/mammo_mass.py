"""Compact networks that classify a mass in a mammogram, given its box."""

import dataclasses
from pathlib import Path

from msgspec.structs import replace

from bcsdk.bundle.input_spec import BoxMargin, ImageInput
from bcsdk.stages import Stretch
from bcsdk_export.bundling.builder import TrainingResult
from bcsdk_export.bundling.size_check import add_size_check, compute_side_range
from bcsdk_export.common.config import FoldCount, PositiveInt
from bcsdk_export.data.images import load_images
from bcsdk_export.networks.batch_augment import BatchAugmentation
from bcsdk_export.networks.compact import CompactTrainingConfig
from bcsdk_export.networks.schedule import Phase, Schedule
from bcsdk_export.recipes.compact.ensemble import (
    EnsembleConfig,
    redirect_untrained_job,
    train_ensemble,
)
from bcsdk_export.recipes.preprocessing import (
    ImageTask,
    create_builder,
    write_synthetic_mammograms,
)
from bcsdk_export.synthetic import generate_lesion
from bcsdk_export.training.job import Job, Variant, create_subsample_variants
from bcsdk_export.training.recipe import Recipe

_SELF_TEST_COUNT = 4
_SELF_TEST_SIDE = 128
# Crops are often stored shrunk, so a box in a full-resolution image may exceed all of them. This is
# the side of a crop of 5 cm at 50 um per pixel.
_FULL_RESOLUTION_SIDE = 1000

_TRAINING = CompactTrainingConfig(
    backbone="mobilenetv3_large_100.ra_in1k",
    last_stage=5,
    size=128,  # at this scale the receptive field covers the mass; 224 validates worse
    trainable=6,  # the fourth and fifth stage
    multiscale=True,
    ridge_start=3.0,
    schedule=Schedule((Phase(8, 2e-4),), batch_size=16, weight_decay=0.05, decay="one_cycle"),
    augmentation=BatchAugmentation(
        rotation_degrees=20, zoom=0.15, shift=0.04, gamma=0.25, contrast=0.1, brightness=0.05
    ),
)


class Config(EnsembleConfig, frozen=True, kw_only=True):
    """The config of `mammo-mass`."""

    training: CompactTrainingConfig = _TRAINING
    folds: FoldCount = 5
    members: PositiveInt = 3
    box_margin: BoxMargin = 0.25  # an image without a box must already include it


PRESETS = {"quick": Config()}


class MammoMassRecipe(Recipe[Config]):
    """The calibrated mean of compact networks on a min-max scaled crop."""

    presets = PRESETS

    def train(self, job: Job[Config]) -> TrainingResult:
        margin = job.config.box_margin
        task = _load_masses(job.data_path, margin)
        note = (
            f"Pass the mass's own box: the bundle adds {margin:.0%} of its longer side on every "
            "side, and scales the crop's gray levels to the full range. An image without a box "
            "must be a crop that already includes that margin."
        )
        source = task.add_resize("pixels", job.config.training.size)
        return train_ensemble(job, task, source, "Benign or malignant", [note])

    def list_variants(self, config: Config) -> dict[str, Variant]:
        return {
            "no-rotation": Variant("training.augmentation.rotation_degrees = 0"),
            **create_subsample_variants(config.folds),
        }

    def create_untrained_job(self, job: Job[Config], directory: Path) -> Job[Config]:
        return redirect_untrained_job(job, write_synthetic_mammograms(directory, "crop"))


def _load_masses(path: str, box_margin: float) -> ImageTask:
    spec = ImageInput(subject="mammogram", color=False, framing="crop", box_margin=box_margin)
    data = load_images(path, spec)
    min_side, max_side = compute_side_range(data.sizes)
    data = dataclasses.replace(data, spec=replace(spec, side_range=(min_side, max_side)))
    builder = create_builder("mammo-mass", data)
    return ImageTask(
        data,
        builder,
        "a mass in a mammogram",
        [generate_lesion(_SELF_TEST_SIDE, _SELF_TEST_SIDE, i) for i in range(_SELF_TEST_COUNT)],
        parity_case_count=100,
        flags=add_size_check(builder, min_side, max(max_side, _FULL_RESOLUTION_SIDE)),
        source=builder.add_stages(Stretch(inputs=("image",), outputs=("stretched",))),
    )
