"""Three backbones with attention modules, fused by their confidence and their F1 scores."""

import dataclasses
import itertools
import json
from pathlib import Path
from typing import Annotated, Literal, get_args

import numpy as np
import torch
from msgspec import Meta
from msgspec.structs import replace

from bcsdk.bundle.input_spec import Mpp
from bcsdk.bundle.manifest import Decision
from bcsdk.stages.graph import select_stages
from bcsdk.types import Array, Probability, StrictStruct
from bcsdk_export.bundling.builder import TrainingResult
from bcsdk_export.common.config import FoldCount
from bcsdk_export.networks.attention import AttentionConfig, add_attention
from bcsdk_export.networks.augment import Augmentation
from bcsdk_export.networks.backbones import load_backbone
from bcsdk_export.networks.cross_validation import CrossValidation, TrainingConfig
from bcsdk_export.networks.member import TorchMember
from bcsdk_export.networks.network import ImageClassifier
from bcsdk_export.networks.schedule import Phase, Schedule
from bcsdk_export.recipes.attention_ensemble.views import (
    ViewConfig,
    ViewFusion,
    Weighting,
    create_view_stages,
    pool_views,
    select_view,
)
from bcsdk_export.recipes.preprocessing import (
    Framing,
    load_histology,
    load_mammograms,
    write_synthetic_histology,
    write_synthetic_mammograms,
)
from bcsdk_export.training.calibration import (
    OperatingTargets,
    calibrate_held_out,
    fit_operating_points,
)
from bcsdk_export.training.job import (
    Job,
    Variant,
    create_subsample_variants,
    create_toggle_variants,
)
from bcsdk_export.training.model_card import (
    INITIAL_BASELINE,
    PROBE_BASELINE,
    assign_roles,
    split_predictions,
)
from bcsdk_export.training.recipe import Recipe

_PARITY_IMAGE_COUNT = 32  # a tile counts as an image
_PAPER_MODULES = ("msca", "sma", "hda")
_BASELINE_MODULES = ("se", "cbam")
_FROZEN_CAVEAT = (
    "Attention modules inside frozen blocks are not trained, so they only add cost. To measure "
    'their effect, use --preset paper or training.trainable = "all".'
)

_PAPER = TrainingConfig(
    dropout=0.2,
    augmentation=Augmentation(
        rotation_degrees=15,
        rotation_probability=0.7,
        shear_degrees=11.3,  # a slope of 0.2
        shear_probability=0.5,
        brightness=0.2,
        contrast=0.2,
        saturation=0.1,
        color_probability=0.8,
        blur_probability=0.3,
        erase_probability=0.2,
        background=255,
    ),
    schedule=Schedule(
        (Phase(10, 1e-4, early_scale=0, late_scale=0), Phase(40, 1e-4, early_scale=0.1)),
        weight_decay=1e-4,
        clip_norm=1.0,
        focal_gamma=2.0,
        balanced=True,
        diversity=0.1,
        decay="cosine",
        early_stopping_epochs=15,
    ),
)
_QUICK = replace(
    _PAPER,
    trainable=0,
    views=3,
    multiscale=True,
    ridge_start=0.3,
    augmentation=Augmentation(
        quarter_turns=True, brightness=0.2, contrast=0.2, saturation=0.1, color_probability=0.8
    ),
    schedule=replace(
        _PAPER.schedule, phases=(Phase(1, 1e-4),), batch_size=32, early_stopping_epochs=0
    ),
)


