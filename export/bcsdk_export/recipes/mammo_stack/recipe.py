"""A stack of three networks, five classifiers and XGBoost, tuned by particle swarm optimization."""

import dataclasses
import functools
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from msgspec import Meta
from msgspec.structs import replace

from bcsdk.bundle.manifest import Decision
from bcsdk.stages import Gaussian, Join, Median
from bcsdk.types import Array, Probability, StrictStruct
from bcsdk_export.bundling.builder import TrainingResult
from bcsdk_export.common.config import (
    FoldCount,
    InputSize,
    NonNegativeFloat,
    PositiveFloat,
    PositiveFraction,
    PositiveInt,
    ProperFraction,
    to_config_dict,
)
from bcsdk_export.common.progress import track_progress
from bcsdk_export.converters.members import TreeMember
from bcsdk_export.data.splits import Fold, create_folds, validate_patient_counts
from bcsdk_export.metrics.classification import STANDARD_THRESHOLD
from bcsdk_export.networks.augment import Augmentation
from bcsdk_export.networks.backbones import load_backbone
from bcsdk_export.networks.cross_validation import TrainingConfig
from bcsdk_export.networks.fine_tuning import FineTuner, apply_hyperparameters
from bcsdk_export.networks.member import TorchMember
from bcsdk_export.networks.schedule import Phase, Schedule
from bcsdk_export.recipes.mammo_stack.meta_learners import (
    CLASSIFIER_NAMES,
    BoostingLevel,
    CalibrationLevel,
    ClassifierConfig,
    ClassifierEnsemble,
)
from bcsdk_export.recipes.preprocessing import Framing, load_mammograms, write_synthetic_mammograms
from bcsdk_export.training.calibration import (
    OperatingTargets,
    fit_logistic,
    fit_operating_points,
    to_binary_probabilities,
)
from bcsdk_export.training.job import (
    Job,
    Variant,
    create_subsample_variants,
    create_toggle_variants,
)
from bcsdk_export.training.model_card import assign_roles, select_best_model, split_predictions
from bcsdk_export.training.particle_swarm import SearchResult, SearchSpace, SwarmConfig, run_search
from bcsdk_export.training.recipe import Recipe
from bcsdk_export.training.stacking import LevelTrainer, fit_stack, predict_out_of_fold, run_stack

# Row names in the model card, for stacks with the hyperparameters `start`.
_FIXED_ROW = "fixed settings"
_UNCONSTRAINED_ROW = "fixed, not monotone"
_SVM_FOLD_COUNT = 3
_MIN_PATIENTS_PER_CLASS = 8  # two remain after the test set and two levels of folds


class Hyperparameters(StrictStruct, frozen=True, kw_only=True):
    """The searched values. XGBoost's defaults are the paper's; it gives none for the others."""

    learning_rate: PositiveFloat = 1e-4
    batch_size: Annotated[int, Meta(ge=2)] = 32
    dropout: ProperFraction = 0.3
    trainable: Annotated[int, Meta(ge=0)] = 0  # each backbone's last blocks
    weight_1: PositiveFloat = 1.0
    weight_2: PositiveFloat = 1.0
    weight_3: PositiveFloat = 1.0
    # The remaining fields are keywords of XGBClassifier.
    n_estimators: PositiveInt = 300
    eta: PositiveFraction = 0.05
    max_depth: Annotated[int, Meta(ge=1, le=16)] = 6
    min_child_weight: NonNegativeFloat = 3.0
    subsample: PositiveFraction = 0.8
    colsample_bytree: PositiveFraction = 0.7
    gamma: NonNegativeFloat = 0.1
    reg_alpha: NonNegativeFloat = 0.05
    reg_lambda: NonNegativeFloat = 1.0


