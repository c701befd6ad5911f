"""Flat morphology, compared with OpenCV."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bcsdk_bench.kernels.benchmark import KernelBenchmark
from bcsdk_bench.kernels.synthetic_images import create_grayscale_texture
from bcsdk_bench.measurement.timing import TimedCall
from bcsdk_kernels.morphology import disk, erode, gradient, opening, top_hat

_FOOTPRINTS = [(shape, size) for shape in ("disk", "square") for size in (3, 15, 51)]
# From these sizes, the target is twice OpenCV's speed. Below them, it is parity.
_MIN_LARGE_SIZES = {"disk": 15, "square": 51}
_OPENCV_OPERATIONS = {
    "erode": "MORPH_ERODE",
    "opening": "MORPH_OPEN",
    "gradient": "MORPH_GRADIENT",
    "top_hat": "MORPH_TOPHAT",
}


def create_benchmarks(thread_count: int, with_peers: bool) -> Iterator[KernelBenchmark]:
    """Yield benchmarks over operations, image sizes, dtypes and footprints."""
    cases: list[tuple[Callable[..., NDArray[Any]], int, type, str, int]] = [
        *(
            (opening, side, np.uint8, *footprint)
            for side in (224, 1024)
            for footprint in _FOOTPRINTS
        ),
        (erode, 224, np.uint8, "square", 3),
        (erode, 1024, np.uint8, "square", 3),
        (erode, 1024, np.uint16, "disk", 15),
        (erode, 1024, np.float32, "square", 3),
        (erode, 1024, np.float32, "square", 51),
        (gradient, 1024, np.uint8, "disk", 3),
        (top_hat, 1024, np.uint16, "disk", 15),
    ]
    for operation, side, dtype, shape, size in cases:
        image = create_grayscale_texture(side, dtype)
        footprint = disk(size // 2) if shape == "disk" else np.ones((size, size), np.uint8)
        is_large = size >= _MIN_LARGE_SIZES[shape]
        name = operation.__name__
        yield KernelBenchmark(
            name,
            f"{side} px {dtype.__name__}, {shape} {size}",
            partial(operation, image, footprint, threads=thread_count),
            _create_opencv_calls(name, image, footprint, thread_count) if with_peers else {},
            target_speedup=2 if is_large else 1 / 1.1,
            tolerance_seconds=0 if is_large else 5e-6,
        )


def _create_opencv_calls(
    operation: str, image: NDArray[Any], footprint: NDArray[Any], thread_count: int
) -> dict[str, TimedCall]:
    import cv2

    cv2.setNumThreads(thread_count)
    code = getattr(cv2, _OPENCV_OPERATIONS[operation])
    return {"OpenCV": partial(cv2.morphologyEx, image, code, footprint)}
