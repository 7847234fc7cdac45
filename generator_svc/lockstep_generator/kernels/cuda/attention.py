"""Paged attention: one compiled kernel for prefill, decode and verification.

It is split-KV as in flash-decoding, but at fixed positions: chunk i of CHUNK keys belongs to split
i mod SPLITS. Each split's online softmax takes its keys in order, BLOCK at a time, and the splits
are then merged in order, so absolute position fixes every sum. One program may compute all of a
tile's splits, or each may have its own and leave the rest to `merge`: see `split_kv`. A block or
split that a query cannot see changes none of its bits: the weights are 0 and the rescaling is by 1.
"""

import math

import triton
import triton.language as tl

from lockstep_generator.kernels.cuda.cache import PAGE_SIZE, entry_offset
from lockstep_generator.kernels.cuda.language import INFINITY, Block, Pointer, Scalar, soft_capped
from lockstep_generator.kernels.cuda.split_kv import CHUNK, SPLITS, WHOLE, splits_of

_NO_PEAK = tl.constexpr(-1e30)  # Finite, so that two of them differ by 0 and not by NaN.
_LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def _no_keys(QUERIES: tl.constexpr, DIMS: tl.constexpr) -> tuple[Block, Block, Block]:
    """A partial softmax is its highest score, its sum of weights, and its weighted values."""
    peak, weight = tl.full((QUERIES,), _NO_PEAK, tl.float32), tl.zeros((QUERIES,), tl.float32)
    return peak, weight, tl.zeros((QUERIES, DIMS), tl.float32)


@triton.jit
def _merged(
    peak: Block, weight: Block, mixed: Block, next_peak: Block, next_weight: Block, next_mix: Block
) -> tuple[Block, Block, Block]:
    highest = tl.maximum(peak, next_peak)
    old, new = tl.exp2(peak - highest), tl.exp2(next_peak - highest)
    return highest, weight * old + next_weight * new, mixed * old[:, None] + next_mix * new[:, None]


@triton.jit
def _normalized(
    peak: Block, weight: Block, mixed: Block, sinks: Pointer, head: Block, live: Block
) -> Block:
    if sinks is not None:
        weight += tl.exp2(tl.load(sinks + head, mask=live, other=0.0) * _LOG2_E - peak)
    return mixed / weight[:, None]


@triton.jit
def _blocks_before(block: Scalar, split: Scalar, BLOCK: tl.constexpr) -> Scalar:
    """How many of the blocks before this one belong to the split."""
    EACH: tl.constexpr = CHUNK // BLOCK
    rounds, rest = block // (SPLITS * EACH), block % (SPLITS * EACH)
    return rounds * EACH + tl.minimum(tl.maximum(rest - split * EACH, 0), EACH)


