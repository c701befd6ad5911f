"""Run time and peak memory of Python subprocesses."""

import statistics
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from bcsdk.errors import Error
from bcsdk_bench.measurement import process_timer

_MAX_RUN_COUNT = 9


class ProcessMeasurement(NamedTuple):
    """The cost of one subprocess, or the medians over several."""

    first_output_seconds: float
    total_seconds: float
    peak_memory_mb: float


def measure_process(argv: Sequence[str], is_python: bool = True) -> ProcessMeasurement:
    """Run `python *argv`, or else the program `argv`, once. Raise Error if it fails."""
    interpreter = [sys.executable, "-P"] if is_python else []
    command = [sys.executable, "-I", "-S", process_timer.__file__, *interpreter, *argv]
    completed = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    match list(map(float, completed.stdout.split())):
        case [first_output_seconds, total_seconds, peak_bytes, 0]:
            return ProcessMeasurement(first_output_seconds, total_seconds, peak_bytes / 1e6)
    cause = completed.stderr.strip().rpartition("\n")[2] or "the process was killed"
    raise Error(f"`{'python ' if is_python else ''}{' '.join(argv)}` failed: {cause}")


def measure_processes[K](
    commands: Mapping[K, Sequence[str]], duration_seconds: float
) -> dict[K, ProcessMeasurement]:
    """Run the commands round-robin, each for about `duration_seconds`, and return the medians."""
    runs: dict[K, list[ProcessMeasurement]] = {key: [] for key in commands}
    for _ in range(_MAX_RUN_COUNT):
        for key, argv in commands.items():
            if sum(run.total_seconds for run in runs[key]) < duration_seconds:
                runs[key].append(measure_process(argv))
    return {
        key: ProcessMeasurement(*map(statistics.median, zip(*measurements, strict=True)))
        for key, measurements in runs.items()
    }
