"""Launches a matmul, for dense and quantized weights alike."""

import torch
from torch import Tensor

from lockstep_generator.kernels.cuda import matmul, packing, quantized, tiles
from lockstep_generator.kernels.cuda.device import Device
from lockstep_generator.kernels.interface import Matrix

# Of the scratch. Split-K has under 2 × ENOUGH_PROGRAMS programs, of at most 128 × 128 sums each.
_PARTIAL_SUMS_BYTES = 2 * tiles.ENOUGH_PROGRAMS * 128 * 128 * 4
_REORDER_BLOCK = 1024


class Linear:
    def __init__(self, device: Device, scratch: Tensor, arrivals: Tensor) -> None:
        self._device, self._arrivals = device, arrivals
        self._hopper = device.architecture == "sm90"
        self._partial_sums = scratch[:_PARTIAL_SUMS_BYTES].view(torch.float32)
        self._reordered = scratch[_PARTIAL_SUMS_BYTES:]

    def __call__(self, x: Tensor, matrix: Matrix, out: Tensor, add: bool) -> None:
        if matrix.order is None:
            self._multiply(x, matrix, out, add)
            return
        inputs, room = matrix.inputs, self._reordered.view(x.dtype)
        stride = inputs + -inputs % 16
        most = len(room) // stride
        for first in range(0, len(out), most):
            here, count = slice(first, first + most), min(most, len(out) - first)
            reordered = room[: count * stride].view(count, stride)
            self._device.launch(
                quantized.reorder,
                (count, -(-inputs // _REORDER_BLOCK)),
                *(x[here], x.stride(0), matrix.order, inputs, reordered, stride),
                BLOCK=_REORDER_BLOCK,
            )
            self._multiply(reordered, matrix, out[here], add)

    def _multiply(self, x: Tensor, matrix: Matrix, out: Tensor, add: bool) -> None:
        (rows, outputs), operands = out.shape, tiles.operands_of(matrix, x.dtype)
        tile = tiles.choose_tile(operands, rows, self._device.shared_memory, self._hopper)
        parts, step = tiles.parts_of(operands), operands.step
        part_depth = -(-matrix.inputs // (parts * step)) * step
        panels = -(-outputs * (1 + matrix.gated) // tile.outputs)
        *weights, layout = packing.arguments(matrix)
        self._device.launch(
            matmul.linear,
            (-(-rows // tile.rows), panels, parts if tile.spread else 1),
            *(x, x.stride(0), rows, matrix.inputs, *weights, parts, part_depth),
            *(out, out.stride(0), outputs, matrix.bias, self._partial_sums, self._arrivals),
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