class Config(StrictStruct, frozen=True, kw_only=True):
    """The config of `attention-ensemble`."""

    backbones: Annotated[tuple[str, ...], Meta(min_length=1)] = (
        "resnet50.a1_in1k",
        "densenet121.ra_in1k",
        "efficientnet_b3.ra2_in1k",
    )
    attention: AttentionConfig = AttentionConfig()
    subject: Literal["histology", "mammogram"] = "histology"
    binary: bool = False  # whether to merge the data's classes into benign and malignant
    magnifications: tuple[int, ...] = ()  # of BreakHis; empty selects all
    mpp: Mpp | None = None  # of the images; without it the bundle takes no slide
    framing: Framing = "auto"  # of mammograms
    # With frozen backbones, normalized colors cross-validate worse than the original ones.
    preparation: ViewConfig = ViewConfig(whiten_background=False, macenko=False)
    folds: FoldCount = 5
    training: TrainingConfig = _QUICK
    weighting: Weighting = "combined"
    max_spread: Probability = 0.15
    targets: OperatingTargets = OperatingTargets()
    credit: str = ""  # the source of the data, for the model card

    @property
    def members(self) -> tuple[str, ...]:
        """The backbones' short names. A repeated architecture gets a numeric suffix."""
        names = [backbone.partition(".")[0] for backbone in self.backbones]
        counts = [names[:index].count(name) for index, name in enumerate(names)]
        return tuple(
            f"{name}_{count + 1}" if count else name
            for name, count in zip(names, counts, strict=True)
        )


PRESETS = {
    "quick": Config(),
    "paper": Config(magnifications=(40,), preparation=ViewConfig(max_tiles=9), training=_PAPER),
}


