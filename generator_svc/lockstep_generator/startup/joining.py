"""Loads this process's kernels, and joins it to the generator's other ranks if there are any."""

from contextlib import ExitStack

from lockstep._service.hub import first_line
from lockstep._service.startup import StartupError
from lockstep.settings import Settings
from lockstep_generator.kernels import load_kernels
from lockstep_generator.kernels.interface import Kernels
from lockstep_generator.ranks.place import Place
from lockstep_generator.ranks.ranks import Ranks
from lockstep_generator.ranks.rendezvous import meet, start_others
from lockstep_generator.startup.loading import check_rank_count


def join(
    settings: Settings, assigned: Place | None, resources: ExitStack
) -> tuple[Kernels, Ranks | None]:
    """With no `assigned` place it is rank 0, and starts the others. `resources` ends it all."""
    place = assigned or Place.first_of(settings.tensor_parallel_size or 1)
    kernels = load_kernels(
        settings.device, settings.threads, settings.replicas * place.local_size, place.local_rank
    )
    resources.callback(kernels.close)
    if place.size == 1:
        return kernels, None
    check_rank_count(settings, place.size)
    meeting = meet(place) if assigned else start_others(settings, place.size, resources)
    try:
        ranks = Ranks(meeting, kernels, settings.max_step_seconds)
    except RuntimeError as error:
        raise StartupError(f"The ranks could not connect ({first_line(error)}).") from error
    resources.callback(ranks.close)
    return kernels, ranks
