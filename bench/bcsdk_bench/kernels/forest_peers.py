"""Other runtimes for a two-class tree model, each through its lowest-overhead public call.

This module requires the `peers` extra; `forest` does not.
"""

import contextlib
import copy
import functools
import io
import os
import tempfile
from types import SimpleNamespace
from typing import Any

import tl2cgen

from bcsdk_bench.baselines.backend import Array, build_tree_predictor
from bcsdk_bench.baselines.engines import open_onnxruntime_session
from bcsdk_bench.baselines.onnx_conversion import convert_classifier
from bcsdk_bench.measurement.timing import TimedCall
from bcsdk_export.forests import to_treelite
from bcsdk_export.forests.exporters import serialize_treelite_v4
from bcsdk_kernels import available_threads

_BUILD_DIRECTORY = tempfile.TemporaryDirectory(prefix="bcsdk-tl2cgen-")


def create_peer_calls(
    model: Any, library: str, rows: Array, thread_count: int
) -> dict[str, TimedCall]:
    """Return calls that predict `rows` with the model's `library`, ONNX Runtime and TL2cgen."""
    predict = build_tree_predictor(copy.copy(model), library, thread_count)
    session = open_onnxruntime_session(_serialize_onnx(model, library), thread_count)
    predictor = tl2cgen.Predictor(_compile_shared_library(model), nthread=thread_count)
    tl2cgen_rows = rows.astype(predictor.threshold_type)  # converted outside the timed call
    return {
        library: functools.partial(predict, rows),
        "ONNX Runtime": lambda: session.run(["probabilities"], {"rows": rows})[0],
        "TL2cgen": lambda: predictor.predict(tl2cgen.DMatrix(tl2cgen_rows)),
    }


@functools.cache
def _serialize_onnx(model: Any, library: str) -> bytes:
    return bytes(convert_classifier(model, library).SerializeToString())


@functools.cache
def _compile_shared_library(model: Any) -> str:
    path = os.path.join(_BUILD_DIRECTORY.name, f"{id(model)}.so")
    # TL2cgen reads only version 4 checkpoints, which it requests through `serialize_bytes`.
    checkpoint = serialize_treelite_v4(to_treelite(model))
    source: Any = SimpleNamespace(serialize_bytes=lambda: checkpoint)
    parameters = {"quantize": 1, "parallel_comp": 32}
    with contextlib.redirect_stdout(io.StringIO()):  # TL2cgen logs to stdout
        tl2cgen.export_lib(source, "gcc", path, parameters, nthread=available_threads())
    return path
