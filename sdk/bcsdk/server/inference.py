"""Handles one inference request, from its first byte to its audited response."""

import asyncio
import functools
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import msgspec
import numpy as np
from starlette.types import Receive

from bcsdk import wire
from bcsdk.inputs.batch import CaseBatch
from bcsdk.runtime.results import Result
from bcsdk.server import requests
from bcsdk.server.auth import Headers, HttpError
from bcsdk.server.batching import QUEUE_FULL_MESSAGE, Batcher
from bcsdk.server.metrics import ServerMetrics
from bcsdk.server.registry import ServedModel
from bcsdk.server.settings import ServerSettings
from bcsdk.service.audit import AuditLog
from bcsdk.types import Array

_MAX_INLINE_RESULTS = 64  # larger responses are encoded off the event loop
_MAX_BUFFERED_BODIES = 4  # the memory for all requests, in bodies of the maximum size


class _ParsedRequest(NamedTuple):
    request: wire.InferenceRequest
    identity: wire.ModelIdentity
    cases: CaseBatch | Result  # a Result if the single-row fast path applied


class InferenceHandler:
    """Buffers, decodes, queues, audits and responds to requests, within a memory limit."""

    def __init__(
        self,
        settings: ServerSettings,
        batcher: Batcher,
        metrics: ServerMetrics,
        audit_log: AuditLog | None,
    ) -> None:
        self._batcher, self._metrics, self._audit_log = batcher, metrics, audit_log
        self._hash_key = audit_log.load_hash_key() if audit_log else b""
        self._max_body_bytes = settings.max_body_mb << 20
        self._max_pending_count = settings.max_queue
        self._buffered_bytes = self._pending_count = 0
        # One thread, since a body's decompressed size is counted only after decoding.
        self._executor = ThreadPoolExecutor(1)

    def close(self) -> None:
        """Stop the decoding thread."""
        self._executor.shutdown()

    async def handle_request(
        self, served: ServedModel, client: str, headers: Headers, receive: Receive
    ) -> wire.EncodedBody:
        """Read a request's body from `receive`, and return the encoded response."""
        length = headers.get(b"content-length", b"")
        requests.validate_body_size(int(length) if length.isdigit() else 0, self._max_body_bytes)
        self._check_capacity()  # before the body uses any memory
        reserved_bytes = 0  # counted as bytes arrive, so that a slow client reserves nothing
        try:
            chunks, has_more = [], True
            while has_more:
                message = await receive()
                if message["type"] != "http.request":
                    raise HttpError(408, "the connection closed before the body was complete")
                chunks.append(chunk := message.get("body", b""))
                has_more = message.get("more_body", False)
                requests.validate_body_size(reserved_bytes + len(chunk), self._max_body_bytes)
                reserved_bytes += self._reserve_bytes(len(chunk), reserved_bytes)
            start_time = time.perf_counter()
            is_cheap = requests.is_cheap_to_decode(chunks, headers)
            if is_cheap:
                parsed = self._parse_request(served, chunks, headers)
            else:
                self._check_capacity()
                parsed = await self._run_in_executor(self._parse_request, served, chunks, headers)
            request, identity, cases = parsed
            if isinstance(cases, Result):
                return self._create_response(served, client, parsed, [cases], None, start_time)
            extra_bytes = max(_count_tensor_bytes(request) - reserved_bytes, 0)
            reserved_bytes += self._reserve_bytes(extra_bytes, reserved_bytes)
            pending = self._batcher.submit_cases(served.model, identity.profile == "exact", cases)
            hashes = None
            if self._audit_log:  # hashing releases the GIL, so it overlaps the prediction
                hash_cases = functools.partial(requests.hash_cases, request.inputs, self._hash_key)
                hashes = hash_cases() if is_cheap else await self._run_in_executor(hash_cases)
            results = await pending
            create_response = functools.partial(
                self._create_response, served, client, parsed, results, hashes, start_time
            )
            if len(results) > _MAX_INLINE_RESULTS:
                return await self._run_in_executor(create_response)
            return create_response()
        finally:
            self._buffered_bytes -= reserved_bytes

    def _reserve_bytes(self, size_bytes: int, reserved_bytes: int) -> int:
        """Add `size_bytes` to a request's `reserved_bytes`. A sole request has no limit."""
        limit_bytes = _MAX_BUFFERED_BODIES * self._max_body_bytes
        has_other_requests = self._buffered_bytes > reserved_bytes
        if has_other_requests and self._buffered_bytes + size_bytes > limit_bytes:
            raise HttpError(
                429,
                f"request buffers are at their limit of {limit_bytes >> 20} MiB "
                f"({_MAX_BUFFERED_BODIES} x --max-body-mb); retry later",
            )
        self._buffered_bytes += size_bytes
        return size_bytes

    async def _run_in_executor[T](self, function: Callable[..., T], *arguments: object) -> T:
        """Long work on the event loop would delay the rejection of excess requests."""
        self._pending_count += 1
        try:
            loop = asyncio.get_running_loop()
            return await loop.run_in_executor(self._executor, function, *arguments)
        finally:
            self._pending_count -= 1

    def _check_capacity(self) -> None:
        self._batcher.check_capacity()
        if self._pending_count >= self._max_pending_count:
            raise HttpError(429, QUEUE_FULL_MESSAGE)

    def _parse_request(
        self, served: ServedModel, chunks: list[bytes], headers: Headers
    ) -> _ParsedRequest:
        body = b"".join(chunks)
        chunks.clear()
        request = requests.decode_body(body, headers, self._max_body_bytes)
        identity = served.resolve_identity(request.parameters)
        result = served.parser.predict_single_row(request.inputs)
        return _ParsedRequest(
            request, identity, result or served.parser.parse_cases(request.inputs)
        )

    def _create_response(
        self,
        served: ServedModel,
        client: str,
        parsed: _ParsedRequest,
        results: list[Result],
        hashes: list[str] | None,
        start_time: float,
    ) -> wire.EncodedBody:
        request, identity = parsed.request, msgspec.structs.asdict(parsed.identity)
        if self._audit_log:
            shared_fields = {
                "event": "case",
                "caller": client,
                "model": served.name,
                **identity,
                "placement": request.parameters.placement,
                "form": served.parser.get_input_form(request.inputs),
            }
            records = [
                {
                    "input": input_hash,
                    "status": result.status,
                    "label": result.label,
                    "probability": result.probability,
                    "review": result.review,
                }
                for input_hash, result in zip(
                    hashes or requests.hash_cases(request.inputs, self._hash_key),
                    results,
                    strict=True,
                )
            ]
            self._audit_log.write_records(shared_fields, records)
        outputs = {}
        if request.class_count:
            outputs[wire.PROBABILITIES] = _format_top_classes(
                results, min(request.class_count, len(served.model.classes))
            )
        elif wire.PROBABILITIES in request.outputs:
            nan_row = [math.nan] * len(served.model.classes)
            rows = [list(r.probabilities.values()) if r.probabilities else nan_row for r in results]
            outputs[wire.PROBABILITIES] = np.array(rows)
        if wire.RESULT in request.outputs:
            outputs[wire.RESULT] = wire.to_bytes_tensor([msgspec.json.encode(r) for r in results])
        for result in results:
            review = "true" if result.review else "false"
            self._metrics.get_case_counter(served.name, result.label or "", review).inc()
        elapsed_seconds = time.perf_counter() - start_time
        self._metrics.get_latency_histogram(served.name).observe(elapsed_seconds)
        parameters = wire.ResponseParameters(**identity, server_ms=elapsed_seconds * 1000)
        return wire.encode_response(request, served.name, served.version, outputs, parameters)


def _format_top_classes(results: list[Result], class_count: int) -> Array:
    """Return Triton's PROBABILITY:INDEX:CLASS strings, which are empty for a failed case."""
    tensor = np.full((len(results), class_count), b"", object)
    for row, result in zip(tensor, results, strict=True):
        classes = enumerate((result.probabilities or {}).items())
        top_classes = sorted(classes, key=lambda item: -item[1][1])[:class_count]
        for rank, (index, (name, probability)) in enumerate(top_classes):
            row[rank] = f"{probability:f}:{index}:{name}".encode()
    return tensor


def _count_tensor_bytes(request: wire.InferenceRequest) -> int:
    tensors = request.inputs.values()
    return sum(sum(map(len, t.flat)) if t.dtype.hasobject else t.nbytes for t in tensors)
