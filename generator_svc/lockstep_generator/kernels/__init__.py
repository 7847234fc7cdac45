"""Picks the backend."""

import importlib.util
import logging
import os

import torch

from lockstep._service.startup import StartupError
from lockstep_generator.kernels.interface import Kernels

logger = logging.getLogger(__name__)


def load_kernels(device: str, threads: int | None = None, replicas: int = 1) -> Kernels:
    """`device` is auto, cpu or cuda[:N]. Without `threads`, the replicas split the cores."""
    if device == "auto":
        device = _best_device()
    if device == "cpu":
        from lockstep_generator.kernels.cpu.backend import CpuKernels
        from lockstep_generator.kernels.cpu.machine import usable_cores

        return CpuKernels(threads or max(1, usable_cores() // replicas))

    index, interpreted = int(device.partition(":")[2] or 0), os.getenv("TRITON_INTERPRET") == "1"
    if obstacle := (None if interpreted else _gpu_obstacle(index)) or _triton_obstacle():
        raise StartupError(f"--device {device} cannot be used: {obstacle}.")
    from lockstep_generator.kernels.cuda.backend import CudaKernels
    from lockstep_generator.kernels.cuda.device import Gpu, Interpreter

    return CudaKernels(Interpreter() if interpreted else Gpu(index))


def _best_device() -> str:
    obstacle = _gpu_obstacle(0) or _triton_obstacle()
    if obstacle and torch.cuda.is_available():
        logger.warning("using the CPU, as %s", obstacle)
    return "cpu" if obstacle else "cuda"


def _gpu_obstacle(index: int) -> str | None:
    if torch.version.cuda is None:
        return "this build of torch has no CUDA"
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if index >= count:
        return f"the last GPU is cuda:{count - 1}" if count else "no NVIDIA GPU was found"
    major, minor = torch.cuda.get_device_capability(index)
    if major < 8:
        return f"the GPU's compute capability is {major}.{minor} and the kernels need 8.0"
    return None


def _triton_obstacle() -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed (it comes with lockstep-serve[cuda])"
    return None
