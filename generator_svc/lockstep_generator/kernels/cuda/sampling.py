"""The last pass of sampling: the argmax of logit plus noise, among the tokens that are kept.

A row is cut into slices of BLOCK ids, each with a program, here as in the passes before. Slices
meet only in maxima and integer sums, so where they are cut moves no bit.
"""

import triton
import triton.language as tl

from lockstep_generator.kernels.cuda import gumbel
from lockstep_generator.kernels.cuda.language import (
    INFINITY,
    Block,
    Pointer,
    Scalar,
    last_to_arrive,
    load_from_l2,
)
from lockstep_generator.kernels.cuda.truncation import scaled


@triton.jit
def _best_two(x: Block, ids: Block, size: Scalar) -> tuple[Scalar, Scalar, Scalar]:
    """The best value, the lowest id that has it, and the best value of the other ids."""
    best = tl.max(x)
    token = tl.min(tl.where(x == best, ids, size))
    return best, token, tl.max(tl.where(ids == token, -INFINITY, x))


@triton.jit(do_not_specialize=["row_slots", "ids", "margins"])
def choose(
    row_slots: Pointer,
    slots: tl.tuple,
    space: tl.tuple,  # `processing.Workspace`
    arrivals: Pointer,
    size: Scalar,
    logits: Pointer,
    logits_stride: Scalar,
    ids: Pointer,
    margins: Pointer,
    BLOCK: tl.constexpr,
    SLICES: tl.constexpr,  # Up to a power of two.
) -> None:
    """The grid is [slices, rows], and a row's last program compares the slices' winners."""
    own, slices, row = tl.program_id(0), tl.num_programs(0), tl.program_id(1).to(tl.int64)
    slot = tl.load(row_slots + row).to(tl.int64)
    if slot < 0:
        return
    tokens = own * BLOCK + tl.arange(0, BLOCK)
    z = tl.load(space.logits + row * slices * BLOCK + tokens)
    x = z
    if tl.load(slots.temperature + slot) > 0:
        z = scaled(z, tl.load(space.peaks + row), slots, slot)
        cut = -tl.load(space.high + row).to(tl.float32, bitcast=True)  # From a depth to a logit.
        z = tl.where(z < cut, -INFINITY, z)
        x = z + gumbel.draw(tl.load(space.keys + row), tokens)
    if tl.load(slots.keep_processed + slot) != 0:
        tl.store(logits + row * logits_stride + tokens, z, mask=tokens < size)

    # NaN never wins, so the id is always valid.
    best, token, second = _best_two(tl.where(x > -INFINITY, x, -INFINITY), tokens, size)
    tl.store(space.best + row * slices + own, best)
    tl.store(space.second + row * slices + own, second)
    tl.store(space.best_ids + row * slices + own, token)
    if last_to_arrive(arrivals + row, slices):
        each = tl.arange(0, SLICES)
        places, used = row * slices + each, each < slices
        winners = load_from_l2(space.best + places, used, -INFINITY)
        winner_ids = load_from_l2(space.best_ids + places, used, size)
        seconds = load_from_l2(space.second + places, used, -INFINITY)
        best, token, second = _best_two(winners, winner_ids, size)
        tl.store(ids + row, token)
        tl.store(margins + row, best - tl.maximum(second, tl.max(seconds)))
