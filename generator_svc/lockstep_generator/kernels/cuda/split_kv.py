"""Decides, on the device, which of attention's tiles are split over several programs.

A tile is the queries of up to ROWS positions of one slot, from a multiple of ROWS. A work item is
a whole tile or one split of it. No choice made here moves a bit.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from lockstep_generator.kernels.cuda.language import Block, Pointer, Scalar
from lockstep_generator.kernels.cuda.scratch import Scratch

# Chunk i of a sequence's keys belongs to split i mod SPLITS. Both constants change the numerics.
CHUNK, SPLITS = tl.constexpr(256), tl.constexpr(16)
WHOLE = tl.constexpr(-1)  # In place of a work item's split.

PROGRAMS = 1024  # Attention's most: a few for each that the largest chips can hold at a time.
# Rows × heads that may have partial results. Full tiles of more would fill the chip unsplit.
_MOST_SPLIT_QUERIES = 8192
_KEYS_TO_PAY_FOR_A_ROW = tl.constexpr(32)  # Its partial results are written, then read.
_ROW_BLOCK, _TILE_BLOCK = tl.constexpr(512), tl.constexpr(128)


class Work(NamedTuple):
    """All int32. A partial row is one row's room for the results of its splits."""

    counts: Tensor  # [2]: how many items there are, and how many partial rows are in use
    first_rows: Tensor  # [tiles]
    last_rows: Tensor  # [tiles]
    items: Tensor  # [items, 4]: first row, last row, split, first partial row


class Partials(NamedTuple):
    """Each split's softmax, before it is normalized."""

    rows: Tensor  # int32 [partial rows]: whose they are
    sums: Tensor  # [partial rows, heads, SPLITS, 2]: the highest score, the sum of the weights
    mixes: Tensor  # [partial rows, heads, SPLITS, dims]: the weighted sum of the values


def allocate(buffer: Tensor, rows: int, heads: int, dims: int) -> tuple[Work, Partials]:
    scratch, splits, most = Scratch(buffer), SPLITS.value, _MOST_SPLIT_QUERIES // heads
    shapes = (2,), (rows,), (rows,), (rows + most * splits, 4)
    work = Work(*(scratch.take(torch.int32, *shape) for shape in shapes))
    owners = scratch.take(torch.int32, most)
    most = min(most, scratch.free_bytes // (4 * heads * splits * (2 + dims)))
    sums, mixes = (scratch.take(torch.float32, most, heads, splits, it) for it in (2, dims))
    return work, Partials(owners[:most], sums, mixes)


@triton.jit
def splits_of(position: Block) -> Block:
    """How many splits have a key up to this position."""
    return tl.minimum(position // CHUNK + 1, SPLITS)


@triton.jit
def _is_border(
    slots: Pointer, positions: Pointer, row: Block, rows: Scalar, ROWS: tl.constexpr
) -> Block:
    """Whether this row and the one before it cannot share a tile."""
    both = (row > 0) & (row < rows)
    position = tl.load(positions + row, mask=both, other=0)
    return (
        (position % ROWS == 0)
        | (tl.load(positions + row - 1, mask=both, other=0) != position - 1)
        | (tl.load(slots + row - 1, mask=both, other=0) != tl.load(slots + row, mask=both, other=0))
    )


@triton.jit
def _list_tiles(
    slots: Pointer,
    positions: Pointer,
    rows: Scalar,
    window: Scalar,
    work: tl.tuple,
    ROWS: tl.constexpr,
) -> tuple[Scalar, Scalar]:
    """Returns how many tiles there are, and how many keys they read in all."""
    tiles, keys = tl.zeros((), tl.int32), tl.zeros((), tl.int64)
    for start in range(0, rows, _ROW_BLOCK):
        row = start + tl.arange(0, _ROW_BLOCK)
        is_real = tl.load(slots + row, mask=row < rows, other=-1) >= 0
        position = tl.load(positions + row, mask=row < rows, other=0)
        first = is_real & _is_border(slots, positions, row, rows, ROWS)
        last = is_real & _is_border(slots, positions, row + 1, rows, ROWS)
        tile = tiles + tl.cumsum(first.to(tl.int32), 0) - 1
        tl.store(work.first_rows + tile, row, mask=first)
        tl.store(work.last_rows + tile, row, mask=last)
        tiles += tl.sum(first.to(tl.int32))
        keys += tl.sum(tl.where(last, tl.minimum(position + 1, window), 0).to(tl.int64))
    return tiles, keys


@triton.jit
def list_work(
    slots: Pointer,
    positions: Pointer,
    rows: Scalar,
    window: Scalar,
    work: tl.tuple,
    programs: Scalar,  # For each key-value head.
    partial_rows: Scalar,
    ROWS: tl.constexpr,
) -> None:
    """Splits each tile that is long for its rows, and that would hold up the rest of the batch.

    A tile may take no greater share of the partial rows than it has of the batch's keys. So they
    never run out, and a long sequence gets its share wherever it stands in the batch.
    """
    tiles, all_keys = _list_tiles(slots, positions, rows, window, work, ROWS)
    tl.debug_barrier()  # Each thread reads tiles that others listed.
    items, used_rows = tl.zeros((), tl.int32), tl.zeros((), tl.int32)
    for start in range(0, tiles, _TILE_BLOCK):
        tile = start + tl.arange(0, _TILE_BLOCK)
        first_row = tl.load(work.first_rows + tile, mask=tile < tiles, other=0)
        last_row = tl.load(work.last_rows + tile, mask=tile < tiles, other=0)
        last = tl.load(positions + last_row, mask=tile < tiles, other=0)
        height, keys = last_row - first_row + 1, tl.minimum(last + 1, window).to(tl.int64)
        is_split = keys > (height - 1) * _KEYS_TO_PAY_FOR_A_ROW + CHUNK
        is_split &= (keys * programs > all_keys) & (keys * partial_rows >= all_keys * height)

        own_items = tl.where(is_split, splits_of(last), (tile < tiles).to(tl.int32))
        own_rows = tl.where(is_split, height, 0)
        first_item = items + tl.cumsum(own_items, 0) - own_items
        first_partial = used_rows + tl.cumsum(own_rows, 0) - own_rows
        split = tl.arange(0, SPLITS)[None, :]
        item, listed = work.items + 4 * (first_item[:, None] + split), split < own_items[:, None]
        tl.store(item, first_row[:, None], mask=listed)
        tl.store(item + 1, last_row[:, None], mask=listed)
        tl.store(item + 2, tl.where(is_split[:, None], split, WHOLE), mask=listed)
        tl.store(item + 3, first_partial[:, None], mask=listed)
        items += tl.sum(own_items)
        used_rows += tl.sum(own_rows)
    tl.store(work.counts, items)
    tl.store(work.counts + 1, used_rows)
