"""Brings a generator's ranks together in one of torch.distributed's stores."""

import ipaddress
import os
import socket
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from datetime import timedelta
from typing import Any, NamedTuple

import torch.distributed as dist

from lockstep._service.children import Children
from lockstep._service.commands import (
    service_command,
    service_environment,
)
from lockstep._service.hub import first_line
from lockstep._service.startup import StartupError
from lockstep.settings import Settings
from lockstep_generator.ranks.place import STORE_VARIABLE, Place

_JOIN_SECONDS = 600
_POLL_SECONDS = 0.05


class Meeting(NamedTuple):
    place: Place
    store: Any  # torch.distributed's
    on_loopback: bool
    kill_others: Callable[[], None] = lambda: None  # Those that this process has started.


def meet(place: Place) -> Meeting:
    """As a rank that was started for it."""
    if path := os.environ.get(STORE_VARIABLE):
        store = dist.FileStore(path, -1)
        store.set(f"here {place.rank}", "")
        return Meeting(place, store, on_loopback=True)
    try:
        shared, _, _ = next(dist.rendezvous("env://", timeout=timedelta(seconds=_JOIN_SECONDS)))
        first = ipaddress.ip_address(socket.getaddrinfo(os.environ["MASTER_ADDR"], None)[0][4][0])
    except (RuntimeError, OSError) as error:
        raise StartupError(f"The ranks could not meet ({first_line(error)}).") from error
    # torchrun's store outlives the ranks that it restarts.
    own = dist.PrefixStore(f"lockstep {os.environ.get('TORCHELASTIC_RESTART_COUNT')}", shared)
    return Meeting(place, own, on_loopback=place.local_size == place.size or first.is_loopback)


def start_others(settings: Settings, size: int, resources: ExitStack) -> Meeting:
    """As rank 0. They meet in a private file, so nothing listens beyond loopback.

    They end when `resources` is closed, or however this process ends.
    """
    folder = tempfile.TemporaryDirectory(prefix="lockstep-", ignore_cleanup_errors=True)
    path = f"{resources.enter_context(folder)}/store"
    children, store = resources.enter_context(Children(grace_seconds=1)), dist.FileStore(path, -1)
    environment = service_environment("generator", settings, os.environ)
    environment |= {STORE_VARIABLE: path, "WORLD_SIZE": str(size), "LOCAL_WORLD_SIZE": str(size)}
    others = range(1, size)
    for rank in others:
        own = environment | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
        children.start(f"Rank {rank}", service_command("generator"), own)
    while not store.check([f"here {rank}" for rank in others]):
        if ended := next(filter(None, (children.ended(f"Rank {rank}") for rank in others)), None):
            raise StartupError(f"{ended}.")
        time.sleep(_POLL_SECONDS)

    def kill_others() -> None:
        for rank in others:
            children.kill(f"Rank {rank}")
        folder.cleanup()

    return Meeting(Place.first_of(size), store, on_loopback=True, kill_others=kill_others)
