"""The activation functions that end a matmul."""

from math import pi, sqrt

from lockstep_generator.kernels.cpu.compiler import inline
from lockstep_generator.kernels.cpu.elementary import exp, normal_cdf
from lockstep_generator.kernels.cpu.vectors import Vector, fma, where
from lockstep_generator.kernels.matrix import CLAMP, CLAMPED_SLOPE

NONE, SILU, GELU, ERF_GELU, CLAMPED = range(5)
ACTIVATIONS = {None: NONE, "silu": SILU, "gelu": GELU, "erf_gelu": ERF_GELU, "clamped": CLAMPED}
_GELU_LINEAR = sqrt(8 / pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR


@inline
def activate(x: Vector, activation: int) -> Vector:
    """The tanh form of GELU is x times a sigmoid too: (1 + tanh u) / 2 is the sigmoid of 2u."""
    if activation == ERF_GELU:
        return x * normal_cdf(x)
    z = x * fma(x * x, _GELU_CUBIC, _GELU_LINEAR) if activation == GELU else x
    return x / (exp(0.0 - z) + 1.0)


@inline
def gated(gate: Vector, up: Vector, activation: int) -> Vector:
    if activation != CLAMPED:
        return activate(gate, activation) * up
    gate = where(gate > CLAMP, CLAMP, gate)
    up = where(up > CLAMP, CLAMP, where(up < -CLAMP, -CLAMP, up))
    return gate / (exp(gate * -CLAMPED_SLOPE) + 1.0) * (up + 1.0)
