"""Estimates the memory that a bundle's per-case stages need for one image."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from bcsdk.stages.base import DYNAMIC, Stage, TensorSpec


def create_memory_estimator(stages: Sequence[Stage], is_color: bool) -> Callable[[int], int]:
    """Return a function from an image's pixel count to the bytes that the stages allocate."""
    case_stages = [stage for stage in stages if stage.per_case]
    channels = (3,) if is_color else ()

    def estimate_bytes(pixel_count: int) -> int:
        image_bytes = pixel_count * math.prod(channels)
        specs = {
            "image": TensorSpec(np.dtype(np.uint8), (DYNAMIC, DYNAMIC, *channels), image_bytes)
        }
        output_bytes = 0  # every output is held until the last stage ends
        temporary_bytes = 0
        for stage in case_stages:
            input_specs = [specs[name] for name in stage.inputs]
            output_specs = stage.get_output_specs(input_specs)
            specs.update(zip(stage.outputs, output_specs, strict=False))
            # A tile grid is no larger than its image.
            output_bytes += sum(min(spec.max_size, image_bytes) for spec in output_specs)
            if stage.outputs_image and stage.keeps_resolution:  # needs about one copy of its input
                temporary_bytes = max(temporary_bytes, min(input_specs[0].max_size, image_bytes))
        return output_bytes + temporary_bytes

    return estimate_bytes
