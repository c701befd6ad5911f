"""Encode and decode the packed forest format, with NumPy only."""

import enum
import io
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

MAGIC = b"BCFOREST"
VERSION = 1
MAX_CATEGORY_COUNT = 1 << 24

# A node's flags: its type (0 for a leaf), plus one bit.
_THRESHOLD_SPLIT = 1
_CATEGORY_SPLIT = 2
_MISSING_RIGHT_BIT = 4
_HEADER = struct.Struct("<8s4I4Bd")


class LinkFunction(enum.IntEnum):
    """Maps scores to outputs. The binary functions turn one score into two probabilities."""

    IDENTITY = 0
    EXP = 1
    SIGMOID = 2
    SOFTMAX = 3
    BINARY = 4
    BINARY_SIGMOID = 5


class CategoryRounding(enum.IntEnum):
    """How a feature value is rounded to a category code."""

    TOWARD_ZERO = 0
    DOWN = 1
    NONE = 2


@dataclass(frozen=True)
class Tree:
    """Arrays indexed by node, root first. A value above `threshold`, or in the set, goes right."""

    children: NDArray[np.int32]  # (node count, 2); negative at a leaf
    feature: NDArray[np.int32]
    threshold: NDArray[np.float64]
    missing_right: NDArray[np.bool_]
    cover: NDArray[np.float64]
    values: NDArray[np.float64]  # (node count, leaf width)
    category_sets: Mapping[int, NDArray[np.uint32]] = field(default_factory=dict)  # by node
    score_index: int = 0  # the first score that its leaves add to


@dataclass(frozen=True)
class ForestModel:
    """A tree ensemble whose outputs are link(base_scores + scale * sum of leaf values)."""

    feature_count: int
    trees: Sequence[Tree]
    base_scores: NDArray[np.float64]
    link: LinkFunction
    scale: float = 1.0
    rounding: CategoryRounding = CategoryRounding.TOWARD_ZERO
    row_bits: int = 64  # the float width to which input rows are rounded
    sum_bits: int = 64  # the float width in which leaf values are summed


def pack_forest(forest: ForestModel) -> bytes:
    """Return the bytes that `bcsdk_kernels.forest.Forest` loads."""
    sizes = forest.feature_count, len(forest.base_scores), forest.trees[0].values.shape[1]
    modes = forest.link, forest.rounding, forest.row_bits, forest.sum_bits
    return b"".join(
        [
            _HEADER.pack(MAGIC, VERSION, *sizes, *modes, forest.scale),
            forest.base_scores.astype("<f8").tobytes(),
            struct.pack("<I", len(forest.trees)),
            *map(b"".join, zip(*map(_encode_sections, forest.trees), strict=True)),
        ]
    )


def count_nodes(packed: bytes) -> int:
    """Return the total number of nodes in all trees."""
    return sum(len(tree.children) for tree in unpack_forest(packed).trees)


def unpack_forest(packed: bytes) -> ForestModel:
    """Invert `pack_forest`. `packed` is not validated, so the kernel must have accepted it."""
    stream = io.BytesIO(packed)

    def read_array(dtype: str, count: Any) -> NDArray[Any]:
        return np.frombuffer(stream.read(np.dtype(dtype).itemsize * int(count)), dtype)

    _, _, feature_count, score_count, leaf_width, link, rounding, *float_bits, scale = (
        _HEADER.unpack(stream.read(_HEADER.size))
    )
    base_scores = read_array("<f8", score_count)
    node_counts = read_array("<u4", read_array("<u4", 1)[0])
    score_indices = read_array("<u4", len(node_counts))
    flags = read_array("u1", node_counts.sum())
    cover = read_array("<f4", len(flags)).astype(np.float64)
    node_types = flags % _MISSING_RIGHT_BIT
    feature = np.zeros(len(flags), np.int32)
    feature[node_types > 0] = read_array("<u4", np.sum(node_types > 0))
    threshold = np.zeros(len(flags))
    threshold[node_types == _THRESHOLD_SPLIT] = read_array(
        "<f8", np.sum(node_types == _THRESHOLD_SPLIT)
    )
    category_sets = {}
    for node in np.flatnonzero(node_types == _CATEGORY_SPLIT).tolist():
        bit_set = read_array("u1", 4 * int(read_array("<u4", 1)[0]))
        categories = np.flatnonzero(np.unpackbits(bit_set, bitorder="little"))
        category_sets[node] = categories.astype(np.uint32)
    values = np.zeros((len(flags), leaf_width))
    leaf_values = read_array("<f8", np.sum(node_types == 0) * leaf_width)
    values[node_types == 0] = leaf_values.reshape(-1, leaf_width)

    trees = []
    start = 0
    for node_count, score_index in zip(node_counts.tolist(), score_indices.tolist(), strict=True):
        nodes = slice(start, start + node_count)
        children = np.full((node_count, 2), -1, np.int32)
        children[node_types[nodes] > 0] = np.arange(1, node_count).reshape(-1, 2)
        category_nodes = np.flatnonzero(node_types[nodes] == _CATEGORY_SPLIT).tolist()
        trees.append(
            Tree(
                children,
                feature[nodes],
                threshold[nodes],
                flags[nodes] >= _MISSING_RIGHT_BIT,
                cover[nodes],
                values[nodes],
                {node: category_sets[start + node] for node in category_nodes},
                score_index,
            )
        )
        start += node_count
    return ForestModel(
        feature_count,
        trees,
        base_scores,
        LinkFunction(link),
        scale,
        CategoryRounding(rounding),
        *float_bits,
    )


def _encode_sections(tree: Tree) -> tuple[bytes, ...]:
    """Return this tree's part of each section of the file."""
    order = _get_breadth_first_order(tree.children)
    node_types = np.where(tree.children[:, 0] < 0, 0, _THRESHOLD_SPLIT)
    node_types[list(tree.category_sets)] = _CATEGORY_SPLIT
    node_types = node_types[order]
    is_split = node_types > 0
    flags = node_types | np.where(tree.missing_right[order] & is_split, _MISSING_RIGHT_BIT, 0)
    category_nodes = order[node_types == _CATEGORY_SPLIT]
    return (
        struct.pack("<I", len(order)),
        struct.pack("<I", tree.score_index),
        flags.astype("u1").tobytes(),
        tree.cover[order].astype("<f4").tobytes(),
        tree.feature[order[is_split]].astype("<u4").tobytes(),
        tree.threshold[order[node_types == _THRESHOLD_SPLIT]].astype("<f8").tobytes(),
        b"".join(_encode_bit_set(tree.category_sets[node]) for node in category_nodes),
        tree.values[order[~is_split]].astype("<f8").tobytes(),
    )


def _get_breadth_first_order(children: NDArray[np.int32]) -> NDArray[np.int32]:
    levels = [np.zeros(1, np.int32)]
    while len(levels[-1]):
        next_level = children[levels[-1]].ravel()
        levels.append(next_level[next_level >= 0])
    return np.concatenate(levels)


def _encode_bit_set(categories: NDArray[np.uint32]) -> bytes:
    word_count = int(categories.max(initial=0)) // 32 + 1
    bits = np.zeros(32 * word_count, bool)
    bits[categories] = True
    return struct.pack("<I", word_count) + np.packbits(bits, bitorder="little").tobytes()
