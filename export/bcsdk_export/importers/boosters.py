"""Read LightGBM and XGBoost model files."""

import dataclasses
import json
import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from bcsdk.errors import UsageError, log_warning
from bcsdk.stages import Stage, StageFunction, TreeEnsemble
from bcsdk.types import Array
from bcsdk_export.converters.members import Member, Names
from bcsdk_export.data.wdbc import compute_training_range
from bcsdk_export.forests import compile_forest
from bcsdk_export.forests.packed import LinkFunction, pack_forest, unpack_forest
from bcsdk_export.importers.categories import (
    Categories,
    assign_lightgbm_categories,
    decode_xgboost_categories,
)
from bcsdk_export.importers.ranges import ColumnRanges
from bcsdk_kernels import Forest

BOOSTER_SIGNATURES = b"tree\n", b"tree\r\n", b"{"  # LightGBM text; XGBoost JSON and UBJSON
_MAX_MAGNITUDE = 1e29  # so that a value with a margin is still a valid cell


@dataclass(frozen=True)
class ImportedBooster(Member):
    """A LightGBM or XGBoost classifier, compiled for the forest kernel."""

    packed: bytes
    predict: Callable[[Array], Array]  # the training library's function
    column_names: list[str]
    has_column_names: bool  # False if the library generated numbered names
    categories: Categories
    recorded_ranges: ColumnRanges  # from the extremes of the training data, which LightGBM stores
    class_names: Names = ()  # XGBoost's estimators stored them before release 1.6
    # Training had missing values, and the file does not record which number stood for them.
    may_have_sentinel: bool = False

    @property
    def class_count(self) -> int:
        """The number of probabilities per row."""
        return Forest(self.packed).outputs

    def create_stage(self, file_stem: str, inputs: Names, outputs: Names) -> TreeEnsemble:
        return TreeEnsemble(inputs=inputs, outputs=outputs, file=f"{file_stem}.forest")

    def serialize(self) -> bytes:
        return self.packed

    def build_reference(self, stage: Stage) -> StageFunction:
        return self.predict_proba

    def predict_proba(self, rows: Array) -> Array:
        """Return the training library's probabilities, of shape (row count, class count)."""
        scores = self.predict(rows)
        return np.column_stack([1 - scores, scores]) if scores.ndim == 1 else scores

    def generate_rows(self, row_count: int) -> Array:
        """Sample values at and around the thresholds, so that the rows cover many branches."""
        candidates: list[list[float]] = [[] for _ in self.column_names]
        for tree in unpack_forest(self.packed).trees:
            thresholds = tree.threshold.clip(-_MAX_MAGNITUDE, _MAX_MAGNITUDE).tolist()
            for node in np.flatnonzero(tree.children[:, 0] >= 0).tolist():
                value = thresholds[node]
                candidates[tree.feature[node]] += (
                    [0, *tree.category_sets[node]]
                    if node in tree.category_sets
                    else [value - abs(value) / 8 - 0.01, value, value + abs(value) / 8 + 0.01]
                )
        for column_index, values in self.categories.items():
            candidates[column_index] = list(range(len(values)))
        rng = np.random.default_rng(0)
        return np.column_stack(
            [rng.choice(values or [0.0], row_count) for values in candidates]
        ).astype(np.float64)


def read_booster(data: bytes, categorical_names: Sequence[str] | None) -> ImportedBooster:
    """Parse a file that starts with one of BOOSTER_SIGNATURES. It must be a classifier.

    `categorical_names` is the spec's `table.categorical`.
    """
    is_xgboost = data.startswith(b"{")
    booster = _read_xgboost(data) if is_xgboost else _read_lightgbm(data, categorical_names)
    forest = unpack_forest(booster.packed)
    if forest.link == LinkFunction.SIGMOID and len(forest.base_scores) == 1:
        # reg:logistic and cross_entropy are regressions of the second class's probability.
        packed = pack_forest(dataclasses.replace(forest, link=LinkFunction.BINARY_SIGMOID))
        booster = dataclasses.replace(booster, packed=packed)
    outputs = Forest(booster.packed).predict(np.zeros((1, len(booster.column_names))))
    if outputs.shape[1] < 2 or not np.isclose(outputs.sum(), 1):
        raise UsageError(
            "the model does not output class probabilities that sum to 1; train it with the "
            "objective binary or multiclass (LightGBM), binary:logistic or multi:softprob (XGBoost)"
        )
    return booster


