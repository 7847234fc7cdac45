"""One rank's share of a model, under tensor parallelism.

Every matrix is split by its outputs, and the results are gathered. No sum crosses a device, so any
number of ranks gives the bits of one. A model on one device is the only rank's share.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from torch import Tensor

_ALIGNMENT = 16  # Columns. Triton compiles another kernel for a pointer that is not aligned.


class Shard:
    """The collectives here are those of a single rank. A subclass has real ones."""

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank, self.size = rank, size

    def split(self, width: int) -> "Split":
        """Into nearly equal shares."""
        unit = _ALIGNMENT if width >= _ALIGNMENT * self.size else 1
        starts = [width // unit * rank // self.size * unit for rank in range(self.size)]
        return Split(self, width, [slice(*ends) for ends in pairwise([*starts, width])])

    def split_heads(self, heads: int, head_dim: int = 1) -> "Split":
        """Into whole heads. If there are fewer heads than ranks, neighbours repeat one."""
        each = max(1, heads // self.size) * head_dim
        starts = [heads * rank // self.size * head_dim for rank in range(self.size)]
        return Split(self, heads * head_dim, [slice(start, start + each) for start in starts])

    def gather(self, x: Tensor, shares: Sequence[slice]) -> None:
        """Each rank has written its share of the columns of `x`. Give every rank all of them."""

    def merge(self, x: Tensor) -> None:
        """Each float32 of `x` has zero bits on all ranks but one. Give every rank that one's."""


WHOLE = Shard()


@dataclass(frozen=True)
class Split:
    """So many outputs, and which of them each rank computes."""

    shard: Shard
    width: int
    shares: Sequence[slice]

    @property
    def own(self) -> slice:
        return self.shares[self.shard.rank]

    @property
    def own_width(self) -> int:
        width: int = self.own.stop - self.own.start
        return width

    def of(self, x: Tensor) -> Tensor:
        """This rank's columns."""
        return x if self.shard.size == 1 else x[:, self.own]

    def gather(self, x: Tensor) -> None:
        self.shard.gather(x, self.shares)


def heads_split(size: int, heads: int, shared_heads: int) -> bool:
    """Whether so many ranks can take equally many heads, with the shared heads that they read."""
    return heads % size == 0 and (shared_heads % size == 0 or size % shared_heads == 0)
