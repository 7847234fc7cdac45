"""Log-softmax of a row of logits, read off at one token and at the best few."""

import triton
import triton.language as tl

from lockstep_generator.kernels.cuda.language import (
    INFINITY,
    Block,
    Pointer,
    Scalar,
    load_logits,
    log1p,
)

_LOW_BITS = tl.constexpr(0x7FFFFFFF)
_NOBODY = tl.constexpr(-(2**63))


@triton.jit
def _standings(logits: Pointer, ids: Block, size: Scalar) -> Block:
    """Distinct integers that order tokens by logit and then by lowest id."""
    x = load_logits(logits, ids, size)
    bits = tl.where(x == 0.0, 0, x.to(tl.int32, bitcast=True))  # -0.0 ties with 0.0.
    ordered = tl.where(bits < 0, bits ^ _LOW_BITS, bits)
    return tl.where(ids < size, ordered.to(tl.int64) << 32 | (_LOW_BITS - ids), _NOBODY)


@triton.jit
def _list_best(
    logits: Pointer,
    size: Scalar,
    count: Scalar,
    peak: Scalar,
    log_sum: Scalar,
    top_ids: Pointer,
    top_logprobs: Pointer,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """Keeps the best of each column of BLOCK. Only a winner's column is read again."""
    columns = tl.arange(0, BLOCK)
    leaders = tl.full((BLOCK,), _NOBODY, tl.int64)
    for start in range(0, size, BLOCK):
        leaders = tl.maximum(leaders, _standings(logits, start + columns, size))
    for place in range(count):
        winner = tl.max(leaders)
        token = _LOW_BITS - (winner & _LOW_BITS).to(tl.int32)
        tl.store(top_ids + place, token)
        tl.store(top_logprobs + place, (load_logits(logits, token, size) - peak) - log_sum)
        rivals = _standings(logits, token % BLOCK + BLOCK * tl.arange(0, BLOCKS), size)
        successor = tl.max(tl.where(rivals < winner, rivals, _NOBODY))
        leaders = tl.where(leaders == winner, successor, leaders)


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
    ids: Pointer,
    alternatives: Pointer,
    logprobs: Pointer,
    ranks: Pointer,
    top_ids: Pointer,
    top_logprobs: Pointer,
    top_stride: Scalar,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,  # How many cover the row, up to a power of two.
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits += row * logits_stride
    token = tl.load(ids + row)
    own = load_logits(logits, token, size)
    highest = tl.full((BLOCK,), -INFINITY, tl.float32)
    for start in range(0, size, BLOCK):
        highest = tl.maximum(highest, load_logits(logits, start + tl.arange(0, BLOCK), size))
    peak = tl.max(highest)

    # The peak's own 1 is kept out of the sum, so that a near-certain token does not round to 0.0.
    rest = tl.zeros((BLOCK,), tl.float32)
    peaks, ahead = tl.zeros((BLOCK,), tl.int32), tl.zeros((BLOCK,), tl.int32)
    for start in range(0, size, BLOCK):
        others = start + tl.arange(0, BLOCK)
        x = load_logits(logits, others, size)
        below = x - peak
        rest += tl.where(below == 0.0, 0.0, tl.exp(below))
        peaks += (below == 0.0).to(tl.int32)
        ahead += ((x > own) | ((x == own) & (others < token))).to(tl.int32)
    log_sum = log1p(tl.sum(rest) + (tl.sum(peaks) - 1).to(tl.float32))
    tl.store(logprobs + row, (own - peak) - log_sum)
    tl.store(ranks + row, tl.sum(ahead) + 1)

    count = tl.load(alternatives + row)
    if count > 0:
        top_ids += row * top_stride
        top_logprobs += row * top_stride
        _list_best(logits, size, count, peak, log_sum, top_ids, top_logprobs, BLOCK, BLOCKS)
