"""Compute class activation maps from a network's feature maps and its head.

The head reads a feature vector, which is the mean of one vector per cell of the last feature map.
A cell's activation is the network's log odds plus their directional derivative from that mean
towards the cell's vector. The cells therefore average to the log odds, and differ by a constant
from Grad-CAM before its ReLU. Earlier maps that the head also reads are pooled to the same grid.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from bcsdk.engines.base import Session
from bcsdk.explain.cam.graph_split import CamUnavailableError, GraphSplit
from bcsdk.types import Array

_STEP_SIZE = 1 / 256  # of the finite difference; for a linear head, any step is exact
_PROBABILITY_TOLERANCE = 1e-3


@dataclass(frozen=True)
class CamHead:
    """A network's head as a separate session. Its methods take the extended graph's outputs."""

    split: GraphSplit
    session: Session
    output_index: int
    to_probabilities: Callable[[Array], Array]  # from that output to the bundle's classes
    target_mask: Array  # the classes whose log odds against the others are mapped

    def get_gates(self, outputs: Sequence[Array]) -> list[Array]:
        """Return each attention gate, with shape (images, height, width)."""
        return [gate[:, 0] for gate in outputs[len(outputs) - self.split.gate_count :]]

    def compute_activations(self, outputs: Sequence[Array]) -> Array:
        """Return log odds of shape (images, height, width), or raise CamUnavailableError."""
        features = self.split.feature_outputs
        end = len(outputs) - self.split.gate_count
        feature_maps = [
            output if feature.is_channels_first else output.transpose(0, 3, 1, 2)
            for feature, output in zip(features, outputs[end - len(features) : end], strict=True)
        ]
        grid_shape = min(feature_map.shape[2:] for feature_map in feature_maps)
        probabilities = self.to_probabilities(outputs[self.output_index])
        activations = []
        for expected, *image_maps in zip(probabilities, *feature_maps, strict=True):
            cell_vectors = [
                _pool_cells(feature_map, grid_shape)
                if feature.is_pooled
                else _isolate_cells(feature_map, grid_shape, feature.is_channels_first)
                for feature, feature_map in zip(features, image_maps, strict=True)
            ]
            log_odds = self._compute_cell_log_odds(np.hstack(cell_vectors), expected)
            activations.append(log_odds.reshape(grid_shape))
        return np.stack(activations)

    def _compute_cell_log_odds(self, cell_vectors: Array, expected_probabilities: Array) -> Array:
        mean = cell_vectors.mean(axis=0)
        # Row 0 is the mean, and each other row is one step from it towards a cell.
        rows = np.empty((len(cell_vectors) + 1, len(mean)), np.float32)
        np.multiply(cell_vectors, _STEP_SIZE, out=rows[1:])
        rows[1:] += (1 - _STEP_SIZE) * mean
        rows[0] = mean
        try:
            probabilities = self.to_probabilities(self.session.run(rows)[0])
        except Exception as error:  # the engines' exception types have no other common base
            raise CamUnavailableError(f"its network's head does not run alone: {error}") from None
        mask = self.target_mask
        if probabilities.shape != (len(rows), len(mask)) or not probabilities.min() > 0:
            raise CamUnavailableError("its network's head gives no positive probability per class")
        logits = self.split.temperature * np.log(probabilities, dtype=np.float64)
        base = logits[0]
        errors = np.abs(np.exp(base - np.logaddexp.reduce(base)) - expected_probabilities)
        if not errors.max() < _PROBABILITY_TOLERANCE:
            raise CamUnavailableError("its network's head does not reproduce the network's output")
        target_logit = np.logaddexp.reduce(base[mask])
        other_logit = np.logaddexp.reduce(base[~mask])
        gradient = np.where(mask, 1, -1) * np.exp(base - np.where(mask, target_logit, other_logit))
        derivatives = (logits[1:] - base) @ gradient / _STEP_SIZE
        return np.asarray(derivatives - derivatives.mean() + (target_logit - other_logit))


def _pool_cells(feature_map: Array, grid_shape: tuple[int, ...]) -> Array:
    """Average a (channels, height, width) map to the grid, and return (cells, channels)."""
    channel_count, height, width = feature_map.shape
    if (height, width) != grid_shape:  # with the channels stacked vertically, no cell spans two
        size = grid_shape[1], channel_count * grid_shape[0]
        feature_map = cv2.resize(feature_map.reshape(-1, width), size, interpolation=cv2.INTER_AREA)
    return feature_map.reshape(channel_count, -1).T


def _isolate_cells(
    feature_map: Array, grid_shape: tuple[int, ...], is_channels_first: bool
) -> Array:
    """Return for each cell the flattened map with the other cells zeroed, times the cell count."""
    height, width = feature_map.shape[1:]
    grid_rows = np.arange(height) * grid_shape[0] // height
    cell_indices = grid_rows[:, None] * grid_shape[1] + np.arange(width) * grid_shape[1] // width
    cell_count = grid_shape[0] * grid_shape[1]
    masks = np.arange(cell_count)[:, None, None, None] == cell_indices
    maps: Array = masks * (cell_count * feature_map)
    return (maps if is_channels_first else maps.transpose(0, 2, 3, 1)).reshape(cell_count, -1)
