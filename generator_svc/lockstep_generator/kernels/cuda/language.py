"""Names for the values in a kernel, and the arithmetic that several kernels share."""

from typing import TypeAlias

import triton
import triton.language as tl

# All are one type to Triton. Python's `int` would change how it specialises an argument.
Pointer: TypeAlias = tl.tensor
Scalar: TypeAlias = tl.tensor
Block: TypeAlias = tl.tensor

INFINITY = tl.constexpr(float("inf"))


@triton.jit
def log1p(x: Block) -> Block:
    """log(1 + x), precise for tiny x: the quotient undoes the rounding of the sum."""
    rounded = x + 1.0
    return tl.where(rounded == 1.0, x, tl.log(rounded) * (x / (rounded - 1.0)))


@triton.jit
def load_logits(row: Pointer, ids: Block, size: Scalar) -> Block:
    return tl.load(row + ids, mask=ids < size, other=-INFINITY)
