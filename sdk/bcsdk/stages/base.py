"""The base classes of stages. A stage is a manifest entry that builds its own function."""

import math
import os
import sys
from collections.abc import Callable, Sequence
from typing import Annotated, Any, ClassVar, Self

import numpy as np
from msgspec import Meta, Struct

from bcsdk.engines.base import RuntimeOptions, Session
from bcsdk.errors import ErrorCode, InputError
from bcsdk.types import Array, Region, StrictStruct
from bcsdk_kernels.stages import CaseError

# These limits bound the memory that a small manifest can request.
MAX_NAMES = 256  # of stages, of one stage's inputs or outputs, and of members
MAX_COLUMNS = 1 << 16  # of a stage's output row

_OPENCV_THREADS_VARIABLE = "OPENCV_FOR_THREADS_NUM"

DYNAMIC = -1  # a dimension that differs between cases

type Names = Annotated[tuple[str, ...], Meta(min_length=1, max_length=MAX_NAMES)]
type Side = Annotated[int, Meta(ge=1, le=4096)]

# Takes a stage's inputs in order. Returns its output, or a sequence if it has several.
type StageFunction = Callable[..., Any]
type StageBuilder = Callable[[Stage], StageFunction]
# Takes a stage's inputs and the regions of the original image that each shows. Returns the region
# that the outputs show, or one region per tile.
type RegionMapper = Callable[[Sequence[Array], Sequence[list[Region]]], list[Region]]


class TensorSpec(Struct, frozen=True):
    """The dtype, shape and maximum element count of one case's value."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    max_size: int

    @classmethod
    def from_shape(cls, dtype: Any, *shape: int) -> Self:
        """Create a spec without dynamic dimensions."""
        return cls(np.dtype(dtype), shape, math.prod(shape))

    def validate_array(self, name: str, array: Array) -> None:
        """Raise InputError if `array` does not match this spec, or is not finite."""
        has_shape = array.ndim == len(self.shape) and all(
            expected in (size, DYNAMIC)
            for size, expected in zip(array.shape, self.shape, strict=True)
        )
        if array.dtype != self.dtype or not has_shape:
            raise InputError(
                f"{name} must be {self.dtype} with shape {list(self.shape)}; "
                f"got {array.dtype} with shape {list(array.shape)}"
            )
        if not 0 < array.size <= self.max_size:
            raise InputError(f"{name} must hold 1 to {self.max_size} values; got {array.size}")
        if self.dtype.kind == "f" and not np.isfinite(array).all():
            raise InputError(f"{name} must hold finite numbers only")


class BuildContext(Struct, frozen=True):
    """The options and bundle files that stages are built from."""

    options: RuntimeOptions
    read_file: Callable[[str], bytes]
    session_factory: Callable[[str, bool], Session] | None = None  # overrides `open_session`

    def open_session(self, file: str, bfloat16: bool = False) -> Session:
        """Open the ONNX graph in `file`. `bfloat16` is ignored where it is unsupported."""
        if self.session_factory:
            return self.session_factory(file, bfloat16)
        options = self.options.get_bfloat16_options() if bfloat16 else None
        return (options or self.options).open_session(self.read_file(file))


class Stage(StrictStruct, frozen=True, kw_only=True, tag_field="kind"):
    """A node of a bundle's graph, which computes the values `outputs` from the values `inputs`.

    Attributes:
        per_case: The stage preprocesses one image, and may fail that case with InputError. Other
            stages take a batch: arrays with one row per case, or lists of per-case outputs.
        accepts_missing: A missing input is passed as None. Otherwise it skips the stage.
        outputs_image: The outputs are images, which `build_region_mapper` can locate.
        supports_downscaling: The stage also works on an image decoded at reduced resolution,
            after `scale_parameters`. Filters whose size is in pixels do not.
        keeps_resolution: The size of the outputs follows the resolution of the input.
    """

    per_case: ClassVar[bool] = False
    accepts_missing: ClassVar[bool] = False
    outputs_image: ClassVar[bool] = False
    supports_downscaling: ClassVar[bool] = False
    keeps_resolution: ClassVar[bool] = True

    inputs: Names
    outputs: Names

    @property
    def name(self) -> str:
        """The name of the first output, which identifies the stage."""
        return self.outputs[0]

    @property
    def kind(self) -> str:
        """The stage's `kind` in a manifest."""
        return str(self.__struct_config__.tag)

    @property
    def files(self) -> tuple[str, ...]:
        """The names of the bundle files that the stage reads."""
        return ()

    @property
    def min_input_shape(self) -> tuple[int, int]:
        """The smallest (height, width) that the stage accepts without losing detail."""
        return 1, 1

    def build(self, context: BuildContext) -> StageFunction:
        """Return the stage's function. Raise ValueError if its parameters or files are invalid."""
        raise NotImplementedError

    def get_output_specs(self, input_specs: Sequence[TensorSpec]) -> list[TensorSpec]:
        """Return the spec of each output. Every per-case stage implements this."""
        raise NotImplementedError

    def build_region_mapper(self, context: BuildContext) -> RegionMapper:
        """Return the stage's `RegionMapper`. By default, outputs show the whole first input."""
        return lambda inputs, regions: regions[0]

    def get_min_decode_side(self, side: int) -> int:
        """Return the side length to decode at, if the stages need `side` pixels."""
        return side

    def scale_parameters(self, downscale_levels: int) -> Self:
        """Return the equivalent stage for an image decoded at 1/2^`downscale_levels` scale."""
        return self


class FileStage(Stage, frozen=True, kw_only=True):
    """A stage whose weights are in one file of the bundle."""

    file: str

    @property
    def files(self) -> tuple[str, ...]:
        return (self.file,)


class ImageStage(Stage, frozen=True, kw_only=True):
    """A per-case stage that outputs an image."""

    per_case = True
    outputs_image = True


class FilterStage(ImageStage, frozen=True, kw_only=True):
    """An image stage whose output has the dtype and shape of its first input."""

    def get_output_specs(self, input_specs: Sequence[TensorSpec]) -> list[TensorSpec]:
        return [input_specs[0]]


def map_region(parent: Region, shape: Sequence[int], box: Region) -> Region:
    """Map `box`, in an image of `shape` that shows the region `parent`, to original coordinates."""
    x, y, width, height = box
    x_scale = parent[2] / shape[1]
    y_scale = parent[3] / shape[0]
    return parent[0] + x * x_scale, parent[1] + y * y_scale, width * x_scale, height * y_scale


def call_kernel[*Arguments, R](kernel: Callable[[*Arguments], R], *arguments: *Arguments) -> R:
    """Call a function of `bcsdk_kernels.stages`. Raise InputError if it rejects the case."""
    try:
        return kernel(*arguments)
    except CaseError as error:
        message, code = error.args
        raise InputError(message, ErrorCode(code)) from None


def import_opencv(context: BuildContext) -> Any:
    """Import OpenCV, and limit its thread pool to the model's thread count."""
    import cv2

    cv2.setNumThreads(min(cv2.getNumThreads(), context.options.threads))
    return cv2


def limit_opencv_threads(context: BuildContext) -> None:
    """Limit OpenCV's threads for the decoders that use it, without the cost of importing it."""
    if "cv2" in sys.modules or context.options.max_memory_mb:  # a budget must measure the library
        import_opencv(context)
    else:
        os.environ[_OPENCV_THREADS_VARIABLE] = str(context.options.threads)
