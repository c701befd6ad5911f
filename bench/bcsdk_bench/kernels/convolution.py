"""The native engine's convolutions, compared with the CPU's peak rate and with ONNX Runtime."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from bcsdk.engines.native.compiler import compile_plan
from bcsdk_bench.baselines.engines import open_onnxruntime_session
from bcsdk_bench.kernels.benchmark import KernelBenchmark
from bcsdk_bench.measurement.peak import get_precision_name, measure_peak_rate
from bcsdk_bench.scenarios.layer_profile import create_random_case
from bcsdk_kernels.network import Network, has_fast_int16


class _Layer(NamedTuple):
    channel_count: int  # of the output
    kernel_size: int = 1
    stride: int = 1
    is_depthwise: bool = False
    activation: str | None = "Relu"


class _Case(NamedTuple):
    kind: str
    title: str
    side: int
    channel_count: int  # of the input
    layers: Sequence[_Layer]


def _create_inverted_residual(channel_count: int, kernel_size: int) -> list[_Layer]:
    return [
        _Layer(6 * channel_count, activation="Silu"),
        _Layer(6 * channel_count, kernel_size, is_depthwise=True, activation="Silu"),
        _Layer(channel_count, activation=None),
    ]


# The shapes are ResNet-50's, EfficientNet-B0's and MobileNet's. Layers repeat, so that converting
# the input to each engine's layout is a small part of the time.
_CASES = (
    _Case("pointwise", "64 to 256 to 64", 56, 64, [_Layer(256), _Layer(64)] * 4),
    _Case("pointwise", "256 to 1024 to 256", 14, 256, [_Layer(1024), _Layer(256)] * 4),
    _Case("winograd", "3x3, 64 channels", 56, 64, [_Layer(64, 3)] * 4),
    _Case("winograd", "3x3, 256 channels", 14, 256, [_Layer(256, 3)] * 4),
    _Case("winograd", "3x3, 512 channels", 7, 512, [_Layer(512, 3)] * 4),
    _Case("direct", "7x7, stride 2, 3 to 64", 224, 3, [_Layer(64, 7, 2)]),
    _Case("direct", "3x3, stride 2, 256 channels", 28, 256, [_Layer(256, 3, 2)]),
    _Case("depthwise", "3x3, 256 channels", 28, 256, [_Layer(256, 3, is_depthwise=True)] * 8),
    _Case("inverted residual", "3x3, 24 channels", 56, 24, _create_inverted_residual(24, 3) * 2),
    _Case("inverted residual", "5x5, 112 channels", 14, 112, _create_inverted_residual(112, 5) * 2),
)


def create_benchmarks(thread_count: int, with_peers: bool) -> Iterator[KernelBenchmark]:
    """Yield each case in FP32, and in INT16 where this CPU gains from it. The peer runs FP32."""
    for case in _CASES:
        graph = _create_graph(case)
        session = open_onnxruntime_session(graph, thread_count) if with_peers else None
        for int16 in (False, True) if has_fast_int16() else (False,):
            network = Network(compile_plan(graph, int16), thread_count)
            batch = create_random_case(network)
            multiply_count = sum(count for _, count, _ in network.profile(batch))
            yield KernelBenchmark(
                f"{case.kind}, {get_precision_name(int16)}",
                f"{case.title}, {case.side}x{case.side} px, layers {len(case.layers)}",
                functools.partial(network.run, batch),
                {"ONNX Runtime": functools.partial(session.run, None, {"pixels": batch})}
                if session
                else {},
                peak_seconds=multiply_count / measure_peak_rate(int16) / thread_count,
            )


def _create_graph(case: _Case) -> bytes:
    """Return a graph from uint8 pixels, through the layers, to the mean of each channel."""
    rng = np.random.default_rng(0)
    nodes: list[Any] = []
    constants: list[Any] = []

    def add_node(op_type: str, *inputs: str, **attributes: Any) -> str:
        nodes.append(helper.make_node(op_type, inputs, [f"value{len(nodes)}"], **attributes))
        return str(nodes[-1].output[0])

    value = add_node(
        "Transpose", add_node("Cast", "pixels", to=TensorProto.FLOAT), perm=[0, 3, 1, 2]
    )
    input_count = case.channel_count
    gain = 1 / 255  # the first layer also scales the pixels
    for channel_count, size, stride, is_depthwise, activation in case.layers:
        group_count = channel_count if is_depthwise else 1
        weights = rng.standard_normal(
            (channel_count, input_count // group_count, size, size), np.float32
        )
        weights *= gain * (2 / weights[0].size) ** 0.5
        constants.append(numpy_helper.from_array(weights, f"weights{len(constants)}"))
        window = {"strides": [stride] * 2, "pads": [size // 2] * 4}
        value = add_node("Conv", value, constants[-1].name, group=group_count, **window)
        if activation == "Silu":
            value = add_node("Mul", value, add_node("Sigmoid", value))
        elif activation:
            value = add_node(activation, value)
        input_count = channel_count
        gain = 1
    means = add_node("Flatten", add_node("GlobalAveragePool", value))
    input_shape = 1, case.side, case.side, case.channel_count
    graph = helper.make_graph(
        nodes,
        case.kind,
        [helper.make_tensor_value_info("pixels", TensorProto.UINT8, input_shape)],
        [helper.make_tensor_value_info(means, TensorProto.FLOAT, [1, input_count])],
        constants,
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)
    return bytes(model.SerializeToString())
