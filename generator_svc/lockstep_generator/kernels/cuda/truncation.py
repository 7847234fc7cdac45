"""Finds where top-k and top-p cut a row, by radix select.

A token's depth is the bits of its scaled logit's distance below the best, which as an integer grow
with the distance. The cut is the least depth down to which the tokens' weights reach a wanted sum.
It lies between the row's `low` and `high`, and each pass narrows that range to one bin of a
histogram. A weight is 1 for top-k and a fixed-point probability for top-p, so every sum is an
integer, and exact in whatever order the programs add to it.
"""

import triton
import triton.language as tl

from lockstep_generator.kernels.cuda.language import (
    INFINITY,
    Block,
    Pointer,
    Scalar,
    last_to_arrive,
)

SHIFTS = 20, 10, 0  # A bin is 2**shift depths wide, in each of a cut's passes.
BINS = tl.constexpr(2048)
GROUPS = tl.constexpr(128)  # An id is in group id mod GROUPS.

_FIRST_SHIFT = tl.constexpr(SHIFTS[0])
_INFINITE_DEPTH = tl.constexpr(0x7F800000)  # The first pass has a bin to spare after this one's.
_BEST_WEIGHT = tl.constexpr(2.0**40)  # Changes the numerics. Sums of 2²² tokens fit in 63 bits.


@triton.jit
def scaled(x: Block, peak: Scalar, slots: tl.tuple, slot: Scalar) -> Block:
    """Applies the temperature and min-p, and leaves the best logit at 0."""
    z = (x - peak) / tl.load(slots.temperature + slot)
    return tl.where(tl.exp(z) < tl.load(slots.min_p + slot), -INFINITY, z)


@triton.jit
def _depth(z: Block) -> Block:
    return z.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _has_top_k(top_k: Scalar, size: Scalar) -> Scalar:
    return (top_k > 0) & (top_k < size)


@triton.jit
def _place(bin: Block) -> Block:
    """Neighbouring bins fill up together, so they lie in different cache lines."""
    return bin % 128 * (BINS // 128) + bin // 128


@triton.jit
def begin(
    space: tl.tuple, row: Scalar, slots: tl.tuple, slot: Scalar, size: Scalar, maxima: Block
) -> None:
    """`maxima` has each group's best logit, so top-GROUPS cuts no lower than the worst of them."""
    top_k = tl.load(slots.top_k + slot)
    bound = tl.max(_depth(scaled(maxima, tl.max(maxima), slots, slot)))
    bounded = _has_top_k(top_k, size) & (top_k <= GROUPS) & (bound < _INFINITE_DEPTH)
    tl.store(space.high + row, tl.where(bounded, bound, _INFINITE_DEPTH))
    tl.store(space.histograms + row * BINS + tl.arange(0, BINS), 0)


@triton.jit(do_not_specialize=["row_slots", "by_mass", "shift"])
def narrow(
    row_slots: Pointer,
    slots: tl.tuple,
    space: tl.tuple,  # `processing.Workspace`
    arrivals: Pointer,
    size: Scalar,
    by_mass: Scalar,  # 0 in top-k's passes. 1 in top-p's, which follow, within top-k's cut.
    shift: Scalar,
    BLOCK: tl.constexpr,
    SLICES: tl.constexpr,  # Unused: every kernel over slices takes the same options.
) -> None:
    """One pass. The grid is [slices, rows], and a row's last program reads its histogram."""
    slices, row = tl.num_programs(0), tl.program_id(1).to(tl.int64)
    slot = tl.load(row_slots + row).to(tl.int64)
    if slot < 0:
        return
    top_k, top_p = tl.load(slots.top_k + slot), tl.load(slots.top_p + slot)
    is_top_p, is_first = by_mass != 0, shift == _FIRST_SHIFT
    asked = tl.where(is_top_p, top_p < 1, _has_top_k(top_k, size))
    if (tl.load(slots.temperature + slot) == 0) | (asked == 0):
        return

    low, high = tl.load(space.low + row, mask=is_first == 0, other=0), tl.load(space.high + row)
    x = tl.load(space.logits + (row * slices + tl.program_id(0)) * BLOCK + tl.arange(0, BLOCK))
    z = scaled(x, tl.load(space.peaks + row), slots, slot)
    depth, histogram = _depth(z), space.histograms + row * BINS
    counted = (depth >= low) & (depth <= high) & (depth < _INFINITE_DEPTH)
    weight = tl.full((BLOCK,), 1, tl.int64)
    if is_top_p:
        chance = tl.where(counted, tl.exp(z), 0.0)
        weight = (chance * _BEST_WEIGHT).to(tl.int64)
        # Most tokens are so unlikely that together they weigh under half of what top-p drops.
        # The cut is above them, so they count only in the total, with one atomic between them.
        counted = chance >= (1 - top_p) / (2 * size)
        tail = tl.sum(tl.where(counted, 0, weight))
        tl.atomic_add(histogram + _place(BINS - 1), tail, sem="relaxed")
    tl.atomic_add(histogram + _place((depth - low) >> shift), weight, mask=counted, sem="relaxed")

    if last_to_arrive(arrivals + row, slices):
        # Reads and clears in one step, in L2, where the additions were made.
        places = histogram + _place(tl.arange(0, BINS))
        weights = tl.atomic_xchg(places, tl.zeros((BINS,), tl.int64), sem="relaxed")
        if is_first:
            mass = (tl.sum(weights).to(tl.float64) * top_p.to(tl.float64)).to(tl.int64)
            wanted = tl.where(is_top_p, tl.maximum(mass, 1), top_k.to(tl.int64))
        else:
            wanted = tl.load(space.wanted + row)
        short = tl.cumsum(weights, 0) < wanted
        # With fewer than k tokens left, every bin falls short, and the cut stays at `high`.
        low = tl.minimum(low + (tl.minimum(tl.sum(short.to(tl.int32)), BINS - 1) << shift), high)
        wanted -= tl.sum(tl.where(short, weights, 0))
        tl.debug_barrier()  # Every thread has read the `wanted` that one of them overwrites.
        tl.store(space.wanted + row, wanted)
        tl.store(space.low + row, low)
        tl.store(space.high + row, tl.minimum(low + (1 << shift) - 1, high))
