"""Finds a block's weights in a checkpoint, and puts them on the device."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor

from lockstep._service.startup import StartupError
from lockstep_generator.kernels.interface import Kernels
from lockstep_generator.kernels.matrix import Activation, Matrix
from lockstep_generator.kernels.sources import WeightSource, take_outputs
from lockstep_generator.models.adapters.targets import Targets
from lockstep_generator.models.formats.checkpoint import Checkpoint
from lockstep_generator.models.fusion import alike_runs, in_common_form
from lockstep_generator.models.modules import Module, gate_and_up
from lockstep_generator.models.projection import FusedProjection, Projection
from lockstep_generator.models.residency import Destination, Unpacked
from lockstep_generator.models.shard import Split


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

    def first_stored(self, names: Sequence[str], suffix: str = "") -> str:
        """Of the names that transformers has given one weight."""
        return next((it for it in names if self.key(it + suffix) in self.checkpoint), names[0])

    def table(self, whole_key: str, modules: Sequence[str], ids: Split, width: int) -> Matrix:
        """An embedding or a head, or where they are tied, both `modules`."""
        self.shapes[whole_key] = ids.width, width
        weight = self.checkpoint.matrix(whole_key, ids.width, width)
        self.targets.note_table(modules, weight)
        own = Unpacked(whole_key, [take_outputs(weight, ids.own)], whole_outputs=ids.width)
        return self.destination.matrix(modules[0], own)

    def linear(
        self,
        name: str,
        outputs: Split,
        inputs: int,
        bias: bool = False,
        activation: Activation | None = None,
    ) -> Projection:
        modules = [Module.of(name, outputs)]
        parts, biases = self._sources(modules, inputs), self._biases(modules, bias)
        return self._projection(modules, outputs.width, parts, biases, activation=activation)

    def fused_linear(
        self, modules: Sequence[Module], inputs: int, bias: bool = False
    ) -> FusedProjection:
        """Projections of one input."""
        sources, biases = self._sources(modules, inputs), self._biases(modules, bias)
        runs = [(modules[at], sources[at], biases[at]) for at in alike_runs(sources)]
        parts = [
            self._projection(run, sum(it.outputs for it in run), weights, its_biases)
            for run, weights, its_biases in runs
        ]
        return FusedProjection(parts, [sum(it.width for it in run) for run, _, _ in runs])

    def gated_linear(
        self, names: Sequence[str], outputs: Split, inputs: int, bias: bool, activation: Activation
    ) -> Projection:
        """A gate and an up projection, stored apart or fused."""
        modules = gate_and_up(names, outputs)
        if (pair := in_common_form(self._sources(modules, inputs))) is None:
            raise StartupError(
                f"{self.key(names[0])} and {names[1]} run as one matmul, but they are quantized "
                "in ways that have no common form: only one is quantized, or their number types, "
                "groups or act-orders differ."
            )
        (gate, up), biases = pair, self._biases(modules, bias)
        return self._projection(modules, outputs.width, [up], biases, gate, activation)

    def source(self, name: str, outputs: int, inputs: int) -> WeightSource:
        key = self.key(f"{name}.weight")
        self.shapes[key] = (inputs, outputs) if self.transposed else (outputs, inputs)
        return self.checkpoint.matrix(key, outputs, inputs, self.transposed)

    def _projection(
        self,
        modules: Sequence[Module],
        whole_outputs: int,
        parts: Sequence[WeightSource],
        biases: list[Tensor],
        gate: WeightSource | None = None,
        activation: Activation | None = None,
    ) -> Projection:
        key, bias = self.key(f"{modules[0].name}.weight"), torch.cat(biases) if biases else None
        scoped = [module._replace(name=self.scope + module.name) for module in modules]
        weight = Unpacked(key, parts, gate, bias, activation, whole_outputs)
        matrix = self.destination.matrix(scoped[0].name, weight)
        return Projection(self.kernels, matrix, self.targets.on_matrix(matrix, scoped))

    def _sources(self, modules: Sequence[Module], inputs: int) -> list[WeightSource]:
        whole = {name: self.source(name, size, inputs) for name, size in _stored(modules).items()}
        return [take_outputs(whole[module.name], module.kept) for module in modules]

    def _biases(self, modules: Sequence[Module], biased: bool) -> list[Tensor]:
        if not biased:
            return []
        whole = {name: self.read(f"{name}.bias", size) for name, size in _stored(modules).items()}
        return [whole[module.name][module.kept] for module in modules]


def first_stored(checkpoint: Checkpoint, keys: Sequence[str]) -> str:
    """The first that the checkpoint has; else the first, for the error to name."""
    return next((key for key in keys if key in checkpoint), keys[0])


def _stored(modules: Sequence[Module]) -> dict[str, int]:
    """Their outputs by name, so that each is read once."""
    return {module.name: module.outputs for module in modules}
