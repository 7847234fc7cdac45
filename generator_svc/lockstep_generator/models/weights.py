"""Finds a block's weights in a checkpoint, and puts them on the device."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lockstep_generator.kernels.interface import Activation, Kernels, Matrix
from lockstep_generator.kernels.sources import WeightSource, split, stack
from lockstep_generator.models.formats.checkpoint import Checkpoint


class WeightReader:
    """Of the weights whose names start with `prefix`: one layer's, or the whole model's.

    The checkpoint hashes weights as they are read, so the order of reading is part of a model's
    fingerprint.
    """

    def __init__(
        self, kernels: Kernels, checkpoint: Checkpoint, prefix: str, transposed: bool = False
    ) -> None:
        self._kernels, self._transposed = kernels, transposed
        self.checkpoint, self.prefix = checkpoint, prefix
        self._read_ahead: dict[str, Tensor] = {}

    def read_ahead(self, key: str, width: int) -> None:
        """Read a vector now, for the block that asks for it later."""
        self._read_ahead[key] = self.dense(key, width)

    def dense(self, key: str, *shape: int) -> Tensor:
        """A vector or a table, as float32."""
        if key in self._read_ahead:
            return self._read_ahead.pop(key)
        stored = self.checkpoint.read(self.prefix + key, *shape)
        # A copy, since what was read may be a view of a mapped file.
        return stored.to(self._kernels.device, torch.float32, copy=True)

    def linear(
        self,
        names: Sequence[str],
        outputs: list[int],
        inputs: int,
        bias: bool = False,
        activation: Activation | None = None,
    ) -> Matrix:
        """Projections of one input, fused. One name for several `outputs` is stored fused."""
        stored = _with_sizes(names, outputs)
        weight, biases = stack(self._sources(stored, inputs)), None
        if bias:
            biases = torch.cat([self.dense(f"{name}.bias", size) for name, size in stored])
        return self._kernels.pack(weight, bias=biases, activation=activation)

    def gated_linear(
        self, names: Sequence[str], outputs: int, inputs: int, activation: Activation
    ) -> Matrix:
        """A gate and an up projection, stored apart or fused."""
        parts = self._sources(_with_sizes(names, [outputs] * 2), inputs)
        gate, up = parts if len(parts) == 2 else split(parts[0], [outputs] * 2)
        return self._kernels.pack(up, gate=gate, activation=activation)

    def _sources(self, stored: list[tuple[str, int]], inputs: int) -> list[WeightSource]:
        return [
            self.checkpoint.matrix(f"{self.prefix}{name}.weight", size, inputs, self._transposed)
            for name, size in stored
        ]


def first_stored(checkpoint: Checkpoint, keys: Sequence[str]) -> str:
    """The first that the checkpoint has; else the first, for the error to name."""
    return next((key for key in keys if key in checkpoint), keys[0])


def _with_sizes(names: Sequence[str], outputs: list[int]) -> list[tuple[str, int]]:
    return list(zip(names, [sum(outputs)] if len(names) == 1 else outputs, strict=True))
