"""The options for slides, and the tile size that a bundle implies."""

import os
from typing import NamedTuple

from bcsdk.bundle import Manifest
from bcsdk.bundle.input_spec import MAX_MPP, MIN_MPP
from bcsdk.errors import UsageError
from bcsdk.stages import PillowResize, Resize

MAX_STRIDES_PER_TILE = 16
MAX_STRIDE = 1 << 16


class SlideOptions(NamedTuple):
    """The keyword arguments of `Model.predict_slide`, which documents each of them."""

    output_directory: str | os.PathLike[str] | None = None
    mpp: float | None = None
    stride: int | None = None
    show_progress: bool = False

    @property
    def is_set(self) -> bool:
        """Whether an option that only a slide can use differs from its default."""
        return (self.output_directory, self.mpp, self.stride) != (None, None, None)

    def validate(self, manifest: Manifest) -> None:
        """Raise UsageError if an option is invalid, or if one is set and the bundle takes none."""
        if not self.is_set:
            return
        tile_size = require_tile_size(manifest)
        if self.mpp is not None and not MIN_MPP <= self.mpp <= MAX_MPP:
            raise UsageError(
                f"--mpp must be from {MIN_MPP:g} to {MAX_MPP:g} micrometers per pixel; got "
                f"{self.mpp:g}"
            )
        min_stride = -(-tile_size // MAX_STRIDES_PER_TILE)
        if self.stride is not None and self.stride not in range(min_stride, MAX_STRIDE + 1):
            raise UsageError(
                f"--stride must be from {min_stride} to {MAX_STRIDE} for this model's tiles of "
                f"{tile_size} pixels; got {self.stride!r}"
            )
        path = self.output_directory
        if path is not None and os.path.lexists(path) and not os.path.isdir(path):
            raise UsageError(f"--slide-output must name a directory; {path} is a file")


def get_tile_size(manifest: Manifest) -> int | None:
    """Return the side of a tile at the bundle's resolution, or None if it takes no slide."""
    if not (spec := manifest.inputs.image) or not spec.mpp:
        return None
    sizes = (
        getattr(stage, "shorter_side", None) or max(stage.width, stage.height)
        for stage in manifest.stages
        if isinstance(stage, Resize | PillowResize)
    )
    return spec.tile_size or next(sizes, None)


def require_tile_size(manifest: Manifest) -> int:
    """Return `get_tile_size(manifest)`, or raise UsageError."""
    if tile_size := get_tile_size(manifest):
        return tile_size
    spec = manifest.inputs.image
    missing = "tile_size" if spec and spec.mpp else "mpp"
    raise UsageError(
        f"the bundle takes no slides, because it declares no {missing}; use one such as "
        f"lymph-node, or train or export it with {missing}"
    )
