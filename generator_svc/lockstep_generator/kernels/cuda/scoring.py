"""Log-softmax of a row of logits, read off at one token and at the best few.

Each slice of BLOCK ids has a program, which sums its exponentials from its own peak. The row's last
program rescales those sums and adds them up, so the vocabulary's size alone fixes their order.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from lockstep_generator.kernels.cuda.language import (
    INFINITY,
    Block,
    Pointer,
    Scalar,
    last_to_arrive,
    load_from_l2,
    load_logits,
    log1p,
)
from lockstep_generator.kernels.cuda.scratch import Scratch

_LOW_BITS = tl.constexpr(0x7FFFFFFF)
_NO_TOKEN = tl.constexpr(-(2**63))


class Summaries(NamedTuple):
    """Of each slice: [rows, slices]."""

    peaks: Tensor
    ties: Tensor  # int32: how many tokens are at the peak
    rests: Tensor  # The sum of exp(logit - peak) over the others.
    ahead: Tensor  # int32: how many tokens rank above the scored one
    leaders: Tensor  # int64: the greatest sort key


def allocate(buffer: Tensor, slices: int) -> Summaries:
    dtypes = torch.float32, torch.int32, torch.float32, torch.int32, torch.int64
    return Summaries(*Scratch(buffer).take_rows([(dtype, slices) for dtype in dtypes]))


@triton.jit
def _sort_keys(x: Block, ids: Block, size: Scalar) -> Block:
    """Distinct integers that order tokens by logit and then by lowest id."""
    bits = tl.where(x == 0.0, 0, x.to(tl.int32, bitcast=True))  # -0.0 ties with 0.0.
    ordered = tl.where(bits < 0, bits ^ _LOW_BITS, bits)
    return tl.where(ids < size, ordered.to(tl.int64) << 32 | (_LOW_BITS - ids), _NO_TOKEN)


@triton.jit
def _list_best(
    logits: Pointer,
    size: Scalar,
    leaders: Block,
    count: Scalar,
    peak: Scalar,
    log_sum: Scalar,
    top_ids: Pointer,
    top_logprobs: Pointer,
    BLOCK: tl.constexpr,
) -> None:
    """Takes the best of the slices' leaders, again and again. Only its slice is read anew."""
    for place in range(count):
        winner = tl.max(leaders)
        token = _LOW_BITS - (winner & _LOW_BITS).to(tl.int32)
        tl.store(top_ids + place, token)
        tl.store(top_logprobs + place, (load_logits(logits, token, size) - peak) - log_sum)
        ids = token // BLOCK * BLOCK + tl.arange(0, BLOCK)
        rivals = _sort_keys(load_logits(logits, ids, size), ids, size)
        successor = tl.max(tl.where(rivals < winner, rivals, _NO_TOKEN))
        leaders = tl.where(leaders == winner, successor, leaders)


@triton.jit(do_not_specialize=["row_slots", "positions"])
def scale_prompt_logits(
    logits: Pointer,
    logits_stride: Scalar,
    size: Scalar,
    row_slots: Pointer,
    positions: Pointer,
    prompt_lengths: Pointer,
    temperatures: Pointer,
    BLOCK: tl.constexpr,
) -> None:
    """One program a row. The arithmetic is `truncation.scaled`'s, so the bits are sampling's."""
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(row_slots + row)
    if slot < 0:
        return
    temperature = tl.load(temperatures + slot)
    if (temperature > 0) & (tl.load(positions + row) + 1 < tl.load(prompt_lengths + slot)):
        logits += row * logits_stride
        peaks = tl.full((BLOCK,), -INFINITY, tl.float32)
        for start in range(0, size, BLOCK):
            peaks = tl.maximum(peaks, load_logits(logits, start + tl.arange(0, BLOCK), size))
        peak = tl.max(peaks)
        tl.debug_barrier()  # No thread may write a logit that another has yet to read.
        for start in range(0, size, BLOCK):
            ids = start + tl.arange(0, BLOCK)
            z = (load_logits(logits, ids, size) - peak) / temperature
            tl.store(logits + ids, z, mask=ids < size)


@triton.jit(
    do_not_specialize=[
        *("ids", "alternatives"),
        *("logprobs", "ranks", "top_ids", "top_logprobs", "top_stride"),
    ]
)
def score(
    logits: Pointer,
    logits_stride: Scalar,
    size: Scalar,
    summaries: tl.tuple,
    arrivals: Pointer,
    ids: Pointer,
    alternatives: Pointer,
    logprobs: Pointer,
    ranks: Pointer,
    top_ids: Pointer,
    top_logprobs: Pointer,
    top_stride: Scalar,
    BLOCK: tl.constexpr,
    SLICES: tl.constexpr,  # Up to a power of two.
) -> None:
    """The grid is [slices, rows]."""
    slices, row = tl.num_programs(0), tl.program_id(1).to(tl.int64)
    logits += row * logits_stride
    token, count = tl.load(ids + row), tl.load(alternatives + row)
    others, place = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), row * slices + tl.program_id(0)
    own, x = load_logits(logits, token, size), load_logits(logits, others, size)

    # The peak's own 1 is kept out of the sum, so that a near-certain token does not round to 0.0.
    slice_peak = tl.max(x)
    below = x - tl.where(slice_peak == -INFINITY, 0.0, slice_peak)
    tl.store(summaries.peaks + place, slice_peak)
    tl.store(summaries.ties + place, tl.sum((below == 0.0).to(tl.int32)))
    tl.store(summaries.rests + place, tl.sum(tl.where(below == 0.0, 0.0, tl.exp(below))))
    is_ahead = (x > own) | ((x == own) & (others < token))
    tl.store(summaries.ahead + place, tl.sum(is_ahead.to(tl.int32)))
    if count > 0:
        tl.store(summaries.leaders + place, tl.max(_sort_keys(x, others, size)))

    if last_to_arrive(arrivals + row, slices):
        each = tl.arange(0, SLICES)
        places, used = row * slices + each, each < slices
        peaks = load_from_l2(summaries.peaks + places, used, -INFINITY)
        ties = load_from_l2(summaries.ties + places, used, 0)
        rests = load_from_l2(summaries.rests + places, used, 0.0)
        peak = tl.max(peaks)
        rests = tl.where(peaks == peak, rests, (rests + ties.to(tl.float32)) * tl.exp(peaks - peak))
        other_peaks = tl.sum(tl.where(peaks == peak, ties, 0)) - 1
        log_sum = log1p(tl.sum(rests) + other_peaks.to(tl.float32))
        tl.store(logprobs + row, (own - peak) - log_sum)
        tl.store(ranks + row, tl.sum(load_from_l2(summaries.ahead + places, used, 0)) + 1)

        leaders = load_from_l2(summaries.leaders + places, used & (count > 0), _NO_TOKEN)
        top_ids += row * top_stride
        top_logprobs += row * top_stride
        _list_best(logits, size, leaders, count, peak, log_sum, top_ids, top_logprobs, BLOCK)
