"""Decides where each node's values lie: in which axis order, and within which concatenation."""

import itertools
import math
from dataclasses import replace

from bcsdk.engines.native.graph import Concat, Graph, Map, Node, Reduce, WindowNode
from bcsdk.engines.native.views import View, create_view

# Narrower tensors fill vectors better along their rows than along their channels.
_MIN_INTERLEAVED_CHANNELS = 8
# Pixels that are a multiple of this many words apart compete for a few cache sets.
_CONFLICTING_STRIDE = 256
_CACHE_LINE_WORDS = 16
# Cases run together while their largest tensor fits in the L2 cache.
_MAX_BATCH_WORDS = 64 << 10
_MAX_CASE_COUNT = 128


class Layout:
    """Creates the view that each node writes.

    The operands of a concatenation write straight into it where possible, so it copies nothing.
    """

    def __init__(self, graph: Graph) -> None:
        max_case_size = max(node.case_size for node in graph.nodes)
        self.case_count = min(max(_MAX_BATCH_WORDS // max_case_size, 1), _MAX_CASE_COUNT)
        windows = [node for node in graph.nodes if isinstance(node, WindowNode)]
        self._images = {*windows, *(node.source for node in windows)}
        self._views: dict[Node, View] = {}
        self._placements: dict[Node, tuple[Node, int]] = {}  # the concatenation, and a channel
        for node in reversed(graph.nodes):
            if isinstance(node, Concat) and node.axis == 1 and self._is_interleaved(node):
                self._place_operands(node)

    def get_shape(self, node: Node) -> tuple[int, ...]:
        """Return the shape of `node` for the largest batch that runs at once."""
        return (self.case_count, *node.shape[1:])

    def get_destination(self, node: Node) -> View:
        """Return the view that `node` writes, and create its buffer if it is new."""
        if node not in self._views:
            if node in self._placements:
                parent, start = self._placements[node]
                view = self.get_destination(parent).slice(1, range(start, start + node.shape[1]))
            else:
                create = create_image_view if self._is_interleaved(node) else create_view
                view = create(self.get_shape(node))
            self._views[node] = view
        return self._views[node]

    def _is_interleaved(self, node: Node) -> bool:
        if len(node.shape) == 4:
            return node in self._images or node.shape[1] >= _MIN_INTERLEAVED_CHANNELS
        return len(node.shape) == 2

    def _place_operands(self, concat: Concat) -> None:
        operands = list(concat.operands.values())
        starts = list(itertools.accumulate((value.shape[1] for value in operands), initial=0))
        nodes = concat.list_dependencies()
        if len(nodes) == len(operands) and nodes[0] in self._placements:
            # In a DenseNet each concatenation is the beginning of the next.
            parent, first = self._placements[nodes[0]]
            expected = [(parent, first + start) for start in starts[:-1]]
            if [self._placements.get(node) for node in nodes] == expected:
                self._placements.setdefault(concat, (parent, first))
                return
        for value, start in zip(operands, starts, strict=False):
            if isinstance(value, WindowNode | Map | Reduce | Concat):
                self._placements.setdefault(value, (concat, start))


def create_image_view(shape: tuple[int, ...]) -> View:
    """Return a view of a new buffer in which the channels of a pixel are adjacent."""
    case_count, channel_count, *sides = shape
    is_conflicting = channel_count % _CONFLICTING_STRIDE == 0 and math.prod(sides) > 1
    pixel_stride = channel_count + _CACHE_LINE_WORDS * is_conflicting
    view = create_view((case_count, *sides, pixel_stride))
    last_axis = len(shape) - 1
    return view.transpose((0, last_axis, *range(1, last_axis))).slice(1, range(channel_count))


def to_image_operand(view: View) -> View | None:
    """Return a row or an image as (case, 1, row, column, channel), if pixels are equidistant."""
    case_count, channel_count, height, width = (*view.shape, 1, 1)[:4]
    case_stride, channel_stride, row_stride, column_stride = (*view.strides, 0, 0)[:4]
    shape = (case_count, 1, height, width, channel_count)
    image = replace(
        view, shape=shape, strides=(case_stride, 0, row_stride, column_stride, channel_stride)
    )
    stride = column_stride if width > 1 else row_stride if height > 1 else case_stride
    strides = (height * width * stride, 0, width * stride, stride, 1)
    is_valid = stride >= channel_count and image.has_strides(strides)
    return replace(image, strides=strides) if is_valid else None
