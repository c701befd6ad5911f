"""The levels of `mammo-stack` above its networks: five classifiers, XGBoost and a calibration."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from msgspec import field
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import RandomForestClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier
from xgboost.sklearn import XGBClassifier

from bcsdk.stages import Join, Select
from bcsdk.types import Array, StrictStruct
from bcsdk_export.bundling.builder import BundleBuilder
from bcsdk_export.common.config import OpenUnitInterval, PositiveFloat, PositiveInt
from bcsdk_export.converters.members import SklearnMember, TreeMember
from bcsdk_export.converters.onnx_builder import OnnxGraphBuilder
from bcsdk_export.converters.sklearn import compute_tapered_weights, convert_to_onnx
from bcsdk_export.data.splits import Fold
from bcsdk_export.training.calibration import apply_fusion, fit_logistic

_DENSE_NAMES = ("svm", "knn", "naive_bayes")
_TREE_NAMES = ("forest", "tree")
CLASSIFIER_NAMES = (*_DENSE_NAMES, *_TREE_NAMES)


class ClassifierConfig(StrictStruct, frozen=True, kw_only=True):
    """The `[classifiers]` table. Each fraction is of the number of training cases."""

    svm_c: PositiveFloat = 0.3
    svm_gamma: PositiveFloat = 1.0
    neighbor_fraction: OpenUnitInterval = field(default=0.2, name="neighbour_share")
    forest_trees: PositiveInt = 50
    forest_leaf_fraction: OpenUnitInterval = field(default=0.05, name="forest_leaf_share")
    tree_depth: PositiveInt = 3
    tree_leaf_fraction: OpenUnitInterval = field(default=0.1, name="tree_leaf_share")


@dataclass(frozen=True)
class ColumnScaler:
    """Multiplies each column by a factor."""

    factors: Array

    @property
    def n_features_in_(self) -> int:
        return len(self.factors)

    def transform(self, rows: Array) -> Array:
        return np.asarray(rows * self.factors)


@convert_to_onnx.register
def _convert_column_scaler(model: ColumnScaler, graph: OnnxGraphBuilder, rows: str) -> str:
    return graph.add_node("Mul", rows, model.factors)


class ClassifierEnsemble:
    """Five classifiers on the networks' probabilities.

    `weights` scale each network's columns, and thus its contribution to the SVM's and the KNN's
    distances; the others are scale-invariant. `folds` index `inputs`, for the SVM's calibration.
    """

    def __init__(
        self,
        inputs: Array,
        labels: Array,
        folds: Sequence[Fold],
        weights: Sequence[float],
        config: ClassifierConfig,
        seed: int,
    ) -> None:
        self.scaler = ColumnScaler(np.repeat(weights, 2) / np.mean(weights))
        svm = SVC(C=config.svm_c, gamma=config.svm_gamma)
        neighbor_count = max(round(config.neighbor_fraction * len(labels)), 2)
        dense = [
            CalibratedClassifierCV(svm, cv=folds, ensemble=False),
            KNeighborsClassifier(neighbor_count, weights=compute_tapered_weights),
            GaussianNB(),
        ]
        trees = [
            RandomForestClassifier(
                config.forest_trees, min_samples_leaf=config.forest_leaf_fraction
            ),
            DecisionTreeClassifier(
                max_depth=config.tree_depth, min_samples_leaf=config.tree_leaf_fraction
            ),
        ]
        self.dense = tuple(model.fit(self.scaler.transform(inputs), labels) for model in dense)
        self.trees = [model.set_params(random_state=seed).fit(inputs, labels) for model in trees]

    def predict(self, inputs: Array) -> Array:
        """Return each classifier's probability of malignancy, as (cases, 5)."""
        outputs = [model.predict_proba(self.scaler.transform(inputs)) for model in self.dense]
        outputs += [model.predict_proba(inputs) for model in self.trees]
        return np.stack(outputs, axis=1)[:, :, 1]

    def add_stages(self, builder: BundleBuilder, source: str) -> str:
        """Add the stages that compute `predict` on the value `source`; return their output."""
        builder.add_member(
            SklearnMember(self.dense, self.scaler), source, "weighted", *_DENSE_NAMES
        )
        for name, model in zip(_TREE_NAMES, self.trees, strict=True):
            builder.add_member(TreeMember(model, "scikit-learn"), source, name)
        malignant_columns = tuple(range(1, 2 * len(CLASSIFIER_NAMES), 2))
        return builder.add_stages(
            Join(inputs=CLASSIFIER_NAMES, outputs=("classifiers",)),
            Select(inputs=("classifiers",), outputs=("opinions",), columns=malignant_columns),
        )


class BoostingLevel:
    """XGBoost on the classifiers' outputs. If `monotone`, it is non-decreasing in each input."""

    def __init__(
        self, inputs: Array, labels: Array, monotone: bool, seed: int, **parameters: Any
    ) -> None:
        self.model = XGBClassifier(
            monotone_constraints=(int(monotone),) * inputs.shape[1],
            random_state=seed,
            n_jobs=1,  # five columns are too few to parallelize
            **parameters,
        ).fit(inputs, labels)

    def predict(self, inputs: Array) -> Array:
        return np.asarray(self.model.predict_proba(inputs))


class CalibrationLevel:
    """Platt scaling of XGBoost's output."""

    def __init__(self, inputs: Array, labels: Array) -> None:
        self.stage = fit_logistic(inputs[:, None], labels, ("xgboost",), "stack")

    def predict(self, inputs: Array) -> Array:
        return apply_fusion(self.stage, inputs[:, None])
