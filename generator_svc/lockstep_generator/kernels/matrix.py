"""A weight matrix on a device."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

import torch
from torch import Tensor

from lockstep_generator.kernels.sources import Encoding, WeightSource

# "gelu" is the tanh form. "clamped" is gpt-oss's, and only for a gate g and its up projection u:
# with both cut off at CLAMP, it is g·sigmoid(CLAMPED_SLOPE·g)·(u + 1).
Activation = Literal["silu", "gelu", "erf_gelu", "clamped"]
CLAMP, CLAMPED_SLOPE = 7.0, 1.702


@dataclass(frozen=True)
class Matrix:
    """A weight matrix in the layout that its backend likes."""

    data: Tensor
    outputs: int
    inputs: int
    gated: bool = False
    bias: Tensor | None = None
    activation: Activation | None = None
    encoding: Encoding | None = None  # Where it is quantized. So are the next two.
    tables: tuple[Tensor, ...] = ()  # Scales and the like, where they are not within `data`.
    order: Tensor | None = None
    whole_outputs: int | None = None  # Where it is one rank's share: those of the whole matrix.


class MatrixForm(NamedTuple):
    """All of a matrix but its values: what a backend needs to know to allocate it."""

    outputs: int
    inputs: int
    dtype: torch.dtype | None  # It has this or, where it is quantized, an encoding.
    encoding: Encoding | None
    gated: bool
    biased: bool
    activation: Activation | None

    @classmethod
    def of(
        cls,
        weight: WeightSource,
        gate: WeightSource | None,
        bias: Tensor | None,
        activation: Activation | None,
    ) -> Self:
        """From the arguments of `Kernels.pack`."""
        outputs, inputs = weight.values.shape
        dtype = None if weight.encoding else weight.values.dtype
        gated, biased = gate is not None, bias is not None
        activation = activation or ("silu" if gated else None)
        return cls(outputs, inputs, dtype, weight.encoding, gated, biased, activation)

    @classmethod
    def held_by(cls, matrix: Matrix) -> Self:
        dtype, biased = None if matrix.encoding else matrix.data.dtype, matrix.bias is not None
        shape = matrix.outputs, matrix.inputs, dtype, matrix.encoding
        return cls(*shape, matrix.gated, biased, matrix.activation)

    def matching(self, matrix: Matrix) -> Matrix:
        """The matrix, if it has this form."""
        if (held := MatrixForm.held_by(matrix)) != self:
            raise ValueError(f"Weights of {self} cannot replace those of {held}.")
        return matrix