def _read_lightgbm(data: bytes, categorical_names: Sequence[str] | None) -> ImportedBooster:
    import lightgbm

    # With tree_sizes, LightGBM parses the trees on threads, where any error aborts the process.
    text = re.sub(r"^tree_sizes=.*\n", "", data.decode(errors="replace"), flags=re.MULTILINE)
    if "\nend of trees" not in text:
        raise UsageError("the LightGBM file is truncated; copy it again")
    try:
        model = lightgbm.Booster(model_str=text)
    except (lightgbm.basic.LightGBMError, ValueError) as error:
        raise UsageError(f"LightGBM cannot read it: {error}") from None
    names = model.feature_name()
    feature_infos = re.findall(r"^feature_infos=(.*)", text, re.MULTILINE)[0].split()
    try:
        extremes = list(map(_parse_extremes, feature_infos))
    except ValueError as error:
        raise UsageError(f"the LightGBM file has invalid feature_infos: {error}") from None
    unordered_indices = {
        *(model.params.get("categorical_feature") or ()),
        *(index for index, info in enumerate(feature_infos) if info[0] not in "[n"),
    }
    return ImportedBooster(
        packed=compile_forest(model),
        predict=lambda rows: np.asarray(model.predict(rows)),
        column_names=names,
        has_column_names=names != [f"Column_{index}" for index in range(len(names))],
        categories=assign_lightgbm_categories(
            model.pandas_categorical or [], names, extremes, unordered_indices, categorical_names
        ),
        recorded_ranges={
            index: compute_training_range(np.clip(bounds, -_MAX_MAGNITUDE, _MAX_MAGNITUDE))
            for index, bounds in enumerate(extremes)
            if bounds
        },
    )


def _parse_extremes(feature_info: str) -> tuple[float, float] | None:
    """Parse "[min:max]", a list of codes in which -1 is a missing value, or "none"."""
    if feature_info == "none":
        return None
    values = [float(text) for text in feature_info.strip("[]").split(":")]
    if not feature_info.startswith("["):
        values = [code for code in values if code >= 0]
    return (min(values), max(values)) if values else None


def _read_xgboost(data: bytes) -> ImportedBooster:
    import xgboost

    try:
        with warnings.catch_warnings(action="ignore"):
            model = xgboost.Booster(model_file=bytearray(data))
    except xgboost.core.XGBoostError, UnicodeDecodeError:
        raise UsageError(
            "XGBoost cannot read it; write it with save_model, not dump_model"
        ) from None
    document = json.loads(bytes(model.save_raw("json")))
    objective = document["learner"]["objective"]
    if objective["name"] == "multi:softmax":  # the same scores, of which it returns the argmax
        objective["name"] = "multi:softprob"
        model = xgboost.Booster(model_file=bytearray(json.dumps(document).encode()))
    booster = document["learner"]["gradient_booster"]
    # The bundle's columns map category names to codes, so the compiled model omits the encoders.
    encoders = booster.get("gbtree", booster)["model"].pop("cats", {}).get("enc", [])
    categories = {
        index: values
        for index, encoder in enumerate(encoders)
        if (values := decode_xgboost_categories(encoder))
    }
    if "c" in (model.feature_types or ()) and not categories:
        log_warning(
            "the file does not contain the names of its categories: pass those columns as the "
            "codes used in training"
        )
    iterations = 0, int(model.attr("best_iteration") or -1) + 1
    packed = compile_forest(
        xgboost.Booster(model_file=bytearray(json.dumps(document).encode()))
        if categories
        else model
    )
    return ImportedBooster(
        packed=packed,
        predict=lambda rows: model.inplace_predict(
            rows, iteration_range=iterations, validate_features=False
        ),
        column_names=list(
            model.feature_names or [f"f{index}" for index in range(model.num_features())]
        ),
        has_column_names=bool(model.feature_names),
        categories=categories,
        recorded_ranges={},
        class_names=tuple(
            map(str, json.loads(model.attr("scikit_learn") or "{}").get("classes_", ()))
        ),
        may_have_sentinel=_has_learned_missing_branches(packed),
    )


def _has_learned_missing_branches(packed: bytes) -> bool:
    """Without missing values in training, XGBoost sends them the same way at every threshold."""
    directions = {
        bool(tree.missing_right[node])
        for tree in unpack_forest(packed).trees
        for node in np.flatnonzero(tree.children[:, 0] >= 0).tolist()
        if node not in tree.category_sets
    }
    return len(directions) > 1
