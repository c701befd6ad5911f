"""Limits for CI: absolute values, and the measurements of an earlier report."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec

from bcsdk.errors import UsageError
from bcsdk_bench.suite.report import BundleReport, LimitCheck

MIN_P99_CALL_COUNT = 500  # five calls then lie above the percentile

type _Positive = Annotated[float, msgspec.Meta(gt=0)]


class _BaselineLatency(msgspec.Struct):
    mean_seconds: _Positive


class _BaselineHardware(msgspec.Struct):
    cpu: str


class BaselineReport(msgspec.Struct):
    """The fields of an earlier `--json` report that `--baseline` compares."""

    settings: dict[str, Any]
    hardware: _BaselineHardware
    latency: _BaselineLatency
    cases_per_second: _Positive
    cold_start_seconds: _Positive | None
    peak_memory_mb: _Positive | None


def read_baseline_report(path: str) -> BaselineReport:
    """Read an earlier `--json` report. Raise UsageError if the file is not one."""
    try:
        return msgspec.json.decode(Path(path).read_bytes(), type=BaselineReport)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise UsageError(
            f"--baseline {path} is not a benchmark report: {error}; create one with "
            "`bcsdk bench BUNDLE --json > FILE`"
        ) from None


@dataclass(frozen=True)
class PerformanceLimits:
    """The limits that determine the exit status."""

    max_p99_ms: float | None = None
    max_memory_mb: float | None = None
    baseline: BaselineReport | None = None
    tolerance_percent: float = 0  # the allowed regression from the baseline

    def check_report(self, report: BundleReport, has_explicit_rate: bool) -> list[LimitCheck]:
        """Check each metric that has both a measurement and a limit."""
        return [*self._check_p99(report, has_explicit_rate)] + [
            LimitCheck(
                metric,
                unit,
                value,
                limit,
                source,
                value >= limit if unit == "/s" else value <= limit,
            )
            for metric, unit, value, limit, source in self._iter_limits(report)
            if value is not None and limit is not None
        ]

    def _check_p99(self, report: BundleReport, has_explicit_rate: bool) -> Iterator[LimitCheck]:
        if self.max_p99_ms is None:
            return
        limit = self.max_p99_ms / 1000
        scenarios = [("single-stream p99", report.latency, report.latency.mean_seconds)]
        # The default rate is derived from the model's speed, so it is not a user's requirement.
        if (load := report.poisson_load) and has_explicit_rate:
            scenarios.append(("server p99", load.latency, 1 / load.rate))
        for metric, latency, interval_seconds in scenarios:
            error = None
            if latency.call_count < MIN_P99_CALL_COUNT:
                error = (
                    f"{metric} needs {MIN_P99_CALL_COUNT} calls, or about "
                    f"{math.ceil(MIN_P99_CALL_COUNT * interval_seconds):,} s of this scenario, "
                    f"but it had {latency.call_count}; raise --duration"
                )
            passed = not error and latency.p99_seconds <= limit
            yield LimitCheck(metric, "s", latency.p99_seconds, limit, "--max-p99-ms", passed, error)

    def _iter_limits(
        self, report: BundleReport
    ) -> Iterator[tuple[str, str, float | None, float | None, str]]:
        """Yield the metric, unit, value, limit and source. The strings are JSON values."""
        yield "peak memory", "MB", report.peak_memory_mb, self.max_memory_mb, "--max-memory-mb"
        if baseline := self.baseline:
            factor = 1 + self.tolerance_percent / 100
            source = f"--baseline, {self.tolerance_percent:g}% worse"
            for metric, unit, value, previous in (
                ("mean latency", "s", report.latency.mean_seconds, baseline.latency.mean_seconds),
                ("throughput", "/s", report.cases_per_second, baseline.cases_per_second),
                ("cold start", "s", report.cold_start_seconds, baseline.cold_start_seconds),
                ("peak memory", "MB", report.peak_memory_mb, baseline.peak_memory_mb),
            ):
                limit = previous and (previous / factor if unit == "/s" else previous * factor)
                yield metric, unit, value, limit, source

    def list_baseline_differences(self, report: BundleReport) -> list[str]:
        """Describe each setting that differs from the baseline's, and may explain a regression."""
        if not self.baseline:
            return []
        previous = self.baseline.settings | {"CPU": self.baseline.hardware.cpu}
        return [
            f"The baseline had {name} {previous.get(name)}, and this run {value}."
            for name, value in (report.settings | {"CPU": report.hardware.cpu}).items()
            if previous.get(name) != value
        ]
