"""Unsupported and malformed graphs raise UnsupportedGraphError, quickly and with little memory."""

import contextlib
import tracemalloc

import numpy as np
import pytest
from onnx import AttributeProto, TensorProto, numpy_helper

from bcsdk.engines.base import UnsupportedGraphError
from bcsdk.engines.native.compiler import compile_plan
from bcsdk_kernels.network import Network
from support.networks import GraphBuilder, assert_close_outputs, run_reference
from support.operator_graphs import OPERATOR_GRAPHS, create_operator_builder

X = GraphBuilder.input
IMAGE = (4, 6, 6)
WEIGHTS = np.ones((4, 4, 3, 3))
MAX_COMPILER_BYTES = 50 << 20

# An operator, its inputs and its attributes.
UNSUPPORTED_NODES = [
    ("Erf", [X], {}),
    ("Relu", [X], {"domain": "com.example"}),
    ("Relu", [X], {"alpha": 0.5}),
    ("Relu", ["undefined"], {}),
    ("Relu", [""], {}),
    ("Add", [X], {}),
    ("Add", [X, X, X], {}),
    ("Add", [X, 1], {}),
    ("Add", [X, np.ones(5)], {}),
    ("Add", [X, np.ones((2, 1, 1, 1))], {}),
    ("Add", [X, np.ones((1, 1, 1, 1, 1))], {}),
    ("Exp", [X, X], {}),
    ("Ceil", [X], {}),
    ("Swish", [X], {"alpha": 2.0}),
    ("Clip", [X, X], {}),
    ("Clip", [X], {"min": "low"}),
    ("Dropout", [X, 0.5, True], {}),
    ("Cast", [X], {"to": TensorProto.INT32}),
    ("Cast", [X], {"to": TensorProto.FLOAT16}),
    ("Softmax", [X], {"axis": 0}),
    ("Softmax", [X], {"axis": 4}),
    ("ReduceMean", [X], {}),
    ("ReduceSum", [X, [1.5]], {}),
    ("BatchNormalization", [X, *np.ones((4, 4))], {"training_mode": 1}),
    ("BatchNormalization", [X, *np.ones((4, 1))], {}),
    ("Conv", [X, X], {}),
    ("Conv", [X, WEIGHTS[:, :3]], {}),
    ("Conv", [X, WEIGHTS[..., 0]], {}),
    ("Conv", [X, WEIGHTS, [1.0]], {}),
    ("Conv", [X, WEIGHTS], {"group": 0}),
    ("Conv", [X, WEIGHTS], {"strides": [0, 1]}),
    ("Conv", [X, WEIGHTS], {"strides": [256, 1]}),
    ("Conv", [X, WEIGHTS], {"strides": [1, 1, 1]}),
    ("Conv", [X, WEIGHTS], {"strides": [1.5, 1.5]}),
    ("Conv", [X, WEIGHTS], {"pads": [-1, 0, 0, 0]}),
    ("Conv", [X, WEIGHTS], {"dilations": [3, 3]}),
    ("Conv", [X, WEIGHTS], {"auto_pad": "SAME"}),
    ("Conv", [X, WEIGHTS], {"auto_pad": "VALID", "pads": [1, 1, 1, 1]}),
    ("Conv", [X, WEIGHTS], {"kernel_shape": [2, 2]}),
    ("MaxPool", [X], {}),
    ("MaxPool", [X], {"kernel_shape": [2, 2], "dilations": [2, 2]}),
    ("MaxPool", [X], {"kernel_shape": [2, 2], "pads": [2, 0, 0, 0]}),
    ("MaxPool", [X], {"kernel_shape": [2, 2], "output_count": 2}),
    ("Gemm", [X, np.ones((4, 4))], {}),
    ("MatMul", [X, X], {}),
    ("TopK", [X, [2]], {"output_count": 2}),
    ("Concat", [X, X], {"axis": 0}),
    ("Concat", [X, np.ones((1, 4, 6))], {"axis": 3}),
    ("Gather", [X, [4]], {"axis": 1}),
    ("Gather", [X, [0.5]], {"axis": 1}),
    ("Gather", [X, [0]], {}),
    ("Pad", [X, [0, 0, 1, 1] * 2], {"mode": "reflect"}),
    ("Pad", [X, [0, 0, -1, 0] * 2], {}),
    ("Pad", [X, [1] * 16, "", [2] * 8], {"mode": "edge"}),
    ("Reshape", [X, [-1, 6]], {}),
    ("Reshape", [X, [0, -12, -12]], {}),
    ("Slice", [X, [0], [1], [0]], {}),
    ("Slice", [X, [3], [3], [1]], {}),
    ("Slice", [X, [3], [0], [1], [-1]], {}),
    ("Slice", [X, [0], [3], [1], [0]], {}),
    ("Squeeze", [X], {}),
    ("Transpose", [X], {"perm": [1, 0, 2, 3]}),
    ("Transpose", [X], {"perm": [0, 1, 1, 3]}),
    ("ConstantOfShape", [[1 << 20, 1 << 20]], {}),
    ("Expand", [1.0, [1 << 40]], {}),
    ("Add", [np.ones((1 << 14, 1)), np.ones(1 << 14)], {}),
]


@contextlib.contextmanager
def limit_allocations():
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < MAX_COMPILER_BYTES
    finally:
        tracemalloc.stop()


