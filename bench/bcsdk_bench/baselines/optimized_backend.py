"""The optimized baseline: OpenCV, and the fastest implementation of each member."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bcsdk_bench.baselines.backend import (
    Array,
    Backend,
    NetworkFunction,
    StageFunction,
    StageSpec,
    build_torchstain,
)
from bcsdk_bench.baselines.engines import NETWORK_LOADERS, load_onnxruntime_network

# The alternatives for each stage kind, starting with the default. "native" is the training library.
IMPLEMENTATIONS = {
    "network": tuple(NETWORK_LOADERS),
    "forest": ("native", "onnxruntime"),
    "macenko": ("numpy", "torch"),
}
_OPENCV_OPERATIONS = {"opening": "open", "closing": "close", "top_hat": "tophat"}


@dataclass(frozen=True)
class OptimizedBackend(Backend):
    """The libraries that an expert would combine for speed."""

    implementations: Mapping[str, str] = field(default_factory=dict)  # by stage name
    int8_stages: frozenset[str] = frozenset()  # names of the stages that NNCF has quantized
    concurrency: int = 1  # the number of simultaneous cases, which share the threads

    @functools.cached_property
    def _cv2(self) -> Any:
        import cv2

        cv2.setNumThreads(self.thread_count)
        return cv2

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_cv2"}

    def _get_implementation(self, stage: StageSpec) -> str:
        if stage.name in self.int8_stages:
            return "openvino"
        return self.implementations.get(stage.name, IMPLEMENTATIONS[stage.kind][0])

    def read_image(self, path: str, color: bool) -> Array:
        cv2 = self._cv2
        mode = cv2.IMREAD_COLOR_RGB if color else cv2.IMREAD_GRAYSCALE
        pixels: Array | None = cv2.imread(path, mode | cv2.IMREAD_ANYDEPTH)
        if pixels is None:
            raise ValueError("OpenCV cannot decode the file")
        return pixels

    def decode_dicom(self, dataset: Any) -> Array:
        """OpenCV decodes JPEG 2000 faster than pydicom's plug-ins, but only unsigned values."""
        from pydicom import encaps, uid

        is_jpeg2000 = dataset.file_meta.TransferSyntaxUID in uid.JPEG2000TransferSyntaxes
        if not is_jpeg2000 or dataset.PixelRepresentation or dataset.SamplesPerPixel > 1:
            return super().decode_dicom(dataset)
        frame = np.frombuffer(next(encaps.generate_frames(dataset.PixelData)), np.uint8)
        return np.asarray(self._cv2.imdecode(frame, self._cv2.IMREAD_UNCHANGED))

    def resize_image(self, image: Array, width: int, height: int, use_area: bool) -> Any:
        interpolation = self._cv2.INTER_AREA if use_area else self._cv2.INTER_LINEAR
        return self._cv2.resize(image, (width, height), interpolation=interpolation)

    def compute_otsu_threshold(self, grayscale: Array) -> Any:
        return self._cv2.threshold(grayscale, 0, 255, self._cv2.THRESH_OTSU)[0]

    def apply_morphology(self, image: Array, operation: str, footprint: Array) -> Any:
        name = _OPENCV_OPERATIONS.get(operation, operation)
        return self._cv2.morphologyEx(image, getattr(self._cv2, f"MORPH_{name.upper()}"), footprint)

    def find_largest_region(self, mask: Array) -> Any:
        cv2 = self._cv2
        contours = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
        return cv2.drawContours(np.zeros_like(mask), [max(contours, key=cv2.contourArea)], 0, 1, -1)

    def stretch_contrast(self, grayscale: Array) -> Any:
        return self._cv2.normalize(grayscale, None, 0, 255, self._cv2.NORM_MINMAX)

    def apply_gaussian(self, grayscale: Array, sigma: float) -> Any:
        return self._cv2.GaussianBlur(grayscale, (0, 0), sigma)

    def apply_median(self, grayscale: Array, radius: int) -> Any:
        return self._cv2.medianBlur(grayscale, 2 * radius + 1)

    def apply_clahe(self, grayscale: Array, clip_limit: float, grid_size: int) -> Any:
        return self._cv2.createCLAHE(clip_limit, (grid_size, grid_size)).apply(grayscale)

    def build_macenko(self, stage: StageSpec) -> StageFunction:
        return build_torchstain(stage, self._get_implementation(stage), self.thread_count)

    def build_network(self, stage: StageSpec) -> NetworkFunction:
        path = stage.path_stem + (".int8.xml" if stage.name in self.int8_stages else ".onnx")
        load_network = NETWORK_LOADERS[self._get_implementation(stage)]
        run_network = load_network(path, self.thread_count, self.concurrency)

        def run_batch(batch: Array) -> Sequence[Array]:
            # Image graphs have a static batch size of 1, which is faster on every engine.
            if batch.ndim == 2 or len(batch) == 1:
                return run_network(batch)
            outputs = zip(*(run_network(image[None]) for image in batch), strict=True)
            return [np.concatenate(chunks) for chunks in outputs]

        return run_batch

    def build_forest(self, stage: StageSpec) -> StageFunction:
        if self._get_implementation(stage) == "native":
            return super().build_forest(stage)
        path = f"{stage.path_stem}.onnx"
        run_network = load_onnxruntime_network(path, self.thread_count, self.concurrency)
        return lambda rows: run_network(rows)[-1]

    def solve_transport(
        self, p: Array, q: Array, costs: Array, regularization: float
    ) -> tuple[Array, Array]:
        """Use the closed form: the smaller of the two masses is the root of a quadratic."""
        cost_difference = costs[:, 0, 0] + costs[:, 1, 1] - costs[:, 0, 1] - costs[:, 1, 0]
        k = np.exp(cost_difference / regularization)
        distance = np.abs(q - p)
        constant = k * np.minimum(p, q) * (1 - np.maximum(p, q))
        linear = distance + k * (1 - distance)
        min_mass = 2 * constant / (linear + np.sqrt(linear**2 + 4 * (1 - k) * constant))
        return min_mass + np.maximum(q - p, 0), min_mass + np.maximum(p - q, 0)
