"""A stack of four classifiers over hybrid features of 30 cell measurements."""

import functools
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from imblearn.combine import SMOTEENN
from msgspec import Meta
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import GradientBoostingClassifier, RandomForestClassifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from xgboost.sklearn import XGBClassifier

from bcsdk.bundle.input_spec import InputSpec
from bcsdk.bundle.manifest import Decision, ModelCard
from bcsdk.stages import Fuse
from bcsdk.types import Array, StrictStruct
from bcsdk_export.bundling.builder import (
    RESEARCH_ONLY,
    BundleBuilder,
    HeldOutPredictions,
    TrainingResult,
)
from bcsdk_export.common.config import FoldCount, OpenUnitInterval, PositiveInt
from bcsdk_export.common.progress import track_progress
from bcsdk_export.converters.members import SklearnMember, TreeMember
from bcsdk_export.data.labels import BINARY_CLASSES, encode_labels, validate_duplicate_labels
from bcsdk_export.data.patient_hashes import hash_table_patients
from bcsdk_export.data.splits import create_folds, validate_patient_counts
from bcsdk_export.data.tables import assign_groups, compute_digest, read_labeled_table
from bcsdk_export.data.wdbc import COLUMNS, create_table_input, validate_label_direction
from bcsdk_export.metrics.classification import GroundTruth
from bcsdk_export.metrics.predictions import EvaluationData
from bcsdk_export.recipes.wdbc.features import HybridFeatures, fit_hybrid_features
from bcsdk_export.training.calibration import (
    OperatingTargets,
    apply_fusion,
    fit_capped_threshold,
    fit_logistic,
    fit_operating_points,
)
from bcsdk_export.training.job import (
    Job,
    Variant,
    create_subsample_variants,
    create_toggle_variants,
)
from bcsdk_export.training.model_card import assign_roles, get_fold_indices
from bcsdk_export.training.recipe import Recipe
from bcsdk_export.training.untrained import write_csv

MEMBERS = ("boosting", "forest", "svm", "mlp")
FEATURES = "features"  # the value that the members read

_STANDARD_THRESHOLD_ROW = "stack at 0.5"
_INNER_FOLD_COUNT = 5
_MIN_PATIENTS_PER_CLASS = 20  # resampling needs six neighbors inside two levels of folds
_JITTER = 1e-3  # in standard deviations
_PROBABILITY_FLOOR = 0.005  # about one vote of the forest
_SYNTHETIC_ROW_COUNT = 500


class Config(StrictStruct, frozen=True, kw_only=True):
    """The config of `wdbc`."""

    folds: FoldCount = 10
    repeats: PositiveInt = 1  # of the cross-validation, each with its own seed
    smoteenn: bool = True
    latent: Annotated[int, Meta(ge=0)] = 8  # 0 disables the autoencoder
    features: PositiveInt = 25
    trees: PositiveInt = 200
    false_positives: OpenUnitInterval = 0.02  # the maximum false positive rate
    targets: OperatingTargets = OperatingTargets(sensitivity=0.99, specificity=0.995)
    credit: str = ""  # the source of the data, for the model card


PRESETS = {"quick": Config(), "paper": Config(repeats=5)}


