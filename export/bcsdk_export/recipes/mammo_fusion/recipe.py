"""Three branches fused by a rule: LBP with an SVM, ResNet-50 with an SVM, and a small CNN."""

from dataclasses import replace
from pathlib import Path
from typing import Literal, get_args

import numpy as np
import torch

from bcsdk.bundle.manifest import Decision
from bcsdk.stages import Fuse
from bcsdk.types import Array, Probability, StrictStruct
from bcsdk_export.bundling.builder import TrainingResult
from bcsdk_export.common.config import FoldCount, InputSize
from bcsdk_export.networks.augment import Augmentation
from bcsdk_export.networks.backbones import load_backbone
from bcsdk_export.networks.schedule import Phase, Schedule
from bcsdk_export.recipes.mammo_fusion.branches import (
    BackboneConfig,
    BranchTrainer,
    CnnConfig,
    LbpConfig,
)
from bcsdk_export.recipes.preprocessing import Framing, load_mammograms, write_synthetic_mammograms
from bcsdk_export.training.calibration import (
    VOTE_FLOOR,
    OperatingTargets,
    apply_fusion,
    fit_logistic,
    fit_operating_points,
)
from bcsdk_export.training.job import Job, Variant, create_subsample_variants
from bcsdk_export.training.model_card import assign_roles, select_best_model, split_predictions
from bcsdk_export.training.recipe import Recipe

Rule = Literal["product", "sum", "majority"]
_RULES = get_args(Rule)


class Config(StrictStruct, frozen=True, kw_only=True):
    """The config of `mammo-fusion`."""

    framing: Framing = "auto"
    size: InputSize = 128  # for LBP and the backbone
    rule: Rule = "product"  # the default; the bundle contains all three
    folds: FoldCount = 5
    lbp: LbpConfig = LbpConfig()
    features: BackboneConfig = BackboneConfig()
    cnn: CnnConfig = CnnConfig()
    max_spread: Probability = 0.2
    targets: OperatingTargets = OperatingTargets()
    credit: str = ""  # the source of the data, for the model card


PRESETS = {
    "quick": Config(),
    "paper": Config(
        size=224,
        lbp=LbpConfig(radii=(7.0, 21.0), views=1),
        features=BackboneConfig(multiscale=False, views=1),
        cnn=CnnConfig(
            size=224,
            dropout=0.0,
            augmentation=Augmentation(flips=False),
            schedule=Schedule((Phase(6, 1e-4),), batch_size=10, optimizer="sgd"),
        ),
    ),
}


class MammoFusionRecipe(Recipe[Config]):
    """Three calibrated branches, and a decision for each of three fusion rules."""

    presets = PRESETS

    def train(self, job: Job[Config]) -> TrainingResult:
        config = job.config
        task = load_mammograms(job.recipe_name, job.data_path, config.framing)
        truth = task.data.truth
        split = job.plan_split(truth, config.folds)
        rows = split.development

        torch.manual_seed(job.seed)
        backbone = load_backbone(config.features.backbone, config.features.pretrained)
        source = task.add_resize("pixels", config.size)
        pixels = task.data.prepare_images(task.builder.stages, source)
        trainer = BranchTrainer(task, split, job)
        branches = {
            "lbp": trainer.train_lbp(source, pixels, config.lbp),
            backbone.short_name: trainer.train_backbone(source, pixels, backbone, config.features),
            "cnn": trainer.train_cnn(config.cnn),
        }

        # Calibrations are cross-fitted. Those of the last iteration go into the bundle.
        names = (config.rule, *_RULES, *branches)
        models = {name: np.empty((len(truth.labels), 2)) for name in names}
        for train, held_out in [*split.folds, (rows, split.test)]:
            stages, values = _fit_rules(branches, truth.labels, train)
            for name, probabilities in models.items():
                probabilities[held_out] = values[name][held_out]
        task.builder.add_stages(*stages)
        for rule in (config.rule, *_RULES):
            task.builder.decisions[rule] = Decision(
                probabilities=rule,
                operating_points=fit_operating_points(
                    values[rule][rows, 1], truth.labels[rows], config.targets
                ),
                members={name: name for name in branches},
                max_spread=config.max_spread,
                flags=task.flags,
            )
        best_branch = select_best_model(list(branches), models, truth, split)
        predictions = split_predictions(assign_roles(models, _RULES, [best_branch]), truth, split)
        return task.create_result(split, predictions, job.metadata, config.credit)

    def list_variants(self, config: Config) -> dict[str, Variant]:
        rules = {f"rule-{rule}": Variant(f'rule = "{rule}"') for rule in _RULES}
        cnns = {
            f"{activation}+{optimizer}": Variant(
                f'cnn = {{activation = "{activation}", schedule.optimizer = "{optimizer}"}}',
                members=("cnn",),
            )
            for activation in ("relu", "leaky_relu")
            for optimizer in ("sgd", "adam")
        }
        branches = "lbp", config.features.backbone.partition(".")[0], "cnn"
        return rules | cnns | create_subsample_variants(config.folds, branches)

    def create_untrained_job(self, job: Job[Config], directory: Path) -> Job[Config]:
        return replace(job, data_path=write_synthetic_mammograms(directory, job.config.framing))


def _fit_rules(
    branches: dict[str, Array], labels: Array, rows: Array
) -> tuple[list[Fuse], dict[str, Array]]:
    """Fit the calibration of each branch and rule on `rows`. Return the stages and all values."""
    stages: list[Fuse] = []
    values = {f"{name}_raw": probabilities for name, probabilities in branches.items()}

    def add_stage(stage: Fuse) -> None:
        stages.append(stage)
        values[stage.name] = apply_fusion(stage, np.stack([values[n] for n in stage.inputs], 1))

    def add_calibration(name: str, floor: float = 0.0) -> None:
        raw = f"{name}_raw"
        add_stage(fit_logistic(values[raw][rows, None], labels[rows], (raw,), name, floor=floor))

    for name in branches:
        add_calibration(name)
    for rule in _RULES:
        add_stage(Fuse(inputs=tuple(branches), outputs=(f"{rule}_raw",), rule=rule))
        add_calibration(rule, VOTE_FLOOR if rule == "majority" else 0.0)
    return stages, values
