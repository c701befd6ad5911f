"""A LightGBM model for each of five risk domains, and a sixth on their scores and the columns."""

from dataclasses import dataclass
from typing import Annotated, Any

import lightgbm
import numpy as np
from msgspec import Meta, field

from bcsdk.errors import InputError
from bcsdk.stages import Join, Select
from bcsdk.types import Array, Probability, StrictStruct
from bcsdk_export.bundling.builder import BundleBuilder
from bcsdk_export.common.config import FoldCount, PositiveFraction, PositiveInt
from bcsdk_export.converters.members import TreeMember
from bcsdk_export.data.bcsc import BIOPSY_COLUMN, TARGET_COLUMN, RiskRecords, pack_row_keys
from bcsdk_export.data.splits import create_folds
from bcsdk_export.recipes.histology_risk.missing_values import append_masked_copies

DOMAINS = {
    "reproductive": ("age_menarche", "age_first_birth", "menopaus", "current_hrt"),
    "family": ("first_degree_hx", BIOPSY_COLUMN),
    "body": ("bmi_group", "age_group_5_years"),
    "race": ("race_eth",),
    "density": ("BIRADS_breast_density",),
}
_CATEGORICAL_COLUMN = "race_eth"
_INNER_FOLD_COUNT = 8
_EARLY_STOPPING_ROUNDS = 50
# A domain has few distinct rows, and these trees are enough to fit the rate of each.
_DOMAIN_PARAMETERS = {"n_estimators": 30, "learning_rate": 0.3, "num_leaves": 16}


class RiskConfig(StrictStruct, frozen=True, kw_only=True):
    """The `[risk]` table."""

    biophx: bool = False  # the paper's variant
    # Whether the pattern of missing values may count as evidence. The default is `biophx`.
    informative_missingness: bool | None = field(default=None, name="telling_blanks")
    folds: FoldCount = 5
    trees: PositiveInt = 600  # the maximum for the meta-model, which uses early stopping
    leaves: Annotated[int, Meta(ge=2, le=256)] = 16
    learning_rate: PositiveFraction = 0.1
    # The fraction of rows that get a copy with random values missing.
    masked_fraction: Probability = field(default=0.15, name="blanked")

    @property
    def variant(self) -> tuple[bool, bool]:
        """`biophx`, and the effective value of `informative_missingness`."""
        is_informative = self.informative_missingness
        return self.biophx, self.biophx if is_informative is None else is_informative


@dataclass(frozen=True)
class RiskModel:
    """The fitted domain models and the meta-model."""

    column_indices: dict[str, list[int]]  # by domain
    domains: dict[str, Any]
    meta: Any

    def predict_proba(self, rows: Array) -> Array:
        scores = [
            model.predict_proba(rows[:, self.column_indices[name]])[:, 1]
            for name, model in self.domains.items()
        ]
        return np.asarray(self.meta.predict_proba(np.column_stack([rows, *scores])))

    def add_stages(self, builder: BundleBuilder, output: str) -> str:
        """Add the stages that compute `predict_proba` on the table, and return `output`."""
        for name, model in self.domains.items():
            columns = tuple(self.column_indices[name])
            select = Select(inputs=("table",), outputs=(f"{name}_columns",), columns=columns)
            builder.add_member(TreeMember(model, "LightGBM"), builder.add_stages(select), name)
        width = sum(map(len, self.column_indices.values()))
        columns = (*range(width), *range(width + 1, width + 2 * len(self.domains), 2))
        features = builder.add_stages(
            Join(inputs=("table", *self.domains), outputs=("domains",)),
            Select(inputs=("domains",), outputs=("risk_features",), columns=columns),
        )
        return builder.add_member(TreeMember(self.meta, "LightGBM"), features, output)


