"""A compact network that finds metastases in H&E tiles, and so in whole slides."""

from pathlib import Path

from bcsdk.bundle.input_spec import ImageInput, Mpp
from bcsdk.errors import InputError
from bcsdk.stages import Resize
from bcsdk.types import Array
from bcsdk_export.bundling.builder import TrainingResult
from bcsdk_export.bundling.size_check import add_size_check
from bcsdk_export.common.config import FoldCount, PositiveInt
from bcsdk_export.data.images import find_images, read_image_set, remove_blank_images
from bcsdk_export.networks.batch_augment import BatchAugmentation
from bcsdk_export.networks.compact import CompactTrainingConfig
from bcsdk_export.networks.schedule import Phase, Schedule
from bcsdk_export.recipes.compact.ensemble import (
    EnsembleConfig,
    redirect_untrained_job,
    train_ensemble,
)
from bcsdk_export.recipes.preprocessing import ImageTask, create_builder, declare_mpp
from bcsdk_export.synthetic import stained_tissue
from bcsdk_export.training.job import Job, Variant, create_subsample_variants
from bcsdk_export.training.recipe import Recipe
from bcsdk_export.training.untrained import write_synthetic_images

_SELF_TEST_COUNT = 4

_TRAINING = CompactTrainingConfig(
    backbone="mobilenetv3_large_100.ra_in1k",
    last_stage=5,
    size=96,
    schedule=Schedule((Phase(10, 2e-3),), batch_size=32, weight_decay=0.05, decay="one_cycle"),
    # Every crop of two thirds contains the central third, on which PatchCamelyon's label depends.
    augmentation=BatchAugmentation(
        crop=2 / 3,
        crop_probability=0.9,
        zoom=0.1,
        stain=0.25,
        saturation=0.3,
        gamma=0.2,
        contrast=0.2,
        brightness=0.05,
        sharpness=0.5,
    ),
)


class Config(EnsembleConfig, frozen=True, kw_only=True):
    """The config of `lymph-node`."""

    training: CompactTrainingConfig = _TRAINING
    folds: FoldCount = 8
    members: PositiveInt = 1
    mpp: Mpp | None = None  # of the tiles; without it the bundle takes no slide


PRESETS = {"quick": Config()}


class LymphNodeRecipe(Recipe[Config]):
    """A calibrated compact network on square tiles of one size."""

    presets = PRESETS

    def train(self, job: Job[Config]) -> TrainingResult:
        task = _load_tiles(job.data_path, job.config.mpp)
        size = job.config.training.size
        source = task.builder.add_stages(
            Resize(inputs=("image",), outputs=("pixels",), width=size, height=size)
        )
        return train_ensemble(job, task, source, "Metastasis or none")

    def list_variants(self, config: Config) -> dict[str, Variant]:
        return {
            "no-stain-jitter": Variant("training.augmentation.stain = 0"),
            "no-crop": Variant("training.augmentation.crop = 1"),
            **create_subsample_variants(config.folds),
        }

    def create_untrained_job(self, job: Job[Config], directory: Path) -> Job[Config]:
        size = job.config.training.size
        data_path = write_synthetic_images(directory, stained_tissue, size, size)
        return redirect_untrained_job(job, data_path)


def _load_tiles(path: str, mpp: float | None) -> ImageTask:
    spec = ImageInput(subject="histology", color=True)
    data = read_image_set(remove_blank_images(find_images(path, spec), spec), spec)
    side = _get_tile_side(data.sizes)
    data = declare_mpp(data, mpp)
    builder = create_builder("lymph-node", data)
    resolution = f" at {mpp:g} um per pixel" if mpp else ""
    return ImageTask(
        data,
        builder,
        f"an H&E tile of a lymph node, of {side}x{side} pixels{resolution}",
        [stained_tissue(side, side, seed) for seed in range(_SELF_TEST_COUNT)],
        parity_case_count=100,
        flags=add_size_check(builder, side, side),
    )


def _get_tile_side(sizes: Array) -> int:
    """Raise InputError unless all heights and widths in `sizes` are equal."""
    if sizes.min() != sizes.max():
        raise InputError(
            f"lymph-node needs square tiles of one size, but the sides range from {sizes.min()} to "
            f"{sizes.max()} pixels; cut the images into tiles, or use the recipe histology"
        )
    return int(sizes.min())
