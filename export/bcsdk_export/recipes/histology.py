"""EfficientNet-B0 with a squeeze-and-excitation block, on a whole H&E image."""

import dataclasses
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from msgspec.structs import replace

from bcsdk.bundle.input_spec import Mpp
from bcsdk.bundle.manifest import Decision
from bcsdk.stages import Resize
from bcsdk.types import Array, StrictStruct
from bcsdk_export.bundling.builder import TrainingResult
from bcsdk_export.common.config import FoldCount, InputSize
from bcsdk_export.data.images import ImageSet
from bcsdk_export.data.splits import DataSplit
from bcsdk_export.networks.attention import CBAM, SE
from bcsdk_export.networks.augment import Augmentation
from bcsdk_export.networks.backbones import load_backbone
from bcsdk_export.networks.cross_validation import CrossValidation, TrainingConfig
from bcsdk_export.networks.member import TorchMember
from bcsdk_export.networks.schedule import Phase, Schedule
from bcsdk_export.recipes.preprocessing import load_histology, write_synthetic_histology
from bcsdk_export.training.calibration import (
    OperatingTargets,
    calibrate_held_out,
    fit_logistic,
    fit_operating_points,
)
from bcsdk_export.training.job import Job, Variant, create_subsample_variants
from bcsdk_export.training.model_card import (
    INITIAL_BASELINE,
    PROBE_BASELINE,
    assign_roles,
    split_predictions,
)
from bcsdk_export.training.recipe import Recipe

_NECK_MODULES: dict[str, list[type[SE | CBAM]]] = {"se": [SE], "cbam": [CBAM], "none": []}
_REDUCTION = 8

_PAPER = TrainingConfig(
    trainable=9,  # from the fifth stage on
    dropout=0.4,
    augmentation=Augmentation(rotation_degrees=36, zoom=0.1, contrast=0.1, background=255),
    schedule=Schedule(
        (Phase(20, 1e-4),),
        batch_size=32,
        optimizer="adam",
        output_l2=1e-4,
        decay="plateau",
        decay_epochs=3,
        early_stopping_epochs=5,
    ),
)
_QUICK = replace(
    _PAPER,
    trainable=0,
    views=8,
    multiscale=True,
    ridge_start=1.0,
    augmentation=Augmentation(
        quarter_turns=True, brightness=0.2, contrast=0.2, saturation=0.3, hue=0.05
    ),
    schedule=Schedule(
        (Phase(5, 1e-4),), batch_size=32, optimizer="adam", output_l2=1e-4, balanced=True
    ),
)


class Config(StrictStruct, frozen=True, kw_only=True):
    """The config of `histology`."""

    backbone: str = "efficientnet_b0.ra_in1k"
    attention: Literal["se", "cbam", "none"] = "se"
    size: InputSize = 224
    magnifications: tuple[int, ...] = ()  # of BreakHis; empty selects all
    mpp: Mpp | None = None  # of the images; without it the bundle takes no slide
    folds: FoldCount = 5
    training: TrainingConfig = _QUICK
    targets: OperatingTargets = OperatingTargets()
    credit: str = ""  # the source of the data, for the model card


PRESETS = {"quick": Config(), "paper": Config(magnifications=(100,), training=_PAPER)}


class HistologyRecipe(Recipe[Config]):
    """One calibrated network."""

    presets = PRESETS

    def train(self, job: Job[Config]) -> TrainingResult:
        return train_image_model(job).result

    def list_variants(self, config: Config) -> dict[str, Variant]:
        return {
            "no-attention": Variant('attention = "none"'),
            "se": Variant('attention = "se"'),
            "cbam": Variant('attention = "cbam"'),
            "no-augmentation": Variant("training.views = 1"),  # view 0 is the original image
            **create_subsample_variants(config.folds),
        }

    def create_untrained_job(self, job: Job[Config], directory: Path) -> Job[Config]:
        return dataclasses.replace(job, data_path=write_synthetic_histology(directory))


@dataclasses.dataclass(frozen=True)
class HistologyModel:
    """The trained recipe, with the data that `histology-risk` fits its fusion on."""

    result: TrainingResult
    data: ImageSet
    split: DataSplit
    held_out: Array  # calibrated (cases, 2) probabilities


def train_image_model(job: Job[Config]) -> HistologyModel:
    """Cross-validate the network, train it for the bundle, and calibrate it."""
    config = job.config
    task = load_histology("histology", job.data_path, True, config.magnifications, config.mpp)
    builder = task.builder
    labels = task.data.truth.labels
    split = job.plan_split(task.data.truth, config.folds)
    rows = split.development

    torch.manual_seed(job.seed)
    backbone = load_backbone(config.backbone, config.training.pretrained)
    channels = backbone.blocks[-1].channels
    neck = [module_type(channels, _REDUCTION) for module_type in _NECK_MODULES[config.attention]]
    network = config.training.create_network(backbone, 2, neck, norm=True)

    source = builder.add_stages(
        Resize(inputs=("image",), outputs=("pixels",), width=config.size, height=config.size)
    )
    pixels = task.data.prepare_images(builder.stages, source)
    checkpoints = job.open_checkpoints(task.data.digest, split, config)
    outputs = CrossValidation(
        [network], pixels, np.arange(len(labels)), task.data, config.training, checkpoints, job.seed
    ).run(split)

    models = {"histology": outputs.trained, PROBE_BASELINE: outputs.probe}
    if config.training.ridge_start:
        models[INITIAL_BASELINE] = outputs.initial
    models = {name: calibrate_held_out(p[:, 0], labels, split) for name, p in models.items()}
    malignancy = models["histology"][:, 1]

    builder.add_member(TorchMember(network, pixels.shape[1:]), source, "network")
    builder.add_stages(fit_logistic(outputs.trained[rows], labels[rows], ("network",), "histology"))
    builder.decisions["histology"] = Decision(
        probabilities="histology",
        operating_points=fit_operating_points(malignancy[rows], labels[rows], config.targets),
        members={backbone.short_name: "network"},
    )
    predictions = assign_roles(models, baselines=[PROBE_BASELINE, INITIAL_BASELINE])
    held_out = split_predictions(predictions, task.data.truth, split)
    result = task.create_result(split, held_out, job.metadata, config.credit, malignancy=malignancy)
    return HistologyModel(result, task.data, split, models["histology"])
