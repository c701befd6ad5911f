"""The kernel families, which are imported by name."""

import contextlib
import importlib
from collections.abc import Sequence
from dataclasses import dataclass

from bcsdk.errors import validate_choice
from bcsdk_bench.kernels.benchmark import KernelResult, run_benchmark
from bcsdk_bench.measurement.hardware import HardwareInfo, get_hardware_info
from bcsdk_export.common.threads import limit_threads

FAMILIES = (
    "convolution",
    "forest",
    "fusion",
    "sinkhorn",
    "bootstrap",
    "lbp",
    "morphology",
    "macenko",
)


@dataclass(frozen=True)
class KernelReport:
    """The output of `bcsdk bench kernels`. The field names are its JSON keys."""

    hardware: HardwareInfo
    threads: int
    kernels: list[KernelResult]


def benchmark_kernels(families: Sequence[str], thread_count: int, with_peers: bool) -> KernelReport:
    """Run the benchmarks of `families`, or of all families if it is empty."""
    for family in families:
        validate_choice("a kernel family", family, FAMILIES)
    results: list[KernelResult] = []
    for family in families or FAMILIES:
        # Only peers need the limit: bcsdk's kernels take the thread count as an argument.
        with limit_threads(thread_count) if with_peers else contextlib.nullcontext():
            module = importlib.import_module(f"bcsdk_bench.kernels.{family}")
            results += map(run_benchmark, module.create_benchmarks(thread_count, with_peers))
    return KernelReport(get_hardware_info(), thread_count, results)
