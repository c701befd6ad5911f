"""Local binary patterns, compared with scikit-image."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bcsdk_bench.kernels.benchmark import KernelBenchmark
from bcsdk_bench.kernels.synthetic_images import create_grayscale_texture
from bcsdk_kernels.texture import lbp, lbp_histogram

# Image side, dtype, point count, radius and method.
_CODE_CASES = (
    (224, np.uint8, 8, 1, "uniform"),
    (224, np.uint8, 16, 2, "uniform"),
    (224, np.uint8, 24, 3, "uniform"),
    (1024, np.uint8, 8, 1, "uniform"),
    (1024, np.uint8, 16, 2, "uniform"),
    (1024, np.uint8, 24, 3, "uniform"),
    (224, np.uint16, 8, 1, "default"),
    (224, np.uint8, 8, 1, "nri_uniform"),
    (224, np.uint8, 24, 3, "ror"),
)
_GRID_SIZE = 4


def create_benchmarks(thread_count: int, with_peers: bool) -> Iterator[KernelBenchmark]:
    """Yield the benchmarks of `lbp` and `lbp_histogram`."""
    peer_lbp: Any = None
    if with_peers:
        from skimage import feature

        peer_lbp = feature.local_binary_pattern
    for side, dtype, point_count, radius, method in _CODE_CASES:
        arguments = (create_grayscale_texture(side, dtype), point_count, radius, method)
        yield KernelBenchmark(
            "lbp",
            f"{side} px {dtype.__name__}, {point_count} points, {method}",
            partial(lbp, *arguments, threads=thread_count),
            {"scikit-image": partial(peer_lbp, *arguments)} if with_peers else {},
            target_speedup=30 if point_count == 8 else 10,
            compute_error=_compute_mismatch_fraction,
        )
    for side in (224, 1024):
        image = create_grayscale_texture(side)
        yield KernelBenchmark(
            "lbp_histogram",
            f"{side} px uint8, 8 points, uniform, {_GRID_SIZE}x{_GRID_SIZE} cells",
            partial(lbp_histogram, image, grid=(_GRID_SIZE, _GRID_SIZE), threads=thread_count),
            {"scikit-image": partial(_compute_histograms, peer_lbp, image)} if with_peers else {},
            target_speedup=30,
        )


def _compute_histograms(compute_codes: Any, image: NDArray[np.uint8]) -> NDArray[np.intp]:
    cell_side = len(image) // _GRID_SIZE
    codes = compute_codes(image, 8, 1, "uniform").astype(np.intp)
    grid = codes.reshape(_GRID_SIZE, cell_side, _GRID_SIZE, cell_side).transpose(0, 2, 1, 3)
    return np.array([[np.bincount(cell.ravel(), minlength=10) for cell in row] for row in grid])


def _compute_mismatch_fraction(kernel_codes: Any, peer_codes: Any) -> float:
    """Codes are categorical, so their numeric difference is meaningless."""
    return float(np.mean(kernel_codes != peer_codes))
