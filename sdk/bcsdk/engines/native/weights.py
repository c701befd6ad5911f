"""Chooses each convolution's algorithm, and packs its weights as the kernels read them."""

import math

import numpy as np

from bcsdk.engines.native.graph import Convolution
from bcsdk.engines.native.plan import BLOCK_STEPS, PANEL_COLUMNS, UNROLLED_STEPS, round_up
from bcsdk.engines.native.views import Buffer
from bcsdk.types import Array

COLUMN_NORM = 65535  # see kRowNorm in kernels/native/simd/network/packing.cpp
_MAX_INT16 = 32767
_WINOGRAD_POINTS = {2: (0, 1, -1), 4: (0, 2 / 3, -2 / 3, 1.5, -1.5)}

# A cost model in cycles, from an AVX2 core. Each dictionary is keyed by whether it is INT16.
_MULTIPLIES_PER_CYCLE = {False: 15, True: 24}
_WEIGHTS_PER_CYCLE = {False: 1.25, True: 2.5}  # from main memory
_PACKING_CYCLES = {False: 0.15, True: 0.45}  # for each value of a row
_TRANSFORM_CYCLES = 0.5  # for each input and output value at each of Winograd's positions


def choose_tile_size(node: Convolution, is_int16: bool) -> int:
    """Return the fastest Winograd tile size, or 0 for a direct convolution."""
    if "scale" in node.operands or any(window[:3] != (3, 1, 1) for window in node.windows):
        return 0
    depth = node.weights.shape[1]
    column_count = round_up(len(node.weights) // node.group_count, 8)

    def estimate_cycles(tile_size: int) -> float:
        tap_count = (tile_size + 2) ** 2 if tile_size else 9
        row_count = math.prod(math.ceil(size / (tile_size or 1)) for size in node.shape[2:])
        padded_depth = round_up(depth, 8) if tile_size else depth
        tap_cycles = padded_depth * column_count / _MULTIPLIES_PER_CYCLE[is_int16]
        tap_cycles += padded_depth * _PACKING_CYCLES[is_int16]
        if tile_size:
            tap_cycles += (padded_depth + column_count) * _TRANSFORM_CYCLES
        fetch_cycles = depth * column_count / _WEIGHTS_PER_CYCLE[is_int16]
        shorter, longer = sorted((row_count * tap_cycles, fetch_cycles))
        return tap_count * (longer + shorter / 4)  # fetching overlaps most of the computation

    return min((0, *_WINOGRAD_POINTS), key=estimate_cycles)


def create_product_weights(node: Convolution, tile_size: int, is_int16: bool) -> Buffer:
    """Return the packed weights of a direct or Winograd convolution."""
    position_count = (tile_size + 2) ** 2 if tile_size else 1
    depth = node.weights.shape[1] if tile_size else node.weights[0].size
    step_count = round_up(math.ceil(depth / 2) if is_int16 else depth, UNROLLED_STEPS)
    scale_count = math.ceil(step_count / BLOCK_STEPS) if is_int16 else 0
    column_count = round_up(len(node.weights) // node.group_count, PANEL_COLUMNS)

    def pack_weights() -> Array:
        weights = node.weights.reshape(node.group_count, -1, *node.weights.shape[1:])
        panels = _pad_axis(weights, 1, PANEL_COLUMNS).reshape(-1, PANEL_COLUMNS, *weights.shape[2:])
        return np.stack([_pack_panel(panel, tile_size, is_int16) for panel in panels])

    word_count = node.group_count * position_count * column_count * (step_count + scale_count)
    return Buffer(word_count, pack_weights)


def pack_depthwise_weights(weights: Array) -> Array:
    """Return (channel, 1, row, column) weights as [panel][tap][channel], flattened."""
    panels = _pad_axis(weights, 0, PANEL_COLUMNS).reshape(-1, PANEL_COLUMNS, weights[0].size)
    return panels.swapaxes(1, 2).ravel()


def transform_filters(weights: Array, tile_size: int) -> Array:
    """Return (column, channel, 3, 3) weights as Winograd's (position, channel, column)."""
    points = _WINOGRAD_POINTS[tile_size]
    rows = [np.array([1, p, p * p]) / math.prod(p - q for q in points if q != p) for p in points]
    matrix = np.array([*rows, [0, 0, 1]])
    taps = weights.transpose(2, 3, 1, 0).reshape(9, -1)
    transformed: Array = np.kron(matrix, matrix) @ taps
    return transformed.astype(np.float32).reshape(-1, weights.shape[1], len(weights))


def quantize_block(block: Array) -> tuple[Array, Array]:
    """Return (..., depth, column) weights as int16, and each column's scale."""
    max_norm = COLUMN_NORM - math.sqrt(block.shape[-2])  # rounding lengthens a column by less
    norms = np.sqrt(np.einsum("...dc,...dc->...c", block, block, dtype=np.float64))[..., None, :]
    scales = np.maximum(norms / max_norm, np.abs(block).max(axis=-2, keepdims=True) / _MAX_INT16)
    scales = np.maximum(scales, np.finfo(np.float32).tiny).astype(np.float32)
    return np.rint(block / scales).astype(np.int16), scales


def _pack_panel(weights: Array, tile_size: int, is_int16: bool) -> Array:
    """Return (column, channel, row, column) weights as (position, step, column) words."""
    if tile_size:
        matrices = transform_filters(weights, tile_size)
    else:
        matrices = weights.transpose(2, 3, 1, 0).reshape(1, -1, PANEL_COLUMNS)
    if not is_int16:
        return _pad_axis(matrices, 1, UNROLLED_STEPS).view(np.uint32)
    matrices = _pad_axis(matrices, 1, 2 * UNROLLED_STEPS)
    parts = []
    for start in range(0, matrices.shape[1], 2 * BLOCK_STEPS):
        values, scales = quantize_block(matrices[:, start : start + 2 * BLOCK_STEPS])
        low, high = np.split(values.view(np.uint16).astype(np.uint32), 2, axis=1)
        parts += [low | high << 16, scales.view(np.uint32)]
    return np.concatenate(parts, axis=1)


def _pad_axis(array: Array, axis: int, unit: int) -> Array:
    padding = [(0, -size % unit if index == axis else 0) for index, size in enumerate(array.shape)]
    return np.pad(array, padding) if padding[axis][1] else array
