"""Import each training library's models into Treelite, with the semantics that Treelite omits.

Libraries are imported on use, so that only Treelite and the model's own must be installed.
"""

import copy
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import NDArray

from bcsdk.errors import UsageError
from bcsdk_export.forests.packed import MAX_CATEGORY_COUNT, CategoryRounding

if TYPE_CHECKING:
    from lightgbm import Booster as LightGbmBooster
    from sklearn.base import BaseEstimator
    from treelite import Model
    from xgboost import Booster as XgboostBooster

# Aliases are evaluated lazily, so `inspect.signature` works without these libraries.
type TreeModel = BaseEstimator | LightGbmBooster | XgboostBooster
type TreeliteModel = Model

_SUPPORTED_MODELS = (
    "a LightGBM or XGBoost model, or scikit-learn's RandomForest, ExtraTrees, GradientBoosting, "
    "HistGradientBoosting or DecisionTree"
)


@dataclass(frozen=True)
class TreeliteImport:
    """A `treelite.Model`, and how the training library evaluates it. See `ForestModel`."""

    model: Any
    row_bits: int
    sum_bits: int = 64
    rounding: CategoryRounding = CategoryRounding.NONE
    zero_tolerance: float = 0.0  # values of at most this magnitude are read as zero
    # By feature, if the library treats any other category as a missing value.
    known_categories: Mapping[int, NDArray[np.uint32]] = field(default_factory=dict)


def to_treelite(model: TreeModel) -> TreeliteModel:
    """Convert a trained tree model to Treelite.

    Args:
        model: As for `compile_forest`.

    Returns:
        A `treelite.Model`. If training stopped early, it ends at the best iteration.

    Raises:
        UsageError: `model` is not fitted, or its type or settings are not supported.
    """
    return cast(TreeliteModel, import_into_treelite(model).model)


def import_into_treelite(model: TreeModel) -> TreeliteImport:
    """Dispatch on the library of `model`, which is identified by its classes' module names."""
    import treelite

    libraries = {base.__module__.partition(".")[0] for base in type(model).__mro__}
    # In this order, because LightGBM's and XGBoost's estimators subclass scikit-learn's.
    importers = {
        "lightgbm": _import_lightgbm,
        "xgboost": _import_xgboost,
        "sklearn": _import_sklearn,
    }
    importer = next((importers[name] for name in importers if name in libraries), None)
    if importer is None:
        raise UsageError(f"expected {_SUPPORTED_MODELS}; got {type(model).__name__}")
    try:
        if "sklearn" in libraries:
            from sklearn.utils.validation import check_is_fitted

            check_is_fitted(model)
        return importer(model)
    except UsageError:
        raise
    except (treelite.TreeliteError, NotImplementedError, TypeError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise UsageError(f"cannot compile this {type(model).__name__}: {cause}") from error


def create_unsupported_error(feature: str) -> UsageError:
    """Return the error for a model `feature` that the kernel cannot reproduce."""
    return UsageError(f"the forest kernel does not support {feature}; train the model without it")


def _import_lightgbm(model: Any) -> TreeliteImport:
    import treelite

    booster = getattr(model, "booster_", model)
    text = booster.model_to_string()  # stops at best_iteration, as predict does
    if re.search(r"^is_linear=1", text, re.MULTILINE):
        raise create_unsupported_error("LightGBM's linear_tree")
    decision_types = " ".join(re.findall(r"^decision_type=(.*)", text, re.MULTILINE)).split()
    # Bit 0 marks a categorical split. Bits 2 and 3 hold the missing type, in which 1 means zero.
    if any(int(decision_type) & 0b1101 == 0b0100 for decision_type in decision_types):
        raise create_unsupported_error("LightGBM's zero_as_missing")
    return TreeliteImport(
        treelite.frontend.from_lightgbm(booster),
        row_bits=64,
        rounding=CategoryRounding.TOWARD_ZERO,
        zero_tolerance=float(np.float32(1e-35)),
    )


def _import_xgboost(model: Any) -> TreeliteImport:
    import treelite

    missing = getattr(model, "missing", None)
    if missing is not None and not np.isnan(missing):
        raise create_unsupported_error(f"XGBoost's missing={missing}")
    booster = model.get_booster() if hasattr(model, "get_booster") else model
    if '"name":"gblinear"' in booster.save_config():
        raise create_unsupported_error("XGBoost's gblinear")
    if (best_iteration := booster.attr("best_iteration")) is not None:
        booster = booster[: int(best_iteration) + 1]
    return TreeliteImport(
        treelite.frontend.from_xgboost(booster),
        row_bits=32,
        sum_bits=32,
        rounding=CategoryRounding.DOWN,
    )


def _import_sklearn(model: Any) -> TreeliteImport:
    import treelite.sklearn
    from sklearn import base, ensemble, tree

    if isinstance(model, tree.DecisionTreeClassifier | tree.DecisionTreeRegressor):
        model = _wrap_single_tree(model)
    is_histogram = isinstance(
        model, ensemble.HistGradientBoostingClassifier | ensemble.HistGradientBoostingRegressor
    )
    if isinstance(model, ensemble.IsolationForest) or not (
        is_histogram or hasattr(model, "estimators_")
    ):
        raise UsageError(f"expected {_SUPPORTED_MODELS}; got {type(model).__name__}")
    if not isinstance(loss := getattr(model, "loss", ""), str):
        raise create_unsupported_error("a custom loss")
    known_categories = _get_known_categories(model) if is_histogram else {}
    if hasattr(model, "estimators_"):
        # Treelite reads n_estimators trees, which is out of bounds after early stopping.
        model = copy.copy(model)
        model.n_estimators = len(model.estimators_)
    with np.errstate(invalid="ignore"):  # it casts the category NaN, which no split lists, to int
        imported = treelite.sklearn.import_model(model)
    # Treelite assumes the default loss.
    header = imported.get_header_accessor()
    if loss in ("poisson", "gamma"):
        header.set_field("postprocessor", "exponential")
    if loss == "exponential" and base.is_classifier(model):
        header.set_field("sigmoid_alpha", np.array([2], np.float32))
    return TreeliteImport(
        imported, row_bits=64 if is_histogram else 32, known_categories=known_categories
    )


def _wrap_single_tree(tree: Any) -> Any:
    """Return a random forest that contains only `tree`."""
    from sklearn import base, ensemble

    forest = (
        ensemble.RandomForestClassifier(1)
        if base.is_classifier(tree)
        else ensemble.RandomForestRegressor(1)
    )
    forest.estimators_ = [tree]
    forest.n_features_in_ = tree.n_features_in_
    forest.n_outputs_ = tree.n_outputs_
    if base.is_classifier(tree):
        forest.n_classes_ = tree.n_classes_
    return forest


def _get_known_categories(model: Any) -> dict[int, NDArray[np.uint32]]:
    if model.is_categorical_ is None:
        return {}
    categories = model._preprocessor.named_transformers_["encoder"].categories_
    known_categories = {}
    for feature, values in zip(np.flatnonzero(model.is_categorical_), categories, strict=True):
        codes = values[values == values]  # drops NaN, for any dtype
        if codes.dtype.kind not in "biuf" or np.any(
            (codes < 0) | (codes >= MAX_CATEGORY_COUNT) | (codes % 1 != 0)
        ):
            raise create_unsupported_error(
                f"a category that is not an integer in [0, {MAX_CATEGORY_COUNT})"
            )
        known_categories[int(feature)] = codes.astype(np.uint32)
    return known_categories
