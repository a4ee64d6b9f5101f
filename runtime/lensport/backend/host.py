"""The cores and the memory that this process may use. In a container they are fewer than the machine's."""

import os
from pathlib import Path

import psutil

_SYSFS = Path("/sys")


def usable_cores() -> int:
    """Count the physical cores that this process may use, which is the best number of threads for a product.

    ONNX Runtime would count all the machine's cores, even inside a container with a CPU quota.
    """
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    # Two hyperthreads share one core's arithmetic units.
    cores = len({_read(_SYSFS / f"devices/system/cpu/cpu{n}/topology/thread_siblings_list") or n for n in allowed})
    group = _SYSFS / "fs/cgroup"
    # Version 2 of cgroups has the quota and its period in one file, and version 1 has a file for each.
    limit = _read(group / "cpu.max") or " ".join(_read(group / f"cpu/cpu.cfs_{x}_us") for x in ("quota", "period"))
    quota, _, period = limit.partition(" ")
    if quota.isdigit() and period.isdigit():
        cores = min(cores, int(quota) // int(period))
    return max(1, cores)


def available_memory() -> int:
    """Return the bytes that the machine can give without swapping, or a container's limit if that is less."""
    group = _SYSFS / "fs/cgroup"
    limit = _read(group / "memory.max") or _read(group / "memory/memory.limit_in_bytes")
    available: int = psutil.virtual_memory().available
    return min(available, int(limit)) if limit.isdigit() else available


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
