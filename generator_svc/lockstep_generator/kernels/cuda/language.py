"""Names for the values in a kernel, and the steps that several kernels share."""

from typing import TypeAlias

import triton
import triton.language as tl

# All are one type to Triton. Python's `int` would change how it specialises an argument.
Pointer: TypeAlias = tl.tensor
Scalar: TypeAlias = tl.tensor
Block: TypeAlias = tl.tensor

INFINITY = tl.constexpr(float("inf"))
LIST_BLOCK = tl.constexpr(1024)  # Of a history, or of a list of ids. One for every thread at least.


@triton.jit
def log1p(x: Block) -> Block:
    """log(1 + x), precise for tiny x: the quotient undoes the rounding of the sum."""
    rounded = x + 1.0
    return tl.where(rounded == 1.0, x, tl.log(rounded) * (x / (rounded - 1.0)))


@triton.jit
def sigmoid(x: Block) -> Block:
    return 1.0 / (tl.exp(-x) + 1.0)


@triton.jit
def soft_capped(x: Block, cap: Scalar) -> Block:
    """cap·tanh(x / cap)"""
    return (1.0 - 2.0 / (tl.exp((x + x) / cap) + 1.0)) * cap


@triton.jit
def load_logits(row: Pointer, ids: Block, size: Scalar) -> Block:
    return tl.load(row + ids, mask=ids < size, other=-INFINITY)


@triton.jit
def last_to_arrive(counter: Pointer, programs: Scalar) -> Scalar:
    """True in the last of `programs` to get here, which may then read what all of them wrote.

    It must read with `load_from_l2`. No program waits for another, so they need not be resident
    together. The counter is zero before and after.
    """
    # One thread does the counting, so all must have stored before it, and none may load before it.
    tl.debug_barrier()
    last = tl.atomic_add(counter, 1, sem="acq_rel", scope="gpu") == programs - 1
    tl.debug_barrier()
    tl.store(counter, 0, mask=last)
    return last


@triton.jit
def load_from_l2(pointers: Block, mask: Block, other: Scalar) -> Block:
    """For what another program of this launch wrote, which this SM's L1 may not have seen."""
    return tl.load(pointers, mask=mask, other=other, cache_modifier=".cg")