class WdbcRecipe(Recipe[Config]):
    """Hybrid features, four classifiers, and logistic regression over their outputs."""

    presets = PRESETS

    def train(self, job: Job[Config]) -> TrainingResult:
        config = job.config
        data = read_labeled_table(job.data_path, InputSpec(table=create_table_input()))
        rows = data.cases.table
        assert rows is not None
        labels, classes, malignant = encode_labels(data.labels, binary=True)
        if data.has_numeric_labels:
            validate_label_direction(rows, labels == 1)
        contents = [row.tobytes() for row in rows]
        validate_duplicate_labels([f"case {i}" for i in data.cases.ids], contents, labels, classes)
        groups = assign_groups(data.patients, contents)
        min_count = max(_MIN_PATIENTS_PER_CLASS, config.folds)
        validate_patient_counts(labels, groups, classes, min_count, f"{config.folds} folds")

        truth = GroundTruth(labels, classes, malignant, groups)
        repeats = [_cross_validate(job, rows, truth, index) for index in range(config.repeats)]
        stack = fit_model(rows, labels, groups, config, job.seed)

        builder = create_builder(stack, classes, malignant, rows)
        pooled = np.concatenate([r.predictions["stack"].probabilities[:, 1] for r in repeats])
        builder.decisions["stack"] = Decision(
            probabilities="stack",
            operating_points=fit_operating_points(
                pooled, np.tile(labels, config.repeats), config.targets, stack.threshold
            ),
            members={name: name for name in MEMBERS},
        )
        hashes = hash_table_patients(rows, data.patients, compute_digest(rows, labels, groups))
        card = ModelCard(
            intended_use="Benign or malignant, from 30 measurements of cell nuclei in a "
            f"fine-needle aspirate of a breast mass. {RESEARCH_ONLY}",
            training_data=f"{len(rows)} cases, {labels.sum()} malignant. {config.credit}".strip(),
            notes=(
                f"Metrics: {config.folds}-fold cross-validation; seeds averaged: {config.repeats}.",
            ),
            training=job.metadata | ({"patients": hashes} if hashes else {}),
        )
        self_test = _create_self_test_cases(rows, labels)
        return TrainingResult(builder, card, data.cases, self_test, HeldOutPredictions(repeats))

    def list_variants(self, config: Config) -> dict[str, Variant]:
        return {
            **create_toggle_variants("smoteenn", "smoteenn"),
            "no-autoencoder": Variant("latent = 0"),
            "no-selection": Variant(f"features = {len(COLUMNS) + config.latent}"),
            "plain-features": Variant(f"latent = 0\nfeatures = {len(COLUMNS)}"),
            **create_subsample_variants(config.folds),
        }

    def create_untrained_job(self, job: Job[Config], directory: Path) -> Job[Config]:
        # The classes overlap slightly, as real ones do, so that the trees have a realistic depth.
        labels = np.arange(_SYNTHETIC_ROW_COUNT) % 2
        generator = np.random.default_rng(job.seed)
        values = generator.lognormal(0.7 * labels[:, None], size=(len(labels), len(COLUMNS)))
        rows = ((BINARY_CLASSES[index % 2], *row) for index, row in enumerate(values.tolist()))
        return replace(
            job, data_path=write_csv(directory / "rows.csv", ("diagnosis", *COLUMNS), rows)
        )


@dataclass(frozen=True)
class WdbcStack:
    """The fitted model, in the training libraries' own objects."""

    transformer: HybridFeatures
    members: dict[str, Any]
    meta: Fuse
    threshold: float

    def predict_proba(self, rows: Array) -> Array:
        return apply_fusion(self.meta, _predict_all(self.members, self.transformer.transform(rows)))


def fit_model(
    rows: Array,
    labels: Array,
    groups: Array,
    config: Config,
    seed: int,
    reference_features: Array | None = None,
) -> WdbcStack:
    """Fit the stack.

    With `reference_features`, an earlier fit's transform of `rows`, reuse that feature selection.
    """
    scaler = StandardScaler().fit(rows)

    def resample_rows(indices: Array) -> tuple[Array, Array]:
        samples = scaler.transform(rows[indices]), labels[indices]
        return SMOTEENN(random_state=seed).fit_resample(*samples) if config.smoteenn else samples

    def fit_members(indices: Array) -> dict[str, Any]:
        scores, targets = resample_rows(indices)
        features = transformer.transform(scaler.inverse_transform(scores))
        # Measurements have few digits, so a split halfway between two values often equals a
        # third. Rounding would then select the branch, and engines would disagree.
        features += np.random.default_rng(seed).normal(0, _JITTER, features.shape)
        return {name: m.fit(features, targets) for name, m in _create_members(config, seed).items()}

    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        all_rows = np.arange(len(rows))
        transformer = fit_hybrid_features(
            scaler, *resample_rows(all_rows), config.latent, config.features, seed
        )
        if reference_features is not None:
            transformer = transformer.match_selection(rows, reference_features)
        # The meta-learner is fitted on real cases at their real prevalence, which calibrates it.
        held_out = np.empty((len(rows), len(MEMBERS), 2))
        for train, validation in create_folds(labels, groups, all_rows, _INNER_FOLD_COUNT, seed):
            features = transformer.transform(rows[validation])
            held_out[validation] = _predict_all(fit_members(train), features)
        meta = fit_logistic(held_out, labels, MEMBERS, "stack", floor=_PROBABILITY_FLOOR)
        benign_scores = apply_fusion(meta, held_out[labels == 0])[:, 1]
        threshold = fit_capped_threshold(benign_scores, config.false_positives)
        return WdbcStack(transformer, fit_members(all_rows), meta, threshold)


