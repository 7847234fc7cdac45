"""The host memory into which one update after another is copied.

Fresh pages can cost more than all the rest of an update, since a virtual machine's host backs them
only when they are first written. So these are kept, but marked free: the system takes them back
if it runs short.
"""

import math
import mmap
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

_ALIGNMENT = 64
_WARMING_BYTES = 2**24


class UpdateMemory:
    """For one update at a time. A tensor for which it has no room gets memory of its own."""

    def __init__(self, size: int = 0) -> None:
        self._region = _mapping(max(1, size))  # A mapping cannot be empty.
        self._size, self._taken, self._warm = size, 0, 0

    @property
    def is_warm(self) -> bool:
        """Whether each of its pages has been written."""
        return self._warm >= self._size

    def warm_some(self) -> None:
        """Only between updates."""
        start = self._warm
        pages = np.frombuffer(self._region, np.uint8)[start : start + _WARMING_BYTES]
        pages[:: mmap.PAGESIZE] = 0
        _advise(self._region, "MADV_FREE", start, len(pages))
        self._warm = start + len(pages)

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        count, start = math.prod(shape), self._taken
        size = count * dtype.itemsize
        if size and start + size <= self._size:
            self._taken += size + -size % _ALIGNMENT
            region = self._region
        elif size >= 2**18:  # A mapping fills faster than the heap, and goes back whole.
            region, start = _mapping(size), 0
        else:
            return torch.empty(shape, dtype=dtype, device="cpu")
        # Not a view of one large tensor, all of which `torch.save` would send to the other ranks.
        return torch.frombuffer(region, dtype=dtype, count=count, offset=start).view(shape)

    def release(self) -> None:
        """The tensors lose their values."""
        _advise(self._region, "MADV_FREE")
        self._taken = 0


def _mapping(size: int) -> mmap.mmap:
    region = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    _advise(region, "MADV_HUGEPAGE")
    return region


def _advise(region: mmap.mmap, advice: str, *span: int) -> None:
    with suppress(AttributeError, OSError):  # Not every system takes each.
        region.madvise(getattr(mmap, advice), *span)
