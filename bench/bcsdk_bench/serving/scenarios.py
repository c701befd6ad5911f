"""`bcsdk serve` compared with an in-process model, under overload, and in a soak test."""

import itertools
import re
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote

import msgspec
import numpy as np

from bcsdk import wire
from bcsdk.engines.base import IMAGE_BATCH_SIZES, ROW_BATCH_SIZE
from bcsdk_bench.scenarios.target import BenchmarkTarget
from bcsdk_bench.scenarios.workload import Case
from bcsdk_bench.serving.load_generator import (
    LoadGenerator,
    PreparedRequest,
    RequestOutcome,
    RequestStatistics,
)
from bcsdk_bench.serving.processes import fetch_path

ROW_CLIENT_COUNT = 64
_OVERLOAD_FACTOR = 10
_MAX_CASE_COUNT = 16
# Consecutive cases in one process, so that the other's spinning idle threads affect few of them.
_BURST_SIZE = 4
_ROUND_COUNT = 3
_MAX_SOAK_INTERVALS = 60


class ServingLatency(msgspec.Struct, frozen=True, rename={"pair_count": "pairs"}):
    """Median latencies of sequential requests."""

    in_process_seconds: float
    served_seconds: float
    added_seconds: float  # the median of the paired differences
    pair_count: int


class ServingThroughput(msgspec.Struct, frozen=True):
    """Cases per second, in this process and through the server."""

    client_count: int
    in_process: float
    served: float


class LoadTestResult(
    msgspec.Struct,
    frozen=True,
    rename={
        "correct_count": "correct",
        "rejected_count": "rejected",
        "incorrect_count": "incorrect",
        "lost_count": "lost",
    },
):
    """The result of an open-loop run."""

    rate: float  # requests sent per second
    seconds: float
    correct_count: int
    rejected_count: int
    incorrect_count: int
    lost_count: int
    p50_seconds: float | None
    p99_seconds: float | None
    memory_mb: list[float]  # the server's resident size at the start, and after each interval

    @property
    def growth_mb(self) -> float | None:
        """The median memory of the last third, minus that of the middle third."""
        _, middle, last = np.array_split(self.memory_mb, 3)
        return float(np.median(last) - np.median(middle)) if len(last) else None


