"""ONNX Runtime, OpenVINO and MNN, configured for speed. A graph loads once per configuration."""

import functools
import os
import queue
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from bcsdk_bench.baselines.backend import Array, NetworkFunction

_DTYPES = {"tensor(float)": np.float32, "tensor(double)": np.float64, "tensor(uint8)": np.uint8}


class ConversionError(Exception):
    """An engine's converter does not support a graph."""


def open_onnxruntime_session(graph: str | bytes, thread_count: int) -> Any:
    """Open a serialized graph or a path.

    For a path, the optimized graph is cached next to the file. Its weights are stored as external
    data, so that later sessions can memory-map them.
    """
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    options.log_severity_level = 3
    # Threads spin during a call, but stop before the next member or candidate is timed.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if isinstance(graph, str):
        if os.path.exists(optimized_path := f"{graph}.optimized.onnx"):
            graph = optimized_path
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        else:
            options.optimized_model_filepath = optimized_path
            options.add_session_config_entry(
                "session.optimized_model_external_initializers_file_name",
                f"{os.path.basename(graph)}.weights",
            )
    return onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])


@functools.cache
def load_onnxruntime_network(path: str, thread_count: int, concurrency: int) -> NetworkFunction:
    """Load a graph for `concurrency` simultaneous callers, which share `thread_count` threads."""
    session = open_onnxruntime_session(path, thread_count // concurrency)
    (graph_input,) = session.get_inputs()
    input_name = graph_input.name
    dtype = _DTYPES[graph_input.type]
    output_names = [output.name for output in session.get_outputs()]
    return lambda batch: session.run(output_names, {input_name: np.ascontiguousarray(batch, dtype)})


@functools.cache
def load_openvino_network(path: str, thread_count: int, concurrency: int) -> NetworkFunction:
    """Load a graph for `concurrency` simultaneous callers, which share `thread_count` threads."""
    import openvino as ov

    config: dict[str, Any] = {
        "INFERENCE_PRECISION_HINT": "f32",  # applies to the layers that are not INT8
        "INFERENCE_NUM_THREADS": thread_count,
        "NUM_STREAMS": concurrency,
        "ENABLE_CPU_PINNING": False,  # pinning would move the thread that runs all candidates
        "CACHE_DIR": os.path.join(os.path.dirname(path), "openvino"),
    }
    compiled_model = ov.Core().compile_model(path, "CPU", config)
    dtype = compiled_model.input().element_type.to_dtype()

    def run_request(request: Any, batch: Array) -> Sequence[Array]:
        return list(request.infer([np.array(batch, dtype)], share_inputs=True).values())

    requests = (compiled_model.create_infer_request() for _ in range(concurrency))
    return _share_instances(requests, run_request)


@functools.cache
def load_mnn_network(path: str, thread_count: int, concurrency: int) -> NetworkFunction:
    """Load a graph of static shape, as above. Raise ConversionError if MNN does not support it."""
    import json

    mnn = _import_mnn()
    mnn_path, names_path = f"{path}.mnn", f"{path}.mnn.json"
    if not os.path.exists(names_path):
        _convert_to_mnn(path, mnn_path, names_path)
    with open(names_path) as file:
        output_names = json.load(file)

    # The session API releases the GIL, unlike the module API, but it locks its interpreter.
    def create_session() -> tuple[Any, Any]:
        interpreter = mnn.Interpreter(mnn_path)
        return interpreter, interpreter.createSession({"numThread": thread_count // concurrency})

    def run_session(instance: tuple[Any, Any], batch: Array) -> Sequence[Array]:
        interpreter, session = instance
        tensor = interpreter.getSessionInput(session)
        np.copyto(tensor.getNumpyData(), batch)
        interpreter.runSession(session)
        outputs = (interpreter.getSessionOutput(session, name) for name in output_names)
        return [output.getNumpyData().copy() for output in outputs]

    return _share_instances((create_session() for _ in range(concurrency)), run_session)


def _convert_to_mnn(path: str, mnn_path: str, names_path: str) -> None:
    import subprocess

    script = "-m", "bcsdk_bench.baselines.mnn_conversion"
    command = [sys.executable, "-P", *script, *map(os.path.abspath, (path, mnn_path, names_path))]
    if subprocess.run(command, capture_output=True, cwd=os.path.dirname(path)).returncode:
        raise ConversionError("MNN cannot convert the graph")


@functools.cache
def _import_mnn() -> Any:
    """Discard the line that MNN prints to the C library's stdout, which would corrupt a report."""
    import ctypes

    flush_streams = functools.partial(ctypes.CDLL(None).fflush, None)
    flush_streams()
    saved_descriptor = os.dup(1)
    try:
        with open(os.devnull, "wb") as null:
            os.dup2(null.fileno(), 1)
        import MNN
    finally:
        flush_streams()
        os.dup2(saved_descriptor, 1)
        os.close(saved_descriptor)
    return MNN


def _share_instances[T](
    instances: Iterable[T], run_instance: Callable[[T, Array], Sequence[Array]]
) -> NetworkFunction:
    """Return a thread-safe function that runs each batch on an idle one of `instances`."""
    idle_instances: queue.SimpleQueue[T] = queue.SimpleQueue()
    for instance in instances:
        idle_instances.put(instance)

    def run_network(batch: Array) -> Sequence[Array]:
        instance = idle_instances.get()
        try:
            return run_instance(instance, batch)
        finally:
            idle_instances.put(instance)

    return run_network


NETWORK_LOADERS = {
    "onnxruntime": load_onnxruntime_network,
    "openvino": load_openvino_network,
    "mnn": load_mnn_network,
}
