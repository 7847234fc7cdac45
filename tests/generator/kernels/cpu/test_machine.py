"""Limits as Docker, Slurm and systemd set them, in a copy of /proc and /sys."""

import os
from types import SimpleNamespace

import psutil
import pytest

from lockstep_generator.kernels.cpu.machine import free_memory, usable_cores

HOST_CORES, HOST_MEMORY = 64, 10**12
V1_UNLIMITED = "9223372036854771712"


def v2_mount(top="/"):
    return f"30 23 0:26 {top} /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"


def v1_mounts(top="/"):
    return "".join(
        f"37 36 0:33 {top} /sys/fs/cgroup/{name} rw - cgroup cgroup rw,{name}\n"
        for name in ("cpuset", "cpu,cpuacct", "memory")
    )


def v1_groups(path):
    return f"5:cpuset:/other\n4:memory:{path}\n2:cpu,cpuacct:{path}\n0::/\n"


MACHINES = {
    "no cgroups": ("", "", {}, (HOST_CORES, HOST_MEMORY)),
    "v2, no limit": (
        "0::/a\n",
        v2_mount(),
        {"a/cpu.max": "max 100000", "a/memory.max": "max", "a/memory.stat": "active_anon 5"},
        (HOST_CORES, HOST_MEMORY),
    ),
    "v2, a container": (
        "0::/\n",
        v2_mount(),
        {
            "cpu.max": "50000 100000",
            "memory.max": "5000",
            "memory.stat": "anon 2000\nactive_anon 1200\ninactive_file 3000",
        },
        (1, 3800),
    ),
    "v2, Slurm's job above its task": (
        "0::/slurm/job_7/step_0/task_0\n",
        v2_mount(),
        {
            "slurm/cpu.max": "3200000 100000",
            "slurm/job_7/cpu.max": "250000 100000",
            "slurm/job_7/memory.max": "9000",
            "slurm/job_7/memory.stat": "inactive_anon 4000\nunevictable 500",
            "slurm/job_7/step_0/memory.max": "8000",
            "slurm/job_7/step_0/memory.stat": "active_anon 1000",
            "slurm/job_7/step_0/task_0/memory.max": "max",
            "slurm/job_8/memory.max": "1",
        },
        (3, 4500),
    ),
    "v2, systemd's MemoryHigh": (
        "0::/system.slice/a:b.service\n",
        v2_mount(),
        {
            "system.slice/a:b.service/memory.high": "7000",
            "system.slice/a:b.service/memory.max": "max",
        },
        (HOST_CORES, 7000),
    ),
    "v2, a subtree with an escaped name": (
        "0::/a\\x2db.scope/inner\n",
        v2_mount("/a\\134x2db.scope"),
        {"inner/memory.max": "6000"},
        (HOST_CORES, 6000),
    ),
    "v2, over its limit": (
        "0::/\n",
        v2_mount(),
        {"memory.high": "100", "memory.stat": "active_anon 200"},
        (HOST_CORES, 0),
    ),
    "v1, no limit": (
        v1_groups("/"),
        v1_mounts(),
        {
            "cpu,cpuacct/cpu.cfs_quota_us": "-1",
            "cpu,cpuacct/cpu.cfs_period_us": "100000",
            "memory/memory.limit_in_bytes": V1_UNLIMITED,
        },
        (HOST_CORES, HOST_MEMORY),
    ),
    "v1, a container": (
        v1_groups("/docker/abc"),
        v1_mounts("/docker/abc"),
        {
            "cpu,cpuacct/cpu.cfs_quota_us": "400000",
            "cpu,cpuacct/cpu.cfs_period_us": "100000",
            "memory/memory.limit_in_bytes": "5000",
            "memory/memory.stat": "active_anon 100\ntotal_cache 900\ntotal_active_anon 1200",
        },
        (4, 3800),
    ),
    "v1, a container under a limit that it cannot see": (
        v1_groups("/kubepods/pod/abc"),
        v1_mounts("/kubepods/pod/abc"),
        {
            "memory/memory.limit_in_bytes": V1_UNLIMITED,
            "memory/memory.stat": "hierarchical_memory_limit 5000\ntotal_inactive_anon 1000",
        },
        (HOST_CORES, 4000),
    ),
    "v1 beside v2, Slurm": (
        v1_groups("/slurm/job_7/step_0"),
        v1_mounts() + "46 36 0:42 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n",
        {
            "cpu,cpuacct/slurm/job_7/cpu.cfs_quota_us": "100000",
            "cpu,cpuacct/slurm/job_7/cpu.cfs_period_us": "50000",
            "memory/slurm/job_7/memory.limit_in_bytes": "5000",
            "memory/slurm/job_7/step_0/memory.limit_in_bytes": V1_UNLIMITED,
        },
        (2, 5000),
    ),
}


@pytest.fixture(autouse=True)
def large_host(monkeypatch):
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: HOST_CORES)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=HOST_MEMORY))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(2 * HOST_CORES), raising=False)


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text + "\n")


@pytest.mark.parametrize("machine", MACHINES)
def test_the_tightest_limit_counts(tmp_path, machine):
    groups, mounts, files, expected = MACHINES[machine]
    other = "22 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
    write(tmp_path / "proc/self", {"cgroup": groups, "mountinfo": other + mounts})
    write(tmp_path / "sys/fs/cgroup", files)
    assert (usable_cores(tmp_path), free_memory(tmp_path)) == expected


def test_two_threads_of_one_core_count_once(tmp_path, monkeypatch):
    siblings = {0: "0,64", 64: "0,64", 1: "1,65", 65: "1,65", 2: "2,66"}
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(siblings))
    files = {f"cpu{cpu}/topology/thread_siblings_list": it for cpu, it in siblings.items()}
    write(tmp_path / "sys/devices/system/cpu", files)
    assert usable_cores(tmp_path) == 3
