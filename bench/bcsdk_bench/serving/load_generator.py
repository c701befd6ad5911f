"""A load generator that sends pre-encoded requests over raw sockets, and verifies every response.

It shares the cores with the server, so the overhead of an HTTP client library would dominate.
"""

import asyncio
import contextlib
import itertools
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple, Self

import httptools
import msgspec
import numpy as np

from bcsdk import wire
from bcsdk.runtime.self_test_cases import TOLERANCE
from bcsdk_bench.scenarios.poisson import generate_arrival_times
from bcsdk_bench.serving.processes import HOST

_MAX_CONNECTIONS = 512
_RESPONSE_TIMEOUT_SECONDS = 120


class RequestOutcome(Enum):
    """How a request ended."""

    CORRECT = auto()
    INCORRECT = auto()
    REJECTED = auto()  # HTTP 429 or 503
    LOST = auto()  # no response


class PreparedRequest(NamedTuple):
    """An encoded HTTP request, and the probabilities that its response must contain."""

    message: bytes
    expected_probabilities: list[float]  # flattened in row-major order

    @classmethod
    def from_body(cls, path: str, body: wire.EncodedBody, expected: list[float]) -> Self:
        """Encode a POST request for `path`."""
        content, body_headers = body
        headers = {"host": HOST, "content-length": len(content), **body_headers}
        lines = [f"POST {path} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items())]
        return cls("\r\n".join([*lines, "", ""]).encode() + content, expected)


@dataclass
class RequestStatistics:
    """The outcomes and latencies of a series of requests."""

    outcomes: Counter[RequestOutcome] = field(default_factory=Counter)
    latencies: list[float] = field(default_factory=list)  # of correct responses, in seconds
    duration_seconds: float = 0.0

    @property
    def correct_per_second(self) -> float:
        return self.outcomes[RequestOutcome.CORRECT] / self.duration_seconds

    @property
    def failure_count(self) -> int:
        return self.outcomes.total() - self.outcomes[RequestOutcome.CORRECT]

    def compute_percentile(self, percent: float) -> float | None:
        """Return a percentile of the latencies, or None if no response was correct."""
        return float(np.percentile(self.latencies, percent)) if self.latencies else None


class _OutputTensor(msgspec.Struct):
    data: list[Any]


class _ResponseBody(msgspec.Struct):
    outputs: list[_OutputTensor]


_RESPONSE_DECODER = msgspec.json.Decoder(_ResponseBody)
_CONNECTION_LOST = 0  # in place of an HTTP status
_STATUS_OUTCOMES = {
    _CONNECTION_LOST: RequestOutcome.LOST,
    429: RequestOutcome.REJECTED,
    503: RequestOutcome.REJECTED,
}


class _ClientConnection(asyncio.Protocol):
    def connection_made(self, transport: Any) -> None:
        self.transport = transport
        self._parser = httptools.HttpResponseParser(self)
        self._status: asyncio.Future[int] = asyncio.Future()
        self._chunks: list[bytes] = []

    def connection_lost(self, _: Exception | None) -> None:
        if not self._status.done():
            self._status.set_result(_CONNECTION_LOST)

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_body(self, body: bytes) -> None:
        self._chunks.append(body)

    def on_message_complete(self) -> None:
        if not self._parser.should_keep_alive():
            self.transport.close()
        if not self._status.done():
            self._status.set_result(self._parser.get_status_code())

    async def send_request(self, request: PreparedRequest) -> RequestOutcome:
        self._status = asyncio.Future()
        self._chunks = []
        self.transport.write(request.message)
        if (status := await self._status) != 200:
            return _STATUS_OUTCOMES.get(status, RequestOutcome.INCORRECT)
        try:
            probabilities = _RESPONSE_DECODER.decode(b"".join(self._chunks)).outputs[0].data
            pairs = zip(probabilities, request.expected_probabilities, strict=True)
            is_correct = all(abs(actual - expected) <= TOLERANCE for actual, expected in pairs)
            return RequestOutcome.CORRECT if is_correct else RequestOutcome.INCORRECT
        except ValueError, TypeError, IndexError:
            return RequestOutcome.INCORRECT


class LoadGenerator:
    """Cycles through `requests` on a pool of connections. Use and close it in one event loop."""

    def __init__(self, port: int, requests: Sequence[PreparedRequest]) -> None:
        self._port = port
        self._requests = itertools.cycle(requests)
        self._idle_connections: list[_ClientConnection] = []

    def close(self) -> None:
        """Close the idle connections. Later requests open new ones."""
        while self._idle_connections:
            self._idle_connections.pop().transport.close()

    async def send_request(
        self, totals: RequestStatistics, start_time: float | None = None
    ) -> None:
        """Send the next request, and add it to `totals`, timed from `start_time` (default: now)."""
        request = next(self._requests)
        start_time = start_time or time.perf_counter()
        idle = self._idle_connections
        while idle and idle[-1].transport.is_closing():
            idle.pop()
        outcome = RequestOutcome.LOST
        with contextlib.suppress(OSError):
            connection = idle.pop() if idle else await self._open_connection()
            timeout = asyncio.get_running_loop().call_later(
                _RESPONSE_TIMEOUT_SECONDS, connection.transport.abort
            )
            outcome = await connection.send_request(request)
            timeout.cancel()
            idle.append(connection)
        totals.outcomes[outcome] += 1
        if outcome is RequestOutcome.CORRECT:
            totals.latencies.append(time.perf_counter() - start_time)

    async def run_closed_loop(
        self, client_count: int, duration_seconds: float
    ) -> RequestStatistics:
        """Run clients that each send a new request as soon as they receive a response."""
        totals = RequestStatistics()
        start_time = time.perf_counter()
        deadline = start_time + duration_seconds

        async def run_client() -> None:
            await self.send_request(totals)
            while time.perf_counter() < deadline and not totals.outcomes[RequestOutcome.LOST]:
                await self.send_request(totals)

        await asyncio.gather(*(run_client() for _ in range(client_count)))
        totals.duration_seconds = time.perf_counter() - start_time
        return totals

    async def run_open_loop(
        self, rate: float, duration_seconds: float, totals: RequestStatistics
    ) -> None:
        """Send Poisson arrivals without awaiting responses. Drop those that find no connection."""
        start_time = time.perf_counter()
        pending_tasks: set[asyncio.Task[None]] = set()
        for arrival_time in (start_time + generate_arrival_times(rate, duration_seconds)).tolist():
            await asyncio.sleep(max(arrival_time - time.perf_counter(), 0))
            if len(pending_tasks) < _MAX_CONNECTIONS:
                pending_tasks.add(
                    task := asyncio.create_task(self.send_request(totals, arrival_time))
                )
                task.add_done_callback(pending_tasks.discard)
        await asyncio.sleep(start_time + duration_seconds - time.perf_counter())
        totals.duration_seconds += time.perf_counter() - start_time
        await asyncio.gather(*pending_tasks)

    async def _open_connection(self) -> _ClientConnection:
        loop = asyncio.get_running_loop()
        return (await loop.create_connection(_ClientConnection, HOST, self._port))[1]