_XGBOOST_RANGES: dict[str, tuple[Any, Any]] = {
    "n_estimators": (50, 400),
    "eta": (0.02, 0.2),
    "max_depth": (1, 6),
    "min_child_weight": (1.0, 20.0),
    "subsample": (0.5, 1.0),
    "colsample_bytree": (0.4, 1.0),
    "gamma": (0.01, 3.0),
    "reg_alpha": (0.01, 1.0),
    "reg_lambda": (0.5, 20.0),
}
_RANGES: dict[str, tuple[Any, Any]] = _XGBOOST_RANGES | {
    "learning_rate": (1e-5, 1e-3),
    "batch_size": (32, 128),
    "dropout": (0.0, 0.6),
    "trainable": (0, 0),
    "weight_1": (0.25, 2.0),
    "weight_2": (0.25, 2.0),
    "weight_3": (0.25, 2.0),
}
_LOW = Hyperparameters(**{name: low for name, (low, _) in _RANGES.items()})
_HIGH = Hyperparameters(**{name: high for name, (_, high) in _RANGES.items()})

_QUICK = TrainingConfig(
    views=3,
    multiscale=True,
    ridge_start=3.0,
    augmentation=Augmentation(quarter_turns=True),
    schedule=Schedule((Phase(3, 1e-4),), optimizer="adam"),
)
_PAPER = TrainingConfig(
    augmentation=Augmentation(quarter_turns=True, rotation_degrees=15, zoom=0.1),
    schedule=Schedule((Phase(30, 1e-4),), optimizer="adam", early_stopping_epochs=5),
)


class Config(StrictStruct, frozen=True, kw_only=True):
    """The config of `mammo-stack`."""

    framing: Framing = "auto"
    backbones: tuple[str, str, str] = (
        "resnet50.a1_in1k",
        "densenet121.ra_in1k",
        "efficientnet_b3.ra2_in1k",
    )
    size: InputSize = 128
    gaussian_sigma: Annotated[float, Meta(ge=0, le=16)] = 0.5  # 0 disables the filter
    median_radius: Annotated[int, Meta(ge=0, le=16)] = 1  # 0 disables the filter
    folds: FoldCount = 5
    inner_folds: FoldCount = 3
    training: TrainingConfig = _QUICK  # except for the fields of `Hyperparameters`
    classifiers: ClassifierConfig = ClassifierConfig()
    monotone: bool = True
    swarm: SwarmConfig = SwarmConfig()
    start: Hyperparameters = Hyperparameters()
    low: Hyperparameters = _LOW
    high: Hyperparameters = _HIGH
    max_spread: Probability = 0.2
    targets: OperatingTargets = OperatingTargets()
    credit: str = ""  # the source of the data, for the model card

    def __post_init__(self) -> None:
        SearchSpace(self.start, self.low, self.high)  # validates the bounds
        actual, default = (
            (t.trainable, t.dropout, t.schedule.batch_size) for t in (self.training, _QUICK)
        )
        if actual != default:
            raise ValueError("set trainable, dropout and batch_size in [start], [low] and [high]")
        if len({name.partition(".")[0] for name in self.backbones}) < len(self.backbones):
            raise ValueError("the backbones must be three different architectures")


PRESETS = {
    "quick": Config(),
    "paper": Config(
        backbones=(*Config().backbones[:2], "tf_efficientnet_b7.ra_in1k"),
        size=224,
        training=_PAPER,
        swarm=SwarmConfig(particles=10, iterations=25),
        start=Hyperparameters(trainable=2),
        low=replace(_LOW, batch_size=8),
        high=replace(_HIGH, batch_size=64, trainable=4),
    ),
}


