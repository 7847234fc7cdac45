"""Matmul on tensor cores, fused with LoRA's expand, the bias, the activation and the add.

It computes weights·xᵀ, so that the batch is the instruction's flexible side and one row takes the
same instructions as thousands. It is split-K at fixed inputs: each part of a sum is one chain from
zero, and the parts are added in order, whether one program computed them or several.
"""

import math

import triton
import triton.language as tl

from lockstep_generator.kernels.cuda import quantized
from lockstep_generator.kernels.cuda.language import (
    Block,
    Pointer,
    Scalar,
    last_to_arrive,
    load_from_l2,
)
from lockstep_generator.kernels.cuda.lora import LoraTables, expand
from lockstep_generator.kernels.cuda.quantized_layout import Tables
from lockstep_generator.kernels.matrix import CLAMP, CLAMPED_SLOPE

_CLAMP, _CLAMPED_SLOPE = tl.constexpr(CLAMP), tl.constexpr(CLAMPED_SLOPE)
_GELU_LINEAR = tl.constexpr(math.sqrt(8 / math.pi))
_GELU_CUBIC = tl.constexpr(0.044715 * math.sqrt(8 / math.pi))


@triton.jit
def _multiply_dense(
    weights: Block,  # [OUTPUTS, 1] pointers
    x: Block,  # [1, ROWS] pointers
    live: Block,
    start: Scalar,
    end: Scalar,
    STEP: tl.constexpr,
    RAGGED: tl.constexpr,
) -> Block:
    sums = tl.zeros((weights.shape[0], x.shape[1]), tl.float32)
    k = tl.arange(0, STEP)
    weights += start + k[None, :]
    x += start + k[:, None]
    for at in range(start, end, STEP):
        wanted = live
        if RAGGED:
            wanted = live & (at + k[:, None] < end)
        columns = tl.load(x, mask=wanted, other=0.0)
        sums = tl.dot(tl.load(weights), columns, sums, input_precision="ieee")
        weights += STEP
        x += STEP
    return sums


@triton.jit
def multiply(
    weights: Block,
    x: Block,
    live: Block,
    start: Scalar,
    end: Scalar,
    STEP: tl.constexpr,
    RAGGED: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> Block:
    """One part of each sum, [OUTPUTS, ROWS]."""
    if LAYOUT is None:
        sums = _multiply_dense(weights, x, live, start, end, STEP, RAGGED)
    else:
        data, tables, height, output = weights
        sums = quantized.multiply(data, tables, height, output, x, live, start, end, RAGGED, LAYOUT)
    return sums


@triton.jit
def _activate(x: Block, ACTIVATION: tl.constexpr) -> Block:
    """The tanh form of GELU is x times a sigmoid too: (1 + tanh u) / 2 is the sigmoid of 2u."""
    z = x
    if ACTIVATION == "gelu":
        z = x * (x * x * _GELU_CUBIC + _GELU_LINEAR)
    elif ACTIVATION == "clamped":
        z = x * _CLAMPED_SLOPE
    if ACTIVATION == "erf_gelu":
        result = x * (0.5 + 0.5 * tl.erf(x * 0.5**0.5))
    else:
        result = x / (tl.exp(-z) + 1.0)
    return result


@triton.jit
def finish(
    sums: Block,  # [ROWS, OUTPUTS]
    out: Block,  # [ROWS, 1] pointers
    live: Block,
    outputs: Scalar,
    bias: Pointer,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ADD: tl.constexpr,
) -> None:
    if bias is not None:
        sums += tl.load(bias + tl.program_id(1) * sums.shape[1] + tl.arange(0, sums.shape[1]))[
            None, :
        ]
    if GATED:
        gate, up = tl.split(tl.reshape(sums, (sums.shape[0], sums.shape[1] // 2, 2)))
        if ACTIVATION == "clamped":
            gate = tl.where(gate > _CLAMP, _CLAMP, gate)
            up = tl.where(up > _CLAMP, _CLAMP, tl.where(up < -_CLAMP, -_CLAMP, up)) + 1.0
        result = _activate(gate, ACTIVATION) * up
    elif ACTIVATION is not None:
        result = _activate(sums, ACTIVATION)
    else:
        result = sums
    column = tl.program_id(1) * result.shape[1] + tl.arange(0, result.shape[1])[None, :]
    wanted = live & (column < outputs)
    if ADD:
        result += tl.load(out + column, mask=wanted).to(tl.float32)
    tl.store(out + column, result.to(out.dtype.element_ty), mask=wanted)


@triton.jit(do_not_specialize=["rows"])
def linear(
    x: Pointer,
    x_stride: Scalar,
    rows: Scalar,
    inputs: Scalar,
    weights: Pointer,  # With a gate, its rows alternate with the up projection's.
    weights_stride: Scalar,  # If they are quantized, their height.
    tables: Tables,  # If they are quantized, else None. So is LAYOUT.
    parts: Scalar,
    part_depth: Scalar,
    out: Pointer,
    out_stride: Scalar,
    outputs: Scalar,
    bias: Pointer,  # Padded like the weights, or None.
    lora: LoraTables,  # Or None.
    partials: Pointer,  # [panels, parts, ROWS, OUTPUTS]
    arrivals: Pointer,  # [panels], zero between launches
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    RAGGED: tl.constexpr,  # Whether the inputs end within a step.
    SPREAD: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ADD: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> None:
    """The grid is [tiles of rows, panels of outputs], or if spread [1, panels, parts]."""
    panel = tl.program_id(1)
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    live = row < rows
    output = panel * OUTPUTS + tl.arange(0, OUTPUTS)
    if LAYOUT is None:
        panel_weights = weights + output.to(tl.int64)[:, None] * weights_stride
    else:
        panel_weights = weights, tables, weights_stride, output[:, None]
    x_rows = x + row.to(tl.int64)[None, :] * x_stride
    out_rows = out + row.to(tl.int64)[:, None] * out_stride
    total = tl.zeros((OUTPUTS, ROWS), tl.float32)

    if SPREAD:
        start = tl.program_id(2) * part_depth
        end = tl.minimum(start + part_depth, inputs)
        sums = multiply(panel_weights, x_rows, live[None, :], start, end, STEP, RAGGED, LAYOUT)
        places = partials + panel * parts * ROWS * OUTPUTS
        places += row[None, :] * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]
        tl.store(places + tl.program_id(2) * ROWS * OUTPUTS, sums, mask=live[None, :])
        if last_to_arrive(arrivals + panel, parts):
            for part in range(parts):
                total += load_from_l2(places + part * ROWS * OUTPUTS, live[None, :], 0.0)
            if lora is not None:
                total = expand(total, lora, output, row, live)
            finish(tl.trans(total), out_rows, live[:, None], outputs, bias, GATED, ACTIVATION, ADD)
    else:
        for part in range(parts):
            start = part * part_depth
            end = tl.minimum(start + part_depth, inputs)
            total += multiply(
                panel_weights, x_rows, live[None, :], start, end, STEP, RAGGED, LAYOUT
            )
        if lora is not None:
            total = expand(total, lora, output, row, live)
        finish(tl.trans(total), out_rows, live[:, None], outputs, bias, GATED, ACTIVATION, ADD)
