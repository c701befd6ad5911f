"""The listener's main thread: starts the receiver, and predicts on spooled images, oldest first."""

import collections
import contextlib
import gc
import hashlib
import logging
import signal
import ssl
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from bcsdk.errors import (
    BundleError,
    Error,
    ErrorCode,
    ErrorMessage,
    InputError,
    LinkError,
    UsageError,
    log_warning,
)
from bcsdk.images import ImageSource, read_picture
from bcsdk.inputs.batch import CaseBatch, ImageReference
from bcsdk.listener.objects import hash_displayed_pixels
from bcsdk.listener.receiver import start_receiver
from bcsdk.listener.spool import FAILED, Spool, open_spool
from bcsdk.loading import LoadOptions
from bcsdk.runtime.drift import DriftMonitor
from bcsdk.runtime.model import Model
from bcsdk.runtime.results import Result, RoutedResult
from bcsdk.service.audit import AuditLog, AuditLogError
from bcsdk.service.endpoint import Endpoint
from bcsdk.service.reloader import ModelReloader
from bcsdk.system.network import is_loopback

POLL_SECONDS = 1.0
MAX_CRASH_COUNT = 5  # after this many crashes on one image, the image is taken to be the cause
_MAX_BACKOFF_SECONDS = 30.0
_AUDITED_MODEL_FIELDS = "digest", "rule", "operating_point"
_AUDITED_RESULT_FIELDS = "judged", "profile", "status", "label", "probability", "review"


def run_listener(
    bundle_path: str,
    load_options: LoadOptions,
    endpoint: Endpoint,
    *,
    allowed_titles: Sequence[str],
    client_ca_path: str | None,
    spool_directory: Path,
    max_spool_bytes: int,
) -> None:
    """Receive images from the clients in `allowed_titles` and predict, until SIGINT or SIGTERM."""
    if not 0 <= endpoint.port <= 0xFFFF:
        raise UsageError(f"--port must be from 0 to 65535; got {endpoint.port}")
    tls_context = _create_tls_context(endpoint, client_ca_path)
    reloader = ModelReloader(bundle_path, load_options, _validate_model)
    gc.set_threshold(2000)  # the command starts with garbage collection nearly disabled
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        contextlib.suppress(KeyboardInterrupt),  # the normal way for a service to stop
        open_spool(spool_directory, max_spool_bytes) as spool,
        contextlib.closing(AuditLog(str(spool_directory / "audit.jsonl"))) as audit_log,
        start_receiver(spool, audit_log, reloader, endpoint, allowed_titles, tls_context) as port,
    ):
        logging.getLogger(__name__).info(
            "bcsdk: listening for DICOM on %s, port %d", endpoint.host, port
        )
        _run_worker(spool, reloader, audit_log)


def _create_tls_context(endpoint: Endpoint, client_ca_path: str | None) -> ssl.SSLContext | None:
    if not is_loopback(endpoint.host) and not (endpoint.certificate_path and client_ca_path):
        raise UsageError(
            f"other machines may reach {endpoint.host or 'every address'}, and any of them can "
            "claim an AE title; pass --tls-cert, --tls-key and --caller-ca, or listen on 127.0.0.1"
        )
    context = endpoint.create_tls_context()
    if client_ca_path:
        if context is None:
            raise UsageError("--caller-ca requires --tls-cert")
        context.verify_mode = ssl.CERT_REQUIRED
        try:
            context.load_verify_locations(client_ca_path)
        except OSError as error:
            raise UsageError(
                f"{client_ca_path} must contain certificates in PEM: {error.strerror}"
            ) from None
    return context


def _validate_model(model: Model) -> None:
    """Raise BundleError unless `model` takes whole images."""
    image_spec = model.manifest.inputs.image
    if image_spec is None:
        raise BundleError("it takes tables, but the listener receives images")
    if image_spec.framing == "crop":
        raise BundleError(
            "it takes lesion crops, but a scanner sends whole mammograms without a box; use a "
            "bundle trained on whole images, or `bcsdk infer --roi`"
        )


