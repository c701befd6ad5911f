"""Finds tissue: first on a thumbnail, which selects the tiles to read, and then in each tile.

Tissue is what is stained. Glass, unscanned areas, dust and shadows are nearly gray.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import cv2
import numpy as np

from bcsdk.slides.grid import Block, TileGrid
from bcsdk.slides.reader import Level, Slide
from bcsdk.slides.tiff_levels import DamagedRegionError
from bcsdk.types import Array

MIN_TISSUE_FRACTION = 0.1  # of a tile

# Chroma is the difference between a pixel's largest and smallest channel. A pixel of the thumbnail
# may average tissue with glass.
_MIN_CHROMA = 12
_MIN_THUMBNAIL_CHROMA = 8
_TILE_SAMPLE_SIDE = 24

_MAX_THUMBNAIL_SIDE = 2048
_CHUNK_SIDE = 1024  # in level pixels
_MIN_CHUNK_SIDE = 256
_DAMAGED_COLOR = 150, 90, 150  # counts as tissue, so that the tiles there are read

# Tinted glass is bright, pale and uniform.
_BACKGROUND_SAMPLE_STEP = 8
_MIN_BACKGROUND_LEVEL = 180
_MAX_BACKGROUND_CHROMA = 24
_MAX_BACKGROUND_NOISE = 2
_MIN_BACKGROUND_FRACTION = 0.05


@dataclass(frozen=True)
class Thumbnail:
    """A slide's scanned area, in at most `_MAX_THUMBNAIL_SIDE` pixels per side."""

    pixels: Array
    downsample: float
    background: tuple[int, ...] | None  # the color of the glass, if enough of it is visible


