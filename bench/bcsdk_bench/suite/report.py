"""The report of `bcsdk bench BUNDLE`. Encoded with msgspec, it is the output of `--json`."""

from collections.abc import Sequence

from msgspec import Struct

from bcsdk_bench.measurement.hardware import HardwareInfo
from bcsdk_bench.peers.scores import PeerReport
from bcsdk_bench.scenarios.latency import LatencyStatistics, Stability
from bcsdk_bench.scenarios.layer_profile import LayerTime
from bcsdk_bench.scenarios.poisson import PoissonResult
from bcsdk_bench.scenarios.stage_profile import StageTime
from bcsdk_bench.scenarios.throughput import BatchSweepPoint


class InputSummary(
    Struct,
    frozen=True,
    rename={
        "uses_self_test": "self_test",
        "image_count": "images",
        "row_count": "rows",
        "unchecked_count": "unchecked",
        "failed_count": "failed",
    },
):
    """The numbers of cases that were timed and skipped."""

    uses_self_test: bool
    image_count: int
    row_count: int
    unchecked_count: int
    failed_count: int
    errors: list[str]  # the first few messages


class ThreadSweepPoint(Struct, frozen=True, rename={"thread_count": "threads"}):
    """The speed at one thread count."""

    thread_count: int
    p50_seconds: float
    cases_per_second: float


class ExitLatency(Struct, frozen=True, rename={"exit_number": "exit", "case_count": "cases"}):
    """The latency of the images that took one exit."""

    exit_number: int | None  # 1-based; None for the complete pipeline
    case_count: int
    mean_seconds: float


class SlowestImage(Struct, frozen=True):
    """The image with the highest mean latency."""

    image: str
    mean_seconds: float


class LimitCheck(Struct, frozen=True):
    """A measurement, compared with its limit."""

    metric: str
    unit: str  # "s", "MB" or "/s". For "/s", the limit is a minimum.
    value: float
    limit: float
    source: str  # the option that set the limit
    passed: bool
    error: str | None = None  # why the measurement is too imprecise to pass


class BundleReport(
    Struct, frozen=True, rename={"exit_latencies": "routes", "poisson_load": "server"}
):
    """All measurements of a bundle. A skipped one is None or empty."""

    model: dict[str, str]
    settings: dict[str, str | int]
    hardware: HardwareInfo
    inputs: InputSummary
    cold_start_seconds: float | None
    latency: LatencyStatistics
    slowest: SlowestImage | None
    early_exit_rate: float | None
    exit_latencies: list[ExitLatency]
    cases_per_second: float
    rows_per_second: float | None  # without the images, for a bundle that takes both inputs
    poisson_load: PoissonResult | None
    one_case_memory_mb: float | None
    peak_memory_mb: float | None
    stages: list[StageTime]
    batch_sweep: list[BatchSweepPoint]
    thread_sweep: list[ThreadSweepPoint]
    stability: Stability
    peers: PeerReport | None = None
    checks: Sequence[LimitCheck] = ()
    baseline_differences: Sequence[str] = ()
    layers: Sequence[LayerTime] = ()

    @property
    def passed(self) -> bool:
        """Whether all inputs were valid, all results repeatable, and all limits satisfied."""
        is_valid = self.stability.is_deterministic and not self.inputs.failed_count
        return is_valid and all(check.passed for check in self.checks)
