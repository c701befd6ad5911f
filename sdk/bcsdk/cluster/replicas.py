"""Runs the server's app as Ray Serve replicas, behind one proxy on the cluster's head."""

import contextlib
import dataclasses
import logging
import os
import signal
import time
from collections.abc import Iterator
from typing import Any

from bcsdk.bundle.archive import SHIPPED_BUNDLES, Bundle
from bcsdk.cluster.connection import connect_to_cluster, get_worker_resources
from bcsdk.errors import Error, UsageError, require_extra
from bcsdk.server.app import ServerApp
from bcsdk.server.auth import validate_exposure
from bcsdk.server.settings import ServerSettings
from bcsdk.service.endpoint import Endpoint

with require_extra("ray", "--ray"):
    from ray import serve

REQUEST_TIMEOUT_SECONDS = 300
_MAX_ONGOING_REQUESTS = 64  # per replica, which batches them
_LOGGING_CONFIG = {"log_level": "ERROR", "enable_access_log": False}  # the audit log replaces it

logger = logging.getLogger(__name__)


def run_replicas(
    address: str, replica_count: int, settings: ServerSettings, endpoint: Endpoint
) -> None:
    """Serve at `endpoint` on the head of the cluster at `address`, until SIGINT or SIGTERM."""
    validate_exposure(endpoint.host, bool(endpoint.certificate_path), bool(settings.tokens_path))
    if not 0 < endpoint.port <= 0xFFFF:
        raise UsageError(f"with --ray, --port must be from 1 to 65535; got {endpoint.port}")
    # Ray would take a minute to report an invalid certificate or bundle.
    endpoint.create_tls_context()
    for path in settings.bundle_paths:
        with Bundle(path):
            pass
    proxy_options = {
        "host": endpoint.host,
        "port": endpoint.port,
        "request_timeout_s": REQUEST_TIMEOUT_SECONDS,
    }
    if certificate_path := endpoint.certificate_path:
        proxy_options["ssl_certfile"] = os.path.abspath(certificate_path)
        proxy_options["ssl_keyfile"] = os.path.abspath(endpoint.key_path or certificate_path)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        connect_to_cluster(address),
        contextlib.suppress(KeyboardInterrupt),
        _deploy_replicas(_get_replica_settings(settings), replica_count, proxy_options),
    ):
        logger.info(
            "bcsdk: listening on %s of the cluster's head, with %d replicas",
            endpoint.format_url(endpoint.port),
            replica_count,
        )
        while True:
            time.sleep(1)  # a signal that is delivered to another thread does not wake this one


@contextlib.contextmanager
def _deploy_replicas(
    settings: ServerSettings, replica_count: int, proxy_options: dict[str, Any]
) -> Iterator[None]:
    if (status := serve.status()).proxies or status.applications:
        raise UsageError(
            "Ray Serve is running on this cluster, and would keep its own address and TLS; stop "
            "what started it, or call ray.serve.shutdown()"
        )
    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    # A factory, so that each replica creates its own app, with its own models and threads.
    replica_class = serve.ingress(lambda: ServerApp(settings))(_Replica)
    deployment = serve.deployment(
        replica_class,
        name="bcsdk",
        num_replicas=replica_count,
        max_ongoing_requests=_MAX_ONGOING_REQUESTS,
        max_queued_requests=settings.max_queue,  # beyond it, the proxy responds with 503
        max_constructor_retry_count=1,
        ray_actor_options=get_worker_resources(settings.load_options),
    )
    try:
        try:
            serve.start("HeadOnly", proxy_options, logging_config=_LOGGING_CONFIG)
            serve.run(deployment.bind(), name="bcsdk", logging_config=_LOGGING_CONFIG)
        except (RuntimeError, TimeoutError) as error:
            cause = str(error).strip().rpartition("\n")[2]  # the last line of a traceback
            raise Error(f"Ray Serve did not start: {cause}") from None
        yield
    finally:
        serve.shutdown()  # type: ignore[no-untyped-call]


class _Replica:
    pass


def _get_replica_settings(settings: ServerSettings) -> ServerSettings:
    """Replicas have another working directory, and share their machine's CPUs."""
    return dataclasses.replace(
        settings,
        bundle_paths=[
            path if path in SHIPPED_BUNDLES else os.path.abspath(path)
            for path in settings.bundle_paths
        ],
        load_options=dataclasses.replace(
            settings.load_options, threads=settings.load_options.threads or 1
        ),
        tokens_path=settings.tokens_path and os.path.abspath(settings.tokens_path),
        audit_path=settings.audit_path and os.path.abspath(settings.audit_path),
    )
