"""The OpenVINO engine, on the CPU."""

import contextlib
import functools
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov

from bcsdk.engines.base import RuntimeOptions, Session
from bcsdk.errors import BundleError, UsageError
from bcsdk.system.fork import (
    fork_guard,
    is_library_inherited,
    record_library_use,
    retain_after_fork,
)
from bcsdk.types import Array

_PRECISION_PROPERTY = "INFERENCE_PRECISION_HINT"
# Each C++ layer that an error passes through adds a line with its source location.
_SOURCE_LOCATION_PATTERN = r"(?:Exception from|Check '.*?' failed at) \S+:\d+:?"


@functools.cache
def _get_core() -> ov.Core:
    retain_after_fork(core := ov.Core())
    return core


@functools.cache
def has_bfloat16() -> bool:
    """Return whether this CPU has bfloat16 instructions."""
    return "BF16" in _get_core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def open_session(graph: bytes, options: RuntimeOptions) -> Session:
    """Implement `Engine.open_session`."""
    with _wrap_load_errors():
        return _create_session(_compile_replicas(graph, options, options.concurrency), options)


def compile_graph(path: str, graph: bytes, options: RuntimeOptions) -> None:
    """Implement `Engine.compile_graph`."""
    with _wrap_load_errors():
        blob = _compile_replicas(graph, options, 1)[0].export_model()
    Path(path).write_bytes(blob.getbuffer())


def open_compiled(buffer: memoryview, options: RuntimeOptions) -> Session:
    """Implement `Engine.open_compiled`."""
    with _wrap_load_errors():
        blob = ov.Tensor(np.frombuffer(buffer, np.uint8), shared_memory=True)
        replicas = [
            _get_core().import_model(blob, "CPU", _create_config(options))
            for _ in range(options.concurrency)
        ]
        return _create_session(replicas, options, blob)


def convert_to_ir(graph: bytes) -> tuple[bytes, bytes]:
    """Return the XML and the FP32 weights of `graph` in OpenVINO IR, with a batch size of 1."""
    with _wrap_load_errors(), tempfile.TemporaryDirectory() as directory:
        model = _read_model(graph)
        _fix_batch_size(model)
        model.get_parameters()[0].set_layout(ov.Layout("N..."))  # lets tools set the batch size
        ov.save_model(model, xml_path := Path(directory, "model.xml"), compress_to_fp16=False)
        return xml_path.read_bytes(), xml_path.with_suffix(".bin").read_bytes()


def _compile_replicas(graph: bytes, options: RuntimeOptions, count: int) -> list[ov.CompiledModel]:
    model = _read_model(graph)
    if len(model.input().partial_shape) > 2:
        _fix_batch_size(model)  # images run one at a time, and a dynamic size costs up to 25%
    return [_get_core().compile_model(model, "CPU", _create_config(options)) for _ in range(count)]


def _fix_batch_size(model: ov.Model) -> None:
    model.reshape(ov.PartialShape([ov.Dimension(1), *list(model.input().partial_shape)[1:]]))


def _read_model(graph: bytes) -> ov.Model:
    # OpenVINO crashes on some malformed graphs, such as a Conv without weights, and has no
    # memory limit.
    from bcsdk.engines.onnxruntime import validate_graph

    validate_graph(graph)
    return _get_core().read_model(graph)


def _create_config(options: RuntimeOptions) -> dict[str, Any]:
    return {
        _PRECISION_PROPERTY: "bf16" if options.bfloat16 else "f32",  # the default prefers 16 bits
        "EXECUTION_MODE_HINT": "PERFORMANCE" if options.bfloat16 else "ACCURACY",
        "PERFORMANCE_HINT": "LATENCY",
        # Each concurrent call gets a replica of the model. With several streams in one model,
        # OpenVINO would pass every call to another thread, which costs 10% of the throughput.
        "NUM_STREAMS": "1",
        "INFERENCE_NUM_THREADS": max(options.threads // options.concurrency, 1),
        "ENABLE_CPU_PINNING": False,  # two processes would be pinned to the same cores
        "CPU_RUNTIME_CACHE_CAPACITY": 500,  # each new batch size adds compiled kernels
    }


@contextlib.contextmanager
def _wrap_load_errors() -> Iterator[None]:
    # OpenVINO would pass the work to the parent's threads, and wait for them indefinitely.
    if is_library_inherited("openvino"):
        raise UsageError(
            "OpenVINO cannot load a graph in a process that was forked after using it; use "
            "multiprocessing's spawn or forkserver method"
        )
    record_library_use("openvino")
    try:
        with fork_guard:
            yield
    except RuntimeError as error:
        cause = " ".join(re.sub(_SOURCE_LOCATION_PATTERN, "", str(error)).split())
        raise BundleError(f"OpenVINO cannot load a graph: {cause or error}") from None


def _create_session(
    replicas: list[ov.CompiledModel], options: RuntimeOptions, blob: ov.Tensor | None = None
) -> Session:
    model = replicas[0]
    precision = model.get_property(_PRECISION_PROPERTY)
    if precision != ov.Type.f32 and not options.bfloat16:
        raise UsageError(f"OpenVINO would compute in {precision} here; use the onnxruntime engine")
    if len(model.inputs) != 1:
        raise BundleError(f"a graph must have one input; got {len(model.inputs)}")
    idle_requests = [replica.create_infer_request() for replica in replicas]  # not thread-safe

    def run(batch: Array, _keep_alive: object = blob) -> Sequence[Array]:
        try:
            request = idle_requests.pop()
        except IndexError:
            request = model.create_infer_request()
        outputs: Sequence[Array] = request.infer([batch]).to_tuple()
        idle_requests.append(request)
        return outputs

    dimensions = list(model.input().partial_shape)[1:]
    shape = tuple(size.get_length() if size.is_static else 0 for size in dimensions)
    return Session(run, model.input().element_type.to_dtype().type, shape)
