"""A weight matrix together with the adapters that may change it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lockstep_generator.kernels.interface import Kernels
from lockstep_generator.kernels.lora import Lora, LoraStack
from lockstep_generator.kernels.matrix import Matrix


class Projection:
    def __init__(self, kernels: Kernels, matrix: Matrix, stack: LoraStack | None) -> None:
        self._kernels, self.matrix, self._stack = kernels, matrix, stack

    def write(self, x: Tensor, out: Tensor, adapters: Tensor | None, add: bool = False) -> None:
        """`adapters` has each row's, or is None in a pass of the base model alone."""
        lora = None if adapters is None or self._stack is None else Lora(self._stack, adapters)
        self._kernels.linear(x, self.matrix, out, add=add, lora=lora)


class FusedProjection:
    """One matmul for each matrix, into adjacent columns of one output."""

    def __init__(self, parts: Sequence[Projection], widths: list[int]) -> None:
        self._parts, self._widths = parts, widths

    def write(self, x: Tensor, out: Tensor, adapters: Tensor | None) -> None:
        for part, columns in zip(self._parts, torch.split(out, self._widths, dim=1), strict=True):
            part.write(x, columns, adapters)
