"""Process groups of a generator's own. A trainer in the same process keeps the default one."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from lockstep_generator.ranks.rendezvous import Meeting

# The heartbeat decides when a rank is lost. Loading, or waiting for a request, may take any time.
_FOREVER = timedelta(days=3650)
_POLL_SECONDS = 0.01
_BACKENDS: Any = dist  # Its stubs lack the backends' constructors.


def host_group(meeting: Meeting, name: str) -> Any:
    """Gloo's threads inherit the policy of the one that makes them, and must not preempt.

    Else one that is woken takes the core of the thread whose lock it then spins on, for a whole
    time slice: that makes a collective between two busy cores several times as slow.
    """
    with ThreadPoolExecutor(1, initializer=_never_preempt) as thread:
        return thread.submit(_gloo, meeting, name).result()


def finish(work: Any) -> None:
    """Wait for a collective on the host. It polls at first, as a core that sleeps wakes slowly."""
    deadline = time.perf_counter() + _POLL_SECONDS
    while not work.is_completed() and time.perf_counter() < deadline:
        os.sched_yield()
    work.wait()


def _never_preempt() -> None:
    with suppress(AttributeError, OSError):  # Only Linux has this policy.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _gloo(meeting: Meeting, name: str) -> Any:
    place, gloo = meeting.place, _BACKENDS.ProcessGroupGloo
    members = dist.PrefixStore(name, meeting.store), place.rank, place.size
    if not meeting.on_loopback or "GLOO_SOCKET_IFNAME" in os.environ:
        return gloo(*members, _FOREVER)
    options = gloo._Options()
    options._devices, options._threads = [gloo.create_device(hostname="127.0.0.1")], 1
    options._timeout = _FOREVER
    return gloo(*members, options)


def device_group(meeting: Meeting, device: torch.device) -> Any:
    """For the activations: NCCL on GPUs, and else Gloo."""
    if device.type != "cuda":
        return host_group(meeting, "activations")
    if meeting.on_loopback:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    options = _BACKENDS.ProcessGroupNCCL.Options()
    options._timeout = _FOREVER
    store, place = dist.PrefixStore("activations", meeting.store), meeting.place
    group = _BACKENDS.ProcessGroupNCCL(store, place.rank, place.size, options)
    # Now that all are here, and so that it can be aborted.
    group.eager_connect_single_device(device)
    return group
