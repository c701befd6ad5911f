"""Export a packed forest as a Treelite checkpoint or an ONNX graph. Both take float64 rows."""

import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bcsdk_export.forests.packed import (
    CategoryRounding,
    ForestModel,
    LinkFunction,
    Tree,
    unpack_forest,
)
from bcsdk_kernels.forest import Forest

# Treelite's postprocessor for one score, and for several.
_POSTPROCESSORS = {
    LinkFunction.IDENTITY: ("identity", "identity_multiclass"),
    LinkFunction.EXP: ("exponential", "exponential"),
    LinkFunction.SIGMOID: ("sigmoid", "multiclass_ova"),
    LinkFunction.SOFTMAX: ("softmax", "softmax"),
    LinkFunction.BINARY: ("identity", ""),
    LinkFunction.BINARY_SIGMOID: ("sigmoid", ""),
}
_ONNX_LINK_OPERATORS = {
    LinkFunction.EXP: "Exp",
    LinkFunction.SIGMOID: "Sigmoid",
    LinkFunction.BINARY_SIGMOID: "Sigmoid",
    LinkFunction.SOFTMAX: "Softmax",
}
_BINARY_LINKS = LinkFunction.BINARY, LinkFunction.BINARY_SIGMOID
_TREELITE_VERSION = struct.Struct("<3i")  # major, minor and patch, at the start of a checkpoint
# Split modes of ONNX's TreeEnsemble operator.
_BRANCH_LEQ = 0
_BRANCH_MEMBER = 6
_INVALID_CATEGORY = -1.0


def export_treelite(packed: bytes) -> bytes:
    """Return a version 4 checkpoint. For two classes it outputs only the second's probability."""
    from treelite import model_builder

    Forest(packed)  # raises ValueError if any count or index is invalid
    forest = unpack_forest(packed)
    score_count = len(forest.base_scores)
    leaf_width = forest.trees[0].values.shape[1]
    single_score_task = "kBinaryClf" if forest.link in _BINARY_LINKS else "kRegressor"
    task = "kMultiClf" if score_count > 1 else single_score_task
    class_ids = [tree.score_index if leaf_width == 1 else -1 for tree in forest.trees]
    builder: Any = model_builder.ModelBuilder(
        threshold_type="float64",
        leaf_output_type="float64",
        metadata=model_builder.Metadata(
            forest.feature_count, task, False, 1, [score_count], (1, leaf_width)
        ),
        tree_annotation=model_builder.TreeAnnotation(
            len(class_ids), [0] * len(class_ids), class_ids
        ),
        postprocessor=model_builder.PostProcessorFunc(
            _POSTPROCESSORS[forest.link][1 if score_count > 1 else 0]
        ),
        base_scores=forest.base_scores.tolist(),
    )
    for tree in forest.trees:
        thresholds = _get_float64_thresholds(tree, forest)
        values = (tree.values * forest.scale).tolist()
        builder.start_tree()
        for node, (left, right) in enumerate(tree.children.tolist()):
            feature = int(tree.feature[node])
            branches = {
                "left_child_key": left,
                "right_child_key": right,
                "default_left": not tree.missing_right[node],
            }
            builder.start_node(node)
            if left < 0:
                builder.leaf(values[node] if leaf_width > 1 else values[node][0])
            elif node in tree.category_sets:
                builder.categorical_test(
                    feature,
                    category_list=tree.category_sets[node].tolist(),
                    category_list_right_child=True,
                    **branches,
                )
            else:
                builder.numerical_test(feature, thresholds[node], opname="<=", **branches)
            builder.sum_hess(float(tree.cover[node]))
            builder.end_node()
        builder.end_tree()
    return serialize_treelite_v4(builder.commit())


def serialize_treelite_v4(model: Any) -> bytes:
    """Serialize a `treelite.Model` so that Treelite 4, Treelite 5 and TL2cgen 1.0 all read it.

    Treelite 4, which TL2cgen embeds, rejects a checkpoint of any newer major version. Version 5
    adds only optional fields, which version 4 skips, so it is enough to change the version number.
    Those fields include category encoders: `model` must take category codes.
    """
    checkpoint: bytes = model.serialize_bytes()
    if _TREELITE_VERSION.unpack_from(checkpoint)[0] != 5:
        return checkpoint
    # TL2cgen prints a warning for a minor version above its own, 4.1.
    return _TREELITE_VERSION.pack(4, 1, 0) + checkpoint[_TREELITE_VERSION.size :]


