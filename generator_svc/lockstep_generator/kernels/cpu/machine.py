"""What this process may use of the machine, within the limits of its cgroups.

Containers, Slurm and systemd all set limits through cgroups, version 1 or 2. A limit may sit on any
ancestor of the process's own cgroup, and the tightest one counts.
"""

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

_ROOT = Path("/")


def usable_cores(root: Path = _ROOT) -> int:
    """Physical cores: a second thread on one adds neither arithmetic nor bandwidth."""
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len({_core_of(cpu, root) for cpu in os.sched_getaffinity(0)}))
    for group in _cgroups("cpu", root):
        quota = _read(group / "cpu.max", group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us")
        if found := re.match(r"(\d+)\s+(\d+)", quota):  # No limit is "max" or -1.
            cores = min(cores, math.ceil(int(found[1]) / int(found[2])))
    return cores


def free_memory(root: Path = _ROOT) -> int:
    free: int = psutil.virtual_memory().available
    for group in _cgroups("memory", root):
        stat = dict(re.findall(r"(\w+) (\d+)", _read(group / "memory.stat")))
        # Not the page cache or pages marked free, which the kernel takes back. Version 1 names
        # the sums total_*.
        held = "active_anon", "inactive_anon", "unevictable"
        used = sum(int(stat.get(f"total_{name}", stat.get(name, 0))) for name in held)
        limits = _read(group / "memory.max", group / "memory.high", group / "memory.limit_in_bytes")
        # This one also covers the ancestors that a container cannot see.
        for limit in (*limits.split(), stat.get("hierarchical_memory_limit", "max")):
            if limit.isdigit():
                free = min(free, max(0, int(limit) - used))
    return free


def _core_of(cpu: int, root: Path) -> str:
    topology = root / f"sys/devices/system/cpu/cpu{cpu}/topology"
    return _read(topology / "thread_siblings_list").strip() or str(cpu)


def _cgroups(controller: str, root: Path) -> Iterator[Path]:
    """The folders of this process's cgroup for `controller`, and of its visible ancestors."""
    own: dict[str, PurePosixPath] = {}  # By file system type.
    for controllers, path in re.findall(r"(?m)^\d+:(.*?):(.*)$", _read(root / "proc/self/cgroup")):
        if not controllers or controller in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in _read(root / "proc/self/mountinfo").splitlines():
        mount, _, file_system = line.partition(" - ")
        kind, options = file_system.split(" ")[0], file_system.split(" ")[-1].split(",")
        if kind not in own or (kind == "cgroup" and controller not in options):
            continue
        # A container's mount shows only the subtree at `top`.
        top, mount_point = map(_unescape, mount.split(" ")[3:5])
        below = own[kind].relative_to(top) if own[kind].is_relative_to(top) else PurePosixPath()
        for ancestor in (below, *below.parents):
            yield root / mount_point.lstrip("/") / ancestor


def _unescape(field: str) -> str:
    """mountinfo writes spaces and backslashes in octal."""
    return re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), field)


def _read(*paths: Path) -> str:
    """The text of those that exist, joined."""
    texts = []
    for path in paths:
        try:
            texts.append(os.fsdecode(path.read_bytes()))
        except OSError:
            continue
    return "\n".join(texts)