def read_thumbnail(slide: Slide) -> Thumbnail:
    """Reduce the coarsest sufficient level, one chunk at a time."""
    long_side = max(slide.bounds[2:])
    max_downsample = max(2 * long_side / _MAX_THUMBNAIL_SIDE, 1)
    level = [level for level in slide.levels if level.downsample <= max_downsample][-1]
    left, top, width, height = (round(length / level.downsample) for length in slide.bounds)
    halving_count = ((max(width, height) - 1) // _MAX_THUMBNAIL_SIDE).bit_length()
    factor = 1 << halving_count
    pixels = np.empty((max(-(-height // factor), 1), max(-(-width // factor), 1), 3), np.uint8)
    step = _CHUNK_SIDE // factor
    for y, x in itertools.product(*(range(0, side, step) for side in pixels.shape[:2])):
        target = pixels[y : y + step, x : x + step]
        size = target.shape[1] * factor, len(target) * factor
        chunk = _read_chunk(slide, level, left + x * factor, top + y * factor, *size)
        for _ in range(halving_count):  # much faster than averaging by any other factor
            chunk = cv2.resize(chunk, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
        target[:] = chunk
    return Thumbnail(pixels, level.downsample * factor, _estimate_background(pixels))


class TissueMap:
    """The tiles of `grid` that touch tissue on the thumbnail."""

    def __init__(self, thumbnail: Thumbnail, grid: TileGrid) -> None:
        self.mask = _find_stained_pixels(
            thumbnail.pixels, _MIN_THUMBNAIL_CHROMA, thumbnail.background
        )
        self._grid = grid
        self._downsample = thumbnail.downsample

    def iter_blocks(self) -> Iterator[Block]:
        """Yield the blocks that have such tiles, in row-major order."""
        grid = self._grid
        side = grid.block_side
        tops, bottoms = self._get_spans(grid.row_count, len(self.mask))
        lefts, rights = self._get_spans(grid.column_count, self.mask.shape[1])
        for first_row in range(0, grid.row_count, side):
            band = slice(first_row, first_row + side)
            spans = zip(tops[band], bottoms[band], strict=True)
            lines = [self.mask[top:bottom].any(axis=0) for top, bottom in spans]
            sums = np.cumulative_sum(lines, axis=1, include_initial=True)
            has_tissue = sums[:, rights] > sums[:, lefts]
            for first_column in np.unique(np.flatnonzero(has_tissue.any(axis=0)) // side) * side:
                rows, columns = np.nonzero(has_tissue[:, first_column : first_column + side])
                yield Block(rows + first_row, columns + first_column)

    def _get_spans(self, tile_count: int, pixel_count: int) -> tuple[Array, Array]:
        """Return the thumbnail pixels at which the tiles along one axis start and end."""
        edges = np.arange(tile_count) * self._grid.stride
        starts = np.minimum((edges / self._downsample).astype(int), pixel_count - 1)
        ends = np.ceil((edges + self._grid.tile_side) / self._downsample).astype(int)
        return starts, np.minimum(ends, pixel_count)


def find_tissue_tiles(
    region: Array, lefts: Array, tops: Array, side: int, background: tuple[int, ...] | None
) -> Array:
    """Return whether each square of `region` has at least `MIN_TISSUE_FRACTION` of tissue."""
    step = math.ceil(side / _TILE_SAMPLE_SIDE)
    size = region.shape[1] // step, len(region) // step
    sample = cv2.resize(
        region[: size[1] * step, : size[0] * step], size, interpolation=cv2.INTER_NEAREST
    )
    sums = cv2.integral(_find_stained_pixels(sample, _MIN_CHROMA, background) & 1)
    lefts = lefts // step
    tops = tops // step
    side //= step
    rights = lefts + side
    bottoms = tops + side
    counts = sums[bottoms, rights] - sums[bottoms, lefts] - sums[tops, rights] + sums[tops, lefts]
    return np.asarray(counts >= MIN_TISSUE_FRACTION * side**2)


def _find_stained_pixels(
    pixels: Array, min_chroma: int, background: tuple[int, ...] | None
) -> Array:
    """Return 255 for each pixel that has `min_chroma` and differs as much from `background`."""
    red, green, blue = cv2.split(pixels)
    chroma = cv2.max(cv2.max(red, green), blue) - cv2.min(cv2.min(red, green), blue)
    mask: Array = cv2.threshold(chroma, min_chroma - 1, 255, cv2.THRESH_BINARY)[1]
    if background:
        color = np.array(background, float)
        tolerance = min_chroma - 1
        cv2.subtract(mask, cv2.inRange(pixels, color - tolerance, color + tolerance), mask)
    return mask


def _estimate_background(pixels: Array) -> tuple[int, ...] | None:
    sample = pixels[::_BACKGROUND_SAMPLE_STEP, ::_BACKGROUND_SAMPLE_STEP]
    noise = cv2.morphologyEx(sample, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))
    channels = cv2.split(sample)
    darkest = np.minimum.reduce(channels)
    is_glass = np.maximum.reduce(cv2.split(noise)) <= _MAX_BACKGROUND_NOISE
    is_glass &= np.maximum.reduce(channels) - darkest <= _MAX_BACKGROUND_CHROMA
    is_glass &= (darkest >= _MIN_BACKGROUND_LEVEL) & (darkest < 255)  # white is an unscanned area
    if np.count_nonzero(is_glass) < _MIN_BACKGROUND_FRACTION * is_glass.size:
        return None
    return tuple(np.median(sample[is_glass], axis=0).astype(int).tolist())


def _read_chunk(slide: Slide, level: Level, left: int, top: int, width: int, height: int) -> Array:
    try:
        return slide.read_region(level, (left, top, width, height))
    except DamagedRegionError:
        pixels = np.full((height, width, 3), _DAMAGED_COLOR, np.uint8)
    if max(width, height) > _MIN_CHUNK_SIDE:
        offsets = (range(0, side, _MIN_CHUNK_SIDE) for side in (height, width))
        for y, x in itertools.product(*offsets):
            part = pixels[y : y + _MIN_CHUNK_SIDE, x : x + _MIN_CHUNK_SIDE]
            part[:] = _read_chunk(slide, level, left + x, top + y, part.shape[1], len(part))
    return pixels
