"""Information about the machine that runs a benchmark."""

import contextlib
import os
import platform
import re
from dataclasses import dataclass
from pathlib import Path

import bcsdk
import bcsdk_kernels


@dataclass(frozen=True)
class HardwareInfo:
    """The `hardware` object of a JSON report. The field names are its keys."""

    cpu: str
    cores: int  # available to this process
    isa: str
    memory_mb: float
    load: float  # the one-minute load average
    system: str
    python: str
    bcsdk: str


def get_hardware_info() -> HardwareInfo:
    """Describe this machine, with its current load."""
    return HardwareInfo(
        cpu=_read_cpu_name(),
        cores=bcsdk_kernels.available_threads(),
        isa=bcsdk_kernels.isa(),
        memory_mb=os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 1e6,
        load=os.getloadavg()[0],
        system=f"{platform.system()} {platform.machine()}",
        python=platform.python_version(),
        bcsdk=bcsdk.__version__,
    )


def _read_cpu_name() -> str:
    with contextlib.suppress(OSError):  # a sandbox may have no /proc
        cpu_info = Path("/proc/cpuinfo").read_text()
        # ARM boards have no "model name"; they report the board's name under "Model".
        if match := re.search(r"^(?:model name|Model)\s*: (.+)", cpu_info, re.MULTILINE):
            return match[1]
    return platform.machine()
