"""Chooses a token from each row of logits, without sorting it. A row has one program.

The program works on a copy of its row in global memory. Which thread touches which token differs
from pass to pass, so a barrier follows every pass that writes.
"""

import triton
import triton.language as tl

from lockstep_generator.data import noise
from lockstep_generator.kernels.cuda.language import (
    INFINITY,
    Block,
    Pointer,
    Scalar,
    load_logits,
    log1p,
)

_MIX64_A, _MIX64_B = tl.constexpr(noise.MIX64_A), tl.constexpr(noise.MIX64_B)
_MIX32_A, _MIX32_B = tl.constexpr(noise.MIX32_A), tl.constexpr(noise.MIX32_B)
_BELOW_ONE = tl.constexpr(noise.BELOW_ONE)
_INFINITY_BITS = tl.constexpr(0x7F800000)
_LIST_BLOCK = tl.constexpr(1024)  # Of a history, and of a list of biases or stop ids.


@triton.jit
def _mix64(x: Block) -> Block:
    x = (x ^ (x >> 30)) * _MIX64_A
    x = (x ^ (x >> 27)) * _MIX64_B
    return x ^ (x >> 31)


@triton.jit
def _mix32(x: Block) -> Block:
    x = (x ^ (x >> 16)) * _MIX32_A
    x = (x ^ (x >> 13)) * _MIX32_B
    return x ^ (x >> 16)


@triton.jit
def _position_key(slot_key: Scalar, history: Pointer, length: Scalar) -> Scalar:
    digests = tl.zeros((_LIST_BLOCK,), tl.uint64)
    for start in range(0, length, _LIST_BLOCK):
        at = start + tl.arange(0, _LIST_BLOCK)
        token = tl.load(history + at, mask=at < length, other=0)
        hashed = _mix64(slot_key ^ (at.to(tl.uint64) << 32 | token.to(tl.uint64)))
        digests = tl.where(at < length, digests + hashed, digests)
    return _mix64(slot_key ^ tl.sum(digests))


@triton.jit
def _gumbel(key: Scalar, ids: Block) -> Block:
    bits = _mix32(_mix32(ids.to(tl.uint32) ^ key.to(tl.uint32)) + (key >> 32).to(tl.uint32))
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, _BELOW_ONE)
    return -tl.log(-log1p(-u))


@triton.jit
def _bias(z: Pointer, size: Scalar, ids: Pointer, biases: Pointer, count: Scalar) -> None:
    for start in range(0, count, _LIST_BLOCK):
        entry = start + tl.arange(0, _LIST_BLOCK)
        token = tl.load(ids + entry, mask=entry < count, other=size)
        known = token < size  # A draft may lack some of the ids.
        biased = tl.load(z + token, mask=known) + tl.load(biases + entry, mask=known)
        tl.store(z + token, biased, mask=known)
    tl.debug_barrier()


@triton.jit
def _forbid(z: Pointer, size: Scalar, ids: Pointer, count: Scalar) -> None:
    for start in range(0, count, _LIST_BLOCK):
        entry = start + tl.arange(0, _LIST_BLOCK)
        token = tl.load(ids + entry, mask=entry < count, other=size)
        tl.store(z + token, -INFINITY, mask=token < size)
    tl.debug_barrier()


