"""Single-case latency under each placement, through a real server and a simulated link."""

import itertools
import math
import time
from collections.abc import Sequence
from dataclasses import replace

import msgspec
import numpy as np

from bcsdk.errors import Error
from bcsdk.fog.executor import FogExecutor
from bcsdk.loading import load_model
from bcsdk.runtime.model import Model
from bcsdk.runtime.results import RoutedResult
from bcsdk.types import Array
from bcsdk_bench.measurement.hardware import HardwareInfo, get_hardware_info
from bcsdk_bench.placements.traffic_shaper import TrafficShaper, start_traffic_shaper
from bcsdk_bench.scenarios.latency import LatencyStatistics
from bcsdk_bench.scenarios.target import BenchmarkTarget
from bcsdk_bench.scenarios.workload import Case
from bcsdk_bench.serving.processes import HOST, find_free_port, start_bcsdk_server

# The shaper accepts a complete body immediately, so the client sees no data while it is relayed.
_TIMEOUT_SECONDS = 3600


class PlacementResult(
    msgspec.Struct,
    frozen=True,
    rename={
        "bandwidth_mbps": "mbits",
        "on_node_fraction": "on_node",
        "same_label_fraction": "same_label",
    },
):
    """One placement at one bandwidth. Bytes, seconds and fractions are means over the calls."""

    placement: str  # "node" is the model without a server
    bandwidth_mbps: float
    latency: LatencyStatistics
    bytes_sent: float  # including HTTP headers
    node_seconds: float
    link_seconds: float
    server_seconds: float
    on_node_fraction: float  # of the cases that the node predicted
    same_label_fraction: float  # of the cases with the same label as without a server
    p50_by_case: list[float]
    bytes_by_case: list[float]


class PlacementReport(msgspec.Struct, frozen=True, rename={"thread_count": "threads"}):
    """The output of `bcsdk bench placements`."""

    hardware: HardwareInfo
    model: dict[str, str]
    profile: str
    thread_count: int
    round_trip_ms: float
    cases: list[str]
    errors: list[str]  # of the inputs that were skipped
    results: list[PlacementResult]


def benchmark_placements(
    target: BenchmarkTarget,
    max_case_count: int,
    bandwidths_mbps: Sequence[float],
    round_trip_ms: float,
) -> PlacementReport:
    """Time each placement at each bandwidth. They alternate by case, to share changes in load."""
    model = target.model
    port = find_free_port()
    hardware = get_hardware_info()
    cases = target.workload.cases[:max_case_count]
    results = []
    with (
        start_traffic_shaper(port, math.inf, round_trip_ms / 1000) as shaper,
        start_bcsdk_server(target, port),
    ):
        url = f"http://{HOST}:{shaper.port}"
        options = replace(target.load_options, cloud=url, timeout=_TIMEOUT_SECONDS)
        models = {"node": model} | {
            placement: load_model(target.bundle_path, replace(options, placement=placement))
            for placement in ("split", "auto", "cloud")
        }
        labeled_cases = [(case, model.predict(case).label) for case in cases]
        for placed_model, case in itertools.product(models.values(), cases):
            _measure_call(placed_model, shaper, case, None)  # connects, and loads the networks
        for bandwidth_mbps in bandwidths_mbps:
            shaper.bandwidth_mbps = bandwidth_mbps
            rounds: list[list[list[list[float]]]] = []
            deadline = time.perf_counter() + target.duration_seconds / len(bandwidths_mbps)
            while not rounds or time.perf_counter() < deadline:
                rounds.append(
                    [
                        [_measure_call(each, shaper, case, label) for each in models.values()]
                        for case, label in labeled_cases
                    ]
                )
            samples = np.array(rounds, float)  # (rounds, cases, placements, measurements)
            results += [
                _summarize_samples(placement, bandwidth_mbps, samples[:, :, index])
                for index, placement in enumerate(models)
            ]
    return PlacementReport(
        hardware,
        model.metadata.model,
        model.profile,
        model.options.threads,
        round_trip_ms,
        [case["image"] if isinstance(case, dict) else "a row" for case in cases],
        target.workload.errors,
        results,
    )


def _read_counters(model: Model, shaper: TrafficShaper) -> tuple[float, float, float]:
    """Return the cumulative bytes sent, seconds on the link, and seconds in the server."""
    if not isinstance(model.executor, FogExecutor):
        return shaper.uplink.byte_count, 0, 0
    remote = model.executor.remote_model
    link_seconds = remote.round_trip_seconds - remote.server_seconds
    return shaper.uplink.byte_count, link_seconds, remote.server_seconds


def _measure_call(
    model: Model, shaper: TrafficShaper, case: Case, expected_label: str | None
) -> list[float]:
    """Return one call's measurements, in the order in which `_summarize_samples` unpacks them."""
    initial_counters = _read_counters(model, shaper)
    start_time = time.perf_counter()
    result = model.predict(case)
    seconds = time.perf_counter() - start_time
    location = result.judged if isinstance(result, RoutedResult) else "node"
    if location == "fallback":
        raise Error("the server stopped responding, so the placements cannot be measured")
    increments = np.subtract(_read_counters(model, shaper), initial_counters)
    return [seconds, *increments, location == "node", result.label == expected_label]


def _summarize_samples(placement: str, bandwidth_mbps: float, samples: Array) -> PlacementResult:
    seconds, bytes_sent, link_seconds, server_seconds, on_node, same_label = samples.mean(
        axis=(0, 1)
    ).tolist()
    return PlacementResult(
        placement,
        bandwidth_mbps,
        LatencyStatistics.from_durations(samples[..., 0].ravel()),
        bytes_sent,
        node_seconds=seconds - link_seconds - server_seconds,
        link_seconds=link_seconds,
        server_seconds=server_seconds,
        on_node_fraction=on_node,
        same_label_fraction=same_label,
        p50_by_case=np.median(samples[..., 0], axis=0).tolist(),
        bytes_by_case=samples[..., 1].mean(axis=0).tolist(),
    )
