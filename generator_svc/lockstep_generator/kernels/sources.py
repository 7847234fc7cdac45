"""The forms in which a weight reaches a backend, whatever file format it was stored in."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch import Tensor


@dataclass(frozen=True)
class Dense:
    values: Tensor  # [outputs, inputs], in the model's dtype


@dataclass(frozen=True)
class Grouped:
    """Quantized: each output's inputs form equal groups, and a weight is integer × its scale."""

    values: Tensor  # int8 [outputs, inputs]
    scales: Tensor  # float32 [outputs, groups]


# Every field of a source is a tensor with a row for each output.
WeightSource: TypeAlias = Dense | Grouped


def stack(parts: Sequence[WeightSource]) -> WeightSource:
    """One weight with the outputs of all the parts, which have one form."""
    if len(parts) == 1:
        return parts[0]
    fields = zip(*(vars(part).values() for part in parts), strict=True)
    return type(parts[0])(*map(torch.cat, fields))


def split(weight: WeightSource, outputs: list[int]) -> list[WeightSource]:
    """The reverse of `stack`. It copies nothing."""
    parts = zip(*(field.split_with_sizes(outputs) for field in vars(weight).values()), strict=True)
    return [type(weight)(*fields) for fields in parts]
