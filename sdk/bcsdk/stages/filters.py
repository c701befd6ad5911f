"""Image filters: contrast, smoothing and morphology."""

from typing import Annotated, Literal

import numpy as np
from msgspec import Meta

import bcsdk_kernels
from bcsdk.stages.base import BuildContext, FilterStage, StageFunction, import_opencv


class Clahe(FilterStage, frozen=True, kw_only=True, tag="clahe"):
    """Contrast-limited adaptive histogram equalization of a grayscale image."""

    clip_limit: Annotated[float, Meta(gt=0)] = 2.0
    grid: Annotated[int, Meta(ge=1, le=64)] = 8

    def build(self, context: BuildContext) -> StageFunction:
        cv2 = import_opencv(context)
        # OpenCV's CLAHE object keeps scratch buffers, so threads cannot share one.
        return lambda image: cv2.createCLAHE(self.clip_limit, (self.grid, self.grid)).apply(image)


class Stretch(FilterStage, frozen=True, kw_only=True, tag="stretch"):
    """Min-max normalization to [0, 255]."""

    supports_downscaling = True

    def build(self, context: BuildContext) -> StageFunction:
        cv2 = import_opencv(context)
        return lambda image: cv2.normalize(image, None, 0, 255, cv2.NORM_MINMAX)


class Gaussian(FilterStage, frozen=True, kw_only=True, tag="gaussian"):
    """A Gaussian blur, with `sigma` in pixels."""

    sigma: Annotated[float, Meta(gt=0, le=64)]

    def build(self, context: BuildContext) -> StageFunction:
        cv2 = import_opencv(context)
        return lambda image: cv2.GaussianBlur(image, (0, 0), self.sigma)


class Median(FilterStage, frozen=True, kw_only=True, tag="median"):
    """A median filter over a square of 2 * `radius` + 1 pixels."""

    radius: Annotated[int, Meta(ge=1, le=64)]

    def build(self, context: BuildContext) -> StageFunction:
        cv2 = import_opencv(context)
        return lambda image: cv2.medianBlur(image, 2 * self.radius + 1)


class Morphology(FilterStage, frozen=True, kw_only=True, tag="morphology"):
    """A morphological operation on a grayscale image, a color image or a mask."""

    operation: Literal["erode", "dilate", "opening", "closing", "gradient", "top_hat"]
    radius: Annotated[int, Meta(ge=0, le=255)]
    footprint: Literal["disk", "square"] = "disk"

    def build(self, context: BuildContext) -> StageFunction:
        disk = bcsdk_kernels.disk(self.radius)
        footprint = disk if self.footprint == "disk" else np.ones_like(disk)
        operation = getattr(bcsdk_kernels, self.operation)
        return lambda image: operation(image, footprint, threads=1)