def _run_worker(spool: Spool, reloader: ModelReloader, audit_log: AuditLog) -> NoReturn:
    """Process images as they arrive, with exponential backoff while a dependency fails."""
    backoff_seconds, logged_cause = 0.0, None
    # Fewest attempts first, so that an image on which a server fails blocks no other.
    attempt_counts: collections.Counter[str] = collections.Counter()
    monitored_digest = None
    while True:
        spool.arrival_event.clear()
        try:
            spool.delete_expired_images()
            reloader.poll_file()
            audit_log.sync_file()
            for uid in sorted(spool.list_waiting_uids(), key=attempt_counts.__getitem__):
                attempt_counts[uid] += 1
                if reloader.model.digest != monitored_digest:
                    monitored_digest = reloader.model.digest
                    drift_monitor = reloader.model.create_drift_monitor()
                process_image(spool, uid, reloader.model, audit_log, drift_monitor)
                del attempt_counts[uid]
                backoff_seconds, logged_cause = 0.0, None
                reloader.poll_file()
                audit_log.sync_file()
        # The image causes none of these, so it stays in the spool.
        except (LinkError, UsageError, AuditLogError, OSError) as error:
            # An OSError's file name would contain a UID.
            cause = (
                f"{spool.directory}: {error.strerror}" if isinstance(error, OSError) else str(error)
            )
            if cause != logged_cause:
                log_warning("images are waiting: %s", logged_cause := cause)
            backoff_seconds = min(2 * backoff_seconds or POLL_SECONDS, _MAX_BACKOFF_SECONDS)
            time.sleep(backoff_seconds)
        else:
            spool.arrival_event.wait(POLL_SECONDS)


def process_image(
    spool: Spool, uid: str, model: Model, audit_log: AuditLog, drift_monitor: DriftMonitor
) -> None:
    """Predict on one waiting image, audit the result, and store it in the spool."""
    with spool.track_attempt(uid) as crash_count:
        if (image := spool.read_waiting_image(uid)) is None:
            return
        if crash_count < MAX_CRASH_COUNT:
            result, display_hash = _predict_image(model, uid, image, drift_monitor)
        else:
            cause = f"the process crashed {crash_count} times while predicting on this image"
            message = ErrorMessage(cause, ErrorCode.INTERNAL_ERROR)
            result, display_hash = model.metadata.create_error_result(uid, message), None
        if not isinstance(result, RoutedResult):
            result = RoutedResult.from_result(result, "node")
        audit_log.write_records(
            {
                "event": "case",
                "model": model.manifest.name,
                **{name: result.model[name] for name in _AUDITED_MODEL_FIELDS},
                "input": hashlib.sha256(image).hexdigest(),
                **{name: getattr(result, name) for name in _AUDITED_RESULT_FIELDS},
            }
        )
        spool.store_result(uid, image, result, display_hash)
    if result.error:
        log_warning("an image failed, and is kept in %s", spool.directory / FAILED)


def _predict_image(
    model: Model, uid: str, image: bytes, drift_monitor: DriftMonitor
) -> tuple[Result, str | None]:
    """Return the result, and the image's display hash unless it failed."""
    try:
        source: ImageSource = image
        # The other configurations decode the file in their own way, or within a memory budget.
        is_local = not model.metadata.has_locations
        if is_local and model.profile != "fast" and not model.options.max_memory_mb:
            source = read_picture(image)
        batch = CaseBatch([uid], images={0: ImageReference(source)})
        (results,) = model.predict_batches([batch])
        drift_monitor.update(results)
        (result,) = results
        return result, None if result.error else hash_displayed_pixels(source)
    except LinkError, UsageError:
        raise
    except InputError as error:
        message = error.message
    except Exception as error:  # one image must not block those behind it
        cause = str(error) if isinstance(error, Error) else f"bcsdk failed: {type(error).__name__}"
        message = ErrorMessage(cause, ErrorCode.INTERNAL_ERROR)
    return model.metadata.create_error_result(uid, message), None
