"""The process entry point of the `bcsdk` command."""

import gc
import io
import os
import signal
import sys


def start() -> None:
    """Configure the interpreter for the requested command, run it, and exit with its status."""
    if sys.argv[1:2] in (["serve"], ["listen"]):
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # a reload request must not end the start-up
    # Imports allocate many objects and no garbage, so collections would only delay start-up.
    gc.set_threshold(100_000)
    from bcsdk.cli.main import COMMANDS, main

    entry = COMMANDS.get(sys.argv[1]) if len(sys.argv) > 1 else None
    if entry and entry.is_inference_only:
        # Inference has no large NumPy matrix product, and OpenBLAS's pool ignores a CPU quota.
        os.environ["OPENBLAS_NUM_THREADS"] = "1"
        # The model converter takes half of OpenVINO's import time, and is optional.
        sys.modules["openvino.tools.ovc"] = None  # type: ignore[assignment]
    _name_stdout_errors()
    exit_status = main()
    # Freezing skips the collection at interpreter shutdown. nanobind, which onnx and shap use,
    # would report each uncollected object as a leak.
    if all(metaclass.__module__ != "nanobind" for metaclass in type.__subclasses__(type)):
        gc.freeze()
    sys.exit(exit_status)


def _name_stdout_errors() -> None:
    """Replace `sys.stdout` with an equivalent stream whose write errors name it."""
    from bcsdk.system.files import open_output

    if isinstance(stdout := sys.stdout, io.TextIOWrapper):
        sys.stdout = io.TextIOWrapper(
            open_output(stdout.fileno(), display_name="standard output"),
            stdout.encoding,
            stdout.errors,
            line_buffering=stdout.line_buffering or stdout.write_through,
        )


if __name__ == "__main__":
    start()
