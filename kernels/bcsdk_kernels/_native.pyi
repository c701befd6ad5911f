# The bindings in bindings/*.cpp. They trust their arguments' shapes and dtypes, so only the
# modules of this package, which validate those, may call them.
from collections.abc import Buffer, Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

type _Array = NDArray[np.generic]
type _FloatArray = NDArray[np.floating]

LOGISTIC_FLOOR: float
MAX_MAGNITUDE: float
CELL_OUTLIER: int
CELL_MISSING: int
CELL_TOO_LARGE: int
CELL_INVALID_CODE: int
CELL_ERRORS: int
ROW_EMPTY: int

class NoTissueError(ValueError): ...

class Forest:
    def __init__(self, packed: bytes, /) -> None: ...
    @property
    def features(self) -> int: ...
    @property
    def outputs(self) -> int: ...
    def predict(self, rows: ArrayLike, thread_count: int, /) -> NDArray[np.float64]: ...
    def bind(self, thread_count: int, /) -> StageKernel: ...

class Fusion:
    def __init__(
        self,
        rule_index: int,
        member_count: int,
        class_count: int,
        weights: _FloatArray,
        bias: _FloatArray,
        f1: _FloatArray,
        thread_count: int,
        /,
    ) -> None: ...
    def run(self, probabilities: _FloatArray, /) -> _FloatArray: ...
    def bind(self, min_probability: float, /) -> StageKernel: ...

class StageKernel:
    """A stage function that a `RowProgram` runs without calling Python."""

    def __call__(self, *inputs: ArrayLike | None) -> NDArray[np.float64]: ...

class Classifier:
    """The fields of `bcsdk_decision`, followed by the review reason of each flag."""

    def __init__(
        self,
        is_malignant: bytes,
        threshold: float,
        review_low: float,
        review_high: float,
        member_count: int,
        max_spread: float,
        biopsy_index: int,
        score_count: int,
        reasons: tuple[str, ...],
        /,
    ) -> None: ...
    def sum_malignant_classes(
        self, arrays: Sequence[ArrayLike | None], case_count: int, /
    ) -> NDArray[np.float64]:
        """Return one column per (case_count, classes) array, with NaN for None."""

    def classify_cases(
        self,
        probabilities: ArrayLike,
        members: Sequence[ArrayLike | None],
        scores: Sequence[ArrayLike | None],
        /,
    ) -> tuple[NDArray[np.int64], NDArray[np.float64], NDArray[np.bool_], NDArray[np.float64]]:
        """Return the labels, the probabilities of malignancy, the flags and the members' sums."""

    def collect_reasons(self, flags: NDArray[np.bool_], /) -> dict[int, list[str]]:
        """Return the reasons of each case that has a flag. Cases with equal flags share a list."""

class RowChecker:
    """The fields of `bcsdk_table`. A column is (low, high, codes, unknown_code)."""

    def __init__(
        self, columns: Sequence[tuple[float, float, Sequence[float], float]], allow_missing: bool, /
    ) -> None: ...
    def check_rows(
        self, rows: ArrayLike, decode: bool, /
    ) -> tuple[NDArray[np.float64], NDArray[np.uint8], NDArray[np.uint8]]:
        """Return the rows, decoded if requested, and the status of each cell and of each row."""

class RowProgram:
    """Steps from one row to its decision. A slot is the index of a number among their values."""

    def __init__(self, checker: RowChecker, classifier: Classifier, /) -> None: ...
    def add_step(
        self,
        function: Callable[..., object],
        arguments: Sequence[tuple[Sequence[int], bool]],
        output_widths: Sequence[int],
        /,
    ) -> int:
        """Add a call on (slots, is_float32) arguments, and return the first slot of its outputs."""

    def set_outputs(
        self,
        probabilities: Sequence[int],
        members: Sequence[Sequence[int]],
        scores: Sequence[Sequence[int]],
        /,
    ) -> None: ...
    def decode_row(self, row: object, /) -> NDArray[np.float64] | None:
        """Return the stages' input, or None unless `row` is valid and in the training range."""

    def run(self, row: object, /) -> tuple[int, float, list[float], list[float], list[str]] | None:
        """Return (label, probability, probabilities, members, reasons), or None on any anomaly."""

def find_invalid_probabilities(probabilities: ArrayLike, /) -> list[int]: ...
def parse_lines(
    lines: tuple[str, ...],
    separator: str,
    decimal_mark: str,
    cell_count: int,
    number_indices: Sequence[int],
    text_indices: Sequence[int],
    /,
) -> tuple[NDArray[np.float64], dict[int, list[str]]] | None:
    """Return the numbers, and the texts by cell index, or None if any line is irregular."""

