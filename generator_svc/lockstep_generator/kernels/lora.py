"""How LoRA weights lie on a device, as in S-LoRA and Punica: all adapters stacked, read by index.

A row's adapter adds B·(A·x) to a matmul's sums, before the bias and the activation. The shrink,
A·x, is a kernel of its own, and the expand is fused into the matmul. Both stop at the adapter's own
rank, so neither its index nor the limits can move a bit.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

RANK_BLOCK = 16  # Ranks are padded with zeros to a multiple of this.
INPUTS_BLOCK = 64  # And so are the rows of A.


@dataclass(frozen=True)
class LoraLimits:
    """The room that is kept for adapters. By default, none."""

    count: int = 0
    rank: int = 0
    spare: int = 0  # Further places, where a replacement goes while requests still use the old one.

    @property
    def places(self) -> int:
        return self.count + self.spare

    @property
    def padded_rank(self) -> int:
        return self.rank + -self.rank % RANK_BLOCK


NO_ADAPTERS = LoraLimits()


class LoraStack:
    """Every adapter's A and B for one matrix. Adapter i lies at i - 1, since 0 is the base model.

    A fused matrix has a part for each of its projections, with an A and a rank of its own.
    """

    def __init__(
        self,
        limits: LoraLimits,
        inputs: int,
        part_of: Tensor,
        panel: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        """`part_of` has the part of each column that the matmul computes, padding included. It
        reads `panel` columns of B at a time."""
        self.parts, self.max_rank, self.inputs = int(part_of.max()) + 1, limits.padded_rank, inputs
        self._columns = [(part_of == part).nonzero()[:, 0] for part in range(self.parts)]
        self.part_of = part_of.to(device, torch.float32)  # A CPU's vectors load only floats.
        # 0 where an adapter leaves a part alone, as the base model does everywhere.
        self.ranks = torch.zeros(1 + limits.places, self.parts, dtype=torch.int32, device=device)
        # Not cleared, so on a CPU a place takes memory only once it is used.
        a_shape = limits.places, self.parts, self.max_rank, inputs + -inputs % INPUTS_BLOCK
        b_shape = limits.places, len(part_of) // panel, self.max_rank, panel
        self.a = torch.empty(a_shape, dtype=dtype, device=device)
        self.b = torch.empty(b_shape, dtype=dtype, device=device)

    def write(self, index: int, part: int, a: Tensor, b: Tensor) -> None:
        """`a` is [rank, inputs], and `b` is [the part's outputs, rank], with any scale in it."""
        rank, panel = len(a), self.b.shape[3]
        missing = -rank % RANK_BLOCK
        padded = slice(rank + missing)
        self.a[index - 1, part, padded] = pad(a, (0, self.a.shape[3] - self.inputs, 0, missing))
        columns = self._columns[part][: len(b)].to(self.b.device)
        values = pad(b, (0, missing)).to(self.b)
        self.b[index - 1][columns // panel, padded, columns % panel] = values
        self.ranks[index, part] = rank

    def clear(self, index: int) -> None:
        self.ranks[index] = 0


class Lora(NamedTuple):
    """What a kernel needs to apply each row's adapter."""

    stack: LoraStack
    adapters: Tensor  # int32 [rows]: each row's index, or 0 for the base model.


def adjacent_parts(widths: Sequence[int], columns: int) -> Tensor:
    """`part_of` for projections that lie side by side. The padding counts to the last."""
    starts = torch.tensor(widths).cumsum(0)[:-1]
    return torch.bucketize(torch.arange(columns), starts, right=True)


def gated_parts(run: int, columns: int) -> Tensor:
    """`part_of` for a gate and an up projection, whose outputs alternate `run` at a time."""
    return torch.arange(columns) // run % 2


def embedding_stack(
    limits: LoraLimits, entries: int, width: int, device: torch.device
) -> LoraStack:
    """For `Kernels.embed_lora`, on any backend. B is one panel, so it is [rank, width]."""
    return LoraStack(limits, entries, adjacent_parts([width], width), width, torch.float32, device)