def assert_unsupported(builder, message):
    graph = builder.serialize()
    with limit_allocations(), pytest.raises(UnsupportedGraphError, match=message):
        compile_plan(graph, int16=False)


@pytest.mark.parametrize(("operator", "inputs", "attributes"), UNSUPPORTED_NODES)
def test_error_names_the_operator(operator, inputs, attributes):
    builder = GraphBuilder(IMAGE)
    builder.add(operator, *inputs, **attributes)
    assert_unsupported(builder, f"operator {operator}")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shape": (3, "height", "width")}, "not fixed"),
        ({"shape": (1, 1, 1, 1, 1)}, "axes"),
        ({"shape": (3,), "dtype": np.int64}, "not float or uint8"),
        ({"shape": (3,), "dtype": np.float64}, "not float32"),
        ({"shape": (3,), "opset": 6}, "opset"),
        ({"shape": (1 << 20, 1 << 20)}, "needs more than"),
    ],
)
def test_unsupported_input(options, message):
    builder = GraphBuilder(**options)
    builder.add("Relu", X)
    assert_unsupported(builder, message)


def test_softmax_of_an_old_opset_is_not_run_with_the_new_meaning():
    builder = GraphBuilder(IMAGE, opset=11)
    builder.add("Softmax", X, axis=1)
    assert_unsupported(builder, "operator Softmax")


@pytest.mark.parametrize("operator", ["Cast", "Sub", "Slice"])
def test_result_cannot_depend_on_the_number_of_cases(operator):
    builder = GraphBuilder(IMAGE)
    count = builder.add("Shape", X, end=1)
    inputs = {"Cast": [count], "Sub": [count, [1]], "Slice": [X, [0], count, [1]]}[operator]
    builder.add(operator, *inputs, **({"to": TensorProto.FLOAT} if operator == "Cast" else {}))
    assert_unsupported(builder, f"{operator}: it depends on the number of cases")


@pytest.mark.parametrize("is_reshaped", [False, True])
def test_gather_cannot_take_indices_beyond_its_table(is_reshaped):
    builder = GraphBuilder((9,))
    _, indices = builder.add("TopK", X, [2], output_count=2)
    builder.add("Gather", np.ones(5), builder.add("Flatten", indices) if is_reshaped else indices)
    assert_unsupported(builder, "operator Gather")


@pytest.mark.parametrize(
    ("operator", "inputs"),
    [("Pad", [X, [0, 0, 0, 0, 0, 1 << 40, 0, 0]]), ("Expand", [X, [1, 1, 1 << 20, 1 << 20]])],
)
def test_huge_activations_are_not_allocated(operator, inputs):
    builder = GraphBuilder((4, 1, 1))
    builder.add(operator, *inputs)
    assert_unsupported(builder, "needs more than")


def test_shared_weights_are_not_copied_without_limit():
    builder = GraphBuilder((256,))
    value, weights = X, builder.add_constant(np.ones((256, 256)))
    for _ in range(1000):
        value = builder.add("MatMul", value, weights)
    assert_unsupported(builder, "too large")


@pytest.mark.parametrize(("node_count", "input_count"), [(10_001, 1), (1, 50_001), (1, 5000)])
def test_graph_size_is_limited(node_count, input_count):
    builder = GraphBuilder((1,))
    for _ in range(node_count):
        builder.add("Sum", *[X] * input_count)
    assert_unsupported(builder, "over [0-9,]+ (nodes|operands)|recursion")


@pytest.mark.parametrize("graph", [b"", b"not a graph", b"\x3a\xff\xff\xff\xff\x0f"])
def test_other_bytes_are_not_a_graph(graph):
    with pytest.raises(UnsupportedGraphError):
        compile_plan(graph, int16=False)


def mutate_integer(model, rng):
    """Replace one integer in an attribute or in an initializer. Return False if there is none."""
    graph = model.graph
    integer_types = (AttributeProto.INT, AttributeProto.INTS)
    targets = [a for node in graph.node for a in node.attribute if a.type in integer_types]
    targets += [tensor for tensor in graph.initializer if tensor.data_type == TensorProto.INT64]
    if not targets:
        return False
    target = targets[rng.integers(len(targets))]
    value = int(rng.choice([-(1 << 40), -9, -2, -1, 0, 1, 2, 3, 4, 7, 1 << 40]))
    if isinstance(target, TensorProto):
        array = numpy_helper.to_array(target).copy()
        array.flat[rng.integers(array.size)] = value
        target.raw_data = array.tobytes()
    elif target.ints:
        target.ints[rng.integers(len(target.ints))] = value
    else:
        target.i = value
    return True


def test_mutated_graph_is_unsupported_or_matches_onnx_runtime():
    rng = np.random.default_rng(0)
    compared_count = 0
    for name in [*OPERATOR_GRAPHS] * 15:
        builder = create_operator_builder(name)
        if not mutate_integer(builder.model, rng):
            continue
        graph, batch = builder.serialize(), builder.draw_batch()
        try:
            actual = Network(compile_plan(graph, int16=False)).run(batch)
        except UnsupportedGraphError:
            continue
        assert_close_outputs(actual, run_reference(graph, batch))
        compared_count += 1
    assert compared_count > 50