class AttentionEnsembleRecipe(Recipe[Config]):
    """Jointly trained networks on the whole or the tiled image, whichever validates better."""

    presets = PRESETS

    def train(self, job: Job[Config]) -> TrainingResult:
        config = job.config
        training = config.training
        if config.subject == "mammogram":
            task = load_mammograms(job.recipe_name, job.data_path, config.framing)
            training = replace(training, augmentation=replace(training.augmentation, background=0))
        else:
            task = load_histology(
                job.recipe_name, job.data_path, config.binary, config.magnifications, config.mpp
            )
        builder = task.builder
        truth = task.data.truth
        split = job.plan_split(truth, config.folds)
        rows = split.development

        torch.manual_seed(job.seed)
        networks = [
            _create_network(name, backbone, len(truth.classes), config)
            for name, backbone in zip(config.members, config.backbones, strict=True)
        ]
        stages = create_view_stages(config.preparation, task.data.spec.color, task.source)
        images, case_indices = task.data.prepare_tiles(
            [*builder.stages, *stages], stages[-1].name, tiled=stages[-1].name == "tiled"
        )
        images = images if task.data.spec.color else images[..., None]
        # The weighting does not affect the networks, so its variants share checkpoints.
        checkpoints = job.open_checkpoints(
            task.data.digest, split, replace(config, weighting="combined")
        )
        outputs = CrossValidation(
            networks, images, case_indices, task.data, training, checkpoints, job.seed
        ).run(split)

        def fuse_members(
            probabilities: Array,
            view: str = config.preparation.view,
            weighting: Weighting = config.weighting,
        ) -> tuple[Array, ViewFusion]:
            views = pool_views(probabilities, case_indices, view)
            return select_view(views, truth.labels, split, config.members, weighting)

        fused, selected = fuse_members(outputs.trained)
        is_tiled = selected.view == "tiled"
        builder.add_stages(*select_stages(stages, [selected.view]))
        for name, network in zip(config.members, networks, strict=True):
            builder.add_member(
                TorchMember(network, images.shape[1:], is_tiled), selected.view, name
            )
        builder.decisions["ensemble"] = Decision(
            probabilities=builder.add_stages(selected.fusion, selected.calibration),
            operating_points=fit_operating_points(
                truth.classify_cases(fused[rows])[1], truth.is_malignant[rows], config.targets
            ),
            members={name: name for name in config.members},
            max_spread=config.max_spread,
            flags=task.flags,
        )

        # The report compares the ensemble with the other view, weightings, members and baselines.
        views = pool_views(outputs.trained, case_indices, config.preparation.view)
        members = dict(zip(config.members, views[selected.view].swapaxes(0, 1), strict=True))
        models = {"ensemble": fused}
        if len(views) > 1:
            models |= {f"ensemble, {v}": fuse_members(outputs.trained, v)[0] for v in views}
        for rule in get_args(Weighting):
            if rule != config.weighting and not job.is_ablation:  # there, each is a variant
                models[f"{rule} weighting"] = fuse_members(outputs.trained, weighting=rule)[0]
        rules = list(models)
        models |= {name: calibrate_held_out(p, truth.labels, split) for name, p in members.items()}
        if training.ridge_start:
            models[INITIAL_BASELINE] = fuse_members(outputs.initial)[0]
        models[PROBE_BASELINE] = calibrate_held_out(outputs.probe.mean(axis=1), truth.labels, split)
        predictions = assign_roles(models, rules, [PROBE_BASELINE, INITIAL_BASELINE])
        spread = np.std([truth.classify_cases(p[rows])[1] for p in members.values()], axis=0)
        note = (
            f"The bundle uses the {selected.view} view. The members disagreed on "
            f"{np.mean(spread > config.max_spread):.0%} of cross-validated images."
        )
        parity_case_count = _PARITY_IMAGE_COUNT
        if is_tiled:
            parity_case_count = max(_PARITY_IMAGE_COUNT * len(truth.labels) // len(images), 2)
        return dataclasses.replace(task, parity_case_count=parity_case_count).create_result(
            split,
            split_predictions(predictions, truth, split),
            job.metadata,
            config.credit,
            outcome=f"One of {', '.join(truth.classes)}",
            notes=[note],
        )

    def list_variants(self, config: Config) -> dict[str, Variant]:
        variants = {f"weighting-{w}": Variant(f'weighting = "{w}"') for w in get_args(Weighting)}
        subsets = (s for size in range(4) for s in itertools.combinations(_PAPER_MODULES, size))
        for enabled in (*subsets, *zip(_BASELINE_MODULES, strict=True)):
            flags = (
                f"{m} = {json.dumps(m in enabled)}" for m in _PAPER_MODULES + _BASELINE_MODULES
            )
            variants["+".join(enabled) or "no-attention"] = Variant(
                f"attention = {{{', '.join(flags)}}}",
                members=config.members if set(enabled).isdisjoint(_PAPER_MODULES) else (),
                caveat="" if config.training.trainable == "all" else _FROZEN_CAVEAT,
            )
        if config.subject == "mammogram":
            variants |= create_toggle_variants("clahe", "preparation.clahe")
        else:
            variants |= create_toggle_variants("tissue-mask", "preparation.whiten_glass")
            variants["macenko"] = Variant("preparation.macenko = true")
            variants["no-macenko"] = Variant('preparation = {macenko = false, stain_image = ""}')
        variants["no-diversity"] = Variant("training.schedule.diversity = 0")
        for name, backbone in zip(config.members, config.backbones, strict=True):
            variants[f"only-{name}"] = Variant(f"backbones = {json.dumps([backbone])}")
            variants[f"three-{name}"] = Variant(f"backbones = {json.dumps([backbone] * 3)}")
        return variants | create_subsample_variants(config.folds)

    def create_untrained_job(self, job: Job[Config], directory: Path) -> Job[Config]:
        config = job.config
        if config.subject == "mammogram":
            data_path = write_synthetic_mammograms(directory, config.framing)
            return dataclasses.replace(job, data_path=data_path)
        if config.preparation.view == "auto":
            # Real data could select either view, so size the device for the more expensive one.
            config = replace(config, preparation=replace(config.preparation, view="tiled"))
        data_path = write_synthetic_histology(directory)
        return dataclasses.replace(job, config=config, data_path=data_path)


def _create_network(name: str, timm_name: str, class_count: int, config: Config) -> ImageClassifier:
    backbone = load_backbone(timm_name, config.training.pretrained)
    if name != backbone.short_name:  # the name is part of the feature cache's key
        backbone.name = name
    neck = add_attention(backbone, config.attention)
    return config.training.create_network(backbone, class_count, neck)
