"""Finds a block's weights in a checkpoint, and puts them on the device."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lockstep._service.startup import StartupError
from lockstep_generator.kernels.interface import Activation, Kernels, Matrix
from lockstep_generator.kernels.sources import Encoding, WeightSource, split
from lockstep_generator.models.formats.checkpoint import Checkpoint
from lockstep_generator.models.fusion import FusedLinear, in_common_form, stack_alike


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
        self.encodings: set[Encoding] = set()  # Of all that it, or a reader within it, has packed.

    def within(self, prefix: str, transposed: bool) -> "WeightReader":
        reader = WeightReader(self._kernels, self.checkpoint, self.prefix + prefix, transposed)
        reader.encodings = self.encodings
        return reader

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

    def table(self, whole_key: str, vocab_size: int, width: int) -> Matrix:
        """An embedding or a head."""
        return self._pack(self.checkpoint.matrix(whole_key, vocab_size, width))

    def linear(
        self,
        name: str,
        outputs: int,
        inputs: int,
        bias: bool = False,
        activation: Activation | None = None,
    ) -> Matrix:
        (weight,) = self._sources([(name, outputs)], inputs)
        biases = self.dense(f"{name}.bias", outputs) if bias else None
        return self._pack(weight, bias=biases, activation=activation)

    def fused_linear(
        self, names: Sequence[str], outputs: list[int], inputs: int, bias: bool = False
    ) -> FusedLinear:
        """Projections of one input. One name for several `outputs` is stored fused."""
        stored = _with_sizes(names, outputs)
        weights = stack_alike(self._sources(stored, inputs))
        widths = [len(weight.values) for weight in weights]
        biases: Sequence[Tensor | None] = [None] * len(weights)
        if bias:
            whole = torch.cat([self.dense(f"{name}.bias", size) for name, size in stored])
            biases = torch.split(whole, widths)
        matrices = [self._pack(weight, bias=it) for weight, it in zip(weights, biases, strict=True)]
        return FusedLinear(self._kernels, matrices, widths)

    def gated_linear(
        self, names: Sequence[str], outputs: int, inputs: int, activation: Activation
    ) -> Matrix:
        """A gate and an up projection, stored apart or fused."""
        parts = self._sources(_with_sizes(names, [outputs] * 2), inputs)
        pair = in_common_form(parts) if len(parts) == 2 else split(parts[0], [outputs] * 2)
        if pair is None:
            raise StartupError(
                f"{self.prefix}{names[0]} and {names[1]} run as one matmul, but they are quantized "
                "in ways that have no common form: only one is quantized, or their number types, "
                "groups or act-orders differ."
            )
        gate, up = pair
        return self._pack(up, gate=gate, activation=activation)

    def _pack(
        self,
        weight: WeightSource,
        gate: WeightSource | None = None,
        bias: Tensor | None = None,
        activation: Activation | None = None,
    ) -> Matrix:
        if weight.encoding:
            self.encodings.add(weight.encoding)
        return self._kernels.pack(weight, gate=gate, bias=bias, activation=activation)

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
