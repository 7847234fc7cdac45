"""The small kernels, whose work items are single rows."""

from math import sqrt

import numpy as np

from lockstep_generator.kernels.cpu.compiler import inline
from lockstep_generator.kernels.cpu.elementary import (
    load_within,
    sigmoid,
    soft_capped,
    store_within,
)
from lockstep_generator.kernels.cpu.pointers import Pointer, real
from lockstep_generator.kernels.cpu.vectors import LANES, fma, full, load, total


@inline
def _inverse_rms(x: Pointer, width: int, epsilon: float) -> np.float32:
    squares = full(0.0)
    for start in range(0, width, LANES):
        values = load_within(x, start, width, 0.0)
        squares = fma(values, values, squares)
    return np.float32(1.0 / sqrt(total(squares) / width + epsilon))


@inline
def normalize(x: Pointer, width: int, weight: Pointer, epsilon: float, out: Pointer) -> None:
    """`out` may be `x`."""
    scale = _inverse_rms(x, width, epsilon)
    for column in range(width):
        out[column] = x[column] * scale * weight[column]


def pick(
    row: int,
    _: Pointer,
    x: Pointer,
    x_stride: int,
    picks: Pointer,
    width: int,
    out: Pointer,
    out_stride: int,
) -> None:
    x, out = x + picks[row] * x_stride, out + row * out_stride
    for column in range(width):
        out[column] = x[column]


def rms_norm(
    row: int,
    _: Pointer,
    x: Pointer,
    x_stride: int,
    width: int,
    weight: Pointer,
    epsilon: int,
    add: int,
    out: Pointer,
    out_stride: int,
) -> None:
    x, out = x + row * x_stride, out + row * out_stride
    if add:
        scale = _inverse_rms(x, width, real(epsilon))
        for column in range(width):
            out[column] += x[column] * scale * weight[column]
    else:
        normalize(x, width, weight, real(epsilon), out)


def layer_norm(
    row: int,
    _: Pointer,
    x: Pointer,
    x_stride: int,
    width: int,
    weight: Pointer,
    bias: Pointer,
    epsilon: int,
    out: Pointer,
    out_stride: int,
) -> None:
    """The mean is taken off before squaring, so a large one cannot swamp the variance."""
    x, out = x + row * x_stride, out + row * out_stride
    sums = full(0.0)
    for start in range(0, width, LANES):
        sums = sums + load_within(x, start, width, 0.0)
    mean = np.float32(total(sums) / width)
    for column in range(width):
        out[column] = x[column] - mean
    scale = _inverse_rms(out, width, real(epsilon))
    for column in range(width):
        out[column] = out[column] * scale * weight[column] + bias[column]


def sigmoid_gate(
    row: int,
    _: Pointer,
    x: Pointer,
    x_stride: int,
    width: int,
    gate: Pointer,
    stride: int,
    one: int,
) -> None:
    """`one` says that the gate has a single column."""
    x, gate = x + row * x_stride, gate + row * stride
    for start in range(0, width, LANES):
        gates = full(gate[0]) if one else load(gate + start, LANES)
        store_within(x, start, width, load(x + start, LANES) * sigmoid(gates))


def soft_cap(row: int, _: Pointer, x: Pointer, x_stride: int, width: int, cap: int) -> None:
    x = x + row * x_stride
    for start in range(0, width, LANES):
        store_within(x, start, width, soft_capped(load(x + start, LANES), real(cap)))
