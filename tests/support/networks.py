"""Builds small ONNX graphs, and runs them on the native engine and on ONNX Runtime."""

import math

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from bcsdk.engines.native.compiler import compile_plan
from bcsdk.engines.native.fusion import fuse_nodes
from bcsdk.engines.native.lowering import lower_graph
from bcsdk.engines.native.translation import translate_model
from bcsdk_kernels.network import Network

TOLERANCES = {False: 2e-5, True: 3e-3}  # by int16, as fractions of an output's largest magnitude


class GraphBuilder:
    """A graph with one input and random weights. Values are identified by their names."""

    input = "input"

    def __init__(self, shape, dtype=np.float32, seed=0, opset=22, case_count="N"):
        self.rng = np.random.default_rng(seed)
        self.shape = tuple(shape)  # of one case
        self.dtype = np.dtype(dtype)
        self.model = helper.make_model(
            helper.make_graph([], "test", [], []),
            opset_imports=[helper.make_opsetid("", opset)],
            ir_version=10,
        )
        element_type = helper.np_dtype_to_tensor_dtype(self.dtype)
        info = helper.make_tensor_value_info(self.input, element_type, [case_count, *shape])
        self.model.graph.input.append(info)

    def add(self, operator, *inputs, output_count=1, **attributes):
        """Add a node. An input that is not a name becomes a float32 or int64 initializer."""
        nodes = self.model.graph.node
        outputs = [f"{operator}{len(nodes)}_{index}" for index in range(output_count)]
        names = [value if isinstance(value, str) else self.add_constant(value) for value in inputs]
        nodes.append(helper.make_node(operator, names, outputs, **attributes))
        return outputs if output_count > 1 else outputs[0]

    def add_constant(self, value):
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype.kind == "f" else array
        initializers = self.model.graph.initializer
        initializers.append(numpy_helper.from_array(array, f"constant{len(initializers)}"))
        return initializers[-1].name

    def add_convolution(self, value, channel_count, size=(1, 1), group=1, **attributes):
        shape = (channel_count, self.get_shape(value)[0] // group, *size)
        weights = self.draw_normal(*shape) / math.sqrt(math.prod(shape[1:]))
        bias = self.draw_normal(channel_count) / 4
        return self.add("Conv", value, weights, bias, group=group, **attributes)

    def add_depthwise(self, value, size=(3, 3), **attributes):
        channel_count = self.get_shape(value)[0]
        return self.add_convolution(value, channel_count, size, channel_count, **attributes)

    def add_batch_norm(self, value):
        scale, bias, mean = self.rng.uniform(-1, 1, (3, self.get_shape(value)[0]))
        variance = self.rng.uniform(0.2, 1, len(scale))
        return self.add("BatchNormalization", value, scale, bias, mean, variance)

    def draw_normal(self, *shape):
        return self.rng.standard_normal(shape, np.float32)

    def draw_batch(self, case_count=3):
        if self.dtype == np.uint8:
            return self.rng.integers(256, size=(case_count, *self.shape), dtype=np.uint8)
        return self.draw_normal(case_count, *self.shape).astype(self.dtype)

    def get_shape(self, value):
        """Return the shape of one case of `value`, by ONNX's own shape inference."""
        graph = onnx.shape_inference.infer_shapes(self.model, strict_mode=True).graph
        info = next(info for info in (*graph.input, *graph.value_info) if info.name == value)
        return tuple(axis.dim_value for axis in info.type.tensor_type.shape.dim[1:])

    def serialize(self, *outputs):
        """Return the model with `outputs`, which default to the last node's first output."""
        graph = self.model.graph
        names = outputs or graph.node[-1].output[:1]
        graph.output.extend(helper.make_empty_tensor_value_info(name) for name in names)
        serialized = self.model.SerializeToString()
        del graph.output[:]
        return serialized


def run_reference(graph, batch):
    """Return ONNX Runtime's outputs, without its graph optimizations."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(graph, options).run(None, {GraphBuilder.input: batch})


def run_native(graph, batch, int16=False):
    """Return the native engine's outputs. Unlike a session, this cannot fall back."""
    return Network(compile_plan(graph, int16)).run(batch)


def create_program(graph, int16=False):
    """Return the layers of a serialized graph."""
    return lower_graph(fuse_nodes(translate_model(graph)), int16)


def assert_close_outputs(actual_outputs, expected_outputs, int16=False):
    for actual, expected in zip(actual_outputs, expected_outputs, strict=True):
        tolerance = TOLERANCES[int16] * max(np.abs(expected).max(), 0.1)
        np.testing.assert_allclose(actual, expected, 0, tolerance, equal_nan=False, strict=True)


def assert_matches_reference(builder, *outputs):
    """Compare the engines on a random batch, in FP32."""
    graph, batch = builder.serialize(*outputs), builder.draw_batch()
    assert_close_outputs(run_native(graph, batch), run_reference(graph, batch))
