"""What every format provides."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from lockstep_generator.kernels.sources import Dense, WeightSource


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
