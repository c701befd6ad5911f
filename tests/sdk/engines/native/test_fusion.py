"""Each fusion rule merges its pattern, leaves similar patterns alone, and keeps the results."""

import numpy as np
import pytest

from bcsdk.engines.native import fusion
from bcsdk.engines.native.graph import rewrite_graph
from bcsdk.engines.native.translation import translate_model
from support.networks import GraphBuilder, assert_matches_reference

X = GraphBuilder.input


@pytest.fixture
def graph():
    return GraphBuilder((8, 6, 6))


def count_matches(rule, builder, *outputs):
    """Return the number of nodes that `rule` alone replaces, and check the compiled results."""
    assert_matches_reference(builder, *outputs)
    replacements = []

    def record_match(node, is_exclusive):
        replacements.append(rule(node, is_exclusive))
        return replacements[-1]

    rewrite_graph(translate_model(builder.serialize(*outputs)), record_match)
    return sum(node is not None for node in replacements)


@pytest.mark.parametrize(
    ("gate", "attributes", "expected"),
    [("Sigmoid", {}, 1), ("HardSigmoid", {"alpha": 1 / 6}, 1), ("HardSigmoid", {}, 0)],
)
def test_swish_needs_the_standard_gate(graph, gate, attributes, expected):
    graph.add("Mul", graph.add(gate, X, **attributes), X)
    assert count_matches(fusion.recognize_swish, graph) == expected


@pytest.mark.parametrize(("filter_count", "size", "expected"), [(1, 5, 1), (2, 5, 0), (1, 1, 0)])
def test_only_one_wide_filter_is_split(graph, filter_count, size, expected):
    weights = np.random.default_rng(0).normal(size=(filter_count, 8, size, size)).astype(np.float32)
    graph.add("Conv", X, weights, np.ones(filter_count, np.float32), pads=[size // 2] * 4)
    assert count_matches(fusion.split_single_filter, graph) == expected


def test_gate_of_another_value_is_not_swish(graph):
    graph.add("Mul", X, graph.add("Sigmoid", graph.add("Neg", X)))
    assert count_matches(fusion.recognize_swish, graph) == 0


def test_affine_maps_merge(graph):
    graph.add("HardSigmoid", graph.add_batch_norm(graph.add("Sub", 2.0, X)))
    assert count_matches(fusion.merge_affine_maps, graph) == 2


def test_affine_maps_do_not_merge_across_an_activation(graph):
    graph.add("Mul", graph.add("HardSigmoid", X), 2.0)
    assert count_matches(fusion.merge_affine_maps, graph) == 0


def test_affine_maps_do_not_merge_if_precision_is_lost(graph):
    graph.add("Mul", graph.add("Sub", X, 1000.0), 3.0)
    assert count_matches(fusion.merge_affine_maps, graph) == 0


def test_affine_maps_do_not_merge_into_a_larger_constant(graph):
    graph.add("Mul", graph.add("Mul", X, graph.draw_normal(6, 1)), graph.draw_normal(6))
    assert count_matches(fusion.merge_affine_maps, graph) == 0


@pytest.mark.parametrize(("shape", "expected"), [((), 1), ((6, 1, 1), 1), ((6, 1), 0), ((6,), 0)])
def test_only_a_scale_of_channels_folds_into_weights(graph, shape, expected):
    graph.add("Mul", graph.add_convolution(X, 6), graph.draw_normal(*shape))
    assert count_matches(fusion.fold_output_affine, graph) == expected


def test_residual_fuses_into_a_convolution(graph):
    graph.add("Add", X, graph.add_convolution(X, 8))
    assert count_matches(fusion.fuse_residual, graph) == 1


def test_broadcast_or_depthwise_residual_does_not_fuse(graph):
    first = graph.add("Add", graph.add_convolution(X, 1), X)
    second = graph.add("Add", graph.add_depthwise(X, pads=[1] * 4), X)
    assert count_matches(fusion.fuse_residual, graph, first, second) == 0


def test_only_one_activation_fuses(graph):
    graph.add("HardSwish", graph.add("Relu", graph.add_convolution(X, 8)))
    assert count_matches(fusion.fuse_activation, graph) == 1


@pytest.mark.parametrize(
    ("pool", "size", "expected"), [("AveragePool", 1, 1), ("AveragePool", 3, 0), ("MaxPool", 1, 0)]
)
def test_only_averaging_moves_before_a_pointwise_convolution(graph, pool, size, expected):
    graph.add(pool, graph.add_convolution(X, 5, (size, size)), kernel_shape=[3, 3], pads=[1] * 4)
    assert count_matches(fusion.pool_before_convolution, graph) == expected


@pytest.mark.parametrize(("pad", "expected"), [(0, 1), (1, 0)])
def test_normalization_fuses_only_into_an_unpadded_convolution(graph, pad, expected):
    graph.add_convolution(graph.add_batch_norm(X), 5, pads=[0, 0, pad, pad])
    assert count_matches(fusion.fuse_input_transform, graph) == expected


def test_normalization_with_an_upper_limit_does_not_fuse(graph):
    graph.add_convolution(graph.add("HardSigmoid", X), 5)
    assert count_matches(fusion.fuse_input_transform, graph) == 0


@pytest.mark.parametrize(("axes", "expected"), [([2, 3], 1), ([1], 0), ([2], 0)])
def test_only_a_gate_of_channels_fuses(graph, axes, expected):
    graph.add_convolution(graph.add("Mul", X, graph.add("ReduceMax", X, axes)), 5)
    assert count_matches(fusion.fuse_input_transform, graph) == expected


@pytest.mark.parametrize(("size", "group", "expected"), [(1, 1, 1), (1, 2, 0), (3, 1, 0)])
def test_only_a_cheap_convolution_is_streamed(graph, size, group, expected):
    graph.add_depthwise(graph.add_convolution(X, 40, (size, size), group))
    assert count_matches(fusion.fuse_producer, graph) == expected


@pytest.mark.parametrize(("pool", "expected"), [("GlobalAveragePool", 2), ("GlobalMaxPool", 0)])
def test_depthwise_convolution_writes_row_means(graph, pool, expected):
    image = graph.add_depthwise(X)
    outputs = (graph.add(pool, image), graph.add(pool, image))
    assert count_matches(fusion.fuse_row_means, graph, *outputs) == expected


@pytest.mark.parametrize(
    ("rule", "add_consumer"),
    [
        (fusion.fold_output_affine, GraphBuilder.add_batch_norm),
        (fusion.fuse_producer, GraphBuilder.add_depthwise),
        (fusion.fuse_residual, lambda graph, x: graph.add("Add", x, X)),
        (fusion.fuse_activation, lambda graph, x: graph.add("Relu", x)),
        (
            fusion.pool_before_convolution,
            lambda graph, x: graph.add("AveragePool", x, kernel_shape=[2, 2]),
        ),
    ],
)
def test_convolution_with_a_second_use_is_kept(graph, rule, add_consumer):
    shared = graph.add("Conv", X, np.eye(8)[..., None, None])
    result = add_consumer(graph, shared)
    assert count_matches(rule, graph, result) == 1
    assert count_matches(rule, graph, result, shared) == 0
