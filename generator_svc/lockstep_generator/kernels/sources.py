"""The forms in which a weight reaches a backend, whatever file format it was stored in."""

from dataclasses import dataclass
from typing import TypeAlias

from torch import Tensor


@dataclass(frozen=True)
class Dense:
    values: Tensor  # [outputs, inputs], in the model's dtype


WeightSource: TypeAlias = Dense