@triton.jit
def _penalise(
    z: Pointer,
    size: Scalar,
    seen: Pointer,
    history: Pointer,
    length: Scalar,
    prompt_length: Scalar,
    repetition: Scalar,
    frequency: Scalar,
    presence: Scalar,
    BLOCK: tl.constexpr,
) -> None:
    """`seen` gets 1 for a token of the prompt, plus 2 for each time it is in the output."""
    for start in range(0, size, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        tl.store(seen + ids, 0, mask=ids < size)
    tl.debug_barrier()
    for start in range(0, length, _LIST_BLOCK):
        at = start + tl.arange(0, _LIST_BLOCK)
        token = tl.load(history + at, mask=at < length, other=size)
        tl.atomic_or(seen + token, 1, mask=(token < size) & (at < prompt_length), sem="relaxed")
        tl.atomic_add(seen + token, 2, mask=(token < size) & (at >= prompt_length), sem="relaxed")
    tl.debug_barrier()
    for start in range(0, size, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        marks = tl.load(seen + ids, mask=ids < size, other=0, cache_modifier=".cg")
        x = load_logits(z, ids, size)
        x = tl.where(marks > 0, tl.where(x > 0, x / repetition, x * repetition), x)
        x = tl.where(marks > 1, x - (frequency * (marks >> 1).to(tl.float32) + presence), x)
        tl.store(z + ids, x, mask=ids < size)
    tl.debug_barrier()


@triton.jit
def _scale(
    z: Pointer, size: Scalar, temperature: Scalar, min_p: Scalar, BLOCK: tl.constexpr
) -> None:
    """Leaves the best at 0."""
    peaks = tl.full((BLOCK,), -INFINITY, tl.float32)
    for start in range(0, size, BLOCK):
        peaks = tl.maximum(peaks, load_logits(z, start + tl.arange(0, BLOCK), size))
    peak = tl.max(peaks)
    for start in range(0, size, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        x = (load_logits(z, ids, size) - peak) / temperature
        tl.store(z + ids, tl.where(tl.exp(x) < min_p, -INFINITY, x), mask=ids < size)
    tl.debug_barrier()


@triton.jit
def _level(depth: Scalar) -> Scalar:
    """A depth is the bits of a logit's distance below 0, which grow as the distance does."""
    return -depth.to(tl.float32, bitcast=True)


@triton.jit
def _mass(z: Pointer, size: Scalar, depth: Scalar, BLOCK: tl.constexpr) -> Scalar:
    sums, level = tl.zeros((BLOCK,), tl.float32), _level(depth)
    for start in range(0, size, BLOCK):
        x = load_logits(z, start + tl.arange(0, BLOCK), size)
        sums += tl.where(x >= level, tl.exp(x), 0.0)
    return tl.sum(sums)


@triton.jit
def _cut(
    z: Pointer,
    size: Scalar,
    high: Scalar,
    wanted: Scalar,
    BY_MASS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> Scalar:
    """The least depth, `high` at most, down to which the tokens' count or mass reaches `wanted`.

    Each pass quarters the range. A sum in a fixed order never falls when a term is added.
    """
    low = high * 0
    while low < high:
        b = low + (high - low) // 2
        a, c = low + (b - low) // 2, b + (high - b) // 2
        level_a, level_b, level_c = _level(a), _level(b), _level(c)
        to_a = tl.zeros((BLOCK,), tl.float32)
        to_b, to_c = to_a, to_a
        for start in range(0, size, BLOCK):
            x = load_logits(z, start + tl.arange(0, BLOCK), size)
            weight = tl.exp(x) if BY_MASS else 1.0
            to_a += tl.where(x >= level_a, weight, 0.0)
            to_b += tl.where(x >= level_b, weight, 0.0)
            to_c += tl.where(x >= level_c, weight, 0.0)
        if tl.sum(to_b) >= wanted:
            enough = tl.sum(to_a) >= wanted
            low, high = tl.where(enough, low, a + 1), tl.where(enough, a, b)
        else:
            enough = tl.sum(to_c) >= wanted
            low, high = tl.where(enough, b + 1, c + 1), tl.where(enough, c, high)
    return high


@triton.jit
def _choose(
    z: Pointer,
    size: Scalar,
    level: Scalar,
    noisy: Scalar,
    key: Scalar,
    logits: Pointer,
    keep_processed: Scalar,
    BLOCK: tl.constexpr,
) -> tuple[Scalar, Scalar]:
    """The best token down to `level`, the lowest id among equals, and its margin over the next."""
    best = tl.full((BLOCK,), -INFINITY, tl.float32)
    second, best_ids = best, tl.zeros((BLOCK,), tl.int32)
    for start in range(0, size, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        x = load_logits(z, ids, size)
        x = tl.where(x < level, -INFINITY, x)
        tl.store(logits + ids, x, mask=(ids < size) & keep_processed)
        if noisy:
            x += _gumbel(key, ids)
        better = x > best  # Never for NaN, so the id stays valid.
        second = tl.where(better, best, tl.where(x > second, x, second))
        best, best_ids = tl.where(better, x, best), tl.where(better, ids, best_ids)
    top = tl.max(best)
    token = tl.min(tl.where(best == top, best_ids, size))
    return token, top - tl.max(tl.where(best_ids == token, second, best))


@triton.jit(
    do_not_specialize=[
        *("row_slots", "positions", "ids", "margins"),
        *("tokens_stride", "bias_stride", "stop_stride", "masks_stride"),
    ]
)
def sample(
    logits: Pointer,
    logits_stride: Scalar,
    size: Scalar,
    row_slots: Pointer,
    positions: Pointer,
    slots: tl.tuple,  # `Slots`, with a pointer for each tensor.
    tokens_stride: Scalar,
    bias_stride: Scalar,
    stop_stride: Scalar,
    masks_stride: Scalar,
    scratch: Pointer,  # [rows, 2, logits_stride]
    ids: Pointer,
    margins: Pointer,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    slot, length = tl.load(row_slots + row).to(tl.int64), tl.load(positions + row) + 1
    if slot < 0:
        return
    logits += row * logits_stride
    z, history = scratch + 2 * row * logits_stride, slots.tokens + slot * tokens_stride
    constrained = tl.load(slots.constrained + slot) != 0
    allowed = (
        slots.masks + (tl.load(slots.mask_origin + slot) + length - 1).to(tl.int64) * masks_stride
    )
    for start in range(0, size, BLOCK):
        tokens = start + tl.arange(0, BLOCK)
        words = tl.load(allowed + (tokens >> 5), mask=(tokens < size) & constrained, other=-1)
        x = tl.where(
            ((words >> (tokens & 31)) & 1) != 0, load_logits(logits, tokens, size), -INFINITY
        )
        tl.store(z + tokens, x, mask=tokens < size)
    tl.debug_barrier()

    biases = slot * bias_stride
    count = tl.load(slots.bias_count + slot)
    _bias(z, size, slots.bias_ids + biases, slots.bias_values + biases, count)
    if length < tl.load(slots.min_length + slot):
        _forbid(z, size, slots.stop_ids + slot * stop_stride, tl.load(slots.stop_count + slot))
    repetition = tl.load(slots.repetition_penalty + slot)
    frequency = tl.load(slots.frequency_penalty + slot)
    presence = tl.load(slots.presence_penalty + slot)
    if (repetition != 1.0) | (frequency != 0.0) | (presence != 0.0):
        seen = (z + logits_stride).to(tl.pointer_type(tl.int32))
        prompt = tl.load(slots.prompt_length + slot)
        _penalise(z, size, seen, history, length, prompt, repetition, frequency, presence, BLOCK)

    temperature = tl.load(slots.temperature + slot)
    key = tl.load(slots.noise_key + slot).to(tl.uint64, bitcast=True)
    depth = tl.full((), _INFINITY_BITS, tl.int32)
    if temperature > 0:
        _scale(z, size, temperature, tl.load(slots.min_p + slot), BLOCK)
        top_k, top_p = tl.load(slots.top_k + slot), tl.load(slots.top_p + slot)
        if (top_k > 0) & (top_k < size):
            depth = _cut(z, size, depth, top_k.to(tl.float32), False, BLOCK)
        if top_p < 1:
            depth = _cut(z, size, depth, top_p * _mass(z, size, depth, BLOCK), True, BLOCK)
        key = _position_key(key, history, length)
    keep = tl.load(slots.keep_processed + slot) != 0
    token, margin = _choose(z, size, _level(depth), temperature > 0, key, logits, keep, BLOCK)
    tl.store(ids + row, token)
    tl.store(margins + row, margin)
