"""Extreme inputs: INT16 sums must not overflow, and NaN must not become a number."""

import numpy as np
import pytest

from bcsdk.engines.native.compiler import compile_plan
from bcsdk_kernels.network import Network
from support.networks import GraphBuilder, assert_close_outputs, run_native, run_reference


@pytest.mark.parametrize("depth", [16, 17, 255, 256, 257, 512, 1000])
@pytest.mark.parametrize("magnitude", [1e-9, 1, 1e15])
def test_int16_sum_does_not_overflow_on_parallel_vectors(isa, depth, magnitude):
    """A product is greatest where a row is parallel to a column, so each is also a row here."""
    rng = np.random.default_rng(depth)
    # Equal values all round in the same direction.
    vectors = [np.arange(depth) < count for count in range(1, min(depth, 256) + 1)]
    vectors += [np.ones(depth), rng.choice([-1, 1], depth), rng.normal(size=depth)]
    weights = np.array(vectors, np.float32)
    rows = np.concatenate([weights, -weights]) * np.float32(magnitude)
    builder = GraphBuilder((depth, 1, len(rows)))
    builder.add("Conv", builder.input, weights[..., None, None])
    (actual,) = run_native(builder.serialize(), rows.T[None, :, None], int16=True)
    bounds = np.outer(np.linalg.norm(weights, axis=1), np.linalg.norm(rows.astype(float), axis=1))
    errors = np.abs(actual[0, :, 0] - weights.astype(float) @ rows.T) / bounds
    assert errors.max() < 4e-4  # a sum that wraps around has an error of 2


@pytest.mark.parametrize("int16", [False, True])
@pytest.mark.parametrize("pattern", ["zeros", "ones", "checkerboard", "outlier"])
def test_winograd_on_extreme_images(isa, int16, pattern):
    builder = GraphBuilder((260, 12, 12))
    builder.add("Conv", builder.input, np.ones((32, 260, 3, 3)), pads=[1] * 4)
    y, x = np.indices((12, 12))
    image = {
        "zeros": 0 * x,
        "ones": x >= 0,
        "checkerboard": (x + y) % 2,
        "outlier": 1 + 1e6 * ((x == 5) & (y == 6)),
    }[pattern]
    graph, batch = builder.serialize(), np.tile(image.astype(np.float32), (1, 260, 1, 1))
    assert_close_outputs(run_native(graph, batch, int16), run_reference(graph, batch), int16)


@pytest.mark.parametrize("int16", [False, True])
@pytest.mark.parametrize("depth", [96, 101, 256, 260, 520])
def test_skipping_zeros_does_not_change_a_result(isa, int16, depth):
    """The density of a case's neighbors decides whether its own zeros are skipped."""
    builder = GraphBuilder((depth, 1, 3))
    builder.add_convolution(builder.input, 70)
    graph, batch = builder.serialize(), builder.draw_batch(33)
    # Most rows are sparse, some are empty and some are full.
    batch *= builder.rng.random(batch.shape) < builder.rng.choice(
        [0, 0.1, 0.3, 0.4, 1], (33, 1, 1, 3)
    )
    network = Network(compile_plan(graph, int16))
    (actual,) = network.run(batch)
    assert_close_outputs([actual], run_reference(graph, batch), int16)
    assert actual.tobytes() == b"".join(network.run(case[None])[0].tobytes() for case in batch)


def test_activations_over_a_wide_range(isa):
    magnitudes = np.concatenate([np.linspace(0, 20, 2001), np.logspace(-20, 30, 500)])
    x = np.concatenate([magnitudes, -magnitudes]).astype(np.float32)
    builder = GraphBuilder(x.shape, opset=24)
    outputs = [builder.add(name, builder.input) for name in ("Sigmoid", "Swish", "HardSwish")]
    sigmoid = (1 + np.tanh(x.astype(float) / 2)) / 2
    expected = (sigmoid, x * sigmoid, x * np.clip(x.astype(float) / 6 + 0.5, 0, 1))
    actual = np.concatenate(run_native(builder.serialize(*outputs), x[None]))
    np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=3e-6)


NAN_LAYERS = {
    "Relu": lambda graph, x: graph.add("Relu", x),
    "Clip": lambda graph, x: graph.add("Clip", x, 0.0, 6.0),
    "HardSigmoid": lambda graph, x: graph.add("HardSigmoid", x),
    "Sigmoid": lambda graph, x: graph.add("Sigmoid", x),
    "Softmax": lambda graph, x: graph.add("Softmax", x),
    "Max": lambda graph, x: graph.add("Max", graph.add("Max", 0.0, x), 1.0),
    "Min": lambda graph, x: graph.add("Min", graph.add("Min", 0.0, x), 1.0),
    "ReduceMax": lambda graph, x: graph.add("ReduceMax", x, [1, 2, 3]),
    "ReduceMin": lambda graph, x: graph.add("ReduceMin", x, [1, 2, 3]),
    "MaxPool": lambda graph, x: graph.add("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2]),
    "normalized pointwise": lambda graph, x: graph.add_convolution(
        graph.add("Relu", graph.add_batch_norm(x)), 8
    ),
    "direct": lambda graph, x: graph.add("Relu", graph.add_convolution(x, 8, (2, 2))),
    "winograd": lambda graph, x: graph.add("Relu", graph.add_convolution(x, 32, (3, 3))),
    "depthwise": lambda graph, x: graph.add("HardSwish", graph.add_depthwise(x)),
}


@pytest.mark.parametrize("int16", [False, True])
@pytest.mark.parametrize("name", NAN_LAYERS)
def test_single_nan_reaches_the_output(isa, int16, name):
    builder = GraphBuilder((35, 10, 10))
    NAN_LAYERS[name](builder, builder.input)
    batch = builder.draw_batch(40)
    cases = batch.reshape(len(batch), -1)
    cases[range(len(batch)), np.linspace(0, cases.shape[1] - 1, len(batch), dtype=int)] = np.nan
    (output,) = run_native(builder.serialize(), batch, int16)
    assert np.isnan(output).any(axis=(1, 2, 3)).all()


@pytest.mark.parametrize("value", [np.inf, -np.inf, 1e30])
def test_int16_gives_no_wrong_number_for_a_value_that_it_cannot_scale(isa, value):
    builder = GraphBuilder((32, 1, 1))
    builder.add("Conv", builder.input, np.ones((3, 32, 1, 1)))
    batch = builder.draw_batch(1)
    batch[0, 7] = value
    (output,) = run_native(builder.serialize(), batch, int16=True)
    assert np.all(np.isnan(output) | np.isclose(output, value, rtol=1e-3))
