"""The compiler's passes, in order."""

import numpy as np
from google.protobuf.message import DecodeError

from bcsdk.engines.base import UnsupportedGraphError
from bcsdk.engines.native.fusion import fuse_nodes
from bcsdk.engines.native.lowering import lower_graph
from bcsdk.engines.native.memory import assign_offsets
from bcsdk.engines.native.plan import encode_plan
from bcsdk.engines.native.translation import MALFORMED_GRAPH_ERRORS, translate_model
from bcsdk_kernels.cpu import get_memory_limit_bytes
from bcsdk_kernels.network import Network


def compile_plan(graph: bytes, int16: bool) -> memoryview:
    """Compile a serialized ONNX graph to a plan, which is the same for every instruction set.

    Raise UnsupportedGraphError if the engine cannot run the graph.
    """
    max_bytes = get_memory_limit_bytes() // 4  # for the weights, and again for the activations
    try:
        with np.errstate(all="ignore"):
            program = lower_graph(fuse_nodes(translate_model(graph)), int16)
            plan = encode_plan(program, assign_offsets(program), max_bytes)
        Network(plan)  # applies the executor's limits
    except (DecodeError, *MALFORMED_GRAPH_ERRORS) as error:
        raise UnsupportedGraphError(f"the native engine cannot run this graph: {error}") from error
    return plan
