"""Lays weights out as matmul reads them: padded, with each gate row before its up row."""

import torch
from torch import Tensor

from lockstep_generator.kernels.cuda import tiles
from lockstep_generator.kernels.interface import Activation, Matrix, MatrixForm
from lockstep_generator.kernels.sources import WeightSource


def pack(
    device: torch.device,
    weight: WeightSource,
    gate: WeightSource | None,
    bias: Tensor | None,
    activation: Activation | None,
    into: Matrix | None,
) -> Matrix:
    form = MatrixForm.of(weight, gate, bias, activation)
    if form.encoding:
        raise ValueError("The CUDA backend takes no quantized weights.")
    matrix = form.matching(into) if into else _allocate(device, form)
    parts = [weight] if gate is None else [gate, weight]
    for first, part in enumerate(parts):
        rows = slice(first, len(parts) * form.outputs, len(parts))
        matrix.data[rows, : form.inputs].copy_(part.values)
    if matrix.bias is not None and bias is not None:
        matrix.bias[: form.outputs].copy_(bias)
    return matrix


def _allocate(device: torch.device, form: MatrixForm) -> Matrix:
    height, inputs = form.outputs * (1 + form.gated), form.inputs
    shape = height + -height % tiles.OUTPUTS_MULTIPLE, inputs + -inputs % tiles.INPUTS_MULTIPLE
    data = torch.zeros(shape, dtype=form.dtype, device=device)
    bias = torch.zeros(len(data), device=device) if form.biased else None
    return Matrix(data, form.outputs, inputs, form.gated, bias=bias, activation=form.activation)