class ServingScenarios:
    """Measurements of the server on `port`, which must serve the target's bundle."""

    def __init__(self, target: BenchmarkTarget, port: int) -> None:
        self._workload = target.workload
        self._model = model = target.model
        self._port = port
        self._cases = [
            case | {"image": Path(case["image"]).read_bytes()} if self._workload.images else case
            for case in self._workload.cases[:_MAX_CASE_COUNT]
        ]
        self.model_path = f"/v2/models/{quote(model.manifest.name)}"
        self.requests = [self._prepare_request(case) for case in self._cases]
        image_capacity = model.worker_count * IMAGE_BATCH_SIZES[model.options.device]
        self._client_count = 2 * image_capacity if self._workload.images else ROW_CLIENT_COUNT
        self.failure_count = 0  # requests without a correct response, outside the open-loop runs

    async def measure_latency(self, duration_seconds: float) -> ServingLatency:
        """Alternate between in-process calls and requests, one at a time."""
        generator = LoadGenerator(self._port, self.requests)
        totals = RequestStatistics()
        in_process: list[float] = []
        cases = itertools.cycle(self._cases)
        deadline = time.perf_counter() + duration_seconds
        while not in_process or time.perf_counter() < deadline:
            for case in itertools.islice(cases, _BURST_SIZE):
                start_time = time.perf_counter()
                self._model.predict(case)
                in_process.append(time.perf_counter() - start_time)
            for _ in range(_BURST_SIZE):
                await generator.send_request(totals)
        generator.close()
        self.failure_count += totals.failure_count
        served = totals.latencies or [np.nan]
        return ServingLatency(
            statistics.median(in_process),
            statistics.median(served),
            statistics.median(b - a for a, b in zip(in_process, served, strict=False)),
            len(in_process),
        )

    async def measure_throughput(self, duration_seconds: float) -> ServingThroughput:
        """Alternate between `predict_many` and concurrent clients, and return the medians."""
        generator = LoadGenerator(self._port, self.requests)
        rates = []
        round_seconds = duration_seconds / (2 * _ROUND_COUNT)
        for _ in range(_ROUND_COUNT):
            start_time = time.perf_counter()
            cases = self._cycle_cases(start_time + round_seconds)
            case_count = sum(1 for _ in self._model.predict_many(cases))
            in_process_rate = case_count / (time.perf_counter() - start_time)
            totals = await generator.run_closed_loop(self._client_count, round_seconds)
            rates.append((in_process_rate, totals.correct_per_second))
            self.failure_count += totals.failure_count
        generator.close()
        return ServingThroughput(self._client_count, *np.median(rates, axis=0).tolist())

    async def measure_overload(self, duration_seconds: float) -> tuple[float, LoadTestResult]:
        """Return the server's capacity in requests per second, and a run at ten times that rate.

        The generator cannot send single rows that fast, so rows are sent in batches.
        """
        requests = self.requests
        if not self._workload.images:
            rows = self._workload.create_matrix(ROW_BATCH_SIZE)
            body = wire.encode_request({wire.ROWS: rows}, wire.RequestParameters())
            expected = self._model.predict_proba(rows).ravel().tolist()
            requests = [PreparedRequest.from_body(f"{self.model_path}/infer", body, expected)]
        generator = LoadGenerator(self._port, requests)
        totals = await generator.run_closed_loop(min(self._client_count, 8), duration_seconds / 4)
        capacity = totals.correct_per_second
        rate = _OVERLOAD_FACTOR * capacity or 1
        return capacity, await self._run_load_test(generator, rate, duration_seconds, 1)

    async def run_soak_test(self, rate: float, duration_seconds: float) -> LoadTestResult:
        """Apply a steady load, and sample the server's memory at intervals."""
        generator = LoadGenerator(self._port, self.requests)
        interval_count = max(min(_MAX_SOAK_INTERVALS, int(duration_seconds)), 3)
        return await self._run_load_test(generator, rate, duration_seconds, interval_count)

    async def _run_load_test(
        self, generator: LoadGenerator, rate: float, duration_seconds: float, interval_count: int
    ) -> LoadTestResult:
        totals = RequestStatistics()
        memory_mb = self._fetch_memory_mb()
        for _ in range(interval_count):
            await generator.run_open_loop(rate, duration_seconds / interval_count, totals)
            memory_mb += self._fetch_memory_mb()
        generator.close()
        return LoadTestResult(
            rate=totals.outcomes.total() / totals.duration_seconds,
            seconds=totals.duration_seconds,
            correct_count=totals.outcomes[RequestOutcome.CORRECT],
            rejected_count=totals.outcomes[RequestOutcome.REJECTED],
            incorrect_count=totals.outcomes[RequestOutcome.INCORRECT],
            lost_count=totals.outcomes[RequestOutcome.LOST],
            p50_seconds=totals.compute_percentile(50),
            p99_seconds=totals.compute_percentile(99),
            memory_mb=memory_mb,
        )

    def _fetch_memory_mb(self) -> list[float]:
        """Return the server's resident size as one item, or no item if it is unavailable."""
        metrics = fetch_path(self._port, "/metrics") or b""
        sizes = re.findall(rb"^process_resident_memory_bytes (\S+)", metrics, re.MULTILINE)
        return [float(size) / 1e6 for size in sizes]

    def _cycle_cases(self, deadline: float) -> Iterator[Case]:
        for case in itertools.cycle(self._cases):
            yield case
            if time.perf_counter() > deadline:
                return

    def _prepare_request(self, case: Case) -> PreparedRequest:
        """Encode a row as JSON, which every server accepts, and an image file as binary data."""
        expected = list((self._model.predict(case).probabilities or {}).values())
        if not self._workload.images:
            tensor = {"name": wire.ROWS, "datatype": "FP64", "shape": [1, len(case)]}
            content = msgspec.json.encode({"inputs": [{**tensor, "data": case.tolist()}]})
            body = content, {"content-type": "application/json"}
        else:
            batch = self._model.parser.parse_cases([case])
            tensors = {wire.IMAGE: wire.to_bytes_tensor([case["image"]])}
            if box := batch.images[0].box:
                tensors[wire.BOX] = np.array([box])
            if batch.table is not None:
                tensors[wire.ROWS] = batch.table
            body = wire.encode_request(tensors, wire.RequestParameters())
        return PreparedRequest.from_body(f"{self.model_path}/infer", body, expected)


class PeerServerResult(msgspec.Struct, frozen=True):
    """The throughput of another server in one configuration."""

    name: str
    setting: str
    rate: float  # correct responses per second
    failure_count: int
