"""Paged attention: one compiled kernel for prefill, decode and verification.

Positions are dealt out to LANES lanes in spans of SPAN, round and round. A lane's softmax runs over
its own positions in order, and the lanes are then folded in order, so every sum is fixed by
absolute position. A small batch gives each lane a program and leaves the fold to `merge`; a large
one does it all in one program. A block or lane that a query cannot see changes none of its bits:
the weights are 0 and the rescaling is by 1.
"""

import triton
import triton.language as tl

from lockstep_generator.kernels.cuda.cache import PAGE_SIZE, entry_offset
from lockstep_generator.kernels.cuda.language import INFINITY, Block, Pointer, Scalar

LANES = tl.constexpr(16)
SPAN = tl.constexpr(256)
_NO_PEAK = tl.constexpr(-1e30)  # Finite, so that two of them differ by 0 and not by NaN.


@triton.jit
def _fold(
    peak: Block, weight: Block, mixed: Block, lane_peak: Block, lane_weight: Block, lane: Block
) -> tuple[Block, Block, Block]:
    """A softmax is its highest score, its sum of weights, and its [queries, DIMS] of values."""
    highest = tl.maximum(peak, lane_peak)
    old, new = tl.exp2(peak - highest), tl.exp2(lane_peak - highest)
    return highest, weight * old + lane_weight * new, mixed * old[:, None] + lane * new[:, None]


@triton.jit
def _blocks_before(block: Scalar, lane: Scalar, BLOCK: tl.constexpr) -> Scalar:
    """How many of the blocks before this one are the lane's."""
    EACH: tl.constexpr = SPAN // BLOCK
    rounds, rest = block // (LANES * EACH), block % (LANES * EACH)
    return rounds * EACH + tl.minimum(tl.maximum(rest - lane * EACH, 0), EACH)


