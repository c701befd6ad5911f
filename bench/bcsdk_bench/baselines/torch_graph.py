"""Runs a convolutional ONNX graph in eager PyTorch, for a bundle whose trained model is absent.

Export has folded the batch normalizations, so this is a little faster than the original module.
"""

from collections.abc import Callable, Sequence
from typing import Any

import onnx
import torch
from onnx import helper, numpy_helper
from torch.nn import functional

from bcsdk_bench.baselines.backend import Array, NetworkFunction


def _convolve(
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    strides: Sequence[int] = (1, 1),
    pads: Sequence[int] = (0, 0, 0, 0),
    dilations: Sequence[int] = (1, 1),
    group: int = 1,
    **_: Any,
) -> Any:
    top, left, bottom, right = pads
    if (top, left) != (bottom, right):
        x = functional.pad(x, (left, right, top, bottom))
        top = left = 0
    return functional.conv2d(x, weight, bias, strides, (top, left), dilations, group)


def _pad(x: Any, pads: Any, value: Any = None, **_: Any) -> Any:
    pairs = pads.reshape(2, -1).T.flip(0)
    return functional.pad(x, pairs.flatten().tolist(), value=0 if value is None else value.item())


def _reduce_mean(x: Any, axes: Any, keepdims: int = 1, **_: Any) -> Any:
    return x.mean([*map(int, axes)], keepdim=bool(keepdims))


def _reshape(x: Any, shape: Any, **_: Any) -> Any:
    return x.reshape([size or x.shape[axis] for axis, size in enumerate(shape.tolist())])


def _multiply_matrices(x: Any, weight: Any, bias: Any = None, transB: int = 0, **_: Any) -> Any:
    return functional.linear(x, weight if transB else weight.T, bias)


_OPERATORS: dict[str, Callable[..., Any]] = {
    "Add": torch.add,
    "BatchNormalization": lambda x, scale, bias, mean, variance, epsilon=1e-5, **_: (
        functional.batch_norm(x, mean, variance, scale, bias, eps=epsilon)
    ),
    "Cast": lambda x, **_: x.float(),
    "Clip": torch.clamp,
    "Concat": lambda *inputs, axis: torch.cat(inputs, axis),
    "Conv": _convolve,
    "Div": torch.div,
    "Flatten": lambda x, axis=1: x.flatten(axis),
    "Gemm": _multiply_matrices,
    "GlobalAveragePool": lambda x: x.mean((2, 3), keepdim=True),
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: (alpha * x + beta).clamp(0, 1),
    "HardSwish": functional.hardswish,
    "MaxPool": lambda x, kernel_shape, strides=1, pads=(0, 0), **_: functional.max_pool2d(
        x, kernel_shape, strides, pads[:2]
    ),
    "MatMul": torch.matmul,
    "Mul": torch.mul,
    "Pad": _pad,
    "ReduceMean": _reduce_mean,
    "Relu": torch.relu,
    "Reshape": _reshape,
    "Sigmoid": torch.sigmoid,
    "Softmax": lambda x, axis=-1: x.softmax(axis),
    "Sub": torch.sub,
    "Transpose": lambda x, perm: x.permute(perm),
}


def load_torch_graph(path: str) -> NetworkFunction:
    """Load the graph at `path`. Raise ValueError if it has an operator that is not listed here."""
    graph = onnx.load(path).graph
    if unsupported := {node.op_type for node in graph.node} - _OPERATORS.keys():
        raise ValueError(f"the PyTorch baseline lacks {', '.join(sorted(unsupported))}")
    constants = {item.name: torch.tensor(numpy_helper.to_array(item)) for item in graph.initializer}
    output_names = [output.name for output in graph.output]
    last_readers = {name: index for index, node in enumerate(graph.node) for name in node.input}
    steps = [
        (
            _OPERATORS[node.op_type],
            list(node.input),
            {item.name: helper.get_attribute_value(item) for item in node.attribute},
            node.output[0],
            {name for name in node.input if last_readers[name] == index} - {"", *output_names},
        )
        for index, node in enumerate(graph.node)
    ]

    @torch.inference_mode()
    def run_network(batch: Array) -> Sequence[Array]:
        values = constants | {graph.input[0].name: torch.tensor(batch)}
        for function, inputs, attributes, output, dead_names in steps:
            values[output] = function(*map(values.get, inputs), **attributes)
            for name in dead_names:
                del values[name]
        return [values[name].numpy() for name in output_names]

    return run_network
