"""The ONNX Runtime engine, on the CPU or on CUDA.

`_adapt_session` holds every dependency on ONNX Runtime's private attributes and error text.
"""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator, Sequence

import numpy as np
import onnxruntime as ort

from bcsdk.engines.base import RuntimeOptions, Session
from bcsdk.errors import BundleError, UsageError
from bcsdk.types import Array
from bcsdk_kernels.cpu import get_memory_limit_bytes

_CUDA_PROVIDER = "CUDAExecutionProvider"
_CUDA_OPTIONS = {
    "use_tf32": "0",  # TF32, the default, has a 10-bit mantissa
    "cudnn_conv_algo_search": "HEURISTIC",  # the default benchmarks again for each batch size
}
_INPUT_TYPES = {
    "tensor(float)": np.float32,
    "tensor(double)": np.float64,
    "tensor(uint8)": np.uint8,
}
_LOG_LEVEL_FATAL = 4
_WEIGHTS_FILE_NAME = "weights"
_SIZE_FIELD_BYTES = 8
_MAX_FOLDED_SIZE_RATIO = 8  # the size of a folded constant over the size of the graph
_RUN_OPTIONS = ort.RunOptions()  # otherwise ONNX Runtime creates them for each call
_arena_lock = threading.Lock()

ort.disable_telemetry_events()  # in case the host program imported it before bcsdk


def open_session(graph: bytes, options: RuntimeOptions) -> Session:
    """Implement `Engine.open_session`."""
    create_session = _create_cpu_session if options.device == "cpu" else _create_cuda_session
    return _adapt_session(create_session(graph, _create_session_options(options)))


def validate_graph(graph: bytes) -> None:
    """Raise BundleError if `graph` is malformed or exceeds the memory limit."""
    session_options = _create_session_options(RuntimeOptions(1))
    session_options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    session_options.add_session_config_entry("session.disable_prepacking", "1")
    session = _adapt_session(_create_cpu_session(graph, session_options))
    sample = session.create_sample(1)
    try:
        session.run(sample)
    except Exception as error:
        # Only the memory limit counts: a graph with dynamic dimensions may reject the sample.
        if isinstance(error, BundleError):
            raise


def compile_graph(path: str, graph: bytes, options: RuntimeOptions) -> None:
    """Write the weights, then the optimized graph, then the size of the weights.

    Writing ONNX Runtime's own format would need two more copies of the weights in memory.
    """
    directory = os.path.dirname(path)
    session_options = _create_session_options(options)
    session_options.optimized_model_filepath = graph_path = os.path.join(directory, "graph.onnx")
    session_options.add_session_config_entry(
        "session.optimized_model_external_initializers_file_name", _WEIGHTS_FILE_NAME
    )
    _create_cpu_session(graph, session_options)
    os.replace(os.path.join(directory, _WEIGHTS_FILE_NAME), path)
    with open(path, "ab") as file, open(graph_path, "rb") as graph_file:
        file.writelines([graph_file.read(), file.tell().to_bytes(_SIZE_FIELD_BYTES)])


def open_compiled(buffer: memoryview, options: RuntimeOptions) -> Session:
    """Implement `Engine.open_compiled`."""
    weight_bytes = int.from_bytes(buffer[-_SIZE_FIELD_BYTES:])
    weights = buffer[:weight_bytes]
    session_options = _create_session_options(options)
    session_options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    # The weights stay in the mapped file, whose pages all sessions and processes share.
    session_options.add_session_config_entry(
        "session.use_external_initializer_file_buffers_directly", "1"
    )
    session_options.add_external_initializers_from_files_in_memory(
        [_WEIGHTS_FILE_NAME], [weights], [len(weights)]
    )
    graph = bytes(buffer[weight_bytes:-_SIZE_FIELD_BYTES])
    return _adapt_session(_create_cpu_session(graph, session_options), buffer)


def _create_cpu_session(graph: bytes, session_options: ort.SessionOptions) -> ort.InferenceSession:
    try:
        with _limit_memory(graph, session_options):
            return ort.InferenceSession(
                graph, session_options, ["CPUExecutionProvider"], enable_fallback=0
            )
    except Exception as error:  # ONNX Runtime's exceptions have no other common base class
        raise BundleError(f"ONNX Runtime cannot load a graph: {error}") from None


