"""Chooses each row's experts, sorts the pairs with no atomics, and adds their results up again."""

import triton
import triton.language as tl

from lockstep_generator.kernels.cuda.language import (
    INFINITY,
    LIST_BLOCK,
    Block,
    Pointer,
    Scalar,
    sigmoid,
)
from lockstep_generator.kernels.routing import LOWEST_KEY

_LOWEST_KEY = tl.constexpr(LOWEST_KEY)


@triton.jit
def _better_groups(keys: Block, expert: Block, group: Block, GROUPS: tl.constexpr) -> Block:
    """For each expert, how many groups come before its own."""
    merits = tl.zeros_like(keys)
    for each in range(GROUPS):
        own = tl.where(group == each, keys, -INFINITY)
        second = tl.max(tl.where(expert == tl.argmax(own, 0), -INFINITY, own))
        merits = tl.where(group == each, tl.max(own) + second, merits)
    better = tl.zeros_like(expert)
    for each in range(GROUPS):
        merit = tl.max(tl.where(group == each, merits, -INFINITY))
        better += ((merit > merits) | ((merit == merits) & (each < group))).to(tl.int32)
    return better


@triton.jit(do_not_specialize=["experts", "experts_stride"])
def choose_experts(
    logits: Pointer,
    logits_stride: Scalar,
    bias: Pointer,  # Or None.
    gain: Scalar,
    experts: Pointer,
    experts_stride: Scalar,
    weights: Pointer,
    weights_stride: Scalar,
    COUNT: tl.constexpr,
    CHOSEN: tl.constexpr,
    NORMALIZED: tl.constexpr,
    SIGMOID: tl.constexpr,
    GROUPS: tl.constexpr,
    CHOSEN_GROUPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, expert = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = expert < COUNT
    keys = tl.load(logits + row * logits_stride + expert, mask=inside, other=-INFINITY)
    if SIGMOID:
        scores = sigmoid(keys)
        keys = scores
    else:
        scores = tl.exp(keys - tl.max(keys))
    if bias is not None:
        keys += tl.load(bias + expert, mask=inside, other=0.0)
    keys = tl.where(keys > _LOWEST_KEY, keys, _LOWEST_KEY)
    if GROUPS > 1:
        better = _better_groups(keys, expert, expert // (COUNT // GROUPS), GROUPS)
        keys = tl.where(better < CHOSEN_GROUPS, keys, _LOWEST_KEY)
    keys = tl.where(inside, keys, -INFINITY)

    place = tl.full((BLOCK,), -1, tl.int32)
    for each in range(CHOSEN):
        is_best = expert == tl.argmax(keys, 0)
        place, keys = tl.where(is_best, each, place), tl.where(is_best, -INFINITY, keys)
    if NORMALIZED:
        scores /= tl.sum(tl.where(place >= 0, scores, 0.0)) + 1e-20
    elif not SIGMOID:
        scores /= tl.sum(scores)
    tl.store(experts + row * experts_stride + place, expert, mask=place >= 0)
    tl.store(weights + row * weights_stride + place, scores * gain, mask=place >= 0)


@triton.jit
def _experts_of(
    experts: Pointer, stride: Scalar, pair: Block, pairs: Scalar, CHOSEN: tl.constexpr
) -> Block:
    at = experts + pair // CHOSEN * stride + pair % CHOSEN
    return tl.load(at, mask=pair < pairs, other=2**30)


@triton.jit(do_not_specialize=["experts", "experts_stride", "pairs"])
def sort_pairs(
    experts: Pointer,
    experts_stride: Scalar,
    pairs: Scalar,
    places: Pointer,
    sources: Pointer,
    groups: Pointer,
    CHOSEN: tl.constexpr,
) -> None:
    """A program counts the pairs of lower experts, then places its own. The last has none."""
    expert, first = tl.program_id(0), tl.zeros((), tl.int32)
    for start in range(0, pairs, LIST_BLOCK):
        pair = start + tl.arange(0, LIST_BLOCK)
        is_lower = _experts_of(experts, experts_stride, pair, pairs, CHOSEN) < expert
        first += tl.sum(is_lower.to(tl.int32))
    tl.store(groups + expert, first)
    for start in range(0, pairs, LIST_BLOCK):
        pair = start + tl.arange(0, LIST_BLOCK)
        is_own = _experts_of(experts, experts_stride, pair, pairs, CHOSEN) == expert
        place = first + tl.cumsum(is_own.to(tl.int32), 0) - 1
        tl.store(places + pair, place, mask=is_own)
        tl.store(sources + place, pair // CHOSEN, mask=is_own)
        first += tl.sum(is_own.to(tl.int32))


@triton.jit
def combine(
    results: Pointer,
    results_stride: Scalar,
    width: Scalar,
    places: Pointer,
    weights: Pointer,
    weights_stride: Scalar,
    out: Pointer,
    out_stride: Scalar,
    CHOSEN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The grid is [rows, blocks of a row]."""
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, sums = column < width, tl.zeros((BLOCK,), tl.float32)
    for each in tl.static_range(CHOSEN):
        place = tl.load(places + row * CHOSEN + each).to(tl.int64)
        result = tl.load(results + place * results_stride + column, mask=inside)
        sums += result * tl.load(weights + row * weights_stride + each)
    target = out + row * out_stride + column
    tl.store(target, tl.load(target, mask=inside) + sums, mask=inside)
