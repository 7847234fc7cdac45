"""Picks the backend."""

from lockstep.startup import StartupError
from lockstep_generator.kernels.interface import Kernels


def load_kernels(device: str, threads: int | None = None) -> Kernels:
    if device not in ("auto", "cpu"):
        raise StartupError(f"There is no backend for --device {device}: use --device cpu.")
    from lockstep_generator.kernels.cpu.backend import CpuKernels

    return CpuKernels(threads)