@triton.jit(do_not_specialize=["slots", "positions", "pages_stride", "window"])
def attend(
    qkv: Pointer,
    qkv_stride: Scalar,
    slots: Pointer,
    positions: Pointer,
    pages: Pointer,
    pages_stride: Scalar,
    keys: Pointer,
    values: Pointer,
    window: Scalar,
    work: tl.tuple,  # `split_kv.Work`
    scale: Scalar,  # Of a score, for an exponential in base 2.
    cap: Scalar,  # In that base too, or None.
    sinks: Pointer,  # Or None.
    partials: tl.tuple,  # `split_kv.Partials`
    out: Pointer,
    out_stride: Scalar,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIMS: tl.constexpr,
    QUERIES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The grid is [key-value heads, any number of programs], which share out the work items.

    They start from the last item, since a prefill chunk's last tiles are its longest.
    """
    ROWS: tl.constexpr = QUERIES // GROUP
    head, items = tl.program_id(0), tl.load(work.counts)
    for turn in range(tl.program_id(1), items, tl.num_programs(1)):
        item = work.items + 4 * (items - 1 - turn)
        first_row, last_row, own_split = tl.load(item), tl.load(item + 1), tl.load(item + 2)
        first = tl.load(positions + first_row)
        earliest, last = tl.maximum(first - window + 1, 0), first + last_row - first_row
        page_table = pages + tl.load(slots + first_row).to(tl.int64) * pages_stride

        # A query's place in the tile follows from its position, not from its row in the batch.
        query, d = tl.arange(0, QUERIES), tl.arange(0, DIMS)[None, :]
        ahead = query // GROUP - first % ROWS
        row, position = first_row + ahead, first + ahead
        live, query_head = (ahead >= 0) & (row <= last_row), head * GROUP + query % GROUP
        column, wanted = query_head[:, None] * HEAD_DIM + d, live[:, None] & (d < HEAD_DIM)
        q = tl.load(qkv + row.to(tl.int64)[:, None] * qkv_stride + column, mask=wanted, other=0.0)

        peak, weight, mixed = _no_keys(QUERIES, DIMS)
        end_split = tl.where(own_split == WHOLE, splits_of(last), own_split + 1)
        for split in range(tl.maximum(own_split, 0), end_split):
            split_peak, split_weight, split_mix = _no_keys(QUERIES, DIMS)
            begin = _blocks_before(earliest // BLOCK, split, BLOCK)
            for block in range(begin, _blocks_before(last // BLOCK + 1, split, BLOCK)):
                skipped = block * BLOCK // CHUNK * (SPLITS - 1) + split  # Other splits' chunks.
                at = skipped * CHUNK + block * BLOCK + tl.arange(0, BLOCK)
                written = (at >= earliest) & (at <= last)  # The rest of a page may hold NaN.
                page = tl.load(page_table + at // PAGE_SIZE, mask=written, other=0)
                entries = entry_offset(page, head, at, KV_HEADS, HEAD_DIM)[:, None] + d
                readable = written[:, None] & (d < HEAD_DIM)
                k = tl.load(keys + entries, mask=readable, other=0.0)
                v = tl.load(values + entries, mask=readable, other=0.0)

                scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
                if cap is not None:
                    scores = soft_capped(scores, cap)
                distance = position[:, None] - at[None, :]
                scores = tl.where((distance >= 0) & (distance < window), scores, -INFINITY)
                highest = tl.maximum(split_peak, tl.max(scores, axis=1))
                weights, old = tl.exp2(scores - highest[:, None]), tl.exp2(split_peak - highest)
                split_peak, split_weight = highest, split_weight * old + tl.sum(weights, axis=1)
                split_mix *= old[:, None]
                split_mix = tl.dot(weights.to(v.dtype), v, split_mix, input_precision="ieee")
            peak, weight, mixed = _merged(peak, weight, mixed, split_peak, split_weight, split_mix)

        if own_split == WHOLE:
            result = _normalized(peak, weight, mixed, sinks, query_head, live)
            result = result.to(out.dtype.element_ty)
            tl.store(out + row.to(tl.int64)[:, None] * out_stride + column, result, mask=wanted)
        else:
            partial_row = tl.load(item + 3) + ahead
            place = (partial_row * (KV_HEADS * GROUP) + query_head) * SPLITS + own_split
            tl.store(partials.mixes + place[:, None] * DIMS + d, mixed, mask=live[:, None])
            tl.store(partials.sums + 2 * place, peak, mask=live)
            tl.store(partials.sums + 2 * place + 1, weight, mask=live)
            tl.store(partials.rows + partial_row, row, mask=live & (query_head + own_split == 0))


@triton.jit(do_not_specialize=["positions"])
def merge(
    positions: Pointer,
    work: tl.tuple,
    sinks: Pointer,
    partials: tl.tuple,
    out: Pointer,
    out_stride: Scalar,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIMS: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
) -> None:
    """Merges the splits that `attend` left apart. The grid is [partial rows, key-value heads]."""
    partial_row = tl.program_id(0)
    if partial_row >= tl.load(work.counts + 1):
        return
    row = tl.load(partials.rows + partial_row).to(tl.int64)
    member, d = tl.arange(0, GROUP_BLOCK), tl.arange(0, DIMS)[None, :]
    query_head, live = tl.program_id(1) * GROUP + member, member < GROUP
    peak, weight, mixed = _no_keys(GROUP_BLOCK, DIMS)
    for split in range(splits_of(tl.load(positions + row))):
        place = (partial_row * (KV_HEADS * GROUP) + query_head) * SPLITS + split
        split_peak = tl.load(partials.sums + 2 * place, mask=live, other=0.0)
        split_weight = tl.load(partials.sums + 2 * place + 1, mask=live, other=1.0)
        entries = partials.mixes + place[:, None] * DIMS + d
        split_mix = tl.load(entries, mask=live[:, None], other=0.0)
        peak, weight, mixed = _merged(peak, weight, mixed, split_peak, split_weight, split_mix)
    result = _normalized(peak, weight, mixed, sinks, query_head, live).to(out.dtype.element_ty)
    target = out + row * out_stride + query_head[:, None] * HEAD_DIM + d
    tl.store(target, result, mask=live[:, None] & (d < HEAD_DIM))
