"""The first pass of sampling: masks, biases and penalties, on a copy of the logits.

A program has one slice of one row. Which thread touches which token differs from step to step, so a
barrier stands between a step that writes the copy and the next.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from lockstep_generator.kernels.cuda import gumbel, truncation
from lockstep_generator.kernels.cuda.language import (
    INFINITY,
    LIST_BLOCK,
    Block,
    Pointer,
    Scalar,
    last_to_arrive,
    load_from_l2,
    load_logits,
)
from lockstep_generator.kernels.cuda.scratch import Scratch
from lockstep_generator.kernels.cuda.truncation import BINS, GROUPS


class Workspace(NamedTuple):
    """What sampling's kernels hand to each other. All but the first two are small."""

    logits: Tensor  # [rows, slices, BLOCK]: processed, and -inf past the vocabulary
    seen: Tensor  # int32, the same shape: see `_penalized`
    maxima: Tensor  # [rows, slices, GROUPS]: the best logit of each group of ids
    digests: Tensor  # int64 [rows, slices]: shares of the history's hash
    keys: Tensor  # int64 [rows]: of the noise
    peaks: Tensor  # [rows]: the best logit
    histograms: Tensor  # int64 [rows, BINS]; this and the next three are `truncation`'s
    low: Tensor  # int32 [rows]
    high: Tensor  # int32 [rows]
    wanted: Tensor  # int64 [rows]
    best: Tensor  # [rows, slices]: of logit plus noise
    second: Tensor  # [rows, slices]
    best_ids: Tensor  # int32 [rows, slices]


def allocate(buffer: Tensor, slices: int, block: int) -> Workspace:
    """For as many rows as fit."""
    real, int32, int64 = torch.float32, torch.int32, torch.int64
    widths = (
        *((real, slices * block), (int32, slices * block), (real, slices * GROUPS.value)),
        *((int64, slices), (int64, 1), (real, 1)),
        *((int64, BINS.value), (int32, 1), (int32, 1), (int64, 1)),
        *((real, slices), (real, slices), (int32, slices)),
    )
    return Workspace(*Scratch(buffer).take_rows(widths))


@triton.jit
def _within(
    ids: Pointer, entry: Block, count: Scalar, first: Scalar, end: Scalar
) -> tuple[Block, Block]:
    """Entries of a list of ids, and which of them are in the slice. A draft may lack some ids."""
    token = tl.load(ids + entry, mask=entry < count, other=-1)
    return token, (token >= first) & (token < end)


@triton.jit
def _bias(
    z: Pointer, first: Scalar, end: Scalar, ids: Pointer, biases: Pointer, count: Scalar
) -> None:
    for start in range(0, count, LIST_BLOCK):
        entry = start + tl.arange(0, LIST_BLOCK)
        token, own = _within(ids, entry, count, first, end)
        biased = tl.load(z + token, mask=own) + tl.load(biases + entry, mask=own)
        tl.store(z + token, biased, mask=own)
    tl.debug_barrier()


@triton.jit
def _forbid(z: Pointer, first: Scalar, end: Scalar, ids: Pointer, count: Scalar) -> None:
    for start in range(0, count, LIST_BLOCK):
        token, own = _within(ids, start + tl.arange(0, LIST_BLOCK), count, first, end)
        tl.store(z + token, -INFINITY, mask=own)
    tl.debug_barrier()


@triton.jit
def _penalized(
    x: Block,
    first: Scalar,
    end: Scalar,
    seen: Pointer,
    history: Pointer,
    length: Scalar,
    prompt_length: Scalar,
    repetition: Scalar,
    frequency: Scalar,
    presence: Scalar,
) -> Block:
    """`seen` gets 1 for a token of the prompt, plus 2 for each time it is in the output."""
    ids = first + tl.arange(0, x.shape[0])
    tl.store(seen + ids, 0)
    tl.debug_barrier()
    for start in range(0, length, LIST_BLOCK):
        at = start + tl.arange(0, LIST_BLOCK)
        token, own = _within(history, at, length, first, end)
        tl.atomic_or(seen + token, 1, mask=own & (at < prompt_length), sem="relaxed")
        tl.atomic_add(seen + token, 2, mask=own & (at >= prompt_length), sem="relaxed")
    tl.debug_barrier()
    marks = load_from_l2(seen + ids, ids < end, 0)  # Atomics are done there.
    x = tl.where(marks > 0, tl.where(x > 0, x / repetition, x * repetition), x)
    return tl.where(marks > 1, x - (frequency * (marks >> 1).to(tl.float32) + presence), x)


