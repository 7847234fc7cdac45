"""LoRA's kernels. A tile of rows takes its adapters in turn, and each row keeps only its own.

The shrink is split-K at points that the inputs alone decide. It leaves the parts of each sum apart,
and the expand adds them in order, so no program waits for another.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from lockstep_generator.kernels import lora as layout
from lockstep_generator.kernels.cuda.language import Block, Pointer, Scalar

SHRINK_ROWS = 32  # One tile for every batch.
_MOST_SPLITS, _SHALLOWEST_SPLIT = 8, 512
_RANKS = tl.constexpr(layout.RANK_BLOCK)
_STEP = tl.constexpr(layout.INPUTS_BLOCK)


class LoraTables(NamedTuple):
    """A `LoraStack`'s tensors and sizes, and two tensors with a row for each row of the batch."""

    b: Pointer  # [places, columns, max_rank]
    ranks: Pointer
    part_of: Pointer
    columns: Scalar
    parts: Scalar
    max_rank: Scalar
    splits: Scalar
    adapters: Pointer
    shrunk: Pointer  # float32 [rows, splits, parts, max_rank]


def splits_of(inputs: int) -> int:
    return max(1, min(_MOST_SPLITS, inputs // _SHALLOWEST_SPLIT))


@triton.jit
def _shrunk_at(lora: LoraTables, row: Block, split: Scalar, part: Scalar, first: Scalar) -> Block:
    """[a block of ranks, rows] pointers."""
    rows = ((row * lora.splits + split) * lora.parts + part) * lora.max_rank
    return lora.shrunk + rows[None, :] + (first + tl.arange(0, _RANKS))[:, None]


@triton.jit(do_not_specialize=["rows"])
def shrink(
    x: Pointer,
    x_stride: Scalar,
    rows: Scalar,
    inputs: Scalar,
    a: Pointer,
    a_stride: Scalar,
    lora: LoraTables,
    ROWS: tl.constexpr,
) -> None:
    """A·x. The grid is [tiles of rows, blocks of ranks × parts, splits]."""
    row, k = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, _STEP)
    first, part = tl.program_id(1) // lora.parts * _RANKS, tl.program_id(1) % lora.parts
    depth = tl.cdiv(inputs, lora.splits * _STEP) * _STEP
    start = tl.program_id(2) * depth
    end = tl.minimum(start + depth, inputs)
    x_rows = x + row.to(tl.int64)[None, :] * x_stride + k[:, None]

    adapters = tl.load(lora.adapters + row, mask=row < rows, other=0)
    waiting = tl.where(first < tl.load(lora.ranks + adapters * lora.parts + part), adapters, 0)
    adapter = tl.max(waiting)
    while adapter > 0:
        own = (waiting == adapter)[None, :]
        ranks = ((adapter - 1) * lora.parts + part) * lora.max_rank + first + tl.arange(0, _RANKS)
        weights = a + ranks.to(tl.int64)[:, None] * a_stride + k[None, :]
        sums = tl.zeros((_RANKS, ROWS), tl.float32)
        for at in range(start, end, _STEP):
            columns = tl.load(x_rows + at, mask=own & (at + k[:, None] < inputs), other=0.0)
            sums = tl.dot(tl.load(weights + at), columns, sums, input_precision="ieee")
        tl.store(_shrunk_at(lora, row, tl.program_id(2), part, first), sums, mask=own)
        waiting = tl.where(waiting == adapter, 0, waiting)
        adapter = tl.max(waiting)


@triton.jit
def expand(sums: Block, lora: LoraTables, output: Block, row: Block, live: Block) -> Block:
    """A matmul's sums, [OUTPUTS, ROWS], plus B·(A·x). Other rows' sums pass through untouched."""
    part_of = tl.load(lora.part_of + output).to(tl.int32)
    adapters = tl.load(lora.adapters + row, mask=live, other=0)
    for part in range(tl.min(part_of), tl.max(part_of) + 1):
        ranks = tl.load(lora.ranks + adapters * lora.parts + part)
        for first in range(0, tl.max(ranks), _RANKS):
            waiting = tl.where(first < ranks, adapters, 0)
            shrunk = tl.zeros((_RANKS, row.shape[0]), tl.float32)
            for split in range(lora.splits):
                places = _shrunk_at(lora, row, split, part, first)
                shrunk += tl.load(places, mask=(waiting > 0)[None, :], other=0.0)
            rounded = shrunk.to(lora.b.dtype.element_ty)
            adapter = tl.max(waiting)
            while adapter > 0:
                columns = ((adapter - 1) * lora.columns + output).to(tl.int64) * lora.max_rank
                b = tl.load(lora.b + columns[:, None] + (first + tl.arange(0, _RANKS))[None, :])
                own = (part_of == part)[:, None] & (waiting == adapter)[None, :]
                sums = tl.where(own, tl.dot(b, rounded, sums, input_precision="ieee"), sums)
                waiting = tl.where(waiting == adapter, 0, waiting)
                adapter = tl.max(waiting)
    return sums


@triton.jit(do_not_specialize=["tokens_stride", "slots", "positions"])
def embed_lora(
    tokens: Pointer,  # None for a table of positions.
    tokens_stride: Scalar,
    slots: Pointer,
    positions: Pointer,
    adapters: Pointer,
    ranks: Pointer,
    max_rank: Scalar,
    a: Pointer,
    a_stride: Scalar,
    entries: Scalar,
    b: Pointer,
    width: Scalar,
    out: Pointer,
    out_stride: Scalar,
    BLOCK: tl.constexpr,
) -> None:
    """A's column for the token stands in for A·x. A padding row has no adapter."""
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    adapter, entry = tl.load(adapters + row).to(tl.int64), tl.load(positions + row)
    if tokens is not None:
        slot = tl.load(slots + row).to(tl.int64)
        entry = tl.load(tokens + slot * tokens_stride + entry, mask=adapter > 0, other=0)
    target, inside = out + row * out_stride + column, column < width
    values = tl.load(target, mask=inside)
    for r in range(tl.where(entry < entries, tl.load(ranks + adapter), 0)):
        at = (adapter - 1) * max_rank + r
        values += tl.load(a + at * a_stride + entry) * tl.load(b + at * width + column, mask=inside)
    tl.debug_barrier()  # In a narrow row, several threads read what one of them overwrites.
    tl.store(target, values, mask=inside)
