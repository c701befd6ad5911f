"""The translation of ONNX nodes to the compiler's nodes."""

import numpy as np
from onnx import TensorProto

from bcsdk.engines.native.graph import Concat, Convolution, Input, Map, Reduce
from bcsdk.engines.native.plan import Operation, Window
from bcsdk.engines.native.translation import translate_model
from support.networks import GraphBuilder, assert_close_outputs, run_native, run_reference


def list_node_types(builder):
    return [type(node) for node in translate_model(builder.serialize()).nodes]


def test_constants_are_folded_and_unused_nodes_are_dropped():
    builder = GraphBuilder((3, 4, 6))
    builder.add("Exp", builder.input)
    width = builder.add("Cast", builder.add("Shape", builder.input, start=3), to=TensorProto.FLOAT)
    builder.add("Sub", builder.add("Sqrt", builder.add("Add", width, 3.0)), builder.input)
    _, node = translate_model(builder.serialize()).nodes
    assert node.operation == Operation.AFFINE
    assert (node.operands["second"].item(), node.operands["shift"].item()) == (-1, 3)


def test_reduction_has_one_node_for_each_axis_longer_than_one():
    builder = GraphBuilder((3, 1, 6))
    builder.add("ReduceMean", builder.input, [1, 2, 3])
    assert list_node_types(builder) == [Input, Reduce, Reduce]


def test_zero_padding_becomes_part_of_the_window():
    builder = GraphBuilder((3, 9, 9))
    padded = builder.add("Pad", builder.input, [0, 0, 1, 0, 0, 0, 2, 3])
    builder.add_convolution(padded, 4, (3, 3), pads=[1, 1, 0, 0], strides=[2, 1])
    _, node = translate_model(builder.serialize()).nodes
    assert node.windows == (Window(3, 2, 1, 2), Window(3, 1, 1, 1))
    assert node.shape[1:] == (4, 6, 11)


def test_other_padding_is_a_concatenation():
    builder = GraphBuilder((3, 9, 9))
    padded = builder.add("Pad", builder.input, [0, 0, 1, 0, 0, 0, 0, 0], 0.5)
    builder.add("Relu", builder.add_convolution(padded, 4))
    assert list_node_types(builder) == [Input, Concat, Convolution, Map]


def test_graph_for_one_case_runs_any_number_of_cases():
    builder = GraphBuilder((3, 2, 2), case_count=1)
    builder.add("Softmax", builder.add("Reshape", builder.input, [1, -1]))
    graph, batch = builder.serialize(), builder.draw_batch()
    expected = np.concatenate([run_reference(graph, case[None])[0] for case in batch])
    assert_close_outputs(run_native(graph, batch), [expected])