@triton.jit(
    do_not_specialize=[
        *("row_slots", "positions"),
        *("tokens_stride", "bias_stride", "stop_stride", "masks_stride"),
    ]
)
def process(
    row_slots: Pointer,
    slots: tl.tuple,  # `Slots`, with a pointer for each tensor.
    space: tl.tuple,  # `Workspace`
    arrivals: Pointer,
    size: Scalar,
    logits: Pointer,
    logits_stride: Scalar,
    positions: Pointer,
    tokens_stride: Scalar,
    bias_stride: Scalar,
    stop_stride: Scalar,
    masks_stride: Scalar,
    BLOCK: tl.constexpr,
    SLICES: tl.constexpr,  # Up to a power of two.
) -> None:
    """The grid is [slices, rows]. Unless a row is greedy, its last program readies the rest."""
    own, slices, row = tl.program_id(0), tl.num_programs(0), tl.program_id(1).to(tl.int64)
    slot = tl.load(row_slots + row).to(tl.int64)
    if slot < 0:
        return
    history, length = slots.tokens + slot * tokens_stride, tl.load(positions + row) + 1
    first, z = own * BLOCK, space.logits + row * slices * BLOCK
    ids, end = first + tl.arange(0, BLOCK), tl.minimum(first + BLOCK, size)

    x = load_logits(logits + row * logits_stride, ids, size)
    if tl.load(slots.constrained + slot) != 0:
        mask_row = (tl.load(slots.mask_origin + slot) + length - 1).to(tl.int64)
        words = tl.load(slots.masks + mask_row * masks_stride + (ids >> 5), mask=ids < size)
        x = tl.where(((words >> (ids & 31)) & 1) != 0, x, -INFINITY)

    biases, too_short = tl.load(slots.bias_count + slot), length < tl.load(slots.min_length + slot)
    if (biases > 0) | too_short:
        tl.store(z + ids, x)
        tl.debug_barrier()
        entries = slot * bias_stride
        _bias(z, first, end, slots.bias_ids + entries, slots.bias_values + entries, biases)
        stops = tl.where(too_short, tl.load(slots.stop_count + slot), 0)
        _forbid(z, first, end, slots.stop_ids + slot * stop_stride, stops)
        x = tl.load(z + ids)
        tl.debug_barrier()

    repetition = tl.load(slots.repetition_penalty + slot)
    frequency = tl.load(slots.frequency_penalty + slot)
    presence = tl.load(slots.presence_penalty + slot)
    if (repetition != 1.0) | (frequency != 0.0) | (presence != 0.0):
        seen, prompt = space.seen + row * slices * BLOCK, tl.load(slots.prompt_length + slot)
        x = _penalized(
            x, first, end, seen, history, length, prompt, repetition, frequency, presence
        )
    tl.store(z + ids, x)

    if tl.load(slots.temperature + slot) > 0:
        maxima = space.maxima + row * slices * GROUPS + tl.arange(0, GROUPS)
        tl.store(maxima + own * GROUPS, tl.max(tl.reshape(x, (BLOCK // GROUPS, GROUPS)), axis=0))
        slot_key, digests = tl.load(slots.noise_key + slot), space.digests + row * slices
        tl.store(digests + own, gumbel.digest(slot_key, history, length, own, slices))
        if last_to_arrive(arrivals + row, slices):
            each = tl.arange(0, SLICES)
            digest = tl.sum(load_from_l2(digests + each, each < slices, 0))
            tl.store(space.keys + row, gumbel.position_key(slot_key, digest))
            all_maxima = maxima[None, :] + each[:, None] * GROUPS
            best = tl.max(load_from_l2(all_maxima, each[:, None] < slices, -INFINITY), axis=0)
            tl.store(space.peaks + row, tl.max(best))
            truncation.begin(space, row, slots, slot, size, best)
