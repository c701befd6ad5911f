"""Flags an image whose size is unlike that of the images that a model was trained on."""

from bcsdk.reasons import ReasonCode, format_reason
from bcsdk.stages import Join, SizeOutlier
from bcsdk.types import Array
from bcsdk_export.bundling.builder import BundleBuilder

# Value names in stored manifests.
SIZE_SCORE = "size"
SIZE_FLAG = "odd_size"

_SIZE_MARGIN = 1.5


def compute_side_range(sizes: Array) -> tuple[int, int]:
    """Return the minimum and maximum of the longer side in `sizes`, of shape (images, 2)."""
    return int(sizes.max(axis=1).min()), int(sizes.max())


def add_size_check(builder: BundleBuilder, min_side: int, max_side: int) -> dict[str, str]:
    """Add stages that flag a longer side far outside that range. Return the `Decision.flags`."""
    builder.add_stages(
        SizeOutlier(
            inputs=("image",),
            outputs=(SIZE_SCORE,),
            min_side=int(min_side / _SIZE_MARGIN),
            max_side=int(max_side * _SIZE_MARGIN),
        ),
        Join(inputs=(SIZE_SCORE,), outputs=(SIZE_FLAG,)),
    )
    sides = f"{min_side} to {max_side}" if min_side < max_side else min_side
    detail = f"the model expects {sides} pixels on the longer side"
    return {SIZE_FLAG: format_reason(ReasonCode.SIZE_OUTLIER, detail)}
