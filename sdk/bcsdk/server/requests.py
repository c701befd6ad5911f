"""Converts a request's body to cases. Images stay bytes or arrays: no text becomes a path."""

import base64
import functools
import hashlib
import hmac
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from bcsdk import wire
from bcsdk.errors import InputError
from bcsdk.inputs.batch import CaseBatch, ImageReference
from bcsdk.inputs.prepared import GraphPartition
from bcsdk.inputs.tables.values import normalize_name
from bcsdk.runtime.model import Model
from bcsdk.runtime.results import Result
from bcsdk.server.auth import Headers, HttpError
from bcsdk.types import Array, Box

MAX_REQUEST_IMAGES = 64
MAX_REQUEST_ROWS = 4096
SMALL_BODY_BYTES = 2048  # such a body decompresses to a few megabytes at most
_MAX_INLINE_COPY_BYTES = 2 << 20

_JSON_LENGTH_HEADER = wire.JSON_LENGTH_HEADER.encode()


def decode_body(body: bytes, headers: Headers, max_body_bytes: int) -> wire.InferenceRequest:
    """Undo the Content-Encoding, and decode the request."""
    encoding = headers.get(b"content-encoding", b"identity").lower()
    if encoding in (b"gzip", b"deflate"):
        decompressor = zlib.decompressobj(32 + zlib.MAX_WBITS)  # accepts both headers
        try:
            body = decompressor.decompress(body, max_body_bytes + 1)
        except zlib.error:
            raise InputError("the body cannot be decompressed") from None
        validate_body_size(len(body), max_body_bytes)
        if not decompressor.eof:
            raise InputError("the compressed body is truncated")
    elif encoding != b"identity":
        raise HttpError(415, "the Content-Encoding must be gzip or deflate, or be omitted")
    length = headers.get(_JSON_LENGTH_HEADER)
    return wire.decode_request(body, None if length is None else length.decode("latin-1"))


def is_cheap_to_decode(chunks: list[bytes], headers: Headers) -> bool:
    """Whether `decode_body` is likely to take less time than a switch to another thread."""
    if b"content-encoding" in headers:
        return False
    size_bytes = sum(map(len, chunks))
    return size_bytes <= SMALL_BODY_BYTES or (
        size_bytes <= _MAX_INLINE_COPY_BYTES
        and wire.is_single_uncompressed_case(
            chunks[0][:SMALL_BODY_BYTES], headers.get(_JSON_LENGTH_HEADER, b"")
        )
    )


def validate_body_size(size_bytes: int, max_body_bytes: int) -> None:
    """Raise HttpError 413 if `size_bytes` exceeds `max_body_bytes`."""
    if size_bytes > max_body_bytes:
        raise HttpError(
            413, f"the body is over the limit of {max_body_bytes >> 20} MiB (--max-body-mb)"
        )


