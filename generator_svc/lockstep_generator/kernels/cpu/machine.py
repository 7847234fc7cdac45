"""What this process may use of the machine, within a container's limits."""

import math
import os
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


def usable_cores(cgroup: Path = _CGROUP) -> int:
    """Physical cores: a second thread on one adds neither arithmetic nor bandwidth."""
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    quota = _words(cgroup / "cpu.max")
    if quota and quota[0].isdigit():
        cores = min(cores, math.ceil(int(quota[0]) / int(quota[1])))
    return cores


def free_memory(cgroup: Path = _CGROUP) -> int:
    free: int = psutil.virtual_memory().available
    limit, usage = _words(cgroup / "memory.max"), _words(cgroup / "memory.stat")
    if limit and limit[0].isdigit() and "anon" in usage:
        free = min(free, int(limit[0]) - int(usage[usage.index("anon") + 1]))
    return free


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
