"""Picks the backend."""

import logging
import os

from lockstep._service.startup import StartupError
from lockstep_generator.kernels import gpus
from lockstep_generator.kernels.interface import Kernels

logger = logging.getLogger(__name__)


def load_kernels(
    device: str, threads: int | None = None, sharers: int = 1, local_rank: int = 0
) -> Kernels:
    """`device` is auto, cpu or cuda[:N]. Without `threads`, so many processes split the cores.

    A generator's ranks on one machine take that GPU and the ones after it.
    """
    if device == "auto":
        device = _best_device()
    if device == "cpu":
        from lockstep_generator.kernels.cpu.backend import CpuKernels
        from lockstep_generator.kernels.cpu.machine import usable_cores

        return CpuKernels(threads or max(1, usable_cores() // sharers))

    index = int(device.partition(":")[2] or next(iter(gpus.usable_gpus()), 0)) + local_rank
    interpreted = os.getenv("TRITON_INTERPRET") == "1"
    if obstacle := gpus.triton_obstacle() if interpreted else gpus.gpu_obstacle(index):
        raise StartupError(f"--device {device} cannot be used: {obstacle}.")
    from lockstep_generator.kernels.cuda.backend import CudaKernels
    from lockstep_generator.kernels.cuda.device import Gpu, Interpreter

    return CudaKernels(Interpreter() if interpreted else Gpu(index))


def free_host_memory() -> int:
    """Bytes that this process may still take, on any backend."""
    from lockstep_generator.kernels.cpu.machine import free_memory

    return free_memory()


def _best_device() -> str:
    if gpus.usable_gpus():
        return "cuda"
    if gpus.machine_has_gpu():
        logger.warning(
            "this machine has a GPU, but the CPU is used: %s; --device cpu silences this",
            gpus.gpu_obstacle(0),
        )
    return "cpu"