def validate_records(records: RiskRecords, config: RiskConfig) -> None:
    """Raise InputError unless `records` has the columns and the row counts that `config` needs."""
    min_count = 4 * max(config.folds, _INNER_FOLD_COUNT)
    if config.biophx and BIOPSY_COLUMN not in records.column_names:
        raise InputError(f"the config requires {BIOPSY_COLUMN}, which the risk table does not have")
    for label in (0, 1):
        if (count := len(np.unique(records.get_group_keys()[records.labels == label]))) < min_count:
            raise InputError(
                f"too few risk records: the folds need {min_count} distinct ones of each class, "
                f"and {TARGET_COLUMN} {label} has {count}; add data"
            )


def assign_record_folds(records: RiskRecords, fold_count: int, seed: int) -> Array:
    """Return each row's fold index. Rows with equal predictors share a fold, whatever the label."""
    keys, groups = np.unique(records.get_group_keys(), return_inverse=True)
    has_positives = (np.bincount(groups, records.labels) > 0).astype(np.int64)
    all_groups = np.arange(len(keys))
    fold_indices = np.empty(len(keys), np.int64)
    folds = create_folds(has_positives, all_groups, all_groups, fold_count, seed)
    for index, (_, validation) in enumerate(folds):
        fold_indices[validation] = index
    return fold_indices[groups]


def fit_risk_model(records: RiskRecords, config: RiskConfig, seed: int) -> RiskModel:
    """Fit the domain models, and the meta-model on their out-of-fold scores."""
    folds = assign_record_folds(records, _INNER_FOLD_COUNT, seed)
    names = records.column_names
    columns = {
        domain: [names.index(name) for name in domain_columns if name in names]
        for domain, domain_columns in DOMAINS.items()
    }

    def fit_domain(source: RiskRecords, domain: str) -> Any:
        subset = source.select_columns([names[index] for index in columns[domain]])
        return _fit_lightgbm(subset, subset.rows, seed, _DOMAIN_PARAMETERS)

    records, source_rows = append_masked_copies(records, config.masked_fraction, seed)
    folds = folds[source_rows]
    scores = np.empty((len(folds), len(DOMAINS)))
    for fold in range(_INNER_FOLD_COUNT):
        train = records.take(folds != fold)
        for index, domain in enumerate(DOMAINS):
            rows = records.rows[folds == fold][:, columns[domain]]
            scores[folds == fold, index] = _predict_deduplicated(fit_domain(train, domain), rows)
    features = np.hstack([records.rows, scores])
    is_validation = folds == 0
    meta = _fit_lightgbm(
        records.take(~is_validation),
        features[~is_validation],
        seed,
        {
            "n_estimators": config.trees,
            "learning_rate": config.learning_rate,
            "num_leaves": config.leaves,
        },
        eval_X=features[is_validation],
        eval_y=records.labels[is_validation],
        eval_sample_weight=[records.weights[is_validation]],
        callbacks=[lightgbm.early_stopping(_EARLY_STOPPING_ROUNDS, verbose=False)],
    )
    return RiskModel(columns, {domain: fit_domain(records, domain) for domain in DOMAINS}, meta)


def _fit_lightgbm(
    records: RiskRecords, features: Array, seed: int, parameters: dict[str, Any], **options: Any
) -> Any:
    # A row represents many records, so leaves are limited by weight and not by row count.
    model = lightgbm.LGBMClassifier(
        min_child_samples=1,
        min_child_weight=5,
        min_data_in_bin=1,
        max_cat_to_onehot=8,
        max_bin=63,
        reg_lambda=10,
        random_state=seed,
        deterministic=True,
        force_row_wise=True,
        n_jobs=0,  # OpenMP's thread count, which --threads sets
        verbose=-1,
        **parameters,
    )
    categorical = [i for i, name in enumerate(records.column_names) if name == _CATEGORICAL_COLUMN]
    return model.fit(
        features, records.labels, records.weights, categorical_feature=categorical, **options
    )


def _predict_deduplicated(model: Any, rows: Array) -> Array:
    _, unique_rows, inverse = np.unique(pack_row_keys(rows), return_index=True, return_inverse=True)
    return np.asarray(model.predict_proba(rows[unique_rows])[inverse, 1])
