"""Finds a block's weights in a checkpoint, and puts them on the device."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor

from lockstep._service.startup import StartupError
from lockstep_generator.kernels.interface import Activation, Kernels, Matrix
from lockstep_generator.kernels.sources import WeightSource, split
from lockstep_generator.models.adapters.targets import Module, Targets
from lockstep_generator.models.formats.checkpoint import Checkpoint
from lockstep_generator.models.fusion import alike_runs, in_common_form
from lockstep_generator.models.projection import FusedProjection, Projection
from lockstep_generator.models.residency import Destination, Unpacked


@dataclass(frozen=True)
class WeightReader:
    """Of the weights whose keys start with `root` and `scope`: one layer's, or the whole model's.

    The checkpoint hashes weights as they are read, so the order of reading is part of a model's
    fingerprint.
    """

    kernels: Kernels
    checkpoint: Checkpoint
    destination: Destination
    targets: Targets
    root: str = ""  # Which may differ between two checkpoints of one model.
    scope: str = ""
    transposed: bool = False
    # Of all that it, or a reader within it, has read.
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    _read_ahead: dict[str, Tensor] = field(default_factory=dict)

    def within(self, scope: str, transposed: bool) -> Self:
        return replace(self, scope=self.scope + scope, transposed=transposed)

    def key(self, name: str) -> str:
        return self.root + self.scope + name

    def read_ahead(self, name: str, width: int) -> None:
        """Read a vector now, for the block that asks for it later."""
        self._read_ahead[self.key(name)] = self.read(name, width)

    def read(self, name: str, *shape: int) -> Tensor:
        """A vector or a table, as float32. A block keeps only what `place` makes of it."""
        if (key := self.key(name)) in self._read_ahead:
            return self._read_ahead.pop(key)
        self.shapes[key] = shape
        return self.checkpoint.read(key, *shape).float()

    def place(self, name: str, values: Tensor) -> Tensor:
        return self.destination.vector(self.scope + name, values)

    def dense(self, name: str, *shape: int) -> Tensor:
        return self.place(name, self.read(name, *shape))

    def table(self, whole_key: str, modules: Sequence[str], vocab_size: int, width: int) -> Matrix:
        """An embedding or a head, or where they are tied, both `modules`."""
        self.shapes[whole_key] = vocab_size, width
        weight = self.checkpoint.matrix(whole_key, vocab_size, width)
        self.targets.note_table(modules, weight)
        return self.destination.matrix(modules[0], Unpacked(whole_key, [weight]))

    def linear(
        self,
        name: str,
        outputs: int,
        inputs: int,
        bias: bool = False,
        activation: Activation | None = None,
    ) -> Projection:
        modules = [Module(name, outputs)]
        parts = self._sources(modules, inputs)
        biases = self.read(f"{name}.bias", outputs) if bias else None
        return self._projection(modules, parts, bias=biases, activation=activation)

    def fused_linear(
        self, names: Sequence[str], outputs: list[int], inputs: int, bias: bool = False
    ) -> FusedProjection:
        """Projections of one input. One name for several `outputs` is stored fused."""
        modules = _modules(names, outputs)
        sources = self._sources(modules, inputs)
        biases = [self.read(f"{name}.bias", size) for name, size in modules if bias]
        runs = alike_runs(sources)
        parts = [
            self._projection(modules[at], sources[at], bias=torch.cat(biases[at]) if bias else None)
            for at in runs
        ]
        return FusedProjection(parts, [sum(it.outputs for it in modules[at]) for at in runs])

    def gated_linear(
        self, names: Sequence[str], outputs: int, inputs: int, activation: Activation
    ) -> Projection:
        """A gate and an up projection, stored apart or fused."""
        modules = _modules(names, [outputs] * 2)
        parts = self._sources(modules, inputs)
        pair = in_common_form(parts) if len(parts) == 2 else split(parts[0], [outputs] * 2)
        if pair is None:
            raise StartupError(
                f"{self.key(names[0])} and {names[1]} run as one matmul, but they are quantized "
                "in ways that have no common form: only one is quantized, or their number types, "
                "groups or act-orders differ."
            )
        gate, up = pair
        return self._projection(modules, [up], gate=gate, activation=activation)

    def _projection(
        self,
        modules: Sequence[Module],
        parts: Sequence[WeightSource],
        gate: WeightSource | None = None,
        bias: Tensor | None = None,
        activation: Activation | None = None,
    ) -> Projection:
        weight = Unpacked(self.key(f"{modules[0].name}.weight"), parts, gate, bias, activation)
        scoped = [Module(self.scope + name, outputs) for name, outputs in modules]
        matrix = self.destination.matrix(scoped[0].name, weight)
        return Projection(self.kernels, matrix, self.targets.on_matrix(matrix, scoped))

    def _sources(self, modules: Sequence[Module], inputs: int) -> list[WeightSource]:
        sources = []
        for name, outputs in modules:
            key = self.key(f"{name}.weight")
            self.shapes[key] = (inputs, outputs) if self.transposed else (outputs, inputs)
            sources.append(self.checkpoint.matrix(key, outputs, inputs, self.transposed))
        return sources


def first_stored(checkpoint: Checkpoint, keys: Sequence[str]) -> str:
    """The first that the checkpoint has; else the first, for the error to name."""
    return next((key for key in keys if key in checkpoint), keys[0])


def _modules(names: Sequence[str], outputs: list[int]) -> list[Module]:
    sizes = [sum(outputs)] if len(names) == 1 else outputs
    return [Module(*pair) for pair in zip(names, sizes, strict=True)]
