"""Lays a grid of tiles over a slide, at a bundle's resolution."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from bcsdk.bundle.input_spec import MAX_MPP, MIN_MPP
from bcsdk.errors import ErrorCode, InputError
from bcsdk.slides.reader import Level, Slide
from bcsdk.types import Array, Box

# A level that is this much coarser than the bundle's resolution is still enlarged, since the next
# finer one may have 16 times the pixels.
MAX_LEVEL_ENLARGEMENT = 1.1
MAX_SLIDE_ENLARGEMENT = 2.2  # a 20x scan for a 40x model

_MAX_AXIS_MISMATCH = 0.05  # between a pixel's width and height
_MAX_SOURCE_SIDE = 4096  # of one tile in its level
_BLOCK_SIDE = 1536  # in level pixels
_MAX_BLOCK_TILES_PER_SIDE = 32
_MPP_REMEDY = "pass the micrometers per pixel of its full resolution with --mpp"


class Block(NamedTuple):
    """The grid positions of neighboring tiles, which are read as one region."""

    rows: Array
    columns: Array


@dataclass(frozen=True)
class TileGrid:
    """The tiles that lie wholly inside a slide's scanned area. Lengths are in level-0 pixels."""

    mpp: float  # of level 0
    left: int
    top: int
    row_count: int
    column_count: int
    tile_side: int
    stride: int
    level: Level  # from which the tiles are read
    input_side: int  # of a tile at the bundle's resolution

    @property
    def source_side(self) -> int:
        """The side of a tile in pixels of `level`."""
        return round(self.tile_side / self.level.downsample)

    @property
    def tile_step(self) -> int:
        """How many positions apart the nearest tiles are that do not overlap."""
        ratio = (self.tile_side - 1) / self.stride
        return max(math.ceil(ratio - 0.05), 1)  # both lengths are rounded

    @property
    def block_side(self) -> int:
        """The side of a block, in positions."""
        count = (_BLOCK_SIDE - self.source_side) * self.level.downsample // self.stride + 1
        return int(min(max(count, 1), _MAX_BLOCK_TILES_PER_SIDE))

    def get_origins(self, rows: Array, columns: Array) -> tuple[Array, Array]:
        """Return the left edges of `columns` and the top edges of `rows`."""
        return self.left + columns * self.stride, self.top + rows * self.stride

    def locate_block(self, block: Block) -> tuple[Box, Array, Array]:
        """Return the region of `level` that holds `block`, and each tile's left and top in it."""
        lefts, tops = (
            np.rint(edges / self.level.downsample).astype(int) for edges in self.get_origins(*block)
        )
        left = int(lefts.min())
        top = int(tops.min())
        width = int(lefts.max()) - left + self.source_side
        height = int(tops.max()) - top + self.source_side
        return (left, top, width, height), lefts - left, tops - top

    def iter_tiles(self, region: Array, lefts: Array, tops: Array) -> Iterator[Array]:
        """Cut tiles from a region of `level`, and scale them to the bundle's resolution."""
        side = self.source_side
        size = self.input_side, self.input_side
        method = cv2.INTER_AREA if side > self.input_side else cv2.INTER_LINEAR
        for left, top in zip(lefts.tolist(), tops.tolist(), strict=True):
            yield cv2.resize(region[top : top + side, left : left + side], size, None, 0, 0, method)


def create_grid(
    slide: Slide, slide_mpp: float, model_mpp: float, input_side: int, input_stride: int
) -> TileGrid:
    """Return the grid for tiles of `input_side` pixels, `input_stride` apart, at `model_mpp`."""
    scale = model_mpp / slide_mpp
    if scale * MAX_SLIDE_ENLARGEMENT < 1:
        raise InputError(
            f"the slide has {slide_mpp:.4g} um/px, which is too coarse for a model of "
            f"{model_mpp:g} um/px; if that resolution is wrong, {_MPP_REMEDY}",
            ErrorCode.UNSUITABLE_IMAGE,
        )
    max_downsample = max(scale * MAX_LEVEL_ENLARGEMENT, 1)
    level = [level for level in slide.levels if level.downsample <= max_downsample][-1]
    tile_side = round(input_side * scale)
    stride = max(round(input_stride * scale), 1)
    left, top, width, height = slide.bounds
    if tile_side > min(width, height):
        raise InputError(
            f"the slide is {width}x{height}, which at {slide_mpp:.4g} um/px is smaller than one "
            f"tile of {tile_side}x{tile_side}; if that resolution is wrong, {_MPP_REMEDY}",
            ErrorCode.UNSUITABLE_IMAGE,
        )
    row_count, column_count = ((side - tile_side) // stride + 1 for side in (height, width))
    grid = TileGrid(
        slide_mpp, left, top, row_count, column_count, tile_side, stride, level, input_side
    )
    if grid.source_side > _MAX_SOURCE_SIDE:
        raise InputError(
            f"one tile is {grid.source_side} pixels wide in the slide's nearest level, over the "
            f"limit of {_MAX_SOURCE_SIDE}; save the slide with a level near {model_mpp:g} um/px",
            ErrorCode.LIMIT_EXCEEDED,
        )
    return grid


def get_recorded_mpp(slide: Slide) -> float:
    """Return the slide's own resolution. Raise InputError if it is missing or implausible."""
    if slide.recorded_mpp is None:
        problem = "the slide does not record its resolution"
    else:
        x, y = slide.recorded_mpp
        if not (MIN_MPP <= x <= MAX_MPP and MIN_MPP <= y <= MAX_MPP):
            problem = f"the slide records {x:.4g} um/px, which no microscope has"
        elif abs(x / y - 1) > _MAX_AXIS_MISMATCH:
            problem = f"the slide records pixels of {x:.4g} by {y:.4g} um, which are not square"
        else:
            return float(f"{(x + y) / 2:.6g}")
    raise InputError(f"{problem}; {_MPP_REMEDY}", ErrorCode.UNSUITABLE_IMAGE)