@triton.jit(do_not_specialize=["rows", "slots", "positions", "pages_stride", "window"])
def attend(
    qkv: Pointer,
    qkv_stride: Scalar,
    rows: Scalar,
    slots: Pointer,
    positions: Pointer,
    pages: Pointer,
    pages_stride: Scalar,
    keys: Pointer,
    values: Pointer,
    window: Scalar,
    scale: Scalar,  # Of a score, for an exponential in base 2.
    out: Pointer,
    out_stride: Scalar,
    lane_mixes: Pointer,  # [rows, heads, LANES, DIMS]
    lane_sums: Pointer,  # [rows, heads, LANES, 2]: peak, weight
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIMS: tl.constexpr,
    QUERIES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The grid is [rows, key-value heads, 1 or lanes].

    A tile holds one head's group of queries at ROWS positions of one slot, from a multiple of
    ROWS. The program of its first row in this batch computes it, and the others leave.
    """
    ROWS: tl.constexpr = QUERIES // GROUP
    first_row, head, first_lane = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    slot, first = tl.load(slots + first_row), tl.load(positions + first_row)
    slot_before = tl.load(slots + first_row - 1, mask=first_row > 0, other=-1)
    follows = (slot_before == slot) & (first % ROWS != 0)
    if (slot < 0) | follows | (first_lane * SPAN >= first + ROWS):
        return

    query = tl.arange(0, QUERIES)
    ahead = query // GROUP - first % ROWS
    row, position = first_row + ahead, first + ahead
    live = (query < ROWS * GROUP) & (ahead >= 0) & (row < rows)
    live &= tl.load(slots + row, mask=live, other=-1) == slot
    earliest, last = tl.maximum(first - window + 1, 0), tl.max(tl.where(live, position, 0))

    d = tl.arange(0, DIMS)[None, :]
    query_head = head * GROUP + query % GROUP
    column, wanted = query_head[:, None] * HEAD_DIM + d, live[:, None] & (d < HEAD_DIM)
    q = tl.load(qkv + row.to(tl.int64)[:, None] * qkv_stride + column, mask=wanted, other=0.0)
    pages += slot.to(tl.int64) * pages_stride

    spread = tl.num_programs(2) > 1
    end_lane = tl.where(spread, first_lane + 1, tl.minimum(last // SPAN + 1, LANES))
    peak = tl.full((QUERIES,), _NO_PEAK, tl.float32)
    weight = tl.zeros((QUERIES,), tl.float32)
    mixed = tl.zeros((QUERIES, DIMS), tl.float32)
    for lane in range(first_lane, end_lane):
        lane_peak = tl.full((QUERIES,), _NO_PEAK, tl.float32)
        lane_weight = tl.zeros((QUERIES,), tl.float32)
        lane_mixed = tl.zeros((QUERIES, DIMS), tl.float32)
        begin = _blocks_before(earliest // BLOCK, lane, BLOCK)
        for block in range(begin, _blocks_before(last // BLOCK + 1, lane, BLOCK)):
            skipped = block * BLOCK // SPAN * (LANES - 1) + lane  # Spans of the other lanes.
            at = skipped * SPAN + block * BLOCK + tl.arange(0, BLOCK)
            written = (at >= earliest) & (at <= last)  # The rest of a page may hold NaN.
            page = tl.load(pages + at // PAGE_SIZE, mask=written, other=0)
            entries = entry_offset(page, head, at, KV_HEADS, HEAD_DIM)[:, None] + d
            readable = written[:, None] & (d < HEAD_DIM)
            k = tl.load(keys + entries, mask=readable, other=0.0)
            v = tl.load(values + entries, mask=readable, other=0.0)

            scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
            distance = position[:, None] - at[None, :]
            scores = tl.where((distance >= 0) & (distance < window), scores, -INFINITY)
            highest = tl.maximum(lane_peak, tl.max(scores, axis=1))
            weights, old = tl.exp2(scores - highest[:, None]), tl.exp2(lane_peak - highest)
            lane_peak, lane_weight = highest, lane_weight * old + tl.sum(weights, axis=1)
            lane_mixed *= old[:, None]
            lane_mixed = tl.dot(weights.to(v.dtype), v, lane_mixed, input_precision="ieee")
        peak, weight, mixed = _fold(peak, weight, mixed, lane_peak, lane_weight, lane_mixed)

    if spread:
        place = (row * (KV_HEADS * GROUP) + query_head) * LANES + first_lane
        tl.store(lane_mixes + place[:, None] * DIMS + d, mixed, mask=live[:, None])
        tl.store(lane_sums + 2 * place, peak, mask=live)
        tl.store(lane_sums + 2 * place + 1, weight, mask=live)
    else:
        result = (mixed / weight[:, None]).to(out.dtype.element_ty)
        tl.store(out + row.to(tl.int64)[:, None] * out_stride + column, result, mask=wanted)


@triton.jit(do_not_specialize=["positions"])
def merge(
    positions: Pointer,
    lane_mixes: Pointer,
    lane_sums: Pointer,
    out: Pointer,
    out_stride: Scalar,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIMS: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
) -> None:
    """Folds the lanes that `attend` left apart. The grid is [rows, key-value heads]."""
    row = tl.program_id(0)
    position = tl.load(positions + row)
    if position < 0:
        return
    member, d = tl.arange(0, GROUP_BLOCK), tl.arange(0, DIMS)[None, :]
    query_head, live = tl.program_id(1) * GROUP + member, member < GROUP
    peak = tl.full((GROUP_BLOCK,), _NO_PEAK, tl.float32)
    weight = tl.zeros((GROUP_BLOCK,), tl.float32)
    mixed = tl.zeros((GROUP_BLOCK, DIMS), tl.float32)
    for lane in range(tl.minimum(position // SPAN + 1, LANES)):
        place = (row * (KV_HEADS * GROUP) + query_head) * LANES + lane
        lane_peak = tl.load(lane_sums + 2 * place, mask=live, other=0.0)
        lane_weight = tl.load(lane_sums + 2 * place + 1, mask=live, other=1.0)
        lane_mixed = tl.load(lane_mixes + place[:, None] * DIMS + d, mask=live[:, None], other=0.0)
        peak, weight, mixed = _fold(peak, weight, mixed, lane_peak, lane_weight, lane_mixed)
    result = (mixed / weight[:, None]).to(out.dtype.element_ty)
    target = out + row * out_stride + query_head[:, None] * HEAD_DIM + d
    tl.store(target, result, mask=live[:, None] & (d < HEAD_DIM))
