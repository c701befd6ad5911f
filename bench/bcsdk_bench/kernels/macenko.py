"""Macenko normalization, compared with both CPU backends of torchstain."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bcsdk_bench.kernels.benchmark import KernelBenchmark
from bcsdk_bench.kernels.synthetic_images import create_stained_tissue
from bcsdk_bench.measurement.timing import TimedCall
from bcsdk_kernels.stain import macenko, stain_reference


def create_benchmarks(thread_count: int, with_peers: bool) -> Iterator[KernelBenchmark]:
    """Yield a benchmark for each image size."""
    reference_image = create_stained_tissue(224, 224, seed=1)
    reference = stain_reference(reference_image)
    for height, width in ((224, 224), (460, 700), (1536, 1536)):
        image = create_stained_tissue(height, width)
        yield KernelBenchmark(
            "macenko",
            f"{width}x{height} px",
            partial(macenko, image, reference, threads=thread_count),
            _create_torchstain_calls(image, reference_image, thread_count) if with_peers else {},
            target_speedup=10,
        )


def _create_torchstain_calls(
    image: NDArray[np.uint8], reference_image: NDArray[np.uint8], thread_count: int
) -> dict[str, TimedCall]:
    import torch
    from torchstain.base.normalizers import MacenkoNormalizer

    def create_call(backend: str, image: Any, reference_image: Any) -> TimedCall:
        normalizer = MacenkoNormalizer(backend=backend)
        normalizer.fit(reference_image)
        # The call excludes the input conversion and the two single-stain images.
        return lambda: np.asarray(normalizer.normalize(image, stains=False)[0])

    torch.set_num_threads(thread_count)
    tensors = (torch.from_numpy(rgb).permute(2, 0, 1) for rgb in (image, reference_image))
    return {
        "torchstain (torch)": create_call("torch", *tensors),
        "torchstain (NumPy)": create_call("numpy", image, reference_image),
    }