def _create_cuda_session(graph: bytes, session_options: ort.SessionOptions) -> ort.InferenceSession:
    _require_cuda_build()
    providers = [(_CUDA_PROVIDER, _CUDA_OPTIONS)]
    try:
        with _limit_memory(graph, session_options):
            session = ort.InferenceSession(graph, session_options, providers, enable_fallback=0)
    except Exception as error:
        raise UsageError(f"ONNX Runtime could not start on CUDA: {error}") from None
    if _CUDA_PROVIDER not in session.get_providers():
        raise UsageError(
            "ONNX Runtime could not start on CUDA: it needs an NVIDIA driver, and the CUDA and "
            "cuDNN libraries that this onnxruntime-gpu was built for"
        )
    return session


def _require_cuda_build() -> None:
    if _CUDA_PROVIDER not in ort.get_available_providers():
        raise UsageError(
            "device is cuda, but this ONNX Runtime is built without CUDA: "
            "uninstall onnxruntime and install onnxruntime-gpu"
        )
    # This finds the CUDA libraries that pip installed, and prints its diagnostics.
    with contextlib.redirect_stdout(sys.stderr):
        ort.preload_dlls()


def _create_session_options(options: RuntimeOptions) -> ort.SessionOptions:
    session_options = ort.SessionOptions()
    # Each calling thread also computes, and the callers share a pool of the remaining threads.
    session_options.intra_op_num_threads = max(options.threads - options.concurrency + 1, 1)
    session_options.log_severity_level = _LOG_LEVEL_FATAL  # errors are raised as exceptions
    # Each member has its own pool, which must not spin while the next member runs.
    session_options.add_session_config_entry("session.force_spinning_stop", "1")
    # A graph can reference external weight files, and a bundle must not read outside itself.
    session_options.add_session_config_entry(
        "session.model_external_initializers_file_folder_path", os.devnull
    )
    return session_options


@contextlib.contextmanager
def _limit_memory(graph: bytes, session_options: ort.SessionOptions) -> Iterator[None]:
    """Make a session created in the block fail before the system would kill it for its memory.

    Only the environment's arena supports a limit, so a new one is registered for each session.
    """
    session_options.add_session_config_entry("session.use_env_allocators", "1")
    # Constants are folded outside the arena, so larger ones are computed in each run instead.
    session_options.add_session_config_entry(
        "optimization.constant_folding_max_output_size_in_bytes",
        str(_MAX_FOLDED_SIZE_RATIO * len(graph)),
    )
    with _arena_lock:
        _register_arena()
        try:
            yield
        finally:
            _register_arena()  # otherwise the session's arena would outlive the session


def _register_arena() -> None:
    ort.create_and_register_allocator(
        ort.OrtMemoryInfo(
            "Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT
        ),
        ort.OrtArenaCfg({"max_mem": get_memory_limit_bytes() // 2}),
    )


def _adapt_session(session: ort.InferenceSession, buffer: memoryview | None = None) -> Session:
    """Wrap `session` as a `Session` that keeps `buffer`, its weights, alive."""
    inputs = session.get_inputs()
    if len(inputs) != 1 or inputs[0].type not in _INPUT_TYPES:
        raise BundleError("a graph must have one input, of float32, float64 or uint8")
    input_name = inputs[0].name
    output_names = [output.name for output in session.get_outputs()]
    # The Python wrapper keeps a second copy of the weights for a fallback that is disabled, and
    # its checks cost a fifth of a small graph's run time. Only the native session is kept.
    run_native = session._sess.run

    def run(batch: Array, _keep_alive: object = buffer) -> Sequence[Array]:
        try:
            outputs: Sequence[Array] = run_native(output_names, {input_name: batch}, _RUN_OPTIONS)
        except Exception as error:
            if "Available memory of" not in str(error):  # a full arena has no exception type
                raise
            raise BundleError(
                f"a graph requires more than {get_memory_limit_bytes() // 2 // 10**6:,} MB, half "
                "of this device's memory; the bundle is damaged, or too large for this device"
            ) from None
        return outputs

    shape = tuple(size if isinstance(size, int) else 0 for size in inputs[0].shape[1:])
    return Session(run, _INPUT_TYPES[inputs[0].type], shape)
