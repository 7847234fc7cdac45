"""Quantizes matrices to int8 as they are read, with one scale for each output."""

import torch
from torch import Tensor

from lockstep_generator.kernels.sources import Dense, Grouped, WeightSource
from lockstep_generator.models.formats.checkpoint import Checkpoint

_VALUES_AT_ONCE = 2**20  # Bounds the float32 copy that rounding makes.


def quantize(weight: Tensor) -> Grouped:
    """Symmetric round-to-nearest: an output's largest weight becomes ±127."""
    outputs, inputs = weight.shape
    values = torch.empty(outputs, inputs, dtype=torch.int8)
    result = Grouped(values, torch.empty(outputs, 1), bits=8, block=inputs)
    step = max(1, _VALUES_AT_ONCE // inputs)
    for first in range(0, outputs, step):
        these = slice(first, first + step)
        rows = weight[these].to(torch.float32, copy=True)
        result.scales[these] = rows.abs().amax(dim=1, keepdim=True).clamp_min(1e-30) / 127
        result.values[these] = rows.div_(result.scales[these]).round_()
    return result


class Int8Checkpoint(Checkpoint):
    """Another checkpoint, quantized. Vectors and learned positions stay as they are."""

    def __init__(self, stored: Checkpoint) -> None:
        self._stored, self.dtype = stored, stored.dtype

    def __contains__(self, key: str) -> bool:
        return key in self._stored

    def differ(self, key: str, other: str) -> bool:
        return self._stored.differ(key, other)

    def read(self, key: str, *shape: int) -> Tensor:
        return self._stored.read(key, *shape)

    def matrix(self, key: str, outputs: int, inputs: int, transposed: bool = False) -> WeightSource:
        weight = self._stored.matrix(key, outputs, inputs, transposed)
        return quantize(weight.values) if isinstance(weight, Dense) else weight
