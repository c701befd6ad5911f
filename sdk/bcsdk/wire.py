"""Encodes and decodes Open Inference Protocol bodies with binary tensors, for client and server.

A body is a JSON object, followed by the bytes of each tensor that has no `data` in it. A BYTES
tensor is an array of objects: `bytes`, or `str` where it came as JSON.
"""

import functools
import itertools
import json
import math
import re
import struct
import zlib
from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from isal import isal_zlib
from msgspec import Meta, Raw, Struct

from bcsdk.errors import InputError
from bcsdk.runtime.results import Result, add_reasons
from bcsdk.types import Array

JSON_LENGTH_HEADER = "inference-header-content-length"  # the offset at which the JSON ends

IMAGE, PIXELS, BOX, ROWS = "image", "pixels", "box", "rows"
PREPARED_PREFIX = "prepared:"  # followed by the name of an output of the per-case stages
PROBABILITIES, RESULT = "probabilities", "result"

MAX_TENSOR_BYTES = 256 << 20  # of all the tensors in a body, decompressed
MAX_VALUES = 1 << 18  # in the JSON, or in a BYTES tensor: each becomes an object

_DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype("?"),
    **{f"UINT{8 * size}": np.dtype(f"<u{size}") for size in (1, 2, 4, 8)},
    **{f"INT{8 * size}": np.dtype(f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"FP{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    "BYTES": np.dtype(object),
}
DATATYPES = {dtype: name for name, dtype in _DTYPES.items()}
_JSON_TYPES = {"b": bool, "u": int, "i": int, "f": float | None, "O": str}
_STRING_LENGTH = struct.Struct("<I")
_NO_DATA = Raw()
_MAX_CHANNELS = 4
# Python's JSON encoders, including tritonclient's, write these tokens. They are not valid JSON.
_INFINITY = b"1e999"
_NON_FINITE_TOKENS = {b"NaN": b"null", b"Infinity": _INFINITY}
_STRING_OR_TOKEN_PATTERN = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|NaN|Infinity')

Name = Annotated[str, Meta(max_length=256)]
Shape = Annotated[tuple[Annotated[int, Meta(ge=1, lt=1 << 31)], ...], Meta(max_length=8)]


class ModelIdentity(Struct, frozen=True, omit_defaults=True):
    """What determines a result, besides the case. In a request, None accepts any value."""

    digest: Name | None = None
    rule: Name | None = None
    operating_point: Name | None = None
    profile: Name | None = None

    def find_mismatch(self, actual: ModelIdentity) -> str | None:
        """Describe the first field in which the server's identity, `actual`, differs, if any."""
        for name in ModelIdentity.__struct_fields__:
            expected, value = getattr(self, name), getattr(actual, name)
            keeps_promise = name == "profile" and (expected, value) == ("balanced", "exact")
            if expected not in (None, value) and not keeps_promise:
                return f"the server's {name.replace('_', ' ')} is {value}; {expected} was requested"
        return None


class RequestParameters(ModelIdentity, frozen=True):
    """A request's parameters."""

    placement: Literal["split", "cloud", "auto"] | None = None
    binary_data_output: bool = False


class ResponseParameters(ModelIdentity, frozen=True):
    """A response's parameters."""

    server_ms: float = 0.0  # from the request's last byte to the response


class ModelMetadata(Struct):
    """The part of the model metadata response that a node reads."""

    parameters: ModelIdentity


class _TensorParameters(Struct, frozen=True, omit_defaults=True):
    binary_data_size: Annotated[int, Meta(ge=0)] | None = None
    packing: Literal["delta-deflate"] | None = None


class _TensorHeader(Struct, omit_defaults=True, gc=False):
    name: Name
    datatype: Name
    shape: Shape
    parameters: _TensorParameters | None = None
    data: Raw = _NO_DATA


class _OutputParameters(Struct, frozen=True):
    binary_data: bool | None = None
    classification: Annotated[int, Meta(ge=0)] = 0
    shared_memory_region: Name | None = None


class _RequestedOutput(Struct):
    name: Name
    parameters: _OutputParameters | None = None


class _RequestHeader(Struct, omit_defaults=True):
    inputs: list[_TensorHeader]
    parameters: RequestParameters | None = None
    outputs: list[_RequestedOutput] | None = None
    id: Name | None = None


class _ResponseHeader(Struct, omit_defaults=True):
    model_name: str
    model_version: str
    outputs: list[_TensorHeader]
    parameters: ResponseParameters
    id: str | None = None


class InferenceRequest(Struct):
    """A decoded request."""

    inputs: dict[str, Array]
    parameters: RequestParameters
    outputs: dict[str, bool]  # the requested outputs, and whether each is requested in binary
    id: str | None
    class_count: int = 0  # if positive, `probabilities` is requested as this many top classes


class InferenceResponse(Struct):
    """A decoded response."""

    outputs: dict[str, Array]
    parameters: ResponseParameters

    def decode_results(self) -> list[Result]:
        """Decode the `result` output. Raises InputError if it is missing or invalid."""
        if RESULT not in self.outputs:
            raise InputError(f"the response has no output named {RESULT}")
        try:
            results = [msgspec.json.decode(text, type=Result) for text in self.outputs[RESULT].flat]
        except (ValueError, TypeError) as error:
            raise InputError(f"the response's {RESULT} is not valid: {error}") from None
        # A server of version 0.1.0 sends reasons without their codes.
        return [add_reasons(result, ()) if result.reasons else result for result in results]


type EncodedBody = tuple[bytes, dict[str, str]]  # the body and its HTTP headers
_REQUEST_DECODER = msgspec.json.Decoder(_RequestHeader)
_RESPONSE_DECODER = msgspec.json.Decoder(_ResponseHeader)
_DEFAULT_PARAMETERS = RequestParameters()


def to_bytes_tensor(items: Sequence[bytes]) -> Array:
    """Return a one-dimensional BYTES tensor."""
    return np.array(items, object)


def encode_request(
    inputs: Mapping[str, Array], parameters: RequestParameters, pack: bool = False
) -> EncodedBody:
    """Encode an inference request with binary tensors.

    Args:
        inputs: The tensors by name. The first axis of each counts the cases.
        parameters: The required model identity, and the other request parameters.
        pack: Whether to compress unsigned integer images, losslessly.

    Returns:
        The body, and the HTTP headers to send with it.
    """
    tensors, parts = _encode_tensors(inputs, inputs, pack)
    return _join_body(_RequestHeader(tensors, parameters), parts)


def decode_request(body: bytes, json_length: str | None) -> InferenceRequest:
    """Decode an inference request.

    Args:
        body: The HTTP body, without any Content-Encoding.
        json_length: The value of JSON_LENGTH_HEADER, or None if the body is only JSON.

    Returns:
        The input tensors, the parameters and the requested outputs.

    Raises:
        InputError: The body is invalid, or exceeds a limit.
    """
    header, payload = _split_body(body, json_length, _REQUEST_DECODER)
    parameters = header.parameters or _DEFAULT_PARAMETERS
    outputs = dict.fromkeys(
        () if header.outputs else (PROBABILITIES, RESULT), parameters.binary_data_output
    )
    class_count = 0
    for output in header.outputs or ():
        if output.name not in (PROBABILITIES, RESULT):
            raise InputError(f"the outputs are {PROBABILITIES} and {RESULT}; got {output.name!r}")
        options = output.parameters or _OutputParameters()
        if options.shared_memory_region is not None:
            raise InputError("shared memory is not supported; request outputs in the response body")
        if options.classification and output.name != PROBABILITIES:
            raise InputError(f"classification applies only to {PROBABILITIES}; got {output.name!r}")
        class_count = options.classification or class_count
        binary = options.binary_data
        outputs[output.name] = parameters.binary_data_output if binary is None else binary
    inputs = _decode_tensors(header.inputs, payload)
    return InferenceRequest(inputs, parameters, outputs, header.id, class_count)


def is_single_uncompressed_case(prefix: bytes, json_length: bytes) -> bool:
    """Whether decoding the body that starts with `prefix` only copies it. Keep `prefix` short."""
    try:
        tensors = _REQUEST_DECODER.decode(prefix[: int(json_length)]).inputs
    except ValueError, RecursionError:
        return False
    return not any(
        tensor.shape[:1] != (1,)
        or (tensor.datatype == "BYTES" and math.prod(tensor.shape) > 1)
        or (tensor.parameters and tensor.parameters.packing)
        for tensor in tensors
    )


def encode_response(
    request: InferenceRequest,
    name: str,
    version: str,
    outputs: Mapping[str, Array],
    parameters: ResponseParameters,
) -> EncodedBody:
    """Encode an inference response.

    Args:
        request: The request, which gives the id and selects JSON or binary for each output.
        name: The model's name.
        version: The model's version.
        outputs: The tensors by name.
        parameters: The model identity and the server's processing time.

    Returns:
        The body, and the HTTP headers to send with it.
    """
    binary_names = [output for output, is_binary in request.outputs.items() if is_binary]
    tensors, parts = _encode_tensors(outputs, binary_names, pack=False)
    return _join_body(_ResponseHeader(name, version, tensors, parameters, request.id), parts)


def decode_response(body: bytes, json_length: str | None) -> InferenceResponse:
    """Decode an inference response.

    Args:
        body: The HTTP body.
        json_length: The value of JSON_LENGTH_HEADER, or None if the body is only JSON.

    Returns:
        The output tensors and the parameters.

    Raises:
        InputError: The body is invalid, or exceeds a limit.
    """
    header, payload = _split_body(body, json_length, _RESPONSE_DECODER)
    return InferenceResponse(_decode_tensors(header.outputs, payload), header.parameters)


def _join_body(header: _RequestHeader | _ResponseHeader, parts: list[bytes]) -> EncodedBody:
    text = msgspec.json.encode(header)
    if not parts:
        return text, {"content-type": "application/json"}
    headers = {"content-type": "application/octet-stream", JSON_LENGTH_HEADER: str(len(text))}
    return b"".join([text, *parts]), headers


def _encode_tensors(
    arrays: Mapping[str, Array], binary_names: Collection[str], pack: bool
) -> tuple[list[_TensorHeader], list[bytes]]:
    tensors, parts = [], []
    for name, array in arrays.items():
        tensor = _TensorHeader(name, DATATYPES[array.dtype], array.shape)
        tensors.append(tensor)
        is_text = tensor.datatype == "BYTES"
        if name not in binary_names:
            values = [item.decode() for item in array.flat] if is_text else array.ravel().tolist()
            tensor.data = Raw(msgspec.json.encode(values))
            continue
        is_packed = pack and array.dtype.kind == "u" and array.ndim >= 3
        if is_text:
            data = b"".join(
                part for item in array.flat for part in (_STRING_LENGTH.pack(len(item)), item)
            )
        else:
            data = _compress_images(array) if is_packed else array.tobytes()
        tensor.parameters = _TensorParameters(len(data), "delta-deflate" if is_packed else None)
        parts.append(data)
    return tensors, parts


def _split_body[T](
    body: bytes, json_length: str | None, decoder: msgspec.json.Decoder[T]
) -> tuple[T, memoryview]:
    end = len(body)
    if json_length is not None:
        if not (json_length.isdecimal() and len(json_length) < 12 and int(json_length) <= end):
            raise InputError(
                f"{JSON_LENGTH_HEADER} must be a number up to the body's length, {end}"
            )
        end = int(json_length)
    if end > MAX_VALUES and body.count(b",", 0, end) + body.count(b"[", 0, end) > MAX_VALUES:
        raise InputError(f"the JSON has over {MAX_VALUES} values; send binary tensors")
    view = memoryview(body)
    try:
        try:
            return decoder.decode(view[:end]), view[end:]
        except msgspec.DecodeError:
            return decoder.decode(_replace_non_finite_tokens(view[:end])), view[end:]
    except (ValueError, RecursionError) as error:
        raise InputError(f"the body is not valid: {str(error)[:300]}") from None


def _replace_non_finite_tokens(text: memoryview) -> bytes:
    """Rewrite NaN and Infinity outside strings as valid JSON."""
    return _STRING_OR_TOKEN_PATTERN.sub(
        lambda match: _NON_FINITE_TOKENS.get(match[0], match[0]), text, count=2 * MAX_VALUES
    )


def _decode_tensors(tensors: list[_TensorHeader], payload: memoryview) -> dict[str, Array]:
    arrays: dict[str, Array] = {}
    remaining_bytes = MAX_TENSOR_BYTES
    for tensor in tensors:
        try:
            if tensor.name in arrays:
                raise ValueError("its name occurs twice")
            if (dtype := _DTYPES.get(tensor.datatype)) is None:
                raise ValueError(f"its datatype must be one of {', '.join(_DTYPES)}")
            count, layout = math.prod(tensor.shape), tensor.parameters
            # A string costs an object, whatever its length.
            item_bytes = MAX_TENSOR_BYTES // MAX_VALUES if dtype.hasobject else dtype.itemsize
            remaining_bytes -= count * item_bytes
            if remaining_bytes < 0:
                raise ValueError(f"the tensors are over the limit of {MAX_TENSOR_BYTES >> 20} MiB")
            if layout is None or (size := layout.binary_data_size) is None:
                array = _decode_json_tensor(tensor, dtype)
            elif len(tensor.data):
                raise ValueError("it has both data and binary_data_size")
            elif size > len(payload):
                raise ValueError(f"it has {size} bytes, but only {len(payload)} follow the JSON")
            else:
                data, payload = payload[:size], payload[size:]
                if layout.packing:
                    array = _decompress_images(data, dtype, tensor.shape)
                elif dtype.hasobject:
                    array = _decode_strings(data, count)
                else:
                    array = np.frombuffer(data, dtype)
            if array.size != count:
                raise ValueError(f"its shape needs {count} values; got {array.size}")
            arrays[tensor.name] = array.reshape(tensor.shape)
        except (ValueError, ArithmeticError, RecursionError, struct.error) as error:
            raise InputError(f"the tensor {tensor.name!r} is not valid: {error}") from None
    if payload:
        raise InputError(f"the body ends with {len(payload)} bytes that belong to no tensor")
    return arrays


@functools.cache
def _get_list_decoder(kind: str, depth: int) -> msgspec.json.Decoder[Any]:
    nested: Any = _JSON_TYPES[kind]
    for _ in range(depth):
        nested = list[nested]
    return msgspec.json.Decoder(nested)


def _decode_json_tensor(tensor: _TensorHeader, dtype: np.dtype[Any]) -> Array:
    if not len(tensor.data):
        raise ValueError("it needs data, or the parameter binary_data_size")
    text = bytes(tensor.data)
    is_nested = text[1:].lstrip().startswith(b"[")
    decoder = _get_list_decoder(dtype.kind, len(tensor.shape) if is_nested else 1)
    if dtype.kind == "f" and _INFINITY in text:  # msgspec's parser rejects a float that overflows
        values = msgspec.convert(json.loads(text), decoder.type)
    else:
        values = decoder.decode(text)
    array = np.array(values, dtype)
    if is_nested and array.shape != tensor.shape:
        raise ValueError(f"its shape is {list(tensor.shape)}, and its data's {list(array.shape)}")
    return array


def _decode_strings(data: memoryview, count: int) -> Array:
    items: list[bytes] = []
    end = 0
    while end < len(data) and len(items) < count:
        start = end + _STRING_LENGTH.size
        end = start + _STRING_LENGTH.unpack_from(data, end)[0]
        items.append(bytes(data[start:end]))
    if end != len(data):
        raise ValueError("the lengths of its strings do not add up to binary_data_size")
    return to_bytes_tensor(items)


def _compress_images(images: Array) -> bytes:
    """Take wrapping differences from the previous pixel and channel, then deflate them."""
    for axis in range(2, images.ndim):
        images = np.diff(images, axis=axis, prepend=images.dtype.type(0))
    # Z_RLE, as noise has no matches to search for. Byte planes, as their statistics differ.
    planes = np.ascontiguousarray(images).view(np.uint8).reshape(-1, images.itemsize).T
    compressor = zlib.compressobj(strategy=zlib.Z_RLE)
    return compressor.compress(planes.tobytes()) + compressor.flush()


def _decompress_images(data: memoryview, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
    if dtype.kind != "u":
        raise ValueError("only unsigned integers can be packed")
    size, decompressor = math.prod(shape) * dtype.itemsize, isal_zlib.decompressobj()
    try:
        planes = decompressor.decompress(data, size + 1)  # one more, to reach the checksum
    except isal_zlib.error:  # type: ignore[misc]  # the stub does not declare it a class
        raise ValueError("its data does not inflate") from None
    if len(planes) != size or not decompressor.eof:
        raise ValueError("its data does not inflate to its shape")
    samples = np.frombuffer(planes, np.uint8).reshape(dtype.itemsize, -1).T.copy()
    images = samples.view(dtype).reshape(shape)
    for axis in range(2, len(shape)):
        if shape[axis] > _MAX_CHANNELS:
            np.cumsum(images, axis, dtype, images)
        else:  # over such a short axis, cumsum takes forty times as long
            for previous, channel in itertools.pairwise(np.moveaxis(images, axis, 0)):
                channel += previous
    return images
