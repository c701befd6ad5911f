"""Every supported operator, against ONNX Runtime."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper

from bcsdk.engines.native.translation import OPERATORS
from support.networks import GraphBuilder, assert_matches_reference, run_native
from support.operator_graphs import OPERATOR_GRAPHS, create_operator_builder


@pytest.mark.parametrize("name", OPERATOR_GRAPHS)
def test_operator_matches_onnx_runtime(isa, name):
    assert_matches_reference(create_operator_builder(name))


def test_every_operator_is_tested():
    models = [create_operator_builder(name).model for name in OPERATOR_GRAPHS]
    assert {node.op_type for model in models for node in model.graph.node} == set(OPERATORS)


@pytest.mark.parametrize("length", [*range(1, 20), 31, 32, 33, 65])
def test_rows_of_every_length_around_the_vector_width(isa, length):
    builder = GraphBuilder((length,))
    operators = ("ReduceSum", "ReduceMax", "ReduceMin")
    outputs = [builder.add(operator, builder.input, [1]) for operator in operators]
    outputs.append(builder.add("Softmax", builder.input))
    outputs.append(builder.add("MatMul", builder.input, builder.draw_normal(length, length)))
    assert_matches_reference(builder, *outputs)


@pytest.mark.parametrize("opset", [11, 22])
@pytest.mark.parametrize("count_include_pad", [0, 1])
@pytest.mark.parametrize("pad", [0, 1])
def test_average_pool_divisor_with_ceil_mode(opset, count_include_pad, pad):
    builder = GraphBuilder((3, 8, 7), opset=opset)
    window = {"kernel_shape": [3, 2], "strides": [2, 2], "pads": [pad] * 4, "ceil_mode": 1}
    builder.add("AveragePool", builder.input, count_include_pad=count_include_pad, **window)
    assert_matches_reference(builder)


def test_old_opsets_take_parameters_as_attributes():
    builder = GraphBuilder((3, 5, 4), opset=9)
    value = builder.add("Pad", builder.input, pads=[0, 0, 1, 2, 0, 0, 0, 1], value=1.5)
    value = builder.add("Slice", value, starts=[1], ends=[-1], axes=[3])
    value = builder.add("ReduceMean", builder.add("Clip", value, min=-0.5), axes=[2, 3])
    value = builder.add("Squeeze", builder.add("Unsqueeze", value, axes=[1]), axes=[1, 3, 4])
    builder.add("Softmax", builder.add("Dropout", value, ratio=0.5))
    assert_matches_reference(builder)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.int8, np.int64, bool])
@pytest.mark.parametrize("is_raw", [False, True])
def test_constants_in_every_encoding(dtype, is_raw):
    values = np.array([1, 0, -3]).astype(dtype)
    tensor = numpy_helper.from_array(values)
    if not is_raw:
        tensor = onnx.helper.make_tensor("", tensor.data_type, [3], values)
    builder = GraphBuilder((3,))
    constant = builder.add("Cast", builder.add("Constant", value=tensor), to=TensorProto.FLOAT)
    builder.add("Mul", builder.input, constant)
    assert_matches_reference(builder)


def test_float64_input_is_rounded_to_float32():
    builder = GraphBuilder((5,), np.float64)
    builder.add("Cast", builder.input, to=TensorProto.FLOAT)
    assert_matches_reference(builder)


def test_top_k_keeps_the_order_of_ties():
    builder = GraphBuilder((6,))
    _, indices = builder.add("TopK", builder.input, [4], output_count=2)
    builder.add("Cast", indices, to=TensorProto.FLOAT)
    (actual,) = run_native(builder.serialize(), np.array([[1, 2, 1, 2, 0, 1]], np.float32))
    assert actual.tolist() == [[1, 3, 0, 2]]
