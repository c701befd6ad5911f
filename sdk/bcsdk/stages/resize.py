"""Stages that resize an image to a fixed size."""

from collections.abc import Sequence
from typing import Any, Literal

from msgspec import field

from bcsdk.stages.base import (
    BuildContext,
    ImageStage,
    RegionMapper,
    Side,
    StageFunction,
    TensorSpec,
    call_kernel,
    import_opencv,
    limit_opencv_threads,
    map_region,
)
from bcsdk.types import Array, Region
from bcsdk_kernels import stages as kernels


class _FixedSizeStage(ImageStage, frozen=True, kw_only=True):
    width: Side
    height: Side

    def get_output_specs(self, input_specs: Sequence[TensorSpec]) -> list[TensorSpec]:
        spec = input_specs[0]
        return [TensorSpec.from_shape(spec.dtype, self.height, self.width, *spec.shape[2:])]


class Resize(_FixedSizeStage, frozen=True, kw_only=True, tag="resize"):
    """Resizes as OpenCV does. "area" averages when it shrinks, and is otherwise bilinear."""

    supports_downscaling = True
    keeps_resolution = False

    method: Literal["bilinear", "area"] = "bilinear"

    @property
    def min_input_shape(self) -> tuple[int, int]:
        return self.height, self.width

    def build(self, context: BuildContext) -> StageFunction:
        from bcsdk_kernels.resize import resize_bilinear

        limit_opencv_threads(context)
        shape = self.height, self.width
        if self.method == "bilinear":
            return lambda image: (
                image if image.shape[:2] == shape else resize_bilinear(image, *shape)
            )
        cv2 = import_opencv(context)

        def resize_image(image: Array) -> Any:
            if image.shape[0] >= self.height and image.shape[1] >= self.width:
                return cv2.resize(image, (self.width, self.height), interpolation=cv2.INTER_AREA)
            return resize_bilinear(image, self.height, self.width)

        return resize_image


class PillowResize(_FixedSizeStage, frozen=True, kw_only=True, tag="pillow_resize"):
    """Resizes with antialiasing, as torchvision does.

    With `shorter_side`, the shorter side is scaled to that length and the center is cropped.
    """

    method: Literal["bilinear", "bicubic"] = "bilinear"
    shorter_side: Side | None = field(default=None, name="shorter")

    def __post_init__(self) -> None:
        if self.shorter_side and self.shorter_side < max(self.width, self.height):
            raise ValueError("shorter must be at least the width and the height")

    def get_crop_window(self, width: int, height: int) -> tuple[int, int, int, int]:
        """Return the scaled width and height of an image, and the left and top of its crop."""
        return kernels.get_crop_window(
            width, height, self.width, self.height, self.shorter_side or 0
        )

    def build(self, context: BuildContext) -> StageFunction:
        options = self.width, self.height, self.shorter_side or 0, self.method == "bicubic"
        return lambda image: call_kernel(kernels.resize_antialiased, image, *options)

    def build_region_mapper(self, context: BuildContext) -> RegionMapper:
        def map_regions(inputs: Sequence[Array], regions: Sequence[list[Region]]) -> list[Region]:
            width, height, left, top = self.get_crop_window(*inputs[0].shape[1::-1])
            return [
                map_region(regions[0][0], (height, width), (left, top, self.width, self.height))
            ]

        return map_regions