class MammoStackRecipe(Recipe[Config]):
    """Four stacked levels, with the search nested inside the cross-validation."""

    presets = PRESETS

    def train(self, job: Job[Config]) -> TrainingResult:
        config = job.config
        task = load_mammograms(job.recipe_name, job.data_path, config.framing)
        builder = task.builder
        truth = task.data.truth
        split = job.plan_split(truth, config.folds)
        validate_patient_counts(
            truth.labels, task.data.groups, truth.classes, _MIN_PATIENTS_PER_CLASS, "nested folds"
        )
        rows = split.development

        source = task.add_resize("small", config.size)
        if sigma := config.gaussian_sigma:
            source = builder.add_stages(
                Gaussian(inputs=(source,), outputs=("smooth",), sigma=sigma)
            )
        if radius := config.median_radius:
            source = builder.add_stages(
                Median(inputs=(source,), outputs=("denoised",), radius=radius)
            )
        pixels = task.data.prepare_images(builder.stages, source)[..., None]

        torch.manual_seed(job.seed)
        backbones = [load_backbone(name, config.training.pretrained) for name in config.backbones]
        names = [backbone.short_name for backbone in backbones]
        checkpoints = job.open_checkpoints(task.data.digest, split, config)
        trainer = StackTrainer(
            FineTuner(backbones, pixels, task.data, checkpoints, job.seed), config
        )

        def run_fold(name: str, train: Array, validation: Array) -> Array:
            best = trainer.search_hyperparameters(train, name).best
            return trainer.predict_held_out(train, validation, best)[0]

        columns = ["stack", *names, *CLASSIFIER_NAMES, _FIXED_ROW, _UNCONSTRAINED_ROW]
        scores = np.full((len(truth.labels), len(columns)), np.nan)
        for index, (train, validation) in enumerate(track_progress(split.folds, "outer folds"), 1):
            compute = functools.partial(run_fold, f"fold-{index}", train, validation)
            scores[validation] = checkpoints.get_or_compute(f"fold-{index}", compute)
        search = trainer.search_hyperparameters(rows, "final")
        if len(split.test):
            scores[split.test], stack = trainer.predict_held_out(rows, split.test, search.best)
        else:
            stack = trainer.fit(rows, search.best, config.monotone)
        models = dict(zip(columns, map(to_binary_probabilities, scores.T), strict=True))

        group, classifiers, boosting, calibration = stack
        for name, network in zip(names, group.networks, strict=True):
            builder.add_member(TorchMember(network, pixels.shape[1:]), source, name)
        source = builder.add_stages(Join(inputs=tuple(names), outputs=("networks",)))
        source = classifiers.add_stages(builder, source)
        builder.add_member(TreeMember(boosting.model, "XGBoost"), source, "xgboost")
        # These run consecutively, because a small stage right after a network has cold CPU caches.
        for name in names:
            outputs = models[name][rows, None]
            builder.add_stages(
                fit_logistic(outputs, truth.labels[rows], (name,), f"{name}_calibrated")
            )
        builder.decisions["stack"] = Decision(
            probabilities=builder.add_stages(calibration.stage),
            operating_points=fit_operating_points(
                scores[rows, 0], truth.labels[rows], config.targets
            ),
            members={name: f"{name}_calibrated" for name in names},
            max_spread=config.max_spread,
            flags=task.flags,
        )
        best = [select_best_model(n, models, truth, split) for n in (names, CLASSIFIER_NAMES)]
        predictions = assign_roles(models, [_UNCONSTRAINED_ROW], [*best, _FIXED_ROW])
        record = to_config_dict(config.swarm) | {"seed": job.seed}
        record |= search.to_metadata(config.swarm.particles)
        held_out = split_predictions(
            predictions, truth, split, fitness_curve=record["fitness_curve"]
        )
        return task.create_result(split, held_out, job.metadata | {"search": record}, config.credit)

    def list_variants(self, config: Config) -> dict[str, Variant]:
        return {
            "no-search": Variant("swarm.iterations = 0"),
            **create_toggle_variants("monotone", "monotone"),
            "no-gaussian": Variant("gaussian_sigma = 0"),
            "no-median": Variant("median_radius = 0"),
            "no-filters": Variant("gaussian_sigma = 0\nmedian_radius = 0"),
            **create_subsample_variants(config.folds),
        }

    def create_untrained_job(self, job: Job[Config], directory: Path) -> Job[Config]:
        data_path = write_synthetic_mammograms(directory, job.config.framing)
        return dataclasses.replace(job, data_path=data_path)


