"""RMS norm."""

from math import sqrt

import numpy as np

from lockstep_generator.kernels.cpu.compiler import inline
from lockstep_generator.kernels.cpu.elementary import load_within
from lockstep_generator.kernels.cpu.pointers import Pointer, real
from lockstep_generator.kernels.cpu.vectors import LANES, fma, full, total


@inline
def _normalize(x: Pointer, width: int, weight: Pointer, epsilon: float, out: Pointer) -> None:
    squares = full(0.0)
    for start in range(0, width, LANES):
        values = load_within(x, start, width, 0.0)
        squares = fma(values, values, squares)
    scale = np.float32(1.0 / sqrt(total(squares) / width + epsilon))
    for column in range(width):
        out[column] = x[column] * scale * weight[column]


def rms_norm(
    row: int,
    _: Pointer,
    x: Pointer,
    x_stride: int,
    width: int,
    weight: Pointer,
    epsilon: int,
    out: Pointer,
    out_stride: int,
) -> None:
    _normalize(x + row * x_stride, width, weight, real(epsilon), out + row * out_stride)


def picked_rms_norm(
    row: int,
    _: Pointer,
    picks: Pointer,
    x: Pointer,
    x_stride: int,
    width: int,
    weight: Pointer,
    epsilon: int,
    out: Pointer,
    out_stride: int,
) -> None:
    _normalize(x + picks[row] * x_stride, width, weight, real(epsilon), out + row * out_stride)
