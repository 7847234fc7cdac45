"""A process's place among a generator's ranks. It is needed before torch is imported."""

import os
from typing import NamedTuple

from lockstep._service.commands import TORCHRUN_VARIABLE
from lockstep._service.startup import StartupError
from lockstep.settings import Settings

STORE_VARIABLE = "LOCKSTEP_RANKS_STORE"  # Rank 0 sets it for the ranks that it starts.


class Place(NamedTuple):
    rank: int
    size: int
    local_rank: int  # On this machine, as is the next.
    local_size: int

    @classmethod
    def first_of(cls, size: int) -> "Place":
        return cls(0, size, 0, size)


def assigned_place(settings: Settings) -> Place | None:
    """The place that torchrun, or rank 0, has given this process."""
    if TORCHRUN_VARIABLE not in os.environ and STORE_VARIABLE not in os.environ:
        return None
    names = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"
    place = Place(*(int(os.environ[name]) for name in names))
    if settings.tensor_parallel_size not in (None, place.size):
        raise StartupError(
            f"--tensor-parallel-size is {settings.tensor_parallel_size}, and torchrun has started "
            f"{place.size} ranks."
        )
    return place
