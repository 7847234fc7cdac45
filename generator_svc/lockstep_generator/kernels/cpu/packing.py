"""Lays weights out in the panels that matmul reads."""

import contextlib
import math
import mmap

import torch
from torch import Tensor

from lockstep_generator.kernels.cpu.compiler import inline, plain
from lockstep_generator.kernels.cpu.panels import (
    HALF,
    STREAMS,
    by_panel,
    input_offset,
    outputs_a_panel,
    panel_size,
)
from lockstep_generator.kernels.cpu.pointers import Pointer
from lockstep_generator.kernels.cpu.quantized.layout import PANEL
from lockstep_generator.kernels.cpu.quantized.packing import matrix_shape, write_panels
from lockstep_generator.kernels.cpu.team import Launch, Program, Team
from lockstep_generator.kernels.cpu.tiles import WIDTH
from lockstep_generator.kernels.matrix import Activation, Matrix, MatrixForm
from lockstep_generator.kernels.sources import Dense, Grouped, WeightSource

_HUGE_PAGE = 2**21
_REGION_BYTES = 2**26
_STAGGER = 17 * 64  # Elements between streams, so that they do not compete for a cache's sets.


@inline
def _row(low: Pointer, high: Pointer, index: int, inputs: int) -> Pointer:
    return low + index * inputs if index < HALF else high + (index - HALF) * inputs


def _transpose(
    panel: int,
    _: Pointer,
    low: Pointer,  # The rows for the first half of the first panel.
    high: Pointer,  # For its second half.
    panel_stride: int,
    order: Pointer,
    inputs: int,
    out: Pointer,
    stream_stride: int,
) -> None:
    low, high = low + panel * panel_stride, high + panel * panel_stride
    out = out + panel * panel_size(inputs)
    # Four rows at a time: they are often a power of two apart, and more would evict each other.
    for column in range(0, WIDTH, 4):
        at = order + column
        a, b = _row(low, high, at[0], inputs), _row(low, high, at[1], inputs)
        c, d = _row(low, high, at[2], inputs), _row(low, high, at[3], inputs)
        for k in range(inputs):
            target = out + (input_offset(k, stream_stride) + column)
            target[0], target[1], target[2], target[3] = a[k], b[k], c[k], d[k]


def _panel_width(form: MatrixForm) -> int:
    return PANEL if form.encoding else WIDTH


class Packer:
    """Packs weights end to end in huge pages, so that streaming them rarely misses the TLB."""

    def __init__(self, team: Team) -> None:
        self._team = team
        self._spare = torch.empty(0, dtype=torch.uint8)

    def pack(
        self,
        weight: WeightSource,
        gate: WeightSource | None,
        bias: Tensor | None,
        activation: Activation | None,
        into: Matrix | None,
    ) -> Matrix:
        form = MatrixForm.of(weight, gate, bias, activation)
        matrix = form.matching(into) if into else self._new_matrix(form)
        parts = [weight] if gate is None else [gate, weight]
        if quantized := [part for part in parts if not isinstance(part, Dense)]:
            write_panels(self._team, quantized, matrix.data)
        else:
            self._write_dense([part.values.contiguous() for part in parts], matrix.data)
        if matrix.order is not None and isinstance(weight, Grouped) and weight.order is not None:
            matrix.order.copy_(weight.order)
        if matrix.bias is not None and bias is not None:
            by_output = list(bias[:, None].chunk(len(parts)))
            matrix.bias.copy_(by_panel(by_output, _panel_width(form)).flatten())
        return matrix

    def _new_matrix(self, form: MatrixForm) -> Matrix:
        columns = form.outputs * (1 + form.gated)
        padded = columns + -columns % _panel_width(form)
        bias = torch.zeros(padded, dtype=torch.float32) if form.biased else None
        described = form.outputs, form.inputs, form.gated, bias, form.activation
        if form.encoding:
            shape = matrix_shape(form.encoding, columns, form.inputs)
            data = self._allocate(math.prod(shape)).view(torch.int8).view(shape)
            order = torch.zeros(form.inputs, dtype=torch.int32)
            return Matrix(
                data, *described, form.encoding, (), order if form.encoding.is_reordered else None
            )
        assert form.dtype is not None
        panels = -(-form.outputs // plain(outputs_a_panel)(form.gated))
        size = panels * plain(panel_size)(form.inputs)
        data = self._allocate(STREAMS * (size + _STAGGER) * form.dtype.itemsize).view(form.dtype)
        data = data.view(STREAMS, -1)[:, :size].view(STREAMS, panels, -1)
        return Matrix(data, *described)

    def _write_dense(self, parts: list[Tensor], data: Tensor) -> None:
        """Only the rows of a last, partly filled panel are copied first, to pad them."""
        share = WIDTH // len(parts)
        whole = len(parts[0]) // share
        if whole:
            self._write_panels(parts, data[:, :whole])
        if whole < data.shape[1]:
            padded = by_panel([part[whole * share :] for part in parts], WIDTH)
            self._write_panels([padded[0]], data[:, whole:])

    def _write_panels(self, parts: list[Tensor], out: Tensor) -> None:
        """`parts` are a weight, or a gate and its up projection."""
        order, inputs = torch.arange(WIDTH), parts[0].shape[1]
        if out.dtype == torch.bfloat16:
            order = order.view(2, -1).T.contiguous()  # As `vectors.load` expects.
        bits = {2: torch.int16, 4: torch.int32}[out.element_size()]
        low, high = parts if len(parts) == 2 else (parts[0], parts[0][HALF:])
        source = low.view(bits), high.view(bits), WIDTH // len(parts) * inputs
        arguments = (*source, order, inputs, out.view(bits), out.stride(0))
        self._team.run(Program([Launch(_transpose, out.shape[1], arguments)]))

    def _allocate(self, size: int) -> Tensor:
        if size > len(self._spare):
            length = max(size, _REGION_BYTES) + _HUGE_PAGE
            region = mmap.mmap(-1, length, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            if hasattr(mmap, "MADV_HUGEPAGE"):
                with contextlib.suppress(OSError):  # A kernel may be built without them.
                    region.madvise(mmap.MADV_HUGEPAGE)
            spare = torch.frombuffer(region, dtype=torch.uint8)
            self._spare = spare[-spare.data_ptr() % _HUGE_PAGE :]
        taken, self._spare = self._spare[:size], self._spare[size + -size % 64 :]
        return taken
