"""The native engine: a compiler from ONNX graphs to plans, which bcsdk's own kernels run.

Opening a compiled plan imports no part of the compiler.
"""

from bcsdk.engines.base import RuntimeOptions, Session
from bcsdk.errors import BundleError
from bcsdk_kernels.network import Network

PLAN_VERSION = 2  # of the cache's entries; increment when the compiler's output changes


def open_session(graph: bytes, options: RuntimeOptions) -> Session:
    """Implement `Engine.open_session`."""
    from bcsdk.engines.native.compiler import compile_plan

    return open_compiled(compile_plan(graph, options.int16), options)


def compile_graph(path: str, graph: bytes, options: RuntimeOptions) -> None:
    """Implement `Engine.compile_graph`."""
    from bcsdk.engines.native.compiler import compile_plan

    with open(path, "wb") as file:
        file.write(compile_plan(graph, options.int16))


def open_compiled(buffer: memoryview, options: RuntimeOptions) -> Session:
    """Implement `Engine.open_compiled`."""
    try:
        network = Network(buffer, max(options.threads // options.concurrency, 1))
    except ValueError as error:
        raise BundleError(f"the native engine cannot load a graph: {error}") from None
    return Session(network.run, network.input_dtype.type, network.input_shape)
