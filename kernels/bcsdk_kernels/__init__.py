"""SIMD kernels for medical images, optimal transport, decision fusion and forests."""

import importlib
from typing import TYPE_CHECKING, Any

from bcsdk_kernels.cpu import available_threads, isa, set_isa, supported_isas
from bcsdk_kernels.forest import Forest
from bcsdk_kernels.fusion import LOGISTIC_FLOOR, RULES, Fusion, fuse

if TYPE_CHECKING:
    from bcsdk_kernels.morphology import closing, dilate, disk, erode, gradient, opening, top_hat
    from bcsdk_kernels.nonflat import dilate_nonflat, erode_nonflat
    from bcsdk_kernels.resampling import Bootstrap, bootstrap, resample_counts, resample_sums
    from bcsdk_kernels.stain import NoTissueError, StainReference, macenko, stain_reference
    from bcsdk_kernels.texture import lbp, lbp_histogram
    from bcsdk_kernels.transport import Transport, fusion_plan, sinkhorn, sinkhorn_fusion

# Imported on first use. The last two import Numba, which takes longer than the rest of start-up.
_LAZY_EXPORTS = {
    "morphology": ("closing", "dilate", "disk", "erode", "gradient", "opening", "top_hat"),
    "stain": ("NoTissueError", "StainReference", "macenko", "stain_reference"),
    "texture": ("lbp", "lbp_histogram"),
    "transport": ("Transport", "fusion_plan", "sinkhorn", "sinkhorn_fusion"),
    "nonflat": ("dilate_nonflat", "erode_nonflat"),
    "resampling": ("Bootstrap", "bootstrap", "resample_counts", "resample_sums"),
}

__all__ = [
    "LOGISTIC_FLOOR", "RULES", "Bootstrap", "Forest", "Fusion", "NoTissueError", "StainReference",
    "Transport", "available_threads", "bootstrap", "closing", "dilate", "dilate_nonflat", "disk",
    "erode", "erode_nonflat", "fuse", "fusion_plan", "gradient", "isa", "lbp", "lbp_histogram",
    "macenko", "opening", "resample_counts", "resample_sums", "set_isa", "sinkhorn",
    "sinkhorn_fusion", "stain_reference", "supported_isas", "top_hat",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    for module, names in _LAZY_EXPORTS.items():
        if name in names:
            value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
            return value
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
