"""Estimate the range of each column's training values from the splits of a forest."""

from collections import defaultdict
from collections.abc import Collection, Iterable

import numpy as np
import onnx
from onnx import helper, numpy_helper

from bcsdk_export.forests.packed import unpack_forest

# By column index, the range outside which a value is flagged for review.
type ColumnRanges = dict[int, tuple[float, float]]

# Splits cluster at the class boundary, so the data extends far beyond them: in WDBC, to 20 times
# the threshold. The minimum margin covers a standardized column with one split near zero.
_MARGIN_FACTOR = 20
_MIN_MARGIN = 10
# A column is a positive quantity if this many thresholds lie within this ratio of each other, and
# above the values of a standardized column.
_MIN_CLUSTER_SIZE = 3
_MAX_CLUSTER_RATIO = 4
_MIN_POSITIVE_THRESHOLD = 5
_MIN_NONZERO_THRESHOLD = 100  # from which zero is also an outlier
_MAX_THRESHOLD = 1e28  # a larger one only separates missing values
_SMALLEST_POSITIVE = 1e-30


def compute_forest_ranges(packed: bytes, may_have_sentinel: bool) -> ColumnRanges:
    """Return the range of each column that a packed forest compares with a threshold.

    With `may_have_sentinel`, a number such as 0 or -999 may have stood for a missing value, so the
    range of a column whose thresholds are positive excludes such numbers.
    """
    splits = (
        (int(tree.feature[node]), float(tree.threshold[node]))
        for tree in unpack_forest(packed).trees
        for node in np.flatnonzero(tree.children[:, 0] >= 0).tolist()
        if node not in tree.category_sets
    )
    return _compute_ranges(splits, may_have_sentinel)


def compute_onnx_ranges(graph: onnx.GraphProto) -> ColumnRanges | None:
    """Return the ranges of a graph whose input only forests read, and None for any other graph."""
    names = {graph.input[0].name}
    splits = []
    for node in graph.node:
        if names.isdisjoint(node.input):
            continue
        if node.op_type in ("Cast", "Identity"):
            names.update(node.output)
            continue
        if node.op_type not in ("TreeEnsembleClassifier", "TreeEnsembleRegressor"):
            return None
        attributes = {item.name: helper.get_attribute_value(item) for item in node.attribute}
        thresholds = attributes.get("nodes_values")
        if thresholds is None:
            thresholds = numpy_helper.to_array(attributes["nodes_values_as_tensor"]).tolist()
        splits += [
            (column_index, threshold)
            for column_index, threshold, mode in zip(
                attributes["nodes_featureids"], thresholds, attributes["nodes_modes"], strict=True
            )
            if mode != b"LEAF"
        ]
    return _compute_ranges(splits, may_have_sentinel=False)


def _compute_ranges(splits: Iterable[tuple[int, float]], may_have_sentinel: bool) -> ColumnRanges:
    thresholds_by_column = defaultdict(set)
    for column_index, threshold in splits:
        if abs(threshold) < _MAX_THRESHOLD:
            thresholds_by_column[column_index].add(threshold)
    return {
        column_index: _estimate_range(thresholds, may_have_sentinel)
        for column_index, thresholds in thresholds_by_column.items()
    }


def _estimate_range(thresholds: Collection[float], may_have_sentinel: bool) -> tuple[float, float]:
    lowest = min(thresholds)
    highest = max(thresholds)
    margin = max(_MARGIN_FACTOR * max(-lowest, highest), _MIN_MARGIN)
    is_clustered = len(thresholds) >= _MIN_CLUSTER_SIZE and highest <= _MAX_CLUSTER_RATIO * lowest
    if is_clustered and lowest >= _MIN_NONZERO_THRESHOLD:
        low = lowest / _MARGIN_FACTOR
    elif may_have_sentinel and lowest > 0:
        low = _SMALLEST_POSITIVE
    elif is_clustered and lowest >= _MIN_POSITIVE_THRESHOLD:
        low = 0
    elif len(thresholds) >= _MIN_CLUSTER_SIZE and lowest > 0:
        low = -max(_MAX_CLUSTER_RATIO * highest, _MIN_MARGIN)
    else:
        low = lowest - margin
    return low, highest + margin
