"""Launches a matmul, for dense and quantized weights alike, with or without adapters."""

import torch
from torch import Tensor

from lockstep_generator.kernels.cuda import lora as lora_kernels
from lockstep_generator.kernels.cuda import matmul, packing, quantized, tiles
from lockstep_generator.kernels.cuda.device import Device
from lockstep_generator.kernels.cuda.lora import LoraTables
from lockstep_generator.kernels.lora import RANK_BLOCK, Lora, LoraStack
from lockstep_generator.kernels.matrix import Matrix

# Of the scratch. Split-K has under 2 × ENOUGH_PROGRAMS programs, of at most 128 × 128 sums each.
_PARTIAL_SUMS_BYTES = 2 * tiles.ENOUGH_PROGRAMS * 128 * 128 * 4
_SHRUNK_BYTES = 2**24
_REORDER_BLOCK = 1024


class Linear:
    def __init__(self, device: Device, scratch: Tensor, arrivals: Tensor) -> None:
        self._device, self._arrivals = device, arrivals
        self._hopper = device.architecture == "sm90"
        self._partial_sums = scratch[:_PARTIAL_SUMS_BYTES].view(torch.float32)
        self._reordered = scratch[_PARTIAL_SUMS_BYTES:-_SHRUNK_BYTES]
        self._shrunk = scratch[-_SHRUNK_BYTES:].view(torch.float32)

    def __call__(
        self, x: Tensor, matrix: Matrix, out: Tensor, add: bool, lora: Lora | None = None
    ) -> None:
        if matrix.order is None and lora is None:
            self._multiply(x, matrix, out, add)
            return
        most = self._most_rows(x, matrix, lora)
        for first in range(0, len(out), most):
            here = slice(first, first + most)
            tables = self._shrink(x[here], lora.stack, lora.adapters[here]) if lora else None
            inputs = x[here] if matrix.order is None else self._reorder(x[here], matrix.order)
            self._multiply(inputs, matrix, out[here], add, tables)

    def _most_rows(self, x: Tensor, matrix: Matrix, lora: Lora | None) -> int:
        """How many have room in the scratch at a time."""
        most = len(x)
        if matrix.order is not None:
            most = len(self._reordered) // (x.element_size() * _aligned(matrix.inputs))
        if lora:
            row = lora_kernels.splits_of(matrix.inputs) * lora.stack.parts * lora.stack.max_rank
            most = min(most, len(self._shrunk) // row)
            if most < len(x):
                most -= most % 4  # So that every batch's `adapters` are aligned as the first's are.
        return most

    def _reorder(self, x: Tensor, order: Tensor) -> Tensor:
        (rows, inputs), stride = x.shape, _aligned(x.shape[1])
        reordered = self._reordered.view(x.dtype)[: rows * stride].view(rows, stride)
        self._device.launch(
            quantized.reorder,
            (rows, -(-inputs // _REORDER_BLOCK)),
            *(x, x.stride(0), order, inputs, reordered, stride),
            BLOCK=_REORDER_BLOCK,
        )
        return reordered

    def _shrink(self, x: Tensor, stack: LoraStack, adapters: Tensor) -> LoraTables:
        (rows, inputs), height = x.shape, lora_kernels.SHRINK_ROWS
        splits = lora_kernels.splits_of(inputs)
        sizes = len(stack.part_of), stack.parts, stack.max_rank, splits
        tables = LoraTables(stack.b, stack.ranks, stack.part_of, *sizes, adapters, self._shrunk)
        self._device.launch(
            lora_kernels.shrink,
            (-(-rows // height), stack.max_rank // RANK_BLOCK * stack.parts, splits),
            *(x, x.stride(0), rows, inputs, stack.a, stack.a.stride(2), tables),
            ROWS=height,
            num_warps=2,
            num_stages=4,
        )
        return tables

    def _multiply(
        self, x: Tensor, matrix: Matrix, out: Tensor, add: bool, lora: LoraTables | None = None
    ) -> None:
        rows, outputs = out.shape
        operands = tiles.operands_of(matrix, x.dtype)._replace(adapted=lora is not None)
        tile = tiles.choose_tile(operands, rows, self._device.shared_memory, self._hopper)
        parts, step = tiles.parts_of(operands), operands.step
        part_depth = -(-matrix.inputs // (parts * step)) * step
        panels = -(-outputs * (1 + matrix.gated) // tile.outputs)
        *weights, layout = packing.arguments(matrix)
        self._device.launch(
            matmul.linear,
            (-(-rows // tile.rows), panels, parts if tile.spread else 1),
            *(x, x.stride(0), rows, matrix.inputs, *weights, parts, part_depth),
            *(out, out.stride(0), outputs, matrix.bias, lora, self._partial_sums, self._arrivals),
            OUTPUTS=tile.outputs,
            ROWS=tile.rows,
            STEP=step,
            RAGGED=matrix.inputs % step != 0,
            SPREAD=tile.spread,
            GATED=matrix.gated,
            ACTIVATION=matrix.activation,
            ADD=add,
            LAYOUT=layout,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )


def _aligned(width: int) -> int:
    return width + -width % 16