def isa() -> str: ...
def set_isa(name: str, /) -> None: ...
def supported_isas() -> list[str]: ...
def jpeg_decode(
    data: bytes, height: int, width: int, channel_count: int, /
) -> NDArray[np.uint16]: ...
def jpeg_decode_baseline(
    data: bytes, height: int, width: int, channel_count: int, /
) -> NDArray[np.uint8]: ...
def png_unfilter(
    filtered: bytes, bytes_per_pixel: int, rows: _Array, start_row: int, /
) -> None: ...
def tiff_lzw(data: bytes, output: _Array, /) -> None: ...
def tiff_unpredict(samples: _Array, /) -> None: ...
def resize(image: _Array, result: _Array, /) -> None: ...
def lbp_codes(point_count: int, radius: float, method_index: int, /) -> tuple[int, int]: ...
def lbp(
    image: _Array,
    point_count: int,
    radius: float,
    method_index: int,
    codes: _Array,
    thread_count: int,
    /,
) -> None: ...
def lbp_histogram(
    image: _Array,
    point_count: int,
    radius: float,
    method_index: int,
    counts: _Array,
    thread_count: int,
    /,
) -> None: ...
def morphology(
    operation: int, image: _Array, footprint: _Array, result: _Array, thread_count: int, /
) -> None: ...
def macenko_fit(image: _Array, tissue_index: int, thread_count: int, /) -> list[float]: ...
def macenko(
    image: _Array,
    tissue_index: int,
    reference: Sequence[float],
    result: _Array,
    thread_count: int,
    /,
) -> None: ...
def sinkhorn(
    a: _FloatArray,
    b: _FloatArray,
    cost: _FloatArray,
    batch_shape: tuple[int, ...],
    reg: float,
    tolerance: float,
    max_iterations: int,
    thread_count: int,
    is_float32: bool,
    /,
) -> tuple[_FloatArray, NDArray[np.bool_], NDArray[np.float64], NDArray[np.int64]]: ...
def sinkhorn_fusion(
    p: _FloatArray,
    q: _FloatArray,
    return_plans: bool,
    reg: float,
    blend: float,
    confidence_blend: bool,
    false_negative: float,
    false_positive: float,
    up: float,
    down: float,
    thread_count: int,
    /,
) -> _FloatArray: ...

# bindings/stages.cpp, which validates its arguments.
type _Box = tuple[int, int, int, int]
type _ImageHeader = tuple[bool, bool, int]  # is_crop, is_full_field, downscale_levels

BREAST_MASK_SIDE: int
COLOR_STATISTIC_COUNT: int
MIN_IMAGE_SIDE: int

class CaseError(ValueError): ...

class DriftWindow:
    def update(self, is_outlier: bool, /) -> bool: ...

def check_image(
    image: _Array,
    box: Sequence[int] | None,
    header: _ImageHeader,
    is_color: bool,
    is_histology: bool,
    framing_index: int,
    max_crop_side: int,
    box_margin: float,
    /,
) -> _Box: ...
def pad_box(box: _Box, margin: float, image_width: int, image_height: int, /) -> _Box: ...
def detect_whole_mammogram(image: _Array, header: _ImageHeader, max_crop_side: int, /) -> str: ...
def convert_image(image: _Array, is_grayscale: bool, /) -> NDArray[np.uint8]: ...
def score_image_size(width: int, height: int, min_side: float, max_side: float, /) -> float: ...
def compute_color_statistics(image: _Array, /) -> NDArray[np.float32]: ...
def compute_stain_deviation(image: _Array, /) -> float: ...
def compute_squared_distance(parameters: _Array, features: ArrayLike, /) -> NDArray[np.float32]: ...
def compute_histology_distances(
    model: Sequence[_Array], features: ArrayLike, colors: ArrayLike, /
) -> NDArray[np.float32]: ...
def round_to_tiles(side: int, tile_side: int, max_tile_count: int, /) -> int: ...
def mask_tissue(
    image: _Array, background_level: int, radius: int, min_tissue_fraction: float, whiten: bool, /
) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]: ...
def normalize_stains(
    image: _Array, mask: _Array, reference: Sequence[float], min_stained_fraction: float, /
) -> NDArray[np.uint8]: ...
def select_tiles(
    mask: _Array, width: int, height: int, min_tissue_fraction: float, /
) -> list[_Box]: ...
def create_disk(radius: int, /) -> NDArray[np.uint8]: ...
def crop_breast(image: _Array, opening_fraction: float, /) -> tuple[NDArray[np.uint8], _Box]: ...
def compute_lbp_features(
    image: _Array, point_count: int, radius: float, method_index: int, cells: int, /
) -> NDArray[np.float32]: ...
def get_crop_window(
    width: int, height: int, new_width: int, new_height: int, shorter_side: int, /
) -> _Box: ...
def resize_antialiased(
    image: _Array, width: int, height: int, shorter_side: int, is_bicubic: bool, /
) -> NDArray[np.uint8]: ...
def shift_prior(
    probabilities: ArrayLike, source: float, target: float, /
) -> NDArray[np.float64]: ...
def fuse_risk(
    image: _Array, risk: _Array, parameters: Sequence[float], thread_count: int, /
) -> NDArray[np.float64]: ...
def recode_rows(
    rows: _Array, lookups: Sequence[tuple[int, _Array, _Array]], missing_value: float, /
) -> NDArray[np.float64]: ...

class Network:
    def __init__(self, plan: Buffer, threads: int = 1) -> None: ...
    @property
    def input_dtype(self) -> np.dtype[Any]: ...
    @property
    def input_shape(self) -> tuple[int, ...]: ...
    def run(self, batch: NDArray[Any]) -> list[NDArray[np.float32]]: ...
    def profile(self, batch: NDArray[Any]) -> list[tuple[str, float, float]]: ...

def has_fast_int16() -> bool: ...
def measure_peak(int16: bool) -> float: ...
