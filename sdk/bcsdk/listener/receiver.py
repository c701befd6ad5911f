"""The DICOM endpoint of `bcsdk listen`: C-ECHO, and C-STORE into the spool.

The log names clients and causes. It never contains a UID or any other content of an image.
"""

import contextlib
import hashlib
import logging
import socket
import socketserver
import ssl
import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, cast, override

from pydicom import Dataset
from pynetdicom import _config, evt
from pynetdicom.dimse_primitives import C_STORE
from pynetdicom.transport import ThreadedAssociationServer

from bcsdk.errors import InputError, UsageError, log_warning
from bcsdk.images import MAX_FILE_BYTES
from bcsdk.listener.association import (
    DatasetBuffer,
    StorageEntity,
    accept_storage_classes,
    end_request_wait,
    limit_buffered_bytes,
)
from bcsdk.listener.objects import summarize_object
from bcsdk.listener.spool import DuplicateUidError, Spool, SpoolFullError, is_uid
from bcsdk.runtime.model import Model
from bcsdk.service.audit import AuditLog, AuditLogError
from bcsdk.service.endpoint import Endpoint
from bcsdk.service.reloader import ModelReloader

MAX_ASSOCIATIONS = 8  # each may hold an image in memory
IDLE_TIMEOUT_SECONDS = 60

_VERIFICATION_SOP_CLASS = "1.2.840.10008.1.1"
_OUT_OF_RESOURCES = 0xA700


class _InvalidUidError(InputError):
    """The request's UID is malformed, or differs from the one in the image."""


class _OversizedImageError(InputError):
    """The image is larger than MAX_FILE_BYTES."""


_ERROR_STATUSES: dict[type[Exception], int] = {
    SpoolFullError: _OUT_OF_RESOURCES,
    AuditLogError: _OUT_OF_RESOURCES,
    _OversizedImageError: 0xC000,  # a sender would retry after _OUT_OF_RESOURCES
    _InvalidUidError: 0x0117,
    DuplicateUidError: 0x0111,
}


@contextlib.contextmanager
def start_receiver(
    spool: Spool,
    audit_log: AuditLog,
    reloader: ModelReloader,
    endpoint: Endpoint,
    allowed_titles: Sequence[str],
    tls_context: ssl.SSLContext | None,
) -> Iterator[int]:
    """Receive images on background threads while the block runs. Yields the bound port."""
    _silence_libraries()
    entity = StorageEntity("BCSDK")
    try:
        entity.require_calling_aet = list(allowed_titles)
    except ValueError:
        raise UsageError(
            "--allow takes an AE title: 1 to 16 ASCII characters, without a backslash"
        ) from None
    entity.maximum_associations = MAX_ASSOCIATIONS
    entity.maximum_pdu_size = 128 << 10
    entity.network_timeout = IDLE_TIMEOUT_SECONDS
    entity.add_supported_context(_VERIFICATION_SOP_CLASS)
    handlers: list[Any] = [
        (evt.EVT_CONN_OPEN, limit_buffered_bytes),
        (evt.EVT_CONN_CLOSE, end_request_wait),
        (evt.EVT_SOP_COMMON, accept_storage_classes),
        (evt.EVT_REJECTED, _log_rejection),
        (evt.EVT_C_STORE, _handle_store_request, [spool, audit_log, reloader]),
    ]
    try:
        server = entity.make_server(
            (endpoint.host, endpoint.port),
            ssl_context=tls_context,
            evt_handlers=handlers,
            server_class=_DicomServer,
        )
    except OSError as error:
        raise UsageError(
            f"cannot listen on {endpoint.host}:{endpoint.port}: {error.strerror}"
        ) from None
    assert isinstance(server, _DicomServer)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    try:
        yield server.server_address[1]
    finally:
        server.close()


class _DicomServer(ThreadedAssociationServer):
    """Moves the TLS handshake off the accepting thread, where a silent client would block all."""

    daemon_threads = True

    @override
    def get_request(self) -> tuple[socket.socket, Any]:
        assert self.socket
        connection, address = self.socket.accept()
        connection.settimeout(IDLE_TIMEOUT_SECONDS)  # pynetdicom's does not apply inside a PDU
        return connection, address

    @override
    def finish_request(self, request: Any, client_address: Any) -> None:
        if not _has_data(request):  # a TCP health check
            request.close()
            return
        if self.ssl_context:
            try:
                request = self.ssl_context.wrap_socket(request, server_side=True)
            except OSError as error:
                log_warning("rejected %s: TLS failed: %s", client_address[0], error)
                return
        super().finish_request(request, client_address)

    def close(self) -> None:
        """Stop accepting and close every connection. Senders resend unacknowledged images."""
        socketserver.BaseServer.shutdown(self)
        self.server_close()
        for association in self.active_associations:
            if association.dul.socket and (connection := association.dul.socket.socket):
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)


def _has_data(connection: socket.socket) -> bool:
    """Wait for the first byte. Return False if the connection closes or times out before it."""
    try:
        return bool(connection.recv(1, socket.MSG_PEEK))
    except OSError:
        return False


def _log_rejection(event: evt.Event) -> None:
    client = event.assoc.requestor
    is_allowed = client.ae_title in map(str.strip, event.assoc.ae.require_calling_aet)
    cause = "too many concurrent associations" if is_allowed else "its AE title is not allowed"
    log_warning("rejected %r at %s: %s", client.ae_title, client.address, cause)


def _handle_store_request(
    event: evt.Event, spool: Spool, audit_log: AuditLog, reloader: ModelReloader
) -> Dataset:
    response = Dataset()
    client_title = event.assoc.requestor.ae_title
    try:
        record = _store_object(event, spool, reloader.model)
        audit_log.write_records({"event": "receive", "caller": client_title, **record})
        response.Status = 0
        return response
    except tuple(_ERROR_STATUSES) as error:
        response.Status, cause = _ERROR_STATUSES[type(error)], str(error)
    except OSError as error:
        response.Status, cause = _OUT_OF_RESOURCES, f"the spool failed: {error.strerror}"
    log_warning("rejected an image from %r for %s: %s", client_title, spool.directory, cause)
    response.ErrorComment = cause[:64]
    return response


def _store_object(event: evt.Event, spool: Spool, model: Model) -> dict[str, Any]:
    """Add the object to the spool or record it as skipped, and return its audit fields."""
    request, data = cast(C_STORE, event.request), event.encoded_dataset()
    image_spec = model.manifest.inputs.image
    summary = summarize_object(data, image_spec is not None and image_spec.subject == "mammogram")
    uid = str(request.AffectedSOPInstanceUID)
    if not is_uid(uid) or summary.uid not in ("", uid):
        raise _InvalidUidError("its SOP Instance UID is not valid, or not the request's")
    is_truncated = cast(DatasetBuffer, request.DataSet).is_truncated
    if summary.skip_reason:
        spool.skip_object(uid, data, model.metadata.create_error_result(uid, summary.skip_reason))
    elif is_truncated:
        raise _OversizedImageError(f"it is over the limit of {MAX_FILE_BYTES >> 20} MiB")
    else:
        spool.add_image(uid, data)
    return {
        "input": None if is_truncated else hashlib.sha256(data).hexdigest(),
        "skipped": summary.skip_reason is not None,
    }


def _silence_libraries() -> None:
    """Their messages quote what clients send."""
    _config.LOG_HANDLER_LEVEL = "none"
    for name in "pynetdicom", "pydicom":
        logging.getLogger(name).handlers = [logging.NullHandler()]
        logging.getLogger(name).propagate = False
        warnings.filterwarnings("ignore", module=name)