class StackTrainer:
    """Searches and trains the stack. Each method fits only on the rows that it is passed."""

    def __init__(self, tuner: FineTuner, config: Config) -> None:
        self.tuner = tuner
        self.config = config
        self.labels = tuner.data.truth.labels
        self._folds: dict[tuple[bytes, int], list[Fold]] = {}

    def create_levels(self, values: Hyperparameters, monotone: bool) -> list[LevelTrainer]:
        """Return the trainers of the four levels."""
        seed = self.tuner.seed
        training = apply_hyperparameters(
            self.config.training,
            values.learning_rate,
            values.batch_size,
            values.dropout,
            values.trainable,
        )
        weights = values.weight_1, values.weight_2, values.weight_3
        boosting = {name: getattr(values, name) for name in _XGBOOST_RANGES}

        def fit_classifiers(inputs: Array, rows: Array) -> ClassifierEnsemble:
            folds = [
                (rows.searchsorted(train), rows.searchsorted(validation))
                for train, validation in self.get_folds(rows, _SVM_FOLD_COUNT)
            ]
            config = self.config.classifiers
            return ClassifierEnsemble(inputs, self.labels[rows], folds, weights, config, seed)

        return [
            lambda _, rows: self.tuner.train(training, rows),
            fit_classifiers,
            lambda inputs, rows: BoostingLevel(
                inputs, self.labels[rows], monotone, seed, **boosting
            ),
            lambda inputs, rows: CalibrationLevel(inputs, self.labels[rows]),
        ]

    def get_folds(self, rows: Array, fold_count: int) -> list[Fold]:
        """Return the folds of `rows`, which are cached."""
        if (key := (rows.tobytes(), fold_count)) not in self._folds:
            groups = self.tuner.data.groups
            self._folds[key] = create_folds(self.labels, groups, rows, fold_count, self.tuner.seed)
        return self._folds[key]

    def search_hyperparameters(self, rows: Array, name: str) -> SearchResult[Hyperparameters]:
        """Maximize the out-of-fold fitness on `rows`. `name` identifies the checkpoints."""
        config = self.config
        folds = self.get_folds(rows, config.inner_folds)

        def compute_fitness(values: Hyperparameters) -> float:
            outputs = predict_out_of_fold(self.create_levels(values, config.monotone), folds)
            predicted = outputs[-1][rows, 1] >= STANDARD_THRESHOLD
            return config.swarm.fitness.compute_fitness(self.labels[rows] == 1, predicted)

        space = SearchSpace(config.start, config.low, config.high)
        return run_search(
            compute_fitness, space, config.swarm, self.tuner.seed, self.tuner.checkpoints, name
        )

    def fit(self, rows: Array, values: Hyperparameters, monotone: bool) -> list[Any]:
        """Return the model of each level."""
        folds = self.get_folds(rows, self.config.inner_folds)
        return fit_stack(self.create_levels(values, monotone), folds)

    def predict_held_out(
        self, train: Array, held_out: Array, values: Hyperparameters
    ) -> tuple[Array, list[Any]]:
        """Fit on `train`. Return the probabilities of malignancy of `held_out`, and the stack.

        The columns are the stack, its members, and the two stacks that use `config.start`.
        """
        fixed = [
            run_stack(self.fit(train, self.config.start, monotone), held_out)[-1][:, 1]
            for monotone in (self.config.monotone, False)
        ]
        stack = self.fit(train, values, self.config.monotone)  # last: all three share networks
        networks, classifiers, _, final = run_stack(stack, held_out)
        return np.column_stack([final[:, 1], networks[:, 1::2], classifiers, *fixed]), stack
