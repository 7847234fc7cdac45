"""Grouped matmul over the sorted pairs, and the launches of all the experts' kernels."""

import triton
import triton.language as tl
from torch import Tensor

from lockstep_generator.kernels.cuda import packing, routing, tiles
from lockstep_generator.kernels.cuda.device import Device, power_of_two, strided
from lockstep_generator.kernels.cuda.language import Pointer, Scalar
from lockstep_generator.kernels.cuda.matmul import finish, multiply
from lockstep_generator.kernels.cuda.quantized_layout import Tables
from lockstep_generator.kernels.matrix import Matrix
from lockstep_generator.kernels.routing import Router, Routing

_COMBINE_BLOCK = 1024


@triton.jit
def expert_linear(
    x: Pointer,
    x_stride: Scalar,
    sources: Pointer,  # Each pair's row of `x`, or None for its own.
    groups: Pointer,
    experts: Scalar,
    inputs: Scalar,
    weights: Pointer,  # These three, and the options, are as in `matmul.linear`.
    weights_stride: Scalar,
    tables: Tables,
    height: Scalar,  # Of one expert.
    out: Pointer,
    out_stride: Scalar,
    outputs: Scalar,
    bias: Pointer,
    EXPERTS: tl.constexpr,  # Up to a power of two.
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    RAGGED: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> None:
    """The grid is [as many tiles of pairs as there can be, panels of one expert's outputs]."""
    each = tl.arange(0, EXPERTS)
    firsts = tl.load(groups + each, mask=each < experts, other=0)
    counts = tl.cdiv(tl.load(groups + each + 1, mask=each < experts, other=0) - firsts, ROWS)
    is_before = tl.cumsum(counts, 0) <= tl.program_id(0)
    expert = tl.sum(is_before.to(tl.int32))
    if expert >= experts:
        return
    tile = tl.program_id(0) - tl.sum(tl.where(is_before, counts, 0))
    pair = tl.load(groups + expert) + tile * ROWS + tl.arange(0, ROWS)
    live = pair < tl.load(groups + expert + 1)

    output = expert * height + tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    if LAYOUT is None:
        panel = weights + output.to(tl.int64)[:, None] * weights_stride
    else:
        panel = weights, tables, weights_stride, output[:, None]
    if bias is not None:
        bias += expert * height
    source = pair
    if sources is not None:
        source = tl.load(sources + pair, mask=live, other=0)
    x_rows = x + source.to(tl.int64)[None, :] * x_stride
    out_rows = out + pair.to(tl.int64)[:, None] * out_stride
    sums = multiply(panel, x_rows, live[None, :], 0, inputs, STEP, RAGGED, LAYOUT)
    finish(tl.trans(sums), out_rows, live[:, None], outputs, bias, GATED, ACTIVATION, False)


class Experts:
    def __init__(self, device: Device) -> None:
        self._device = device

    def route(self, logits: Tensor, router: Router, bias: Tensor | None, out: Routing) -> None:
        chosen = strided(out.experts)
        self._device.launch(
            routing.choose_experts,
            (len(logits),),
            *(*strided(logits), bias, float(router.gain), *chosen, *strided(out.weights)),
            COUNT=router.experts,
            CHOSEN=router.chosen,
            NORMALIZED=router.normalized,
            SIGMOID=router.sigmoid,
            GROUPS=router.groups,
            CHOSEN_GROUPS=router.chosen_groups,
            BLOCK=power_of_two(router.experts),
            num_warps=1,
        )
        order = *chosen, len(out.places), out.places, out.sources, out.groups
        self._device.launch(routing.sort_pairs, (router.experts + 1,), *order, CHOSEN=router.chosen)

    def linear(self, x: Tensor, by_row: bool, matrix: Matrix, pairs: Routing, out: Tensor) -> None:
        count, operands = pairs.expert_count, tiles.operands_of(matrix, x.dtype)
        tile = tiles.expert_tile(operands, len(pairs.experts), self._device.shared_memory)
        *weights, layout = packing.arguments(matrix)
        panels = -(-out.shape[1] * (1 + matrix.gated) // tile.outputs)
        self._device.launch(
            expert_linear,
            (len(out) // tile.rows + min(count, len(out)), panels),
            *(*strided(x), pairs.sources if by_row else None),
            *(pairs.groups, count, matrix.inputs, *weights, operands.outputs // count),
            *(*strided(out), out.shape[1], matrix.bias),
            EXPERTS=power_of_two(count),
            OUTPUTS=tile.outputs,
            ROWS=tile.rows,
            STEP=operands.step,
            RAGGED=matrix.inputs % operands.step != 0,
            GATED=matrix.gated,
            ACTIVATION=matrix.activation,
            LAYOUT=layout,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )

    def combine(self, results: Tensor, pairs: Routing, out: Tensor) -> None:
        rows, width = out.shape
        self._device.launch(
            routing.combine,
            (rows, -(-width // _COMBINE_BLOCK)),
            *(*strided(results), width, pairs.places, *strided(pairs.weights), *strided(out)),
            CHOSEN=pairs.experts.shape[1],
            BLOCK=_COMBINE_BLOCK,
        )
