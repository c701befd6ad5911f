"""The reference baseline: Pillow, torchstain, scikit-image, eager PyTorch, POT, tree libraries."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from bcsdk_bench.baselines.backend import (
    Array,
    Backend,
    NetworkFunction,
    StageFunction,
    StageSpec,
    build_torchstain,
    load_trained_model,
)

_SKIMAGE_OPERATIONS = {"erode": "erosion", "dilate": "dilation", "top_hat": "white_tophat"}


@dataclass(frozen=True)
class ReferenceBackend(Backend):
    """The libraries that the papers use."""

    def read_image(self, path: str, color: bool) -> Array:
        with Image.open(path) as image:
            mode = "RGB" if color else "L"
            is_16_bit = image.mode.startswith("I")  # `convert` would clip its values to 255
            pixels = np.asarray(image if is_16_bit or image.mode == mode else image.convert(mode))
        return pixels.astype(np.uint16, copy=False) if is_16_bit else pixels

    def resize_image(self, image: Array, width: int, height: int, use_area: bool) -> Array:
        source = Image.fromarray(image)
        if use_area:
            return np.asarray(source.resize((width, height), Image.Resampling.BOX))
        # `resize` would antialias, which is slower and differs from the training preprocessing.
        resized = source.transform(
            (width, height), Image.Transform.EXTENT, (0, 0, *source.size), Image.Resampling.BILINEAR
        )
        return np.asarray(resized)

    def compute_otsu_threshold(self, grayscale: Array) -> float:
        return float(_import_skimage().filters.threshold_otsu(grayscale))

    def apply_morphology(self, image: Array, operation: str, footprint: Array) -> Array:
        if operation == "gradient":
            dilated = self.apply_morphology(image, "dilate", footprint)
            return np.asarray(dilated - self.apply_morphology(image, "erode", footprint))
        name = _SKIMAGE_OPERATIONS.get(operation, operation)
        function = getattr(_import_skimage().morphology, name)
        return np.asarray(function(image, footprint[..., None] if image.ndim == 3 else footprint))

    def find_largest_region(self, mask: Array) -> Array:
        from scipy.ndimage import binary_fill_holes

        labels = _import_skimage().measure.label(binary_fill_holes(mask))
        return np.asarray(labels == 1 + np.bincount(labels.ravel())[1:].argmax(), np.uint8)

    def stretch_contrast(self, grayscale: Array) -> Array:
        minimum = int(grayscale.min())
        scale = 255 / max(int(grayscale.max()) - minimum, 1)
        lookup_table = np.rint((np.arange(256) - minimum) * scale).clip(0, 255)
        return np.asarray(lookup_table.astype(np.uint8)[grayscale])

    def apply_gaussian(self, grayscale: Array, sigma: float) -> Array:
        blurred = _import_skimage().filters.gaussian(
            grayscale.astype(np.float32), sigma, mode="mirror", truncate=3
        )
        return np.asarray(np.rint(blurred), np.uint8)

    def apply_median(self, grayscale: Array, radius: int) -> Array:
        footprint = np.ones((2 * radius + 1,) * 2)
        return np.asarray(_import_skimage().filters.median(grayscale, footprint))

    def apply_clahe(self, grayscale: Array, clip_limit: float, grid_size: int) -> Array:
        cell_shape = [max(side // grid_size, 1) for side in grayscale.shape]
        # scikit-image's clip limit is a fraction of a cell's pixels. OpenCV's is a multiple of the
        # mean bin count.
        exposure = _import_skimage().exposure
        equalized = exposure.equalize_adapthist(grayscale, cell_shape, clip_limit / 256)
        return np.asarray(np.rint(255 * equalized), np.uint8)

    def build_macenko(self, stage: StageSpec) -> StageFunction:
        return build_torchstain(stage, "torch", self.thread_count)

    def build_network(self, stage: StageSpec) -> NetworkFunction:
        if stage.library == "PyTorch":
            return _load_torch_network(f"{stage.path_stem}.pt", self.thread_count)
        transformer, classifiers = load_trained_model(stage)

        def run_estimators(rows: Array) -> Sequence[Array]:
            outputs = [] if transformer is None else [rows := transformer.transform(rows)]
            return outputs + [classifier.predict_proba(rows) for classifier in classifiers]

        return run_estimators

    def solve_transport(
        self, p: Array, q: Array, costs: Array, regularization: float
    ) -> tuple[Array, Array]:
        import ot

        problems = zip(np.stack([1 - p, p], 1), np.stack([1 - q, q], 1), costs, strict=True)
        plans = np.array([ot.sinkhorn(*each, regularization, warn=False) for each in problems])
        return plans[:, 0, 1], plans[:, 1, 0]


def _import_skimage() -> Any:
    import skimage  # it imports each submodule on first use

    return skimage


def _load_torch_network(path: str, thread_count: int) -> NetworkFunction:
    import torch

    torch.set_num_threads(thread_count)
    network = torch.load(path, weights_only=False, mmap=True)

    def run_network(pixels: Array) -> Sequence[Array]:
        with torch.inference_mode():
            return [output.numpy() for output in network(torch.tensor(pixels))]

    return run_network
