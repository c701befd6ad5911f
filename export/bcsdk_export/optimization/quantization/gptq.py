"""Selection of INT8 activation ranges, and GPTQ weight rounding, that minimize the output error."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.lib.stride_tricks import sliding_window_view
from onnx import helper, numpy_helper

from bcsdk.engines.base import RuntimeOptions
from bcsdk.types import Array

type QuantizationOverrides = dict[str, list[dict[str, Any]]]  # ONNX Runtime's TensorQuantOverrides

_MAX_WEIGHT_LEVEL = 64  # 7 bits, because sums of 8-bit weights saturate without VNNI
# The number of values and of patches that are sampled from each feature map of each image.
_VALUE_SAMPLE_COUNT = 1024
_PATCH_SAMPLE_COUNT = 128
# The candidate bounds of a range, as fractions of the observed minimum and maximum.
_LOW_FRACTIONS = (1, 0.7, 0.5, 0.35, 0.25, 0.15, 0.1, 0.05)
_HIGH_FRACTIONS = (1, 0.85, 0.7, 0.5, 0.35)
# Wider layers come late in a network, gain little, and need more patches than a few images provide.
_MAX_FAN_IN = 1200
_DAMPING = 0.02
_BLOCK_SIZE = 64


def calibrate_graph(
    model: onnx.ModelProto, nodes: Sequence[onnx.NodeProto], images: Sequence[Array]
) -> QuantizationOverrides:
    """Round the weights of `nodes` in place. Return their scales and their activation ranges."""
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    convolutions = [node for node in nodes if _supports_gptq(node, constants)]
    names = {name for node in nodes for name in (*node.input, *node.output)} - constants.keys()
    image_samples: dict[str, list[Array]] = {name: [] for name in names}
    patches: dict[str, list[Array]] = {node.name: [] for node in convolutions}
    for seed, activations in enumerate(_iter_activations(model, names, images)):
        for name, value in activations.items():
            # Maps of equal size are sampled at equal indices, so the terms of a sum stay paired.
            indices = np.random.default_rng(seed).integers(value.size, size=_VALUE_SAMPLE_COUNT)
            extremes = [value.min(), value.max()]
            image_samples[name].append(np.append(value.ravel()[indices], extremes))
        for node in convolutions:
            kernel_shape = constants[node.input[1]].dims[2:]
            feature_map = activations[node.input[0]][0]
            patches[node.name].append(_sample_patches(feature_map, kernel_shape, seed))

    samples = {name: np.stack(rows) for name, rows in image_samples.items()}
    addends = _find_rectified_addends(nodes)
    overrides: QuantizationOverrides = {
        name: [select_activation_range(values, samples.get(addends.get(name, "")))]
        for name, values in samples.items()
    }
    for node in convolutions:
        weights, bias = (constants[name] for name in node.input[1:])
        inputs = np.concatenate(patches.pop(node.name)).astype(np.float64)
        overrides[weights.name] = [
            {"axis": 0, "scale": np.array(scale, np.float32), "zero_point": np.array(0, np.int8)}
            for scale in round_weights(weights, bias, inputs)
        ]
    return overrides


def select_activation_range(samples: Array, addend_samples: Array | None) -> dict[str, Array]:
    """Select the candidate range with the lowest squared quantization error.

    Each row of `samples` holds one image's sampled values, minimum and maximum. If the tensor is
    added to `addend_samples` before a ReLU, the error that the ReLU removes is ignored.
    """
    values = samples[:, :_VALUE_SAMPLE_COUNT].ravel()
    floor = -np.inf if addend_samples is None else -addend_samples[:, :_VALUE_SAMPLE_COUNT].ravel()

    def compute_error(bounds: tuple[float, float]) -> float:
        scale = (bounds[1] - bounds[0]) / 255
        rounded = np.rint(values.clip(*bounds) / scale) * scale
        return float(np.square(np.maximum(rounded, floor) - np.maximum(values, floor)).sum())

    lows = sorted({min(samples.min(), 0) * fraction for fraction in _LOW_FRACTIONS})
    highs = [max(samples.max(), 1e-12) * fraction for fraction in _HIGH_FRACTIONS]
    low, high = min(itertools.product(lows, highs), key=compute_error)
    return {"rmin": np.array(low, np.float32), "rmax": np.array(high, np.float32)}


def round_weights(weights: onnx.TensorProto, bias: onnx.TensorProto, patches: Array) -> Array:
    """Round `weights` in place with GPTQ (Frantar et al., 2023). Return each channel's scale.

    The weights that are not yet rounded compensate for each input's rounding error on `patches`,
    and `bias` compensates for its mean.
    """
    original = numpy_helper.to_array(weights).reshape(weights.dims[0], -1).astype(np.float64)
    scales: Array = np.abs(original).max(axis=1) / _MAX_WEIGHT_LEVEL + 1e-20
    covariance = np.atleast_2d(np.cov(patches, rowvar=False))
    order = np.argsort(-covariance.diagonal())
    covariance += np.eye(len(covariance)) * (_DAMPING * covariance.diagonal().mean() + 1e-20)
    upper = np.linalg.cholesky(np.linalg.inv(covariance[np.ix_(order, order)])).T
    upper /= upper.diagonal().copy()[:, None]
    levels = original.T[order] / scales
    for start in range(0, len(levels), _BLOCK_SIZE):
        end = min(start + _BLOCK_SIZE, len(levels))
        errors = np.empty_like(levels[start:end])
        for i in range(start, end):
            target = levels[i] - upper[start:i, i] @ errors[: i - start]
            levels[i] = np.rint(target).clip(-_MAX_WEIGHT_LEVEL, _MAX_WEIGHT_LEVEL)
            errors[i - start] = target - levels[i]
        levels[end:] -= upper[start:end, end:].T @ errors
    rounded = (levels[np.argsort(order)] * scales).T
    corrected_bias = numpy_helper.to_array(bias) + (original - rounded) @ patches.mean(axis=0)
    for tensor, value in ((weights, rounded), (bias, corrected_bias)):
        value = value.reshape(tensor.dims).astype(np.float32)
        tensor.CopyFrom(numpy_helper.from_array(value, tensor.name))
    return scales


def _iter_activations(
    model: onnx.ModelProto, names: Collection[str], images: Sequence[Array]
) -> Iterator[dict[str, Array]]:
    """Yield the intermediate tensors in `names` for each image."""
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    del copy.graph.output[:]
    copy.graph.output.extend(helper.make_empty_tensor_value_info(name) for name in sorted(names))
    session = RuntimeOptions(1, "onnxruntime").open_session(copy.SerializeToString())
    for image in images:
        yield dict(zip(sorted(names), session.run(np.atleast_3d(image)[None]), strict=True))


def _supports_gptq(node: onnx.NodeProto, constants: dict[str, onnx.TensorProto]) -> bool:
    """Return whether `node` is an ungrouped, undilated convolution with a bias and low fan-in."""
    if node.op_type != "Conv" or len(constants.keys() & node.input[1:]) < 2:
        return False
    attributes = {a.name: helper.get_attribute_value(a) for a in node.attribute}
    is_dense = attributes.get("group", 1) == 1 and max(attributes.get("dilations", [1])) == 1
    return bool(is_dense and np.prod(constants[node.input[1]].dims[1:]) <= _MAX_FAN_IN)


def _sample_patches(feature_map: Array, kernel_shape: Sequence[int], seed: int) -> Array:
    """Sample input windows of a convolution from a (channels, height, width) map, one per row."""
    padded = np.pad(feature_map, [(0, 0), *((side // 2,) * 2 for side in kernel_shape)])
    windows = sliding_window_view(padded, tuple(kernel_shape), axis=(1, 2))
    height, width = windows.shape[1:3]
    indices = np.random.default_rng(seed).permutation(height * width)[:_PATCH_SAMPLE_COUNT]
    patches: Array = windows[:, indices // width, indices % width].swapaxes(0, 1)
    return patches.reshape(len(indices), -1)


def _find_rectified_addends(nodes: Sequence[onnx.NodeProto]) -> dict[str, str]:
    """Map each tensor whose only consumer is an Add before a ReLU to the other term of that Add."""
    inputs = [name for node in nodes for name in node.input]
    rectified = {node.input[0] for node in nodes if node.op_type == "Relu"}
    return {
        term: other_term
        for node in nodes
        if node.op_type == "Add" and node.output[0] in rectified
        for term, other_term in itertools.permutations(node.input)
        if inputs.count(term) == 1
    }
