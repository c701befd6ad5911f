"""The image checks and the stage arithmetic of `bcsdk`, which compiled models call too.

The C headers document each function. One that rejects a case raises `CaseError`, whose arguments
are the message and the error code.
"""

from bcsdk_kernels._native import (
    BREAST_MASK_SIDE,
    COLOR_STATISTIC_COUNT,
    MIN_IMAGE_SIDE,
    CaseError,
    DriftWindow,
    check_image,
    compute_color_statistics,
    compute_histology_distances,
    compute_lbp_features,
    compute_squared_distance,
    compute_stain_deviation,
    convert_image,
    crop_breast,
    detect_whole_mammogram,
    fuse_risk,
    get_crop_window,
    mask_tissue,
    normalize_stains,
    pad_box,
    recode_rows,
    resize_antialiased,
    round_to_tiles,
    score_image_size,
    select_tiles,
    shift_prior,
)

__all__ = [
    "BREAST_MASK_SIDE", "COLOR_STATISTIC_COUNT", "FRAMINGS", "MIN_IMAGE_SIDE", "CaseError",
    "DriftWindow", "check_image", "compute_color_statistics", "compute_histology_distances",
    "compute_lbp_features", "compute_squared_distance", "compute_stain_deviation", "convert_image",
    "crop_breast", "detect_whole_mammogram", "fuse_risk", "get_crop_window", "mask_tissue",
    "normalize_stains", "pad_box", "recode_rows", "resize_antialiased", "round_to_tiles",
    "score_image_size", "select_tiles", "shift_prior",
]  # fmt: skip

FRAMINGS = (None, "crop", "whole")  # in the order of the BCSDK_FRAMING constants
