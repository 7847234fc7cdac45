"""The memory in which one call's kernels pass results to each other."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

_ALIGNMENT = 128  # Bytes: a cache line. Triton compiles anew for a pointer that is not aligned.
_MOST_TENSORS = 16


class Scratch:
    """Cuts tensors from the front of a buffer. They hold whatever the last call left there."""

    def __init__(self, buffer: Tensor) -> None:
        self._rest = buffer  # uint8

    @property
    def free_bytes(self) -> int:
        """What a few more tensors may take between them, besides their alignment."""
        return max(0, len(self._rest) - _MOST_TENSORS * _ALIGNMENT)

    def take(self, dtype: torch.dtype, *shape: int) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        taken, self._rest = self._rest[:size], self._rest[size + -size % _ALIGNMENT :]
        return taken.view(dtype).view(shape)

    def take_rows(self, widths: Sequence[tuple[torch.dtype, int]]) -> list[Tensor]:
        """A [rows, width] tensor of each type and width, with as many rows as fit."""
        rows = self.free_bytes // sum(dtype.itemsize * width for dtype, width in widths)
        return [self.take(dtype, rows, width) for dtype, width in widths]
