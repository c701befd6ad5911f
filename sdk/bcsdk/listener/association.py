"""Adapts pynetdicom's associations: which classes they accept, and what they may occupy."""

import io
from collections.abc import Callable
from typing import Any, override

from pydicom import uid
from pynetdicom import AE, build_context, evt
from pynetdicom.association import Association
from pynetdicom.dimse_messages import DIMSEMessage
from pynetdicom.pdu_primitives import P_DATA, SOPClassCommonExtendedNegotiation

from bcsdk.errors import log_warning
from bcsdk.images import MAX_FILE_BYTES

MAX_REQUEST_BYTES = 1 << 20  # from a client whose association is not accepted yet

_MAX_HEADER_BYTES = 16 << 20  # the part of an oversized object that is kept
_MAX_PDU_OVERHEAD_BYTES = 32 << 20
_STORAGE_SERVICE_CLASS = uid.UID("1.2.840.10008.4.2")
# In order of preference, so that a lossy syntax is never chosen over a lossless one.
_TRANSFER_SYNTAXES = [
    *(uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian, uid.ExplicitVRBigEndian),
    *(uid.DeflatedExplicitVRLittleEndian, uid.JPEGLosslessSV1, uid.JPEGLossless),
    *(uid.JPEGLSLossless, uid.JPEG2000Lossless, uid.RLELossless),
    *(uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL, uid.JPEGLSNearLossless),
    *(uid.JPEG2000, uid.HTJ2K, uid.JPEGExtended12Bit, uid.JPEGBaseline8Bit),
    *uid.MPEGTransferSyntaxes,  # a sender cannot transcode video, which is skipped anyway
]


class StorageEntity(AE):
    """An application entity whose limit on associations ignores connections without a request."""

    @property
    @override
    def active_associations(self) -> list[Association]:
        return [item for item in super().active_associations if item.requestor.primitive]


class DatasetBuffer(io.BytesIO):
    """Receives a data set. Above MAX_FILE_BYTES it keeps only the start, which has the header."""

    def __init__(self, on_discard: Callable[[int], None]) -> None:
        super().__init__()
        self._on_discard = on_discard
        self.is_truncated = False

    @override
    def write(self, data: Any, /) -> int:
        if not self.is_truncated and self.tell() + len(data) > MAX_FILE_BYTES:
            self.is_truncated = True
            kept_bytes = self.truncate(min(self.tell(), _MAX_HEADER_BYTES))
            self._on_discard(self.tell() - kept_bytes)
        if not self.is_truncated:
            return super().write(data)
        self._on_discard(len(data))
        return len(data)


def accept_storage_classes(event: evt.Event) -> dict[uid.UID, SOPClassCommonExtendedNegotiation]:
    """Handle EVT_SOP_COMMON: support each proposed storage class, even a private or retired one.

    A sender of whole studies would otherwise stop at the first such object. The returned items
    route the classes that pynetdicom does not know to its storage service.
    """
    items = {}
    for context in event.assoc.requestor.requested_contexts:
        sop_class = context.abstract_syntax
        if sop_class and _may_be_storage_class(sop_class):
            item = items[sop_class] = SOPClassCommonExtendedNegotiation()
            item.sop_class_uid = sop_class
            item.service_class_uid = _STORAGE_SERVICE_CLASS
    contexts = [build_context(sop_class, [*_TRANSFER_SYNTAXES]) for sop_class in items]
    event.assoc.acceptor.supported_contexts += contexts
    return items


def limit_buffered_bytes(event: evt.Event) -> None:
    """Handle EVT_CONN_OPEN: pynetdicom would buffer whatever a client sends before a response.

    An oversized data set is truncated. Any other excess disconnects the client.
    """
    association, buffered_bytes = event.assoc, 0
    connection: Any = association.dul.socket
    dimse: Any = association.dimse
    receive: Callable[[int], bytearray] = connection.recv
    receive_primitive: Callable[[P_DATA], None] = dimse.receive_primitive

    def receive_within_limit(size_bytes: int) -> bytearray:
        nonlocal buffered_bytes
        buffered_bytes += size_bytes
        max_bytes = MAX_REQUEST_BYTES
        if association.accepted_contexts:
            max_bytes = MAX_FILE_BYTES + _MAX_PDU_OVERHEAD_BYTES
        if buffered_bytes > max_bytes:
            address = association.requestor.address
            log_warning("disconnected %s: its request exceeds %d bytes", address, max_bytes)
            raise ConnectionAbortedError
        return receive(size_bytes)

    def receive_into_buffer(primitive: P_DATA) -> None:
        if dimse.message is None:
            dimse.message = DIMSEMessage()
            dimse.message.data_set = DatasetBuffer(release_bytes)
        receive_primitive(primitive)

    def release_bytes(size_bytes: int) -> None:
        nonlocal buffered_bytes
        buffered_bytes -= size_bytes

    connection.recv = receive_within_limit
    dimse.receive_primitive = receive_into_buffer
    association.bind(evt.EVT_DIMSE_SENT, lambda _: release_bytes(buffered_bytes))


def end_request_wait(event: evt.Event) -> None:
    """Handle EVT_CONN_CLOSE: pynetdicom's thread would wait for a request until its timeout."""
    if event.assoc.requestor.primitive is None:
        event.assoc.dul.to_user_queue.put(None)  # type: ignore[arg-type]


def _may_be_storage_class(sop_class: uid.UID) -> bool:
    name = sop_class.name
    return not sop_class.keyword or ("Storage" in name and "Commitment" not in name)
