"""Where a decoder's weights lie on the device, and how later checkpoints go into the same memory.

Loading, checking and reloading all build the blocks in the same way, so they read a checkpoint in
the same order and give it the same digest. They differ only in their `Destination`.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from lockstep._service.startup import StartupError
from lockstep_generator.kernels.interface import Kernels
from lockstep_generator.kernels.matrix import Activation, Matrix, MatrixForm
from lockstep_generator.kernels.sources import WeightSource, stack


class Unpacked(NamedTuple):
    """A matrix as it was read."""

    key: str  # In the checkpoint, for messages.
    parts: Sequence[WeightSource]  # Alike, and yet to be stacked.
    gate: WeightSource | None = None
    bias: Tensor | None = None
    activation: Activation | None = None
    whole_outputs: int | None = None

    @property
    def form(self) -> MatrixForm:
        first = MatrixForm.of(self.parts[0], self.gate, self.bias, self.activation)
        return first._replace(outputs=sum(len(part.values) for part in self.parts))

    def pack(self, kernels: Kernels, into: Matrix | None = None) -> Matrix:
        _, parts, gate, bias, activation, whole_outputs = self
        matrix = kernels.pack(stack(parts), gate=gate, bias=bias, activation=activation, into=into)
        if into or whole_outputs in (None, self.form.outputs):
            return matrix
        return replace(matrix, whole_outputs=whole_outputs)


class Destination(ABC):
    """Takes each weight under a name that is the same in every checkpoint of the model."""

    @abstractmethod
    def vector(self, name: str, values: Tensor) -> Tensor:
        """Those float32 values on the device. They may also be a table."""

    @abstractmethod
    def matrix(self, name: str, weight: Unpacked) -> Matrix: ...


class Resident(Destination):
    """Allocates each weight when it first comes, and overwrites it from then on."""

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels
        self.vectors: dict[str, Tensor] = {}
        self.matrices: dict[str, Matrix] = {}

    def vector(self, name: str, values: Tensor) -> Tensor:
        if name in self.vectors:
            return self.vectors[name].copy_(values)
        # A copy, since what was read may be a view of a mapped file.
        self.vectors[name] = values.to(self._kernels.device, copy=True)
        return self.vectors[name]

    def matrix(self, name: str, weight: Unpacked) -> Matrix:
        self.matrices[name] = weight.pack(self._kernels, self.matrices.get(name))
        return self.matrices[name]


class DryRun(Destination):
    """Refuses a weight that would not fit where the resident one lies, and writes nothing."""

    def __init__(self, resident: Resident) -> None:
        self._resident = resident

    def vector(self, name: str, values: Tensor) -> Tensor:
        return self._resident.vectors[name]  # The checkpoint has checked its shape.

    def matrix(self, name: str, weight: Unpacked) -> Matrix:
        held = self._resident.matrices.get(name)
        if held is None or MatrixForm.held_by(held) != weight.form:
            raise StartupError(
                f"{weight.key} cannot replace the weight that is being served: it, or a projection "
                "that is fused with it, has another dtype or is quantized in another way."
            )
        return held
