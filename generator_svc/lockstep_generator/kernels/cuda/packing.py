"""Lays weights out as matmul reads them: padded, with each gate row before its up row."""

import torch
from torch import Tensor

from lockstep_generator.kernels.cuda import quantized_layout, tiles
from lockstep_generator.kernels.cuda.quantized_layout import Layout, Tables
from lockstep_generator.kernels.lora import LoraLimits, LoraStack, adjacent_parts, gated_parts
from lockstep_generator.kernels.matrix import Activation, Matrix, MatrixForm
from lockstep_generator.kernels.sources import Dense, Grouped, WeightSource, take_outputs

_WEIGHTS_AT_ONCE = 2**23  # Bounds the copies that packing quantized weights makes.


def pack(
    device: torch.device,
    weight: WeightSource,
    gate: WeightSource | None,
    bias: Tensor | None,
    activation: Activation | None,
    into: Matrix | None,
) -> Matrix:
    form = MatrixForm.of(weight, gate, bias, activation)
    matrix = form.matching(into) if into else _allocate(device, form)
    parts = [weight] if gate is None else [gate, weight]
    for first, part in enumerate(parts):
        _write(matrix, part, first, len(parts))
    if matrix.order is not None and isinstance(weight, Grouped) and weight.order is not None:
        matrix.order.copy_(weight.order)
    if matrix.bias is not None and bias is not None:
        matrix.bias[: len(bias)].copy_(bias.view(len(parts), -1).T.flatten())
    return matrix


def new_lora(
    matrix: Matrix, widths: list[int], limits: LoraLimits, dtype: torch.dtype
) -> LoraStack:
    columns = sum(widths) + -sum(widths) % tiles.OUTPUTS_MULTIPLE
    part_of = gated_parts(1, columns) if matrix.gated else adjacent_parts(widths, columns)
    return LoraStack(limits, matrix.inputs, part_of, 1, dtype, matrix.data.device)


def arguments(matrix: Matrix) -> tuple[Tensor, int, Tables | None, Layout | None]:
    """For a kernel: the weights, their stride (if quantized, height), and how to read them."""
    if matrix.encoding is None:
        return matrix.data, matrix.data.stride(0), None, None
    layout = quantized_layout.layout_of(matrix.encoding, matrix.inputs)
    return matrix.data, matrix.data.shape[1], quantized_layout.named(layout, matrix.tables), layout


def _write(matrix: Matrix, part: WeightSource, first_row: int, stride: int) -> None:
    if isinstance(part, Dense):
        rows = slice(first_row, stride * matrix.outputs, stride)
        matrix.data[rows, : matrix.inputs].copy_(part.values)
        return
    layout = quantized_layout.layout_of(part.encoding, matrix.inputs)
    tables = quantized_layout.named(layout, matrix.tables)
    count = max(1, _WEIGHTS_AT_ONCE // matrix.inputs)
    for start in range(0, matrix.outputs, count):
        end = min(start + count, matrix.outputs)
        rows = slice(first_row + stride * start, stride * end, stride)
        quantized_layout.write(
            layout, matrix.data, tables, rows, take_outputs(part, slice(start, end))
        )


def _allocate(device: torch.device, form: MatrixForm) -> Matrix:
    height, inputs, encoding = form.outputs * (1 + form.gated), form.inputs, form.encoding
    height += -height % tiles.OUTPUTS_MULTIPLE
    order = None
    if encoding is None:
        shape = height, inputs + -inputs % tiles.INPUTS_MULTIPLE
        data, tables = torch.zeros(shape, dtype=form.dtype, device=device), tuple[Tensor, ...]()
    else:
        layout = quantized_layout.layout_of(encoding, inputs)
        data, tables = quantized_layout.allocate(device, layout, height, inputs)
        if encoding.is_reordered:
            order = torch.zeros(inputs, dtype=torch.int32, device=device)
    bias = torch.zeros(height, dtype=torch.float32, device=device) if form.biased else None
    return Matrix(
        data, form.outputs, inputs, form.gated, bias, form.activation, encoding, tables, order
    )
