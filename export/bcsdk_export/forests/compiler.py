"""Convert a Treelite model to a packed forest, normalizing every split to one convention."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from bcsdk.errors import UsageError
from bcsdk_export.forests.frontends import (
    TreeliteImport,
    TreeModel,
    create_unsupported_error,
    import_into_treelite,
)
from bcsdk_export.forests.packed import (
    MAX_CATEGORY_COUNT,
    ForestModel,
    LinkFunction,
    Tree,
    pack_forest,
)
from bcsdk_kernels.forest import Forest

# Values of Treelite's enums.
_LEAF_NODE = 0
_CATEGORICAL_NODE = 2
_LESS_THAN_OPERATOR = 2
_CLASSIFICATION_TASKS = 0, 2  # binary and multiclass

# By Treelite's postprocessor.
_REGRESSOR_LINKS = {
    "identity": LinkFunction.IDENTITY,
    "exponential": LinkFunction.EXP,
    "sigmoid": LinkFunction.SIGMOID,
}
_CLASSIFIER_LINKS = {
    "sigmoid": LinkFunction.BINARY_SIGMOID,
    "softmax": LinkFunction.SOFTMAX,
    "multiclass_ova": LinkFunction.SIGMOID,
    "identity_multiclass": LinkFunction.IDENTITY,
}


def compile_forest(model: TreeModel) -> bytes:
    """Compile a trained tree model for the forest kernel.

    Args:
        model: A fitted LightGBM or XGBoost estimator or `Booster`, or scikit-learn's RandomForest,
            ExtraTrees, GradientBoosting, HistGradientBoosting or DecisionTree.

    Returns:
        The packed forest, which `bcsdk_kernels.forest.Forest` loads.

    Raises:
        UsageError: `model` is not fitted, or the kernel cannot reproduce its predictions. The
            message names the unsupported setting.
    """
    forest = _convert_model(import_into_treelite(model), hasattr(model, "predict_proba"))
    try:
        Forest(packed := pack_forest(forest))
    except ValueError as error:
        raise UsageError(f"this model exceeds the forest kernel's limits ({error})") from error
    return packed


def _convert_model(source: TreeliteImport, has_predict_proba: bool) -> ForestModel:
    get_field = source.model.get_header_accessor().get_field
    if source.model.num_tree == 0:
        raise UsageError("expected a trained model; got one with no trees")
    is_classifier = has_predict_proba or get_field("task_type")[0] in _CLASSIFICATION_TASKS
    if is_classifier and get_field("num_target")[0] > 1:
        raise create_unsupported_error("more than one target in a classifier")
    postprocessor = get_field("postprocessor")
    link = (_CLASSIFIER_LINKS if is_classifier else _REGRESSOR_LINKS).get(postprocessor)
    base_scores = get_field("base_scores").astype(np.float64)
    leaf_width = int(np.prod(get_field("leaf_vector_shape")))
    # Without a link function, only a random forest's vector leaves are probabilities.
    is_unlinked_classifier = is_classifier and link == LinkFunction.IDENTITY
    if link is None or (is_unlinked_classifier and leaf_width != len(base_scores)):
        role = "classifier" if is_classifier else "regressor"
        raise create_unsupported_error(
            f"a {role}'s objective whose output transform is '{postprocessor}'"
        )
    score_indices = np.maximum(np.maximum(get_field("target_id"), get_field("class_id")), 0)
    is_averaged = get_field("average_tree_output")[0]
    scale = len(base_scores) / leaf_width / len(score_indices) if is_averaged else 1.0
    if link in (LinkFunction.SIGMOID, LinkFunction.BINARY_SIGMOID):
        alpha = float(get_field("sigmoid_alpha")[0])
        base_scores *= alpha
        scale *= alpha
    kept_scores = slice(None)
    if is_unlinked_classifier and leaf_width == 2:
        link = LinkFunction.BINARY
        kept_scores = slice(1, None)  # the first class's probability is the complement
    return ForestModel(
        feature_count=source.model.num_feature,
        trees=[
            _convert_tree(source, tree_index, score_index, leaf_width, kept_scores)
            for tree_index, score_index in enumerate(score_indices.tolist())
        ],
        base_scores=base_scores[kept_scores],
        link=link,
        scale=scale,
        rounding=source.rounding,
        row_bits=source.row_bits,
        sum_bits=source.sum_bits,
    )


def _convert_tree(
    source: TreeliteImport, tree_index: int, score_index: int, leaf_width: int, kept_scores: slice
) -> Tree:
    # A field is a view that does not keep Treelite's model alive: copy what outlives this call.
    get_field = source.model.get_tree_accessor(tree_index).get_field
    node_types = get_field("node_type")
    feature = get_field("split_index").copy()
    children = np.stack([get_field("cleft"), get_field("cright")], axis=1)
    missing_right = get_field("default_left") == 0
    category_sets = {}
    for node in np.flatnonzero(node_types == _CATEGORICAL_NODE).tolist():
        span = slice(get_field("category_list_begin")[node], get_field("category_list_end")[node])
        categories = get_field("category_list")[span].copy()
        if categories.max(initial=0) >= MAX_CATEGORY_COUNT:
            raise create_unsupported_error(f"a category of {MAX_CATEGORY_COUNT} or more")
        set_goes_right = bool(get_field("category_list_right_child")[node])
        known_categories = source.known_categories.get(int(feature[node]))
        if known_categories is not None and set_goes_right == missing_right[node]:
            # Store the complement, so that unseen categories take the branch of missing values.
            categories = np.setdiff1d(known_categories, categories)
            set_goes_right = not set_goes_right
        if not set_goes_right:
            children[node] = children[node, ::-1]
            missing_right[node] = not missing_right[node]
        category_sets[node] = categories
    values = np.zeros((len(node_types), leaf_width))
    is_leaf = node_types == _LEAF_NODE
    if len(get_field("leaf_vector")):
        starts = get_field("leaf_vector_begin")[is_leaf].astype(np.int64)
        values[is_leaf] = get_field("leaf_vector")[starts[:, None] + np.arange(leaf_width)]
    else:
        values[is_leaf, 0] = get_field("leaf_value")[is_leaf]
    covers = get_field("sum_hess"), get_field("data_count"), np.zeros(len(node_types))
    return Tree(
        children,
        feature,
        _normalize_thresholds(get_field("threshold"), get_field("cmp"), source.zero_tolerance),
        missing_right,
        next(cover for cover in covers if len(cover)).astype(np.float64),
        values[:, kept_scores],
        category_sets,
        score_index,
    )


def _normalize_thresholds(
    thresholds: NDArray[Any], operators: NDArray[Any], zero_tolerance: float
) -> NDArray[np.float64]:
    """Return the largest value that goes left at each split."""
    predecessors = np.nextafter(thresholds, thresholds.dtype.type(-np.inf))
    max_left = np.where(operators == _LESS_THAN_OPERATOR, predecessors, thresholds).astype(float)
    if zero_tolerance:  # every value within the tolerance takes the same branch as zero
        boundary = np.where(max_left < 0, np.nextafter(-zero_tolerance, -np.inf), zero_tolerance)
        max_left = np.where(np.abs(max_left) <= zero_tolerance, boundary, max_left)
    return max_left
