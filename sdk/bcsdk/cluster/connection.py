"""Connects to a running Ray cluster. bcsdk never starts one."""

import contextlib
import logging
import os
import re
import signal
import socket
import sys
from collections.abc import Iterator
from typing import Any

from bcsdk.errors import Error, UsageError, log_warning, require_extra
from bcsdk.loading import LoadOptions
from bcsdk.system.network import is_loopback
from bcsdk.system.telemetry import OPT_OUT_VARIABLES

# Otherwise Ray finds this machine's address with a socket aimed at a public DNS server. Connecting
# does not need that: the address is that of the cluster's node on this machine.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"

with require_extra("ray", "--ray"):
    import ray

_ADDRESS_PATTERN = re.compile(r"\[?([\w.:-]+)\]?:(\d{1,5})")
_CONNECT_TIMEOUT_SECONDS = 10
_WORKER_ENVIRONMENT = {
    **OPT_OUT_VARIABLES,
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # With either, Serve opens ports other than the one whose address and TLS were checked.
    "RAY_SERVE_ENABLE_HA_PROXY": "0",
    "RAY_SERVE_ENABLE_DIRECT_INGRESS": "0",
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60",  # a busy head needs more than the default of 5
}


@contextlib.contextmanager
def connect_to_cluster(address: str) -> Iterator[None]:
    """Stay connected to `address` (HOST:PORT or auto) in the block, and translate Ray's errors."""
    if address != "auto":
        _check_reachable(address)
    sigterm_handler = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(
            address,
            runtime_env={"env_vars": _WORKER_ENVIRONMENT},
            logging_level=logging.CRITICAL,
            log_to_driver=False,
        )
    except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        raise UsageError(
            f"cannot join the Ray cluster at {address}: {_summarize_error(error)} (run this on one "
            "of its machines, with the same RAY_AUTH_MODE and token)"
        ) from None
    signal.signal(signal.SIGTERM, sigterm_handler)  # Ray's handler gives another exit status
    try:
        # Ray reports a lost worker on stdout.
        with translate_ray_errors(), contextlib.redirect_stdout(sys.stderr):
            _validate_encryption()
            yield
    finally:
        ray.shutdown()


@contextlib.contextmanager
def translate_ray_errors() -> Iterator[None]:
    """Convert Ray's exceptions to an Error without the worker's traceback."""
    try:
        yield
    except ray.exceptions.RayError as error:
        raise Error(f"the Ray cluster failed: {_summarize_error(error)}") from None


def get_worker_resources(options: LoadOptions) -> dict[str, int]:
    """Return the resources that Ray must reserve for one worker, and warn if no node has them."""
    cpu_count = options.threads or 1
    gpu_count = 1 if options.device == "cuda" else 0
    nodes = [node["Resources"] for node in _list_live_nodes()]
    if not any(n.get("CPU", 0) >= cpu_count and n.get("GPU", 0) >= gpu_count for n in nodes):
        gpu_text = " and a GPU" if gpu_count else ""
        log_warning("waiting for a machine with %d CPUs%s to join", cpu_count, gpu_text)
    return {"num_cpus": cpu_count, "num_gpus": gpu_count}


def _list_live_nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]


def _validate_encryption() -> None:
    """Raise UsageError if Ray's TLS is off and a node's address is not loopback.

    One such node suffices, since other machines can join it during the run.
    """
    # A process can join only a cluster that has the same setting.
    if os.environ.get("RAY_USE_TLS", "").lower() in ("1", "true"):
        return
    for node in _list_live_nodes():
        if not is_loopback(address := node["NodeManagerAddress"]):
            raise UsageError(
                f"the Ray cluster has a node at {address}, so cases could cross the network "
                "unencrypted; start the cluster and bcsdk with RAY_USE_TLS=1 and Ray's "
                "certificates, or start a cluster of one machine on loopback"
            )


def _check_reachable(address: str) -> None:
    """Fail fast, as Ray would retry for minutes."""
    if not (match := _ADDRESS_PATTERN.fullmatch(address)) or int(match[2]) > 0xFFFF:
        raise UsageError(f"--ray takes the head's HOST:PORT, or auto; got {address!r}")
    try:
        socket.create_connection((match[1], int(match[2])), _CONNECT_TIMEOUT_SECONDS).close()
    except OSError as error:
        raise UsageError(
            f"no Ray cluster is listening at {address} ({error.strerror or error}); start one with "
            "`ray start --head`"
        ) from None


def _summarize_error(error: BaseException) -> str:
    """Return the cause's first line, since Ray's messages contain the worker's traceback."""
    cause = getattr(error, "cause", None) or error
    return str(cause).strip().partition("\n")[0] or type(cause).__name__
