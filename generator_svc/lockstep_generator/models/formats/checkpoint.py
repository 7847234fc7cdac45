"""What every format provides."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from lockstep_generator.kernels.sources import Dense, Source, WeightSource, split, take_outputs


class Stack(NamedTuple):
    """A layer's experts in one tensor. Each has so many parts, such as a gate and its partner."""

    experts: int
    parts: int
    outputs: int  # Of one part.
    inputs: int
    interleaved: bool = False  # Whether each is transposed, and its parts' outputs alternate.

    @property
    def shape(self) -> tuple[int, int, int]:
        height, inputs = self.parts * self.outputs, self.inputs
        return (
            (self.experts, inputs, height) if self.interleaved else (self.experts, height, inputs)
        )

    def parts_of(self, expert: Source) -> list[Source]:
        if self.interleaved:
            return [take_outputs(expert, slice(at, None, self.parts)) for at in range(self.parts)]
        return split(expert, [self.outputs] * self.parts)


class Checkpoint(ABC):
    """A model's weights, under the names that transformers gives them."""

    dtype: torch.dtype  # The model's.

    @abstractmethod
    def __contains__(self, key: str) -> bool: ...

    @abstractmethod
    def differ(self, key: str, other: str) -> bool:
        """Whether the checkpoint has both, with other values. It does not count as reading."""

    @abstractmethod
    def read(self, key: str, *shape: int) -> Tensor:
        """A vector comes as float32, a table as `dtype`."""

    def matrix(self, key: str, outputs: int, inputs: int, transposed: bool = False) -> WeightSource:
        """A weight to be packed. A `transposed` one is stored as [inputs, outputs]."""
        if transposed:
            return Dense(self.read(key, inputs, outputs).T.contiguous())
        return Dense(self.read(key, outputs, inputs))

    def stack(self, key: str, form: Stack) -> list[WeightSource]:
        """Each expert's parts in turn."""
        stored = self.read(key, *form.shape)
        experts = stored.mT if form.interleaved else stored
        return [part for expert in experts for part in form.parts_of(Dense(expert))]
