"""Render heatmaps over their source image, as PNG files."""

import io
from collections.abc import Sequence

import cv2
import numpy as np
from PIL import Image

from bcsdk.types import Array, Box, Region

# Overlays are uncompressed, with a palette of gray levels times tints. Writing one in RGB, or
# compressed, would add a third to the run time of a small network.
_GRAY_LEVEL_COUNT = 28
_TINT_COUNT = 9
_OUTLINE_INDEX = _GRAY_LEVEL_COUNT * _TINT_COUNT
_HEATMAP_SIDE = 128  # heatmaps are smooth, so they are computed at this size and then upscaled


def _create_palette(negative: tuple[int, int, int], positive: tuple[int, int, int]) -> bytes:
    """Create a palette from the RGB offsets for the heatmap values -1 and 1."""
    ramp = np.linspace(-1, 1, _TINT_COUNT)[:, None]
    tints = np.abs(ramp) * np.where(ramp < 0, negative, positive)
    grays = np.linspace(0, 255, _GRAY_LEVEL_COUNT)[:, None, None]
    # Lower contrast under a tint keeps it visible on black and on white.
    colors = 128 + (grays - 128) * (1 - np.abs(ramp) / 4) + tints
    return bytes([*colors.round().clip(0, 255).astype(int).flat, 255, 220, 0])  # and the outline


EVIDENCE_PALETTE = _create_palette((-80, 5, 110), (120, -15, -90))
ATTENTION_PALETTE = _create_palette((20, -60, 20), (-50, 80, -50))


class OverlayCanvas:
    """An image in grayscale, at most `max_side` pixels per side. Heatmaps cover `box`."""

    def __init__(self, pixels: Array, box: Box, max_side: int) -> None:
        height, width = pixels.shape[:2]
        gray = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY) if pixels.ndim == 3 else pixels
        if max(height, width) > max_side:
            size = [max(round(n * max_side / max(height, width)), 1) for n in (width, height)]
            # Resizing by exactly 2 averages, and is much faster than averaging by other factors.
            while min(gray.shape) > 1 and max(gray.shape) >= 2 * max_side:
                gray = cv2.resize(gray, (gray.shape[1] // 2, len(gray) // 2))
            gray = cv2.resize(gray, size)
        levels = cv2.convertScaleAbs(gray, alpha=(_GRAY_LEVEL_COUNT - 1) / (256**gray.itemsize - 1))
        self._gray_indices = levels * np.uint8(_TINT_COUNT)
        self._box = box
        self._box_slices = _get_region_slices(box, (0, 0, width, height), gray.shape)

    def compute_heatmap(self, grids: Array, regions: Sequence[Region]) -> Array:
        """Average the grids over their regions of the box, and scale to a peak magnitude of 1."""
        side = 2 * _HEATMAP_SIDE if len(regions) > 1 else _HEATMAP_SIDE
        total, count = np.zeros((2, side, side), np.float32)
        for grid, region in zip(grids.astype(np.float32), regions, strict=True):
            area = _get_region_slices(region, self._box, total.shape)
            total[area] += cv2.resize(grid, total[area].shape[::-1], interpolation=cv2.INTER_CUBIC)
            count[area] += 1
        mean = total / np.maximum(count, 1)
        return np.asarray(mean / (np.abs(mean).max() or 1))

    def render_png(self, heatmap: Array, palette: bytes) -> bytes:
        """Tint the box with `heatmap`, outline it, and encode the image."""
        rows, columns = area = self._box_slices
        indices = self._gray_indices + np.uint8(_TINT_COUNT // 2)
        levels = cv2.convertScaleAbs(heatmap, alpha=127.5, beta=127.5)
        tints = cv2.convertScaleAbs(
            cv2.resize(levels, indices[area].shape[::-1]), alpha=(_TINT_COUNT - 1) / 255
        )
        np.add(self._gray_indices[area], tints, out=indices[area])
        # The outline lies just outside the box, so it is invisible if the box is the whole image.
        cv2.rectangle(
            indices, (columns.start - 1, rows.start - 1), (columns.stop, rows.stop), _OUTLINE_INDEX
        )
        image = Image.fromarray(indices)
        image.putpalette(palette)
        image.save(output := io.BytesIO(), "PNG", compress_level=0)
        return output.getvalue()


def average_heatmaps(heatmaps: Sequence[Array]) -> Array:
    """Average heatmaps with equal weights, so that they cancel where they disagree."""
    size = max(heatmap.shape for heatmap in heatmaps)
    return np.asarray(np.mean([cv2.resize(heatmap, size) for heatmap in heatmaps], axis=0))


def _get_region_slices(region: Region, extent: Region, shape: Sequence[int]) -> tuple[slice, slice]:
    """Return the non-empty row and column slices of `region` in an array that covers `extent`."""

    def get_slice(axis: int, size: int) -> slice:
        offset = region[axis] - extent[axis]
        scale = size / extent[axis + 2]
        start = min(round(offset * scale), size - 1)
        return slice(start, max(round((offset + region[axis + 2]) * scale), start + 1))

    return get_slice(1, shape[0]), get_slice(0, shape[1])