class TensorParser:
    """Describes the tensors that one model takes, and converts them to cases."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._image_spec = model.manifest.inputs.image
        self._partition = GraphPartition(model.manifest, model.rule)
        self._prepared_names = {
            wire.PREPARED_PREFIX + name: name for name in self._partition.tensor_specs
        }
        self.input_metadata = [
            {"name": name, "datatype": datatype, "shape": [-1, *shape]}
            for name, datatype, shape in self._iter_input_specs()
        ]
        self._input_names = [str(tensor["name"]) for tensor in self.input_metadata]

    def get_input_form(self, tensors: Mapping[str, Array]) -> str:
        """Return "image", "pixels" or "prepared", or "rows" if the request has no image."""
        forms = {name for name in (wire.IMAGE, wire.PIXELS) if name in tensors}
        if not self._prepared_names.keys().isdisjoint(tensors):
            forms.add("prepared")
        if len(forms) > 1:
            raise InputError(f"send each image in one form; got {' and '.join(sorted(forms))}")
        return forms.pop() if forms else wire.ROWS

    def predict_single_row(self, tensors: Mapping[str, Array]) -> Result | None:
        """Use the single-row fast path, which is faster than queueing. None if it cannot apply."""
        rows = tensors.get(wire.ROWS)
        if rows is None or len(tensors) > 1 or self._image_spec:
            return None
        if rows.shape != (1, len(self._model.columns)) or rows.dtype.kind != "f":
            return None
        return self._model.predict_single_row(rows[0].astype(np.float64))

    def parse_cases(self, tensors: dict[str, Array]) -> CaseBatch:
        """Raises InputError for an invalid request. An invalid case only gets an error entry."""
        columns = {name: array for name, array in tensors.items() if name not in self._input_names}
        for name in columns:
            if normalize_name(name) not in self._model.parser.aliases.numeric_columns:
                raise InputError(f"this model takes {self._format_input_names()}; got {name!r}")
        lengths = {len(tensor) if tensor.ndim else 0 for tensor in tensors.values()}
        if len(lengths) != 1 or not (case_count := lengths.pop()):
            raise InputError(
                f"send {self._format_input_names()}; the first axis counts the cases, and must be "
                "the same in all inputs"
            )
        form = self.get_input_form(tensors)
        max_count = MAX_REQUEST_ROWS if form == wire.ROWS else MAX_REQUEST_IMAGES
        if case_count > max_count:
            raise HttpError(413, f"a request may have {max_count} such cases; got {case_count}")
        batch = self._parse_rows(tensors.get(wire.ROWS), columns, case_count)
        if form in (wire.IMAGE, wire.PIXELS):
            batch.images.update(_parse_images(tensors, form))
        elif wire.BOX in tensors:
            raise InputError(f"{wire.BOX} requires {wire.IMAGE} or {wire.PIXELS}")
        elif form != wire.ROWS:
            names = {key: name for key, name in self._prepared_names.items() if key in tensors}
            for index in range(case_count):
                case = self._partition.parse_case(
                    {name: tensors[key][index, ...] for key, name in names.items()}
                )
                batch.images[index] = case.images[0]
                if case.errors:
                    batch.errors.setdefault(index, case.errors[0])
        return batch

    def _iter_input_specs(self) -> Iterator[tuple[str, str, tuple[int, ...]]]:
        if self._image_spec:
            yield wire.IMAGE, "BYTES", ()
            yield wire.PIXELS, "UINT8", (-1, -1, 3) if self._image_spec.color else (-1, -1)
            if self._image_spec.framing != "whole":
                yield wire.BOX, "INT32", (4,)
            for name, spec in self._partition.tensor_specs.items():
                yield wire.PREPARED_PREFIX + name, wire.DATATYPES[spec.dtype], spec.shape
        if self._model.columns:
            yield wire.ROWS, "FP64", (len(self._model.columns),)

    def _format_input_names(self) -> str:
        names = ", ".join(self._input_names)
        return f"{names}, or an input for each column" if self._model.columns else names

    def _parse_rows(
        self, rows: Array | None, columns: Mapping[str, Array], case_count: int
    ) -> CaseBatch:
        parser = self._model.parser
        if rows is not None:
            if columns or rows.dtype.hasobject:
                raise InputError(
                    f"send either {wire.ROWS}, as numbers, or an input for each column"
                )
            (batch,) = parser.parse_matrix(rows, case_count)
            return replace(batch, row_numbers=())
        if not columns:
            return CaseBatch([None] * case_count)
        if any(tensor.size != case_count for tensor in columns.values()):
            raise InputError("an input that is named after a column must have one value per case")
        records = zip(*(tensor.ravel().tolist() for tensor in columns.values()), strict=True)
        return parser.parse_cases(
            [dict(zip(columns, map(_decode_cell, record), strict=True)) for record in records]
        )


def hash_cases(tensors: Mapping[str, Array], key: bytes) -> list[str]:
    """Return for each case the SHA-256 of its slice of each tensor, in the order of their names.

    With table values it is the HMAC under `key`, since a row's values can be enumerated.
    """
    has_table_values = not all(
        name in (wire.IMAGE, wire.PIXELS, wire.BOX) or name.startswith(wire.PREPARED_PREFIX)
        for name in tensors
    )
    initial_digest = _create_hmac(key) if has_table_values else hashlib.sha256()
    hashes = []
    for slices in zip(*(tensors[name] for name in sorted(tensors)), strict=True):
        digest = initial_digest.copy()
        for part in slices:
            is_object_array = isinstance(part, np.ndarray) and part.dtype.hasobject
            item = part.item() if is_object_array else part
            digest.update(item.encode() if isinstance(item, str) else item)
        hashes.append(digest.hexdigest())
    return hashes


@functools.lru_cache(1)
def _create_hmac(key: bytes) -> hmac.HMAC:
    return hmac.new(key, digestmod="sha256")


def _decode_cell(value: Any) -> Any:
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _parse_images(tensors: dict[str, Array], form: str) -> dict[int, ImageReference]:
    if form == wire.IMAGE:  # in place, so that the audit log has the hash of the file's bytes
        tensors[form] = _decode_files(tensors[form])
    elif tensors[form].ndim < 3 or tensors[form].dtype.kind != "u":
        raise InputError(
            f"{form} must be UINT8 or UINT16, with shape [cases, height, width] or "
            "[cases, height, width, 3]"
        )
    sources = tensors[form]
    boxes = _parse_boxes(tensors[wire.BOX]) if wire.BOX in tensors else [None] * len(sources)
    return {
        index: ImageReference(source, box)
        for index, (source, box) in enumerate(zip(sources, boxes, strict=True))
        if len(source)
    }


def _decode_files(tensor: Array) -> Array:
    if not tensor.dtype.hasobject or tensor.size != len(tensor):
        raise InputError(f"{wire.IMAGE} must be BYTES, with one file's content for each case")
    try:
        return wire.to_bytes_tensor(
            [base64.b64decode(x, validate=True) if isinstance(x, str) else x for x in tensor.flat]
        )
    except ValueError:
        raise InputError(
            f"in JSON, {wire.IMAGE} must be the file's content in base64; no path or URL is opened"
        ) from None


def _parse_boxes(tensor: Array) -> list[Box | None]:
    if tensor.dtype.kind not in "iu" or tensor.shape[1:] != (4,):
        raise InputError(f"{wire.BOX} must be four integers per case: x, y, width and height")
    return [tuple(box) if any(box) else None for box in tensor.tolist()]
