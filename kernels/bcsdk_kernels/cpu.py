"""Instruction set selection, and the CPU and memory limits of this process."""

import functools
import math
import operator
import os
import re
from collections.abc import Iterator

from bcsdk_kernels import _native


def supported_isas() -> list[str]:
    """List the instruction sets that this CPU supports.

    Returns:
        Names from "baseline", "avx2", "avx512" and "neon", slowest first.
    """
    return _native.supported_isas()


def isa() -> str:
    """Get the active instruction set.

    Returns:
        The fastest of `supported_isas()`, unless `BCSDK_ISA` or `set_isa` selected another.
    """
    return _native.isa()


def set_isa(name: str) -> None:
    """Select the instruction set for every kernel in this process.

    Args:
        name: One of `supported_isas()`.

    Raises:
        ValueError: This CPU does not support `name`.
    """
    _native.set_isa(name)


@functools.cache
def available_threads() -> int:
    """Get the default thread count. The value is cached on the first call.

    Returns:
        The minimum of `os.process_cpu_count()` and the cgroup CPU quota, and at least 1.
    """
    return max(1, math.floor(min(os.process_cpu_count() or 1, get_cpu_quota())))


def resolve_thread_count(threads: int | None) -> int:
    """Validate a `threads` argument, and replace None with `available_threads()`."""
    if threads is None:
        return available_threads()
    if operator.index(threads) < 1:
        raise ValueError(f"threads must be at least 1; got {threads}")
    return threads


def get_cpu_quota(root: str = "/") -> float:
    """Return the minimum CPU quota, in cores, of this process's cgroups and their ancestors."""
    quota = math.inf
    for directory, is_cgroup_v1 in _list_cgroups("cpu", root):
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if is_cgroup_v1 else ("cpu.max",)
        fields = [field for name in names for field in _read_text(directory, name).split()]
        if len(fields) == 2 and fields[0].isdigit():  # an unlimited quota is "max" or -1
            quota = min(quota, int(fields[0]) / int(fields[1]))
    return quota


@functools.cache
def get_memory_limit_bytes(root: str = "/") -> int:
    """Return the minimum of the physical memory and this process's cgroup memory limits."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for directory, is_cgroup_v1 in _list_cgroups("memory", root):
        # Above memory.high, the kernel throttles the process until it almost stops.
        for name in ("memory.limit_in_bytes",) if is_cgroup_v1 else ("memory.max", "memory.high"):
            if (text := _read_text(directory, name).strip()).isdigit():
                limits.append(int(text))
    return min(limits)


def _list_cgroups(controller: str, root: str) -> Iterator[tuple[str, bool]]:
    """Yield (directory, is_cgroup_v1) for this process's cgroups and their ancestors."""
    for line in _read_text(root, "proc/self/cgroup").splitlines():
        _, controllers, cgroup_path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        hierarchy = controller if controllers else ""
        # Without mountinfo, the names of co-mounted controllers may be in any order, and each
        # usually has a symlink.
        names = {controllers, hierarchy, ",".join(sorted(controllers.split(",")))}
        mounts = _list_mounts(hierarchy, root) or [("/", f"/sys/fs/cgroup/{n}") for n in names]
        for mount_root, mount_point in mounts:
            # A container may have only its own subtree mounted.
            components = f"{cgroup_path}/".removeprefix(f"{mount_root.rstrip('/')}/").split("/")
            for depth in range(len(components)):
                directory = os.path.join(root, mount_point.lstrip("/"), *components[:depth])
                yield directory, bool(controllers)


def _list_mounts(controller: str, root: str) -> list[tuple[str, str]]:
    """List the (root cgroup, mount point) pairs of a v1 `controller`, or of v2 if it is ""."""
    mounts = []
    for line in _read_text(root, "proc/self/mountinfo").splitlines():
        mount_text, _, file_system_text = line.partition(" - ")
        file_system, *fields = file_system_text.split(" ")
        if file_system != ("cgroup" if controller else "cgroup2"):
            continue
        if not controller or controller in fields[-1].split(","):
            # The kernel writes whitespace and backslashes as octal escapes.
            mount_root, mount_point = (
                re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)
                for field in mount_text.split(" ")[3:5]
            )
            mounts.append((mount_root, mount_point))
    return mounts


def _read_text(directory: str, name: str) -> str:
    try:
        with open(os.path.join(directory, name), errors="surrogateescape") as file:
            return file.read()
    except OSError:
        return ""


if os.environ.get("BCSDK_ISA"):
    try:
        set_isa(os.environ["BCSDK_ISA"])
    except ValueError as error:
        raise ValueError(f"BCSDK_ISA: {error}") from None
