"""Rejects unsafe ONNX graphs before any engine or tool receives them."""

from bcsdk.engines.onnx_schema import MESSAGES
from bcsdk.errors import BundleError

_MAX_DEPTH = 32
# (message, field number) -> (field name, type)
_FIELDS = {
    (message_type, number): (name, declaration.removeprefix("*"))
    for message_type, fields in MESSAGES.items()
    for name, (number, declaration) in fields.items()
}


def validate_onnx_graph(name: str, graph: bytes) -> None:
    """Raise BundleError if the graph in the file `name` references other files or may not halt."""
    if graph[4:8] == b"ORTM":  # ONNX Runtime does not validate its own format
        raise BundleError(f"{name} is in the ORT format; export it as ONNX")
    # Protobuf stores both strings verbatim. Most graphs have neither, and need not be parsed.
    if b"location" in graph or b"Loop" in graph:
        _validate_message(name, graph, "ModelProto", _MAX_DEPTH)


def _validate_message(name: str, message: bytes, message_type: str, max_depth: int) -> None:
    """Check the wire format, so that every occurrence of a duplicated field is seen."""
    from google.protobuf.empty_pb2 import Empty
    from google.protobuf.message import DecodeError
    from google.protobuf.unknown_fields import UnknownFieldSet

    if not max_depth:
        raise BundleError(f"{name} nests its graphs too deeply")
    try:
        fields = UnknownFieldSet(Empty.FromString(message))
    except DecodeError:
        raise BundleError(f"{name} is not an ONNX graph") from None
    for field in fields:
        field_name, field_type = _FIELDS.get((message_type, field.field_number), ("", ""))
        if field_name == "external_data":
            raise BundleError(f"{name} references external data; export it with embedded weights")
        if field_name == "op_type" and field.data == b"Loop":
            raise BundleError(f"{name} contains a Loop, which may never end; export it unrolled")
        if field_type in MESSAGES and isinstance(field.data, bytes):
            _validate_message(name, field.data, field_type, max_depth - 1)
