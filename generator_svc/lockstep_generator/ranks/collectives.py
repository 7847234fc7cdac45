"""The collectives within a pass. They only move bits, and are captured along with the kernels."""

from collections.abc import Sequence
from operator import methodcaller
from typing import Any

import torch
from torch import Tensor

from lockstep_generator.kernels.interface import Kernels
from lockstep_generator.ranks.groups import finish


class Collectives:
    def __init__(self, group: Any, kernels: Kernels, rank: int, size: int) -> None:
        self._group, self._kernels, self._rank, self._size = group, kernels, rank, size
        self._buffers = [torch.empty(0, dtype=torch.uint8)]  # Outgrown ones stay, for the graphs.
        # On a GPU it is the stream that waits, not the host.
        self._finish = finish if kernels.device.type == "cpu" else methodcaller("wait")

    def gather(self, x: Tensor, shares: Sequence[slice]) -> None:
        """Shares may differ in width, so each travels in a block of the widest's."""
        parts = [x[:, share] for share in shares]
        shape = 1 + self._size, len(x), max(part.shape[1] for part in parts)
        blocks = self._staging(x.dtype, *shape)
        sent, received = blocks[0], blocks[1:]
        own = sent[:, : parts[self._rank].shape[1]], parts[self._rank]
        others = [(it, block[:, : it.shape[1]]) for it, block in zip(parts, received, strict=True)]
        del others[self._rank]
        if self._size > 2 and x.shape[1] == self._size * shape[2]:  # Equal shares take one copy.
            others = [(torch.unflatten(x, 1, (self._size, -1)), received.transpose(0, 1))]
        flat = received.view(-1), sent.view(-1)

        def all_gather() -> None:
            own[0].copy_(own[1])
            self._finish(self._group._allgather_base(*flat))
            for part, block in others:
                part.copy_(block)

        self._kernels.enqueue(all_gather)

    def merge(self, x: Tensor) -> None:
        """As integers, since a sum of floats would lose the sign of a zero."""
        bits, sums = x.view(torch.int32), self._staging(torch.int32, 1, *x.shape)[0]

        def all_reduce() -> None:
            self._finish(self._group.allreduce([sums.copy_(bits)]))
            bits.copy_(sums)

        self._kernels.enqueue(all_reduce)

    def _staging(self, dtype: torch.dtype, count: int, rows: int, width: int) -> Tensor:
        size = count * rows * width * dtype.itemsize
        if size > len(self._buffers[-1]):
            room, device = 2 ** size.bit_length(), self._kernels.device
            self._buffers.append(torch.empty(room, dtype=torch.uint8, device=device))
        return self._buffers[-1][:size].view(dtype).view(count, rows, width)
