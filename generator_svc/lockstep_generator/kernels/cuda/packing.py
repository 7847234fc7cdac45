"""Lays weights out as matmul reads them: padded, with each gate's row before its partner's."""

import torch
from torch import Tensor

from lockstep_generator.kernels.cuda import tiles
from lockstep_generator.kernels.interface import Activation, Matrix
from lockstep_generator.kernels.sources import WeightSource


def pack(
    device: torch.device,
    weight: WeightSource,
    gate: WeightSource | None,
    bias: Tensor | None,
    activation: Activation | None,
    into: Matrix | None,
) -> Matrix:
    outputs, inputs = weight.values.shape
    parts = [weight] if gate is None else [gate, weight]
    height = len(parts) * outputs
    shape = height + -height % tiles.OUTPUTS_MULTIPLE, inputs + -inputs % tiles.INPUTS_MULTIPLE
    data = into.data if into else torch.zeros(shape, dtype=weight.values.dtype, device=device)
    for first, part in enumerate(parts):
        data[first : height : len(parts), :inputs].copy_(part.values)
    if bias is not None:
        bias = torch.nn.functional.pad(bias, (0, len(data) - outputs)).to(device)
    if gate is not None:
        activation = activation or "silu"
    return Matrix(data, outputs, inputs, gate is not None, bias=bias, activation=activation)
