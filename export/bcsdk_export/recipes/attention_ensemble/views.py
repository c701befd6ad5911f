"""The two views of an image, whole and tiled, and the selection of one on held-out data."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta, field
from sklearn.metrics import f1_score, log_loss

import bcsdk_kernels
from bcsdk.bundle.input_spec import ImageInput
from bcsdk.errors import UsageError
from bcsdk.images import read_picture
from bcsdk.inputs.image_validation import validate_image
from bcsdk.stages import Clahe, Fuse, Macenko, Resize, Stage, TileGrid, Tiles, TissueMask
from bcsdk.types import Array, StrictStruct
from bcsdk_export.common.config import InputSize
from bcsdk_export.data.splits import DataSplit
from bcsdk_export.training.calibration import VOTE_FLOOR, apply_fusion, fit_logistic

Weighting = Literal["combined", "confidence", "performance", "average", "majority"]

_UNWEIGHTED_RULES = {"average": "sum", "majority": "majority"}
_ENTROPY_F1_WEIGHTS = {"confidence": (1.0, 0.0), "performance": (0.0, 1.0)}


class ViewConfig(StrictStruct, frozen=True, kw_only=True):
    """The `[preparation]` table. Mammograms use only `size` and `clahe`, and are never tiled."""

    size: InputSize = 224
    view: Literal["auto", "whole", "tiled"] = "auto"
    max_tiles: Annotated[int, Meta(ge=2, le=16)] = field(default=2, name="most_tiles")  # per side
    # Regardless of this, the tissue mask rejects images and skips tiles that have no tissue.
    whiten_background: bool = field(default=True, name="whiten_glass")
    macenko: bool = True
    stain_image: str = ""  # an image whose stains replace the standard reference
    clahe: bool = True

    def __post_init__(self) -> None:
        # The stage validates its own limits.
        TileGrid(inputs=("",), outputs=("",), size=self.size, max_tiles_per_side=self.max_tiles)
        if self.stain_image and not self.macenko:
            raise ValueError("stain_image needs macenko = true")


def create_view_stages(
    config: ViewConfig, is_histology: bool, source: str = "image"
) -> list[Stage]:
    """Return stages that output the value `whole`, and last `tiled` if `config` allows tiles."""
    size = config.size
    resized = "small" if is_histology or config.clahe else "whole"
    resize = Resize(inputs=(source,), outputs=(resized,), width=size, height=size, method="area")
    if not is_histology:
        if config.view == "tiled":
            raise UsageError('only histology can be tiled; set view = "whole"')
        return [resize, Clahe(inputs=("small",), outputs=("whole",))] if config.clahe else [resize]

    stages = [resize, *_create_stain_stages("small", "whole", config)]
    if config.view != "whole":
        stages += [
            TileGrid(
                inputs=(source,), outputs=("large",), size=size, max_tiles_per_side=config.max_tiles
            ),
            *_create_stain_stages("large", "grid", config),
            Tiles(inputs=("whole", "grid", "grid_mask"), outputs=("tiled",)),
        ]
    return stages


def _create_stain_stages(source: str, output: str, config: ViewConfig) -> list[Stage]:
    masked = (f"{output}_tissue" if config.macenko else output, f"{output}_mask")
    mask = TissueMask(inputs=(source,), outputs=masked, whiten=config.whiten_background)
    if not config.macenko:
        return [mask]
    reference = _read_stain_reference(config.stain_image) if config.stain_image else {}
    return [mask, Macenko(inputs=masked, outputs=(output,), **reference)]


def _read_stain_reference(path: str) -> dict[str, Any]:
    spec = ImageInput(subject="histology", color=True)
    try:
        return asdict(bcsdk_kernels.stain_reference(validate_image(read_picture(path), None, spec)))
    except ValueError as error:
        raise UsageError(f"stain_image {path}: {error}") from None


def pool_views(probabilities: Array, case_indices: Array, view: str) -> dict[str, Array]:
    """Return per-case probabilities by view. The first row of each case is its whole image."""
    _, first_rows, counts = np.unique(case_indices, return_index=True, return_counts=True)
    views = {
        "whole": probabilities[first_rows],
        "tiled": np.add.reduceat(probabilities, first_rows) / counts[:, None, None],
    }
    if view == "auto":
        return views if counts.max() > 1 else {"whole": views["whole"]}
    return {view: views[view]}


@dataclass(frozen=True)
class ViewFusion:
    """The fusion and the calibration that were fitted on one view."""

    view: str
    fusion: Fuse
    calibration: Fuse

    def predict(self, views: Mapping[str, Array], rows: Array) -> Array:
        """Return the calibrated probabilities of `rows`."""
        fused = apply_fusion(self.fusion, views[self.view][rows])
        return apply_fusion(self.calibration, fused[:, None])


def select_view(
    views: Mapping[str, Array],
    labels: Array,
    split: DataSplit,
    member_names: Sequence[str],
    weighting: Weighting = "combined",
) -> tuple[Array, ViewFusion]:
    """Select the view with the lowest log loss, from held-out (cases, members, classes) arrays.

    Return each case's probabilities under a selection made without it, and the selection made on
    the whole development set.
    """
    fused = np.full_like(next(iter(views.values()))[:, 0], np.nan)
    for train, held_out in [*split.folds, (split.development, split.test)]:
        candidates = [
            _fit_fusion(view, members[train], labels[train], member_names, weighting)
            for view, members in views.items()
        ]
        losses = [log_loss(labels[train], fusion.predict(views, train)) for fusion in candidates]
        best = candidates[np.argmin(losses)]
        fused[held_out] = best.predict(views, held_out)
    return fused, best


def _fit_fusion(
    view: str, members: Array, labels: Array, member_names: Sequence[str], weighting: Weighting
) -> ViewFusion:
    classes = range(members.shape[2])
    f1 = tuple(
        tuple(f1_score(labels, votes, labels=classes, average=None, zero_division=0).tolist())
        for votes in members.argmax(axis=2).T
    )
    fusion = Fuse(
        inputs=tuple(member_names),
        outputs=("fused",),
        rule=_UNWEIGHTED_RULES.get(weighting, "entropy_f1"),
        weights=_ENTROPY_F1_WEIGHTS.get(weighting),
        f1=None if weighting in _UNWEIGHTED_RULES else f1,
    )
    fused = apply_fusion(fusion, members)[:, None]
    floor = VOTE_FLOOR if weighting == "majority" else 0.0
    calibration = fit_logistic(fused, labels, ("fused",), "ensemble", floor=floor)
    return ViewFusion(view, fusion, calibration)
