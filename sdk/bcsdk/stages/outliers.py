"""Out-of-distribution scores, which are positive for an outlier.

A per-case score must pass through a `join`, which stacks the cases, to be a decision's flag.
"""

from collections.abc import Sequence
from typing import Annotated, NamedTuple, Self

import numpy as np
from msgspec import Meta, field, structs

from bcsdk.reasons import ReasonCode, format_reason
from bcsdk.stages.base import BuildContext, FileStage, Stage, StageFunction, TensorSpec
from bcsdk.stages.models import read_array, read_npy_file
from bcsdk.types import Array
from bcsdk_kernels.stages import (
    COLOR_STATISTIC_COUNT,
    compute_color_statistics,
    compute_histology_distances,
    compute_squared_distance,
    compute_stain_deviation,
    score_image_size,
)

FEATURE_OUTLIER_REASON = format_reason(ReasonCode.FEATURE_OUTLIER)
STAIN_OUTLIER_REASON = format_reason(ReasonCode.STAIN_OUTLIER)


class HistologyModel(NamedTuple):
    """The parameters of four squared distances from the training images.

    `subspace` has the rows of a `FeatureOutlier`'s file. Each other matrix has a mean, and then
    the rows of a projection. One with fewer columns than there are features reads the first ones.
    """

    early: Array  # whitens the features of the network's first stages
    subspace: Array
    color: Array  # whitens the color statistics
    magnification: Array  # estimates the logarithm of the magnification from the features


class FeatureOutlier(FileStage, frozen=True, kw_only=True, tag="distance"):
    """The squared Mahalanobis distance from the training features, over its threshold, minus 1.

    The file's rows are the mean, the scale, and the principal directions of the training features,
    along which distance is discounted. For a stack of such matrices, the largest distance is used.
    """

    def build(self, context: BuildContext) -> StageFunction:
        parameters = self.read_parameters(context)
        return lambda features: compute_squared_distance(parameters, features)[:, None] - 1

    def read_parameters(self, context: BuildContext) -> Array:
        """Read the file's matrices. Raise ValueError if they are invalid."""
        parameters = read_array(context, self.file)
        if parameters.ndim not in (2, 3) or parameters.shape[-2] < 2:
            raise ValueError(f"{self.file} must contain a mean and a scale")
        return np.ascontiguousarray(parameters)


class HistologyOutlier(FeatureOutlier, frozen=True, kw_only=True, tag="histology_distance"):
    """The sum of `compute_histology_distances`, minus 1.

    The inputs are a network's features and the output of `ColorStatistics`. The file is one record
    with a matrix for each field of `HistologyModel`.
    """

    def build(self, context: BuildContext) -> StageFunction:
        model = self.read_model(context)
        return lambda features, colors: (
            compute_histology_distances(model, features, colors).sum(1)[:, None] - 1
        )

    def read_model(self, context: BuildContext) -> HistologyModel:
        """Read the file's record. Raise ValueError if it is invalid."""
        record = read_npy_file(context, self.file)
        names = HistologyModel._fields
        if record.dtype.names != names or any(record[name].ndim != 2 for name in names):
            raise ValueError(f"{self.file} must be a record of the matrices {', '.join(names)}")
        return HistologyModel(*(np.ascontiguousarray(record[name], np.float32) for name in names))


class ColorStatistics(Stage, frozen=True, kw_only=True, tag="color_statistics"):
    """The output of `compute_color_statistics` for an RGB image."""

    per_case = True
    supports_downscaling = True
    keeps_resolution = False

    def build(self, context: BuildContext) -> StageFunction:
        return compute_color_statistics

    def get_output_specs(self, input_specs: Sequence[TensorSpec]) -> list[TensorSpec]:
        return [TensorSpec.from_shape(np.float32, COLOR_STATISTIC_COUNT)]


class _ImageScoreStage(Stage, frozen=True, kw_only=True):
    per_case = True

    def get_output_specs(self, input_specs: Sequence[TensorSpec]) -> list[TensorSpec]:
        return [TensorSpec.from_shape(np.float64, 1)]


class SizeOutlier(_ImageScoreStage, frozen=True, kw_only=True, tag="odd_size"):
    """The distance in pixels by which the longer side is outside [`min_side`, `max_side`]."""

    supports_downscaling = True
    keeps_resolution = False

    min_side: int = field(name="least")
    max_side: int = field(name="most")

    def build(self, context: BuildContext) -> StageFunction:
        def score_size(image: Array) -> Array:
            height, width = image.shape[:2]
            return np.array([score_image_size(width, height, self.min_side, self.max_side)])

        return score_size

    def scale_parameters(self, downscale_levels: int) -> Self:
        return structs.replace(
            self,
            min_side=self.min_side >> downscale_levels,
            max_side=self.max_side >> downscale_levels,
        )


class StainOutlier(_ImageScoreStage, frozen=True, kw_only=True, tag="odd_stain"):
    """`compute_stain_deviation` minus `limit`."""

    limit: Annotated[float, Meta(ge=0)]

    def build(self, context: BuildContext) -> StageFunction:
        return lambda image: np.array([compute_stain_deviation(image) - self.limit])
