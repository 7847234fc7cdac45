"""Gives each generator replica of `lockstep serve` its GPU."""

import logging
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import replace

from lockstep._service.hub import first_line
from lockstep.settings import Settings

logger = logging.getLogger(__name__)

# In a child process, since only the generator imports torch. It prints the GPUs' indexes.
_LIST_GPUS = (sys.executable, "-P", "-m", "lockstep_generator.kernels")
_LIST_SECONDS = 120


def place_on_gpus(generators: Sequence[Settings]) -> list[Settings]:
    """Round-robin over the usable GPUs, unless --device names one device for all.

    Each replica's `replicas` becomes the number that share its GPU, which sizes its KV cache.
    """
    chosen_by_user = generators[0].device not in ("auto", "cuda")
    if chosen_by_user or len(generators) == 1 or not (gpus := _usable_gpus()):
        return list(generators)  # With no usable GPU, each generator says why itself.
    size = generators[0].tensor_parallel_size or 1
    firsts = gpus[: max(1, len(gpus) - size + 1) : size]  # A generator's ranks take the next ones.
    devices = [f"cuda:{firsts[index % len(firsts)]}" for index in range(len(generators))]
    logger.info("the generators run on %s", ", ".join(devices))
    return [
        replace(generator, device=device, replicas=devices.count(device))
        for generator, device in zip(generators, devices, strict=True)
    ]


def _usable_gpus() -> list[int]:
    try:
        listing = subprocess.run(
            _LIST_GPUS, capture_output=True, text=True, check=True, timeout=_LIST_SECONDS
        )
        # The last line, since a library may print on import.
        return [int(index) for index in listing.stdout.splitlines()[-1].split()]
    except (subprocess.SubprocessError, IndexError, ValueError) as error:
        logger.warning(
            "the GPUs could not be listed, so all generators share one device (%s)",
            first_line(error),
        )
        return []