def create_builder(
    stack: WdbcStack, classes: tuple[str, ...], malignant: tuple[str, ...], rows: Array
) -> BundleBuilder:
    """Return a builder with the stages of `stack`. `rows` give each column's training range."""
    builder = BundleBuilder("wdbc", classes, malignant, InputSpec(table=create_table_input(rows)))
    classifiers = stack.members["svm"], stack.members["mlp"]
    member = SklearnMember(classifiers, stack.transformer, np.float64)
    builder.add_member(member, "table", FEATURES, "svm", "mlp")
    for name in ("boosting", "forest"):
        builder.add_member(TreeMember(stack.members[name], "scikit-learn"), FEATURES, name)
    builder.add_stages(stack.meta)
    return builder


def _create_members(config: Config, seed: int) -> dict[str, Any]:
    models = [
        GradientBoostingClassifier(max_features="sqrt", random_state=seed),
        RandomForestClassifier(config.trees, random_state=seed),
        CalibratedClassifierCV(SVC(), ensemble=False),
        MLPClassifier((32,), alpha=0.1, learning_rate_init=0.01, random_state=seed),
    ]
    return dict(zip(MEMBERS, models, strict=True))


def _create_baselines(seed: int) -> dict[str, Any]:
    """Return the paper's five baselines, with library defaults, on standardized measurements."""
    models = {
        "logistic regression": LogisticRegression(),
        "random forest": RandomForestClassifier(random_state=seed),
        "SVM": CalibratedClassifierCV(SVC(), ensemble=False),
        "XGBoost": XGBClassifier(n_jobs=1, random_state=seed),
        "KNN": KNeighborsClassifier(),
    }
    return {f"{name} alone": make_pipeline(StandardScaler(), m) for name, m in models.items()}


def _predict_all(models: dict[str, Any], features: Array) -> Array:
    return np.stack([model.predict_proba(features) for model in models.values()], axis=1)


def _cross_validate(
    job: Job[Config], rows: Array, truth: GroundTruth, repeat_index: int
) -> EvaluationData:
    config = job.config
    labels = truth.labels
    groups = truth.groups
    assert groups is not None
    seed = job.seed + repeat_index
    baselines = _create_baselines(seed)
    all_rows = np.arange(len(rows))
    folds = job.subsample_folds(create_folds(labels, groups, all_rows, config.folds, seed), truth)
    digest = compute_digest(rows, labels, groups)
    checkpoints = job.open_checkpoints(digest, folds, config, repeat_index)

    def run_fold(train: Array, validation: Array) -> tuple[Array, Array]:
        stack = fit_model(rows[train], labels[train], groups[train], config, seed)
        fused = stack.predict_proba(rows[validation])[:, None]
        members = _predict_all(stack.members, stack.transformer.transform(rows[validation]))
        fitted = {name: model.fit(rows[train], labels[train]) for name, model in baselines.items()}
        outputs = np.hstack([fused, fused, members, _predict_all(fitted, rows[validation])])
        return outputs, fused[:, 0, 1] >= stack.threshold

    names = ("stack", _STANDARD_THRESHOLD_ROW, *MEMBERS, *baselines)
    probabilities = np.empty((len(rows), len(names), 2))
    predicted = np.empty(len(rows), np.int64)  # at each fold's own threshold
    description = f"cross-validation {repeat_index + 1}/{config.repeats}"
    for index, (train, validation) in enumerate(track_progress(folds, description)):
        probabilities[validation], predicted[validation] = checkpoints.get_or_compute(
            f"fold-{index}", functools.partial(run_fold, train, validation)
        )
    models = dict(zip(names, probabilities.swapaxes(0, 1), strict=True))
    predictions = assign_roles(models, [_STANDARD_THRESHOLD_ROW], baselines)
    predictions["stack"] = replace(predictions["stack"], labels=predicted)
    return EvaluationData("", truth, predictions, folds=get_fold_indices(folds, all_rows))


def _create_self_test_cases(rows: Array, labels: Array) -> list[dict[str, Any]]:
    """Interpolate between the mean benign row and the mean malignant row, with noise."""
    class_means = [rows[labels == label].mean(axis=0) for label in (0, 1)]
    jitter = np.random.default_rng(0).uniform(0.95, 1.05, (8, rows.shape[1]))
    return [
        {name: float(f"{value:.4g}") for name, value in zip(COLUMNS, row, strict=True)}
        for row in np.linspace(class_means[0], class_means[1], len(jitter)) * jitter
    ]
