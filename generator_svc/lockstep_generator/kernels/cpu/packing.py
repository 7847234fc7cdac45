"""Lays weights out in the panels that matmul reads."""

import contextlib
import math
import mmap
from typing import Any

import torch
from llvmlite import ir
from numba import types
from torch import Tensor

from lockstep_generator.kernels.cpu.compiler import plain
from lockstep_generator.kernels.cpu.panels import (
    RUN,
    STREAMS,
    by_panel,
    input_offset,
    outputs_a_panel,
    panel_size,
)
from lockstep_generator.kernels.cpu.pointers import I64, Pointer, PointerType, Typed, operation
from lockstep_generator.kernels.cpu.quantized.layout import PANEL
from lockstep_generator.kernels.cpu.quantized.packing import matrix_shape, write_panels
from lockstep_generator.kernels.cpu.team import Launch, Program, Team
from lockstep_generator.kernels.cpu.tiles import WIDTH
from lockstep_generator.kernels.cpu.vectors import emit_store, pick_lanes
from lockstep_generator.kernels.matrix import Activation, Matrix, MatrixForm
from lockstep_generator.kernels.sources import Dense, Grouped, WeightSource

_BLOCK = 16  # A multiple of ROUND, and a divisor of WIDTH.
_HUGE_PAGE = 2**21
_REGION_BYTES = 2**26
_STAGGER = 17 * 64  # Elements between streams, so that they do not compete for a cache's sets.


@operation
def _transpose_block(
    count: Any, addresses: Any, offset: Any, out: PointerType, stream_stride: Any
) -> Typed:
    """A constant count of inputs, from element `offset` on, of the _BLOCK rows at `addresses`."""
    lanes = count.literal_value

    def emit(builder: Any, _: Any, addresses: Any, offset: Any, first: Any, stride: Any) -> None:
        rows = []
        for row in range(_BLOCK):
            address = builder.load(builder.gep(addresses, [I64(row)]))
            start = builder.gep(builder.inttoptr(address, first.type), [offset])
            kind = ir.VectorType(out.storage, lanes).as_pointer()
            values = builder.load(builder.bitcast(start, kind), align=1)
            rows.append(pick_lanes(builder, values, values, [it % lanes for it in range(_BLOCK)]))
        # Zipping the first half of the rows with the second, so many times, transposes them.
        half = _BLOCK // 2
        zipped = [lane + side for lane in range(_BLOCK) for side in (0, _BLOCK)]
        for _ in range(half.bit_length()):
            rows = [
                pick_lanes(builder, a, b, order)
                for a, b in zip(rows[:half], rows[half:], strict=True)
                for order in (zipped[:_BLOCK], zipped[_BLOCK:])
            ]
        for k in range(lanes):
            stream = builder.gep(first, [builder.mul(stride, I64(k // RUN % STREAMS))])
            emit_store(builder, builder.gep(stream, [I64(plain(input_offset)(k, 0))]), rows[k])

    return types.void, emit


def _transpose(
    panel: int,
    _: Pointer,
    addresses: Pointer,  # Of the first panel's rows, in the order of its columns.
    panel_stride: int,
    inputs: int,
    out: Pointer,
    stream_stride: int,
) -> None:
    start, whole = panel * panel_stride, inputs - inputs % _BLOCK
    for column in range(0, WIDTH, _BLOCK):
        rows, columns = addresses + column, out + (panel * panel_size(inputs) + column)
        for k in range(0, whole, _BLOCK):
            target = columns + input_offset(k, stream_stride)
            _transpose_block(_BLOCK, rows, start + k, target, stream_stride)
        for k in range(whole, inputs):
            target = columns + input_offset(k, stream_stride)
            _transpose_block(1, rows, start + k, target, stream_stride)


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
        share, inputs, width = WIDTH // len(parts), parts[0].shape[1], out.element_size()
        addresses = torch.cat(
            [it.data_ptr() + torch.arange(share) * inputs * width for it in parts]
        )
        if out.dtype == torch.bfloat16:
            addresses = addresses.view(2, -1).T.contiguous()  # As `vectors.load` expects.
        bits = out.view({2: torch.int16, 4: torch.int32}[width])
        arguments = addresses, share * inputs, inputs, bits, out.stride(0)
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