def export_onnx(packed: bytes) -> bytes:
    """Return a graph built on the TreeEnsemble operator, with the same outputs as the kernel."""
    from onnx import TensorProto, helper, numpy_helper

    output_count = Forest(packed).outputs  # also validates `packed`
    forest = unpack_forest(packed)
    nodes: list[Any] = []
    constants: list[Any] = []

    def add_node(operator: str, *inputs: str | NDArray[Any], **attributes: Any) -> str:
        names = []
        for value in inputs:
            if isinstance(value, np.ndarray):
                constants.append(numpy_helper.from_array(value, f"constant{len(constants)}"))
            names.append(value if isinstance(value, str) else constants[-1].name)
        attributes = {
            key: numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
            for key, value in attributes.items()
        }
        nodes.append(helper.make_node(operator, names, [f"value{len(nodes)}"], **attributes))
        return f"value{len(nodes) - 1}"

    rows = "rows"
    is_categorical = np.zeros(forest.feature_count, bool)
    for tree in forest.trees:
        is_categorical[tree.feature[list(tree.category_sets)]] = True
    if is_categorical.any():
        values = rows
        if forest.row_bits == 32:
            values = add_node(
                "Cast", add_node("Cast", rows, to=TensorProto.FLOAT), to=TensorProto.DOUBLE
            )
        codes = add_node("Floor", values)
        invalid = np.full(1, _INVALID_CATEGORY)
        if forest.rounding == CategoryRounding.TOWARD_ZERO:
            is_negative = add_node("Less", values, np.zeros(1))
            codes = add_node("Where", is_negative, add_node("Ceil", values), codes)
        elif forest.rounding == CategoryRounding.NONE:
            codes = add_node("Where", add_node("Less", codes, values), invalid, codes)
        codes = add_node("Where", add_node("Less", codes, invalid), invalid, codes)
        rows = add_node("Where", is_categorical, codes, rows)
    sums = add_node("TreeEnsemble", rows, domain="ai.onnx.ml", **_build_onnx_attributes(forest))
    scores = add_node("Add", sums, forest.base_scores)
    if forest.link in _ONNX_LINK_OPERATORS:
        scores = add_node(_ONNX_LINK_OPERATORS[forest.link], scores)
    if forest.link in _BINARY_LINKS:
        add_node("Concat", add_node("Sub", np.ones(1), scores), scores, axis=1)
    nodes[-1].output[0] = "outputs"
    input_info, output_info = (
        helper.make_tensor_value_info(name, TensorProto.DOUBLE, ["batch", width])
        for name, width in (("rows", forest.feature_count), ("outputs", output_count))
    )
    graph = helper.make_graph(nodes, "forest", [input_info], [output_info], constants)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("ai.onnx.ml", 5)]
    return bytes(helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString())


def _build_onnx_attributes(forest: ForestModel) -> dict[str, Any]:
    """Return TreeEnsemble's attributes. Its leaves are scalars, so trees repeat per score."""
    splits: list[tuple[Any, ...]] = []
    leaf_weights: list[float] = []
    leaf_targets: list[int] = []
    roots = []
    set_members = []
    for tree in forest.trees:
        is_leaf = tree.children[:, 0] < 0
        thresholds = _get_float64_thresholds(tree, forest)
        for score_index, values in enumerate(tree.values.T, tree.score_index):
            roots.append(len(splits))
            # Leaves and splits are numbered separately.
            node_ids = np.where(
                is_leaf,
                len(leaf_weights) + is_leaf.cumsum() - 1,
                len(splits) + (~is_leaf).cumsum() - 1,
            )
            # A tree must have a split, so a single leaf gets one whose branches both lead to it.
            for node in np.flatnonzero(~is_leaf).tolist() or [0]:
                is_set = node in tree.category_sets
                # The true branch is the left child of a threshold, and the right child of a set.
                children = tree.children[node, :: -1 if is_set else 1].clip(0)
                if is_set:
                    # A set must not be empty, and NaN terminates it.
                    categories = tree.category_sets[node].tolist() or [_INVALID_CATEGORY - 1]
                    set_members += [*categories, np.nan]
                splits.append(
                    (
                        thresholds[node],
                        _BRANCH_MEMBER if is_set else _BRANCH_LEQ,
                        tree.feature[node],
                        tree.missing_right[node] == is_set,
                        *node_ids[children],
                        *is_leaf[children],
                    )
                )
            leaf_weights += (values[is_leaf] * forest.scale).tolist()
            leaf_targets += [score_index] * int(is_leaf.sum())
    split_values, modes, *integer_columns = zip(*splits, strict=True)
    integer_names = (
        "nodes_featureids",
        "nodes_missing_value_tracks_true",
        "nodes_truenodeids",
        "nodes_falsenodeids",
        "nodes_trueleafs",
        "nodes_falseleafs",
    )
    return {
        **{
            name: list(map(int, column))
            for name, column in zip(integer_names, integer_columns, strict=True)
        },
        **({"membership_values": np.array(set_members, np.float64)} if set_members else {}),
        "nodes_splits": np.array(split_values, np.float64),
        "nodes_modes": np.array(modes, np.uint8),
        "tree_roots": roots,
        "leaf_targetids": leaf_targets,
        "leaf_weights": np.array(leaf_weights, np.float64),
        "n_targets": len(forest.base_scores),
    }


def _get_float64_thresholds(tree: Tree, forest: ForestModel) -> list[float]:
    """Return the largest float64 that goes left, allowing for rows rounded to float32 first."""
    thresholds: NDArray[Any] = tree.threshold
    if forest.row_bits == 32:
        with np.errstate(over="ignore", invalid="ignore"):
            floor = thresholds.astype(np.float32)
            floor = np.where(floor > thresholds, np.nextafter(floor, -np.float32("inf")), floor)
            midpoint = (floor.astype(np.float64) + np.nextafter(floor, np.float32("inf"))) / 2
            boundary = np.where(
                midpoint.astype(np.float32) == floor, midpoint, np.nextafter(midpoint, -np.inf)
            )
        thresholds = np.where(np.isfinite(midpoint), boundary, thresholds)
    return list(thresholds.tolist())
