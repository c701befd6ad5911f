"""The interface between the baseline stages and the libraries that implement them."""

import functools
import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[Any]
type StageFunction = Callable[..., Any]
type NetworkFunction = Callable[[Array], Sequence[Array]]


class StageSpec(SimpleNamespace):
    """A stage's parameters, as attributes named by their keys in the manifest."""

    kind: str
    name: str
    inputs: Sequence[str]
    outputs: Sequence[str]
    per_case: bool
    accepts_missing: bool
    path_stem: str  # the path, without a suffix, of the files that contain the stage's model
    library: str | None  # the library that trained the model; None if that model is unavailable


@dataclass(frozen=True)
class Backend(ABC):
    """The operations that a baseline delegates to libraries."""

    thread_count: int

    @abstractmethod
    def read_image(self, path: str, color: bool) -> Array:
        """Return the uint8 or uint16 pixels of a file that is not DICOM."""

    @abstractmethod
    def resize_image(self, image: Array, width: int, height: int, use_area: bool) -> Array:
        """Resize by area averaging if `use_area`, otherwise by bilinear interpolation."""

    @abstractmethod
    def compute_otsu_threshold(self, grayscale: Array) -> float:
        """Return Otsu's threshold."""

    @abstractmethod
    def apply_morphology(self, image: Array, operation: str, footprint: Array) -> Array:
        """Apply an operation of the `morphology` stage."""

    @abstractmethod
    def find_largest_region(self, mask: Array) -> Array:
        """Return a mask that is 1 on the largest connected region, including its holes."""

    @abstractmethod
    def stretch_contrast(self, grayscale: Array) -> Array:
        """Map the minimum to 0 and the maximum to 255."""

    @abstractmethod
    def apply_gaussian(self, grayscale: Array, sigma: float) -> Array:
        """Apply a Gaussian filter."""

    @abstractmethod
    def apply_median(self, grayscale: Array, radius: int) -> Array:
        """Apply a median filter with a square window."""

    @abstractmethod
    def apply_clahe(self, grayscale: Array, clip_limit: float, grid_size: int) -> Array:
        """Apply contrast-limited adaptive histogram equalization."""

    @abstractmethod
    def build_macenko(self, stage: StageSpec) -> StageFunction:
        """Return a function that normalizes an image to the stage's reference stains."""

    @abstractmethod
    def build_network(self, stage: StageSpec) -> NetworkFunction:
        """Return a function from a batch to all outputs of the stage's network."""

    @abstractmethod
    def solve_transport(
        self, p: Array, q: Array, costs: Array, regularization: float
    ) -> tuple[Array, Array]:
        """Return the mass moved up and down by each 2x2 plan from (1 - p, p) to (1 - q, q)."""

    def decode_dicom(self, dataset: Any) -> Array:
        """Return the stored pixel values of a pydicom data set."""
        return np.asarray(dataset.pixel_array)

    def build_forest(self, stage: StageSpec) -> StageFunction:
        """Return a function from rows to class probabilities, using the training library."""
        predict = build_tree_predictor(load_trained_model(stage), stage.library, self.thread_count)

        def predict_proba(rows: Array) -> Array:
            output: Array = predict(rows)
            return output if output.ndim == 2 else np.stack([1 - output, output], axis=1)

        return predict_proba


def load_trained_model(stage: StageSpec) -> Any:
    """Unpickle the training library's own object for a stage."""
    return pickle.loads(Path(f"{stage.path_stem}.pickle").read_bytes())


def build_tree_predictor(model: Any, library: str | None, thread_count: int) -> StageFunction:
    """Return the lowest-overhead public function of `library` that predicts probabilities."""
    if library == "LightGBM":
        return functools.partial(model.booster_.predict, num_threads=thread_count)
    if library == "XGBoost":
        booster = model.get_booster().copy()
        booster.set_param({"nthread": thread_count})
        return functools.partial(booster.inplace_predict, validate_features=False)
    if hasattr(model, "n_jobs"):  # scikit-learn's gradient boosting has no such parameter
        model.set_params(n_jobs=thread_count)
    predict: StageFunction = model.predict_proba
    return predict


def build_torchstain(stage: StageSpec, array_library: str, thread_count: int) -> StageFunction:
    """Return torchstain's Macenko normalization, on the `array_library` "numpy" or "torch"."""
    from torchstain.base.normalizers import MacenkoNormalizer

    normalizer = MacenkoNormalizer(backend=array_library)
    reference = np.array([stage.hematoxylin, stage.eosin]).T, np.array(stage.max_concentrations)
    if array_library == "numpy":
        normalizer.HERef, normalizer.maxCRef = reference
        return lambda image: normalizer.normalize(image, stains=False)[0]
    import torch

    torch.set_num_threads(thread_count)
    normalizer.HERef, normalizer.maxCRef = (torch.tensor(array).float() for array in reference)

    def normalize_stain(image: Array) -> Array:
        normalized = normalizer.normalize(torch.tensor(image).permute(2, 0, 1), stains=False)[0]
        return np.ascontiguousarray(normalized.numpy(), np.uint8)

    return normalize_stain
