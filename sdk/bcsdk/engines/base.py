"""The engine interface, its sessions and its options."""

import functools
import importlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol, cast

import numpy as np
from msgspec import Struct

import bcsdk_kernels
from bcsdk.engines.tuning_plan import TuningPlan, get_plan_key
from bcsdk.errors import BundleError, UsageError, log_warning, require_extra, validate_choice
from bcsdk.system import cache
from bcsdk.system.packages import is_installed
from bcsdk.types import Array

ENGINES = ("auto", "native", "onnxruntime", "openvino")
DEVICES = ("cpu", "cuda")
MAX_THREADS = 1024

# This many rows fit in the CPU cache, and bound the engine's memory for any input size.
ROW_BATCH_SIZE = 1024
IMAGE_BATCH_SIZES = {"cpu": 1, "cuda": 32}  # batching images gives no speedup on a CPU
_MAX_SAMPLE_VALUES = 1 << 26  # per case; the largest resized image has fewer


class UnsupportedGraphError(BundleError):
    """An engine does not implement part of a graph. The message names the operator."""


class Session(Struct, frozen=True):
    """A compiled graph with one input. `run` returns all outputs, and is thread-safe."""

    run: Callable[[Array], Sequence[Array]]
    input_type: type | None  # None if `run` accepts any dtype
    shape: tuple[int, ...] = ()  # of one case, with 0 for a dynamic dimension
    # Returns how many images `run` should get at once, in place of `IMAGE_BATCH_SIZES`.
    get_image_batch_size: Callable[[], int] | None = None

    def create_sample(self, case_count: int) -> Array:
        """Create a synthetic input batch, for timing or warm-up."""
        shape = tuple(size or 224 for size in self.shape)
        if math.prod(shape) > _MAX_SAMPLE_VALUES:
            raise BundleError(
                f"a graph's input shape {shape} exceeds the limit of {_MAX_SAMPLE_VALUES:,} "
                "values per case"
            )
        values = np.arange(case_count * math.prod(shape), dtype=np.uint32) % 251
        return values.reshape(case_count, *shape).astype(self.input_type)


@dataclass(frozen=True)
class RuntimeOptions:
    """The engine, device and resources that a model runs with."""

    threads: int
    engine: str = "auto"
    device: str = "cpu"
    max_memory_mb: int | None = None
    plan: TuningPlan | None = field(default=None, compare=False)  # None: what `tune` saved
    concurrency: int = 1  # the number of concurrent calls that share one session's threads
    bfloat16: bool = False  # see `get_bfloat16_options`
    worker_count: int | None = None  # concurrent batches; None: the plan's, or else the default
    int16: bool = False  # whether the native engine multiplies in INT16; otherwise in FP32

    def __post_init__(self) -> None:
        validate_choice("engine", self.engine, ENGINES)
        validate_choice("device", self.device, DEVICES)
        _validate_count("threads", self.threads)
        if self.threads > MAX_THREADS:
            raise UsageError(f"threads must be at most {MAX_THREADS}; got {self.threads}")
        for name in ("max_memory_mb", "worker_count"):
            if (value := getattr(self, name)) is not None:
                _validate_count(name, value)
        if self.device == "cuda" and self.engine not in ("auto", "onnxruntime"):
            raise UsageError(
                f"the {self.engine} engine does not run on CUDA; use the onnxruntime engine"
            )

    @property
    def engine_name(self) -> str:
        """The engine, with "auto" resolved. ONNX Runtime runs the graphs that native lacks."""
        if self.engine != "auto":
            return self.engine
        # The baseline kernels have no fused multiply-add, so ONNX Runtime is faster there.
        has_fast_kernels = self.device == "cpu" and bcsdk_kernels.isa() != "baseline"
        return "native" if has_fast_kernels else "onnxruntime"

    def get_bfloat16_options(self, file: str = "") -> RuntimeOptions | None:
        """Return these options in bfloat16, which requires OpenVINO and CPU support.

        Return None if it is unavailable, or if the plan selects FP32 for `file`.
        """
        config = self.plan and self.plan.configs.get(get_plan_key(file, bfloat16=True))
        is_allowed = self.device == "cpu" and self.engine in ("auto", "openvino")
        if (config and not config.bfloat16) or not is_allowed:
            return None
        is_supported = is_installed("openvino") and _has_bfloat16()
        return replace(self, engine="openvino", bfloat16=True) if is_supported else None

    def get_int16_options(self, file: str = "") -> RuntimeOptions | None:
        """Return these options in INT16, which requires the native engine.

        Return None for another engine, or if the plan selects FP32 for `file`.
        """
        config = self.plan and self.plan.configs.get(get_plan_key(file, int16=True))
        if (config and not config.int16) or self.engine_name != "native":
            return None
        return replace(self, int16=True)

    def get_reference_options(self) -> RuntimeOptions:
        """Return these options for ONNX Runtime in FP32, which runs every valid graph."""
        return replace(self, engine="onnxruntime", bfloat16=False, int16=False)

    def import_engine(self) -> Engine:
        """Import the engine's module. Raise UsageError if its library is not installed."""
        with require_extra("openvino", f"the {self.engine_name} engine"):
            return cast(Engine, importlib.import_module(f"bcsdk.engines.{self.engine_name}"))

    def open_session(self, graph: bytes) -> Session:
        """Compile a serialized ONNX graph, on ONNX Runtime if the engine does not support it."""
        try:
            return self.import_engine().open_session(graph, self)
        except UnsupportedGraphError as error:
            if self.engine != "auto":
                log_warning("a graph runs on ONNX Runtime: %s", error)
        return self.get_reference_options().open_session(graph)


class Engine(Protocol):
    """The functions of an engine module."""

    def open_session(self, graph: bytes, options: RuntimeOptions) -> Session:
        """Compile a serialized ONNX graph in memory."""

    def compile_graph(self, path: str, graph: bytes, options: RuntimeOptions) -> None:
        """Write `graph` to `path` in a form that loads fast, for this CPU and engine version.

        The directory of `path` may be used for temporary files.
        """

    def open_compiled(self, buffer: memoryview, options: RuntimeOptions) -> Session:
        """Load what `compile_graph` wrote, without copying it. Image batches must have size 1."""


def list_available_engines() -> list[str]:
    """List the installed engines."""
    return ["native", "onnxruntime", *(["openvino"] if is_installed("openvino") else [])]


def get_engine_version(engine: str) -> int:
    """Return the version of an engine's compiled graphs, which is part of their cache keys."""
    if engine != "native":
        return 1  # the device's fingerprint has the library's own version
    from bcsdk.engines.native import PLAN_VERSION

    return PLAN_VERSION


@functools.cache
def _has_bfloat16() -> bool:
    """The result is cached on disk, because querying it imports OpenVINO."""
    data = cache.read_entry("bfloat16", name := cache.compute_fingerprint())
    if data is None:
        engine = importlib.import_module("bcsdk.engines.openvino")
        cache.write_entry("bfloat16", name, data := bytes([engine.has_bfloat16()]))
    return any(data)


def _validate_count(name: str, value: object) -> None:
    if not isinstance(value, int) or value < 1:
        raise UsageError(f"{name} must be an integer, at least 1; got {value!r}")
