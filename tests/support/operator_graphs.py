"""A small graph for each form of each operator that the native engine supports."""

import numpy as np
from onnx import TensorProto, numpy_helper

from support.networks import GraphBuilder

IMAGE = (9, 6, 7)
ROW = (19,)


def _add_binary_forms(graph, operator):
    """Apply `operator` to two values, and to a value and constants on either side."""
    x = graph.add("Exp", graph.input)  # positive, so that it can be a divisor
    others = (graph.add("ReduceMean", x, [1]), 1.5, graph.rng.uniform(1, 2, (9, 1, 7)))
    results = [graph.add(operator, *pair) for other in others for pair in ((x, other), (other, x))]
    graph.add("Concat", *results, axis=1)


def _add_reduction_forms(graph, operator):
    results = [
        graph.add("Flatten", graph.add(operator, graph.input, axes, keepdims=len(axes) % 2))
        for axes in ([1], [2], [-1], [2, 3], [3, 1], [1, 2, 3])
    ]
    graph.add("Concat", *results, axis=1)


def _add_nearest_neighbors(graph):
    values, indices = graph.add("TopK", graph.input, [5], output_count=2, largest=0)
    votes = graph.add("Gather", graph.draw_normal(19, 3), indices)
    graph.add("MatMul", graph.add("Unsqueeze", values, [1]), votes)


def _add_computed_reshape(graph):
    shape = graph.add("Shape", graph.input)
    case_count = graph.add("Unsqueeze", graph.add("Gather", shape, 0), [0])
    width = graph.add("Div", graph.add("Shape", graph.input, start=2, end=3), [2])
    graph.add("Reshape", graph.input, graph.add("Concat", case_count, [-1], width, axis=0))


def _add_computed_padding(graph):
    """PyTorch's TorchScript exporter computes padding like this."""
    sides = graph.add("Cast", graph.add("Shape", graph.input, start=2), to=TensorProto.FLOAT)
    before = graph.add("Ceil", graph.add("Div", sides, 6.0))
    after = graph.add("Clip", graph.add("Floor", graph.add("Sub", sides, 6.5)), 0.0)
    counts = graph.add("Cast", graph.add("Concat", before, after, axis=0), to=TensorProto.INT64)
    zeros = graph.add("ConstantOfShape", [4], value=numpy_helper.from_array(np.array([0])))
    pairs = graph.add("Reshape", graph.add("Concat", counts, zeros, axis=0), [-1, 2])
    pairs = graph.add("Slice", pairs, [-1], [-(2**63) + 1], [0], [-1])
    graph.add("Pad", graph.input, graph.add("Reshape", graph.add("Transpose", pairs), [-1]))


def _apply(operator, *inputs, **attributes):
    return lambda graph: graph.add(operator, graph.input, *inputs, **attributes)


_UNARY = ("Exp", "Sigmoid", "Neg", "Relu", "HardSigmoid", "HardSwish", "Identity", "Dropout")
_IMAGE_GRAPHS = {
    **{name: _apply(name) for name in (*_UNARY, "GlobalAveragePool", "GlobalMaxPool", "Swish")},
    **{
        name: lambda graph, name=name: _add_binary_forms(graph, name)
        for name in ("Add", "Sub", "Mul", "Div", "Max", "Min", "Sum")
    },
    **{
        name: lambda graph, name=name: _add_reduction_forms(graph, name)
        for name in ("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin")
    },
    **{f"LeakyRelu {alpha}": _apply("LeakyRelu", alpha=alpha) for alpha in (-2.0, 0.1, 3.0)},
    **{f"Softmax {axis}": _apply("Softmax", axis=axis) for axis in (1, 2, -1)},
    "Sum of three": _apply("Sum", GraphBuilder.input, 2.0),
    "Sqrt": lambda graph: graph.add("Sqrt", graph.add("Exp", graph.input)),
    "Clip": _apply("Clip", -0.5, 0.25),
    "Clip above": _apply("Clip", "", 0.25),
    "Clip with crossed limits": _apply("Clip", 1.0, -1.0),
    "HardSigmoid with parameters": _apply("HardSigmoid", alpha=0.7, beta=0.1),
    "ReduceSum of no axes": _apply("ReduceSum", noop_with_empty_axes=1),
    "BatchNormalization": lambda graph: graph.add_batch_norm(graph.input),
    "Conv without bias": lambda graph: graph.add(
        "Conv", graph.input, graph.draw_normal(5, 9, 2, 3)
    ),
    "Conv with a multiplier": lambda graph: graph.add_convolution(graph.input, 18, (3, 3), 9),
    **{
        f"Conv {mode} skips a pixel": lambda graph, mode=mode: graph.add_convolution(
            graph.input, 4, strides=[2, 2], auto_pad=mode
        )
        for mode in ("SAME_UPPER", "SAME_LOWER")
    },
    "MaxPool": _apply("MaxPool", kernel_shape=[3, 2], strides=[2, 3], ceil_mode=1),
    "AveragePool": _apply("AveragePool", kernel_shape=[3, 3], pads=[1, 0, 2, 1]),
    "Pad": _apply("Pad", [0, 1, 0, 2, 0, 0, 3, 1], 0.5),
    "Pad edge": _apply("Pad", [1, 2, 0, 3], "", [-1, 2], mode="edge"),
    "Slice": _apply("Slice", [1, -5, -99], [99, -1, 4], [1, -1, 2], [3, 2, 1]),
    "Gather": _apply("Gather", [[2, -1], [0, 0]], axis=2),
    "Gather scalar": _apply("Gather", -2, axis=1),
    "Transpose": _apply("Transpose", perm=[0, 3, 1, 2]),
    "Reshape": _apply("Reshape", [0, 3, -1, 2, 7]),
    "Reshape by Shape": _add_computed_reshape,
    "Pad by Shape": _add_computed_padding,
    "Flatten": lambda graph: graph.add("Flatten", graph.add_convolution(graph.input, 8)),
    "Squeeze": lambda graph: graph.add("Squeeze", graph.add("GlobalMaxPool", graph.input), [2, -1]),
    "Expand": lambda graph: graph.add("Expand", graph.add("GlobalMaxPool", graph.input), [3, 2]),
    "Constant": lambda graph: graph.add("Mul", graph.input, graph.add("Constant", value_float=2.0)),
}
_ROW_GRAPHS = {
    "Gemm": lambda graph: graph.add(
        "Gemm", graph.input, graph.draw_normal(19, 35), graph.draw_normal(35), alpha=0.5, beta=2.0
    ),
    "Gemm with a residual": lambda graph: graph.add(
        "Gemm", graph.input, graph.draw_normal(19, 19), graph.input, transB=1
    ),
    "TopK": _apply("TopK", [19], output_count=2),
    "TopK, Gather and MatMul": _add_nearest_neighbors,
}
OPERATOR_GRAPHS = _IMAGE_GRAPHS | _ROW_GRAPHS


def create_operator_builder(name):
    """Return the graph that `name` identifies. Its last node gives the output."""
    builder = GraphBuilder(ROW if name in _ROW_GRAPHS else IMAGE, opset=24)
    OPERATOR_GRAPHS[name](builder)
    return builder
