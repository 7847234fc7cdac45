"""One rank's share of a model, under tensor parallelism.

Every matrix is split by its outputs, and the results are gathered. No sum crosses a device, so any
number of ranks gives the bits of one. A model on one device is the only rank's share.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, TypeVar

from torch import Tensor

_T = TypeVar("_T")

_ALIGNMENT = 16  # Columns. Triton compiles another kernel for a pointer that is not aligned.


class Shard:
    """What ranks do together is here done by one alone. `ranks.Ranks` does it among several."""

    def __init__(
        self, rank: int = 0, size: int = 1, local_rank: int = 0, local_size: int = 1
    ) -> None:
        self.rank, self.size = rank, size
        self.local_rank, self.local_size = local_rank, local_size  # On this machine.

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

    def from_rank(self, rank: int, value: _T) -> _T:
        """That rank's value. Every rank must ask."""
        return value

    def from_each(self, value: _T) -> list[_T]:
        return [value]

    def lead(self) -> None:
        """From now on, the other ranks do only what they are ordered to."""

    def order(self, name: str, *arguments: Any) -> AbstractContextManager[None]:
        """Have the other ranks do what this one does within the block (startup/follower.py)."""
        return nullcontext()

    def give_up(self, words: str) -> None:
        """End all ranks, from any thread. One alone is left to recover."""

    def check(self) -> None:
        """Raises once a rank is lost."""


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
