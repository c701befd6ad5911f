"""Convolutions, pools and matrix products."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from bcsdk.engines.native.graph import Concat, Convolution, Node, Pool, Value
from bcsdk.engines.native.plan import Operation, Window
from bcsdk.engines.native.translation.arithmetic import apply_operation, reduce_axes
from bcsdk.engines.native.translation.shapes import pad_value
from bcsdk.engines.native.translation.values import (
    Operators,
    create_map,
    read_integers,
    require,
    require_constant,
    require_float_node,
    reshape_value,
)
from bcsdk.engines.native.views import collapse_repeats

_MAX_WINDOW_VALUE = 255  # kMaxWindowValue in kernels/native/src/network/validation.cpp
_AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


def _create_windows(
    image: Node,
    kernel_shape: Sequence[int],
    *,
    strides: Sequence[int] = (1, 1),
    dilations: Sequence[int] = (1, 1),
    pads: Sequence[int] = (0, 0, 0, 0),
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
) -> tuple[tuple[Window, Window], list[int]]:
    """Return the windows that ONNX's attributes describe, and the output's height and width."""
    parameters = [read_integers(values) for values in (kernel_shape, strides, dilations, pads)]
    lengths = [len(values) for values in (image.shape, *parameters)]
    require(lengths == [4, 2, 2, 2, 4], "it must be two-dimensional")
    require(auto_pad in _AUTO_PADS, f"auto_pad is {auto_pad!r}")
    require(auto_pad == "NOTSET" or not any(pads), "it has both auto_pad and pads")
    require(min(*strides, *dilations, *kernel_shape) > 0 <= min(pads), "a window is invalid")
    windows, sides = [], []
    for axis, side in enumerate(image.shape[2:]):
        stride = strides[axis]
        extent = (kernel_shape[axis] - 1) * dilations[axis] + 1
        before, after = pads[axis::2]
        if auto_pad in ("SAME_UPPER", "SAME_LOWER"):
            total = (math.ceil(side / stride) - 1) * stride + extent - side
            require(total >= -1, "auto_pad crops the image")  # -1 only omits the last pixel
            total = max(total, 0)
            before = (total + (auto_pad == "SAME_LOWER")) // 2
            after = total - before
        require(max(extent, stride, before) <= _MAX_WINDOW_VALUE, "its window is too large")
        require(side + before + after >= extent or ceil_mode, "the window exceeds the image")
        count = (side + before + after - extent + (stride - 1 if ceil_mode else 0)) // stride + 1
        if ceil_mode and (count - 1) * stride >= side + before:
            count -= 1  # that window would start in the padding
        windows.append(Window(kernel_shape[axis], stride, dilations[axis], before))
        sides.append(count)
    return (windows[0], windows[1]), sides


def _remove_zero_padding(image: Node, windows: tuple[Window, Window]) -> tuple[Node, list[Window]]:
    """Return the image inside explicit zero padding, and windows that imply that padding."""
    result = list(windows)
    while isinstance(image, Concat) and image.axis >= 2 and len(image.list_dependencies()) == 1:
        parts = list(image.operands.values())
        if any(not isinstance(part, Node) and collapse_repeats(part).any() for part in parts):
            break
        (inner,) = image.list_dependencies()
        index = next(index for index, part in enumerate(parts) if part is inner)
        window = result[image.axis - 2]
        before = sum(part.shape[image.axis] for part in parts[:index])
        result[image.axis - 2] = window._replace(padding=window.padding + before)
        image = inner
    return image, result


def _translate_conv(
    value: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    **attributes: Any,
) -> Value:
    image = require_float_node(value)
    weights = require_constant(weights).astype(np.float32, copy=False)
    require(tuple(kernel_shape) in ((), weights.shape[2:]), "kernel_shape differs from the weights")
    windows, sides = _create_windows(image, weights.shape[2:], **attributes)
    require(weights.shape[1] * group == image.shape[1], "its weights have other channels")
    require(len(weights) % group == 0, "group does not divide its outputs")
    require(bias is None or bias.shape == weights.shape[:1], "its bias has other channels")
    image, (vertical, horizontal) = _remove_zero_padding(image, windows)
    return Convolution(
        shape=(image.shape[0], len(weights), *sides),
        operands={"input": image},
        windows=(vertical, horizontal),
        weights=weights,
        bias=np.broadcast_to(require_constant(0.0 if bias is None else bias), len(weights)),
        group_count=group,
    )


def _translate_pool(
    operation: Operation,
    value: Value,
    *,
    count_include_pad: int = 0,
    storage_order: int = 0,
    **attributes: Any,
) -> Value:
    image = require_float_node(value)
    windows, sides = _create_windows(image, **attributes)
    pads = attributes.pop("pads", (0, 0, 0, 0))
    require(all(window.dilation == 1 for window in windows), "it is dilated")
    require(all(pad < windows[i % 2].size for i, pad in enumerate(pads)), "a pad exceeds a window")
    if count_include_pad:
        require(attributes.get("auto_pad", "NOTSET") in ("NOTSET", "VALID"), "it counts auto_pad")
        image = require_float_node(pad_value(image, pads, axes=(2, 3)))
        windows, _ = _create_windows(image, **attributes)
    shape = (*image.shape[:2], *sides)
    return Pool(shape=shape, operands={"input": image}, windows=windows, operation=operation)


def _translate_gemm(
    value: Value,
    matrix: Value,
    addend: Value | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    rows = require_float_node(value)
    weights = require_constant(matrix) if transB else require_constant(matrix).T
    require(not transA and len(rows.shape) == weights.ndim == 2, "its input must be rows")
    require(weights.shape[1] == rows.shape[1], "its inputs' shapes do not match")
    product = Convolution(
        shape=(rows.shape[0], len(weights)),
        operands={"input": rows},
        weights=(alpha * weights).astype(np.float32)[..., None, None],
        bias=np.zeros(len(weights)),
    )
    if addend is None:
        return product
    if beta != 1:
        addend = apply_operation(Operation.MULTIPLY, addend, np.array(beta, np.float32))
    return apply_operation(Operation.ADD, product, addend)


def _translate_matmul(left: Value, right: Value) -> Value:
    if not isinstance(right, Node):
        return _translate_gemm(left, right)
    # Both depend on the input. That is rare, and fast enough only for a vector and a matrix.
    require(len(left.shape) == len(right.shape) == 3 and left.shape[1] == 1, "both are matrices")
    require(left.shape[2] == right.shape[1], "its inputs' shapes do not match")
    column = reshape_value(left, (left.shape[0], left.shape[2], 1))
    return reduce_axes(Operation.ADD, create_map(Operation.MULTIPLY, column, right), 1)


OPERATORS: Operators = {
    "Conv": _translate_conv,
    "MaxPool": functools.partial(_translate_pool, Operation.MAXIMUM),
    "AveragePool": functools.partial(_translate_pool, Operation.MEAN),
    "Gemm": _translate_gemm,
    "MatMul": _translate_matmul,
}
