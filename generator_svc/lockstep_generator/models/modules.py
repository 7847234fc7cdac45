"""Which outputs of a stored projection a matrix holds, and in what order."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from lockstep_generator.models.shard import Split


class Module(NamedTuple):
    name: str  # As in transformers, less the root, such as "model.".
    outputs: int  # As it is stored.
    kept: slice | Tensor = slice(None)

    @classmethod
    def of(cls, name: str, *splits: Split, groups: int = 1, reverse: bool = False) -> Self:
        """This rank's share of projections that are stored as one, each after the other.

        With `groups`, the stored outputs are that many runs, each with its part of every one.
        """
        outputs = sum(split.width for split in splits)
        if len(splits) == 1:
            return cls(name, outputs, splits[0].own)
        stored = torch.arange(outputs, device="cpu").view(groups, -1)
        runs = stored.split_with_sizes([split.width // groups for split in splits], dim=1)
        own = [run.flatten()[split.own] for run, split in zip(runs, splits, strict=True)]
        kept = torch.cat(own[::-1] if reverse else own)
        return cls(name, outputs, slice(None) if kept.equal(stored.flatten()) else kept)

    @property
    def width(self) -> int:
        return len(range(self.outputs)[self.kept] if isinstance(self.kept, slice) else self.kept)


def gate_and_up(names: Sequence[str], split: Split) -> list[Module]:
    """They are stored apart, or under one name."""
    if len(names) == 2:
        return [Module.of(name, split) for name in names]
    up = slice(split.width + split.own.start, split.width + split.own.stop)
    return [Module(names[0], 2 * split.width, kept) for kept in (split.own, up)]
