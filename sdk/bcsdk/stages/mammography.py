"""Stages for grayscale mammograms: breast segmentation and texture features."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta, structs

from bcsdk.stages.base import (
    DYNAMIC,
    MAX_COLUMNS,
    BuildContext,
    ImageStage,
    RegionMapper,
    Side,
    Stage,
    StageFunction,
    TensorSpec,
    call_kernel,
    map_region,
)
from bcsdk.types import Array, Region
from bcsdk_kernels import stages as kernels


class BreastCrop(ImageStage, frozen=True, kw_only=True, tag="breast"):
    """Crops to the breast's bounding box, and zeroes the pixels outside the breast.

    The breast is the largest bright region after a morphological opening, which separates it from
    labels and film edges. `opening` is the radius, as a fraction of the image's longer side. If the
    region includes a frame or a white strip, that is erased and the image is segmented again.
    """

    supports_downscaling = True

    opening: Annotated[float, Meta(ge=0, le=0.25)] = 0.02

    def build(self, context: BuildContext) -> StageFunction:
        return lambda image: call_kernel(kernels.crop_breast, image, self.opening)[0]

    def build_region_mapper(self, context: BuildContext) -> RegionMapper:
        def map_regions(inputs: Sequence[Array], regions: Sequence[list[Region]]) -> list[Region]:
            _, box = call_kernel(kernels.crop_breast, inputs[0], self.opening)
            return [map_region(regions[0][0], inputs[0].shape, box)]

        return map_regions

    def get_output_specs(self, input_specs: Sequence[TensorSpec]) -> list[TensorSpec]:
        spec = input_specs[0]
        return [structs.replace(spec, shape=(DYNAMIC, DYNAMIC, *spec.shape[2:]))]

    def get_min_decode_side(self, side: int) -> int:
        """Add a margin for the crop: a breast is rarely less than half as wide as the image."""
        return max(side * 3 // 2, kernels.BREAST_MASK_SIDE)


class LbpHistogram(Stage, frozen=True, kw_only=True, tag="lbp_histogram"):
    """Local binary pattern features: the square root of each code's frequency.

    There is one histogram for each radius and each cell of a `cells` x `cells` grid.
    """

    per_case = True

    points: Annotated[int, Meta(ge=1, le=24)] = 8
    radii: Annotated[
        tuple[Annotated[float, Meta(gt=0)], ...], Meta(min_length=1, max_length=32)
    ] = (1.0,)
    method: Literal["default", "ror", "uniform", "nri_uniform"] = "uniform"
    cells: Side = 1

    @property
    def bin_count(self) -> int:
        """The total number of bins, which is the length of the output."""
        counts = {"uniform": self.points + 2, "nri_uniform": self.points * (self.points - 1) + 3}
        return len(self.radii) * self.cells**2 * counts.get(self.method, 1 << self.points)

    def build(self, context: BuildContext) -> StageFunction:
        from bcsdk_kernels.texture import METHODS

        if self.bin_count > MAX_COLUMNS:
            raise ValueError(
                f"the histograms may have at most {MAX_COLUMNS:,} bins in all; "
                f"got {self.bin_count:,}"
            )
        method_index = METHODS.index(self.method)

        def compute_features(image: Array) -> Any:
            return np.concatenate(
                [
                    kernels.compute_lbp_features(
                        image, self.points, radius, method_index, self.cells
                    )
                    for radius in self.radii
                ]
            )

        return compute_features

    def get_output_specs(self, input_specs: Sequence[TensorSpec]) -> list[TensorSpec]:
        return [TensorSpec.from_shape(np.float32, self.bin_count)]
