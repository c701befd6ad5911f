"""Stages for H&E images: tissue masking, stain normalization and tiling."""

import math
from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, field

from bcsdk.stages.base import (
    DYNAMIC,
    BuildContext,
    FilterStage,
    ImageStage,
    RegionMapper,
    Side,
    StageFunction,
    TensorSpec,
    call_kernel,
    map_region,
)
from bcsdk.stages.resize import Resize
from bcsdk.types import Array, Box, Probability, Region
from bcsdk_kernels import stages as kernels


class TissueMask(ImageStage, frozen=True, kw_only=True, tag="tissue_mask"):
    """Outputs the image with a white background, and a mask that is 255 on tissue.

    Otsu's threshold is applied to the green channel, which both stains absorb most. Without
    background it would separate nuclei from stroma, and without tissue it would split the noise.
    In those cases the threshold is `background_level`. Gaps and specks up to `radius` are removed.
    """

    background_level: Annotated[int, Meta(ge=0, le=255)] = field(default=215, name="glass_level")
    radius: Annotated[int, Meta(ge=0, le=64)] = 2
    min_tissue_fraction: Probability = field(default=0.01, name="least_tissue")
    whiten: bool = True

    def build(self, context: BuildContext) -> StageFunction:
        options = self.background_level, self.radius, self.min_tissue_fraction, self.whiten
        return lambda image: call_kernel(kernels.mask_tissue, image, *options)

    def get_output_specs(self, input_specs: Sequence[TensorSpec]) -> list[TensorSpec]:
        spec = input_specs[0]
        max_pixels = spec.max_size // math.prod(spec.shape[2:])
        return [spec, TensorSpec(spec.dtype, spec.shape[:2], max_pixels)]


class Macenko(FilterStage, frozen=True, kw_only=True, tag="macenko"):
    """Normalizes the stains of an image to a reference. The second input is its tissue mask.

    Stain vectors are estimated from pixels that absorb in all three channels. If those are less
    than `min_stained_fraction` of the tissue, as under a bright lamp, the estimate is unreliable
    and would bleach the image. Such an image is darkened first, and is returned unchanged if it
    is still too pale.
    """

    # The defaults are Ruifrok and Johnston's stain vectors.
    hematoxylin: tuple[float, float, float] = (0.65, 0.70, 0.29)
    eosin: tuple[float, float, float] = (0.07, 0.99, 0.11)
    max_concentrations: tuple[float, float] = (1.5, 0.8)
    min_stained_fraction: Probability = field(default=0.25, name="least_stained")

    def build(self, context: BuildContext) -> StageFunction:
        reference = *self.hematoxylin, *self.eosin, *self.max_concentrations
        return lambda image, mask: call_kernel(
            kernels.normalize_stains, image, mask, reference, self.min_stained_fraction
        )


class TileGrid(ImageStage, frozen=True, kw_only=True, tag="tile_grid"):
    """Resizes each side to a multiple of the tile `size`, up to `max_tiles_per_side` tiles."""

    supports_downscaling = True
    keeps_resolution = False

    size: Side
    max_tiles_per_side: Annotated[int, Meta(ge=1, le=16)] = field(name="most")

    def __post_init__(self) -> None:
        if max(self.min_input_shape) > 4096:
            raise ValueError("a tile grid may have at most 4096 pixels per side (size * most)")

    @property
    def min_input_shape(self) -> tuple[int, int]:
        return self.size * self.max_tiles_per_side, self.size * self.max_tiles_per_side

    def build(self, context: BuildContext) -> StageFunction:
        def resize_to_grid(image: Array) -> Any:
            height, width = (
                kernels.round_to_tiles(side, self.size, self.max_tiles_per_side)
                for side in image.shape[:2]
            )
            resize = Resize(
                inputs=self.inputs, outputs=self.outputs, width=width, height=height, method="area"
            )
            return resize.build(context)(image)

        return resize_to_grid

    def get_output_specs(self, input_specs: Sequence[TensorSpec]) -> list[TensorSpec]:
        channels = input_specs[0].shape[2:]
        max_size = math.prod((*self.min_input_shape, *channels))
        return [TensorSpec(input_specs[0].dtype, (DYNAMIC, DYNAMIC, *channels), max_size)]


class Tiles(ImageStage, frozen=True, kw_only=True, tag="tiles"):
    """Stacks an overview with each tile of a grid that has `min_tissue_fraction` of tissue.

    The inputs are the overview, which sets the tile size, the grid, and the grid's tissue mask.
    """

    min_tissue_fraction: Probability = field(default=0.1, name="least_tissue")

    def select_tiles(self, overview: Array, mask: Array) -> list[Box]:
        """Return the boxes of the tiles to keep."""
        height, width = overview.shape[:2]
        return kernels.select_tiles(mask, width, height, self.min_tissue_fraction)

    def build(self, context: BuildContext) -> StageFunction:
        def stack_tiles(overview: Array, grid: Array, mask: Array) -> Array:
            boxes = self.select_tiles(overview, mask)
            tiles = [grid[y : y + height, x : x + width] for x, y, width, height in boxes]
            return np.stack([overview, *tiles])

        return stack_tiles

    def build_region_mapper(self, context: BuildContext) -> RegionMapper:
        def map_regions(inputs: Sequence[Array], regions: Sequence[list[Region]]) -> list[Region]:
            overview, _, mask = inputs
            boxes = self.select_tiles(overview, mask)
            return regions[0] + [map_region(regions[1][0], mask.shape, box) for box in boxes]

        return map_regions

    def get_output_specs(self, input_specs: Sequence[TensorSpec]) -> list[TensorSpec]:
        overview, grid, *_ = input_specs
        return [
            TensorSpec(
                overview.dtype, (DYNAMIC, *overview.shape), overview.max_size + grid.max_size
            )
        ]
