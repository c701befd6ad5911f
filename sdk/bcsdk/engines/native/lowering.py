"""Turns each node into a view of earlier results, or into layers."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from bcsdk.engines.native import graph as nodes
from bcsdk.engines.native import weights
from bcsdk.engines.native.graph import Graph, Node, Value
from bcsdk.engines.native.layout import Layout, create_image_view, to_image_operand
from bcsdk.engines.native.plan import RANK, Kind, Layer, Operation, Program
from bcsdk.engines.native.views import (
    Buffer,
    View,
    collapse_repeats,
    compute_strides,
    create_constant_view,
    create_view,
    merge_axes,
    replace_item,
)
from bcsdk.types import Array

# A shallower product gains less from INT16 than quantizing its rows costs.
_MIN_INT16_DEPTH = 16
_VECTOR_LANES = 8
_MAX_EXPANDED_CONSTANT = 4096


def lower_graph(graph: Graph, int16: bool) -> Program:
    """Return the layers that compute `graph`. With `int16`, convolutions multiply in INT16."""
    return _Lowering(graph, int16).program


class _Lowering:
    def __init__(self, graph: Graph, int16: bool) -> None:
        self._int16 = int16
        self._layout = Layout(graph)
        source, *others = graph.nodes
        self.program = Program(create_view(self._layout.get_shape(source)), source.dtype)
        self._views = {source: self.program.input}
        self._side_views = {
            node.source: create_image_view(self._layout.get_shape(node))
            for node in others
            if isinstance(node, nodes.SideOutput)
        }
        for node in others:
            self._views[node] = self._find_view(node) or self._compute_node(node)
        self.program.outputs = [self._make_row_major(self._views[node]) for node in graph.outputs]

    def _find_view(self, node: Node) -> View | None:
        """Return `node` as a view of its source, unless it computes new values."""
        shape = self._layout.get_shape(node)
        match node:
            case nodes.SideOutput():
                return self._side_views[node.source]
            case nodes.Transpose():
                return self._views[node.source].transpose(node.permutation)
            case nodes.Slice():
                return self._views[node.source].slice(node.axis, node.indices)
            case nodes.Broadcast():
                return self._views[node.source].broadcast(shape)
            case nodes.Reshape():
                view = self._views[node.source]
                return view.reshape(shape) or self._make_row_major(view).reshape(shape)
        return None

    def _compute_node(self, node: Node) -> View:
        output = self._layout.get_destination(node)
        match node:
            case nodes.Convolution():
                self._add_convolution(node, self._get_image(self._views[node.source]), output)
            case nodes.Pool():
                source = self._get_image(self._views[node.source])
                self._add_window_layer(Kind.POOL, node, source, output, operation=node.operation)
            case nodes.Map():
                operands = {name: self._resolve(value) for name, value in node.operands.items()}
                self._add_map(
                    output, operands, operation=node.operation, activation=node.activation
                )
            case nodes.Concat():
                self._add_concat(node, output)
            case nodes.Gather():
                self._add_gather(node, output)
            case nodes.Reduce():
                self._add_reduction(node, output)
            case nodes.TopK():
                self._add_top_k(node, output)
        return output

    def _resolve(self, value: Value) -> View | Array:
        return self._views[value] if isinstance(value, Node) else value

    def _make_row_major(self, view: View) -> View:
        if view.has_strides(compute_strides(view.shape)):
            return view
        self._add_map(copy := create_view(view.shape), {"input": view})
        return copy

    def _get_image(self, view: View) -> View:
        """Return `view` as an image operand, and copy it first if its layout requires that."""
        if image := to_image_operand(view):
            return image
        self._add_map(copy := create_image_view(view.shape), {"input": view})
        return self._get_image(copy)

    def _create_vector(self, values: Array | Buffer) -> View:
        buffer = values if isinstance(values, Buffer) else create_constant_view(values).buffer
        return View(buffer, (self._layout.case_count, 1, 1, 1, buffer.word_count), (0, 0, 0, 0, 1))

    def _add_window_layer(
        self, kind: Kind, node: nodes.WindowNode, source: View, output: View, **fields: Any
    ) -> Layer:
        operands = {"input": source, "output": self._get_image(output)}
        for name in node.operands.keys() - {"input"}:
            value = self._resolve(node.operands[name])
            operands[name] = (
                self._get_image(value) if isinstance(value, View) else self._create_vector(value)
            )
        operands = dict(sorted(operands.items()))
        layer = Layer(
            kind, operands, input_minimum=node.input_minimum, windows=node.windows, **fields
        )
        self.program.layers.append(layer)
        return layer

    def _add_convolution(self, node: nodes.Convolution, source: View, output: View) -> None:
        if node.producer:
            streamed = create_image_view(self._layout.get_shape(node.producer))
            streamed.buffer.is_streamed = True
            self._add_convolution(node.producer, source, streamed)
            source = self._get_image(streamed)
        # Dense layers on rows stay in FP32: they are small, and a classifier amplifies their error.
        is_int16 = self._int16 and len(node.shape) == 4
        tile_size = 0
        if node.is_depthwise:
            kind = Kind.DEPTHWISE
            packed: Array | Buffer = weights.pack_depthwise_weights(node.weights)
        else:
            is_int16 &= node.weights[0].size >= _MIN_INT16_DEPTH
            if not output.buffer.is_streamed:
                tile_size = weights.choose_tile_size(node, is_int16)
            kind = Kind.WINOGRAD if tile_size else Kind.CONVOLUTION
            packed = weights.create_product_weights(node, tile_size, is_int16)
        layer = self._add_window_layer(kind, node, source, output, activation=node.activation)
        layer.is_int16, layer.tile_size, layer.group_count = is_int16, tile_size, node.group_count
        layer.operands["bias"] = self._create_vector(node.bias)
        layer.operands["weights"] = self._create_vector(packed)
        if node in self._side_views:
            layer.operands["second"] = self._get_image(self._side_views[node])

    def _add_map(self, output: View, operands: dict[str, View | Array], **fields: Any) -> None:
        axes = _sort_axes(output)
        views = {"output": output} | {
            name: (
                value if isinstance(value, View) else _create_map_constant(value, output, axes)
            ).broadcast(output.shape)
            for name, value in operands.items()
        }
        merged = merge_axes(list(views.values()), axes, RANK)
        self.program.layers.append(Layer(Kind.MAP, dict(zip(views, merged, strict=True)), **fields))

    def _add_concat(self, node: nodes.Concat, output: View) -> None:
        start = 0
        for value in map(self._resolve, node.operands.values()):
            part = output.slice(node.axis, range(start, start := start + value.shape[node.axis]))
            if not (isinstance(value, View) and value == part):
                self._add_map(part, {"input": value})

    def _add_gather(self, node: nodes.Gather, output: View) -> None:
        table, indices = (
            value if isinstance(value, View) else create_constant_view(value)
            for value in map(self._resolve, node.operands.values())
        )
        before, after = node.axis, len(table.shape) - node.axis - 1
        table_size, table_stride = table.shape[before], table.strides[before]
        # Both get the output's axes: the table's, with those of the indices in place of `axis`.
        index_rank = len(indices.shape)
        table = replace(
            table,
            shape=(*table.shape[:before], *[1] * index_rank, *table.shape[before + 1 :]),
            strides=(*table.strides[:before], *[0] * index_rank, *table.strides[before + 1 :]),
        )
        indices = replace(
            indices,
            shape=(*[1] * before, *indices.shape, *[1] * after),
            strides=(*[0] * before, *indices.strides, *[0] * after),
        )
        self._add_map(
            output,
            {"input": table, "second": indices},
            operation=Operation.GATHER,
            table_size=table_size,
            table_stride=table_stride,
        )

    def _add_reduction(self, node: nodes.Reduce, output: View) -> None:
        source = self._views[node.source]
        axes = [axis for axis in _sort_axes(source) if axis != node.axis]
        merged = merge_axes([output, source], axes, RANK - 1)
        # The kernel reduces the last axis but one.
        output, source = (
            replace(
                view,
                shape=(*view.shape[:-1], original.shape[node.axis], view.shape[-1]),
                strides=(*view.strides[:-1], original.strides[node.axis], view.strides[-1]),
            )
            for view, original in zip(merged, (output, source), strict=True)
        )
        operands = {"input": source, "output": output}
        self.program.layers.append(Layer(Kind.REDUCE, operands, node.operation))

    def _add_top_k(self, node: nodes.TopK, output: View) -> None:
        indices = self._side_views.get(node) or create_view(output.shape)
        views = {"input": self._views[node.source], "output": output, "second": indices}
        operands = {name: merge_axes([view], [1], RANK)[0] for name, view in views.items()}
        self.program.layers.append(Layer(Kind.TOP_K, operands, node.operation))


def _sort_axes(view: View) -> list[int]:
    """List the axes of a case that are longer than 1, from the outermost in memory."""
    axes = [axis for axis in range(1, len(view.shape)) if view.shape[axis] > 1]
    return sorted(axes, key=lambda axis: -view.strides[axis])


def _create_map_constant(array: Array, output: View, axes: list[int]) -> View:
    """Return a view of `array` whose axes lie in memory as those of `output` do.

    A constant for each of a few channels is repeated along a row, so that the two axes merge.
    """
    array = collapse_repeats(array)
    shape = array.shape
    if len(axes) > 1 and 1 < shape[axes[-1]] < _VECTOR_LANES:
        expanded = replace_item(shape, axes[-2], output.shape[axes[-2]])
        shape = expanded if math.prod(expanded) <= _MAX_EXPANDED_CONSTANT else shape
    order = [*(axis for axis in range(len(shape)) if axis not in axes), *axes]
    view = create_constant_view(np.broadcast_to(array, shape).transpose(order))
    return view.transpose(np.argsort(order).tolist())
