"""Decode an image at 1/2^n scale where the stages would shrink it anyway."""

from collections.abc import Iterable, Mapping, Sequence

from bcsdk.bundle import ImageInput
from bcsdk.errors import InputError
from bcsdk.images import Picture, Reduction, read_picture
from bcsdk.inputs.batch import ImageReference
from bcsdk.inputs.image_validation import validate_image
from bcsdk.stages import Stage, StageBuilder, StageFunction
from bcsdk.stages.graph import StageGraph, StageValues, select_stages
from bcsdk.types import Array


class DownscaledDecoder:
    """Decodes and preprocesses images. `max_levels` gives the largest n for each codec."""

    def __init__(
        self,
        stages: Sequence[Stage],
        required_outputs: Iterable[str],
        build_stage: StageBuilder,
        image_spec: ImageInput,
        max_levels: Mapping[str, int],
    ) -> None:
        required_outputs = list(required_outputs)
        stages = select_stages(stages, required_outputs)
        native_stages = _select_native_resolution_stages(stages)
        self._image_spec = image_spec
        # A filter with a size in pixels would have a different effect on a downscaled image.
        is_supported = all(stage.supports_downscaling for stage in native_stages)
        self._max_levels = dict(max_levels) if is_supported else {}
        self.can_downscale = bool(self._max_levels)
        side = max((max(stage.min_input_shape) for stage in native_stages), default=1)
        self._min_side = max((s.get_min_decode_side(side) for s in native_stages), default=side)

        def build_graph(levels: int) -> StageGraph:
            def build_scaled_stage(stage: Stage) -> StageFunction:
                if not levels or stage not in native_stages:
                    return build_stage(stage)
                function = build_stage(stage.scale_parameters(levels))
                return _require_min_shape(function, stage.min_input_shape)

            return StageGraph(stages, required_outputs, build_scaled_stage)

        self._graphs = [*map(build_graph, range(max(self._max_levels.values(), default=0) + 1))]

    def decode_and_prepare(
        self, image: ImageReference, downscale: bool = True, reasons: list[str] | None = None
    ) -> tuple[StageValues, Picture]:
        """Decode at the smallest scale that preprocessing accepts; with a box, at full resolution.

        Raise InputError only if the image is also invalid at full resolution. Review reasons are
        appended to `reasons`.
        """
        max_levels = self._max_levels if downscale and image.box is None else {}
        while True:
            reduction = Reduction(self._min_side, max_levels) if max_levels else None
            decoded = read_picture(image.source, reduction)
            try:
                pixels = validate_image(decoded, image.box, self._image_spec, reasons)
                return self.prepare_pixels(pixels, decoded.downscale_levels), decoded
            except InputError:
                if not decoded.downscale_levels:
                    raise
                max_levels = dict.fromkeys(max_levels, decoded.downscale_levels - 1)

    def prepare_pixels(self, pixels: Array, downscale_levels: int = 0) -> StageValues:
        """Run the per-case stages on pixels that were decoded at 1/2^downscale_levels scale."""
        return self._graphs[downscale_levels].prepare_image(pixels)


def _select_native_resolution_stages(stages: Sequence[Stage]) -> list[Stage]:
    """Select the stages that read the image before it has been resized to a fixed size."""
    native_values = {"image"}
    selected = []
    for stage in stages:
        if not native_values.isdisjoint(stage.inputs):
            selected.append(stage)
            if stage.keeps_resolution:
                native_values.update(stage.outputs)
    return selected


def _require_min_shape(function: StageFunction, min_shape: tuple[int, int]) -> StageFunction:
    """Wrap a stage function so that it fails rather than upscale a downscaled image."""

    def run_stage(image: Array) -> object:
        if image.shape[0] < min_shape[0] or image.shape[1] < min_shape[1]:
            raise InputError(f"the decoded shape {image.shape[:2]} is smaller than {min_shape}")
        return function(image)

    return run_stage
