"""LoRA's kernels. Neighbouring rows that have one adapter go four at a time, for speed alone."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor

from lockstep_generator.kernels.cpu.compiler import inline
from lockstep_generator.kernels.cpu.elementary import load_within
from lockstep_generator.kernels.cpu.pointers import Pointer, prefetch
from lockstep_generator.kernels.cpu.tables import row_of
from lockstep_generator.kernels.cpu.vectors import (
    LANES,
    Vector,
    fma,
    full,
    load,
    store,
    total,
    where,
    zeros,
)
from lockstep_generator.kernels.lora import RANK_BLOCK

SHRINK_ROWS = 16  # Of one work item.
SHRINK_SHARES = RANK_BLOCK // 4  # Work items for each part, which take turns at four ranks.

Four: TypeAlias = tuple[Vector, Vector, Vector, Vector]
Tables: TypeAlias = Any  # `LoraTables`, as `row_of` takes them.


class LoraTables(NamedTuple):
    """A `LoraStack`'s tensors, and two with a row for each row of the batch."""

    a: Tensor
    b: Tensor
    ranks: Tensor
    part_of: Tensor
    adapters: Tensor
    shrunk: Tensor  # [rows, parts, max_rank]: A·x


@inline
def _four_alike(adapters: Pointer, row: int, end: int) -> bool:
    """Whether four rows from this one on have the same adapter."""
    own = adapters + row
    return bool(row + 4 <= end and own[0] == own[1] and own[0] == own[2] and own[0] == own[3])


@inline
def _load_four(start: Pointer, stride: int) -> Four:
    first, second = load(start, LANES), load(start + stride, LANES)
    return first, second, load(start + 2 * stride, LANES), load(start + 3 * stride, LANES)


@inline
def _add_products(sums: Four, x: Vector, a: Four) -> Four:
    first, second = fma(x, a[0], sums[0]), fma(x, a[1], sums[1])
    return first, second, fma(x, a[2], sums[2]), fma(x, a[3], sums[3])


@inline
def _store_totals(sums: Four, out: Pointer) -> None:
    out[0], out[1], out[2], out[3] = total(sums[0]), total(sums[1]), total(sums[2]), total(sums[3])


@inline
def _shrink_one(x: Pointer, inputs: int, a: Pointer, a_stride: int, out: Pointer) -> None:
    sums = full(0.0), full(0.0), full(0.0), full(0.0)
    for k in range(0, inputs, LANES):
        sums = _add_products(sums, load_within(x, k, inputs, 0.0), _load_four(a + k, a_stride))
    _store_totals(sums, out)


@inline
def _shrink_four(
    x: Pointer, x_stride: int, inputs: int, a: Pointer, a_stride: int, out: Pointer, out_stride: int
) -> None:
    first = second = third = fourth = full(0.0), full(0.0), full(0.0), full(0.0)
    for k in range(0, inputs, LANES):
        weights = _load_four(a + k, a_stride)
        first = _add_products(first, load_within(x, k, inputs, 0.0), weights)
        second = _add_products(second, load_within(x + x_stride, k, inputs, 0.0), weights)
        third = _add_products(third, load_within(x + 2 * x_stride, k, inputs, 0.0), weights)
        fourth = _add_products(fourth, load_within(x + 3 * x_stride, k, inputs, 0.0), weights)
    _store_totals(first, out)
    _store_totals(second, out + out_stride)
    _store_totals(third, out + 2 * out_stride)
    _store_totals(fourth, out + 3 * out_stride)


def shrink(
    item: int,
    _: Pointer,
    lora: Tables,
    parts: int,
    max_rank: int,
    a_stride: int,
    x: Pointer,
    x_stride: int,
    rows: int,
    inputs: int,
) -> None:
    """A·x for some rows, one part, and every fourth group of four ranks."""
    tile, within = divmod(item, parts * SHRINK_SHARES)
    part, share = divmod(within, SHRINK_SHARES)
    adapters, row = row_of(lora, 0).adapters, tile * SHRINK_ROWS
    end = min(row + SHRINK_ROWS, rows)
    while row < end:
        adapter, four = adapters[row], _four_alike(adapters, row, end)
        for rank in range(4 * share, row_of(lora, adapter).ranks[part], RANK_BLOCK):
            at, own_x = part * max_rank + rank, x + row * x_stride
            a, out = row_of(lora, adapter - 1).a + at * a_stride, row_of(lora, row).shrunk + at
            if four:
                _shrink_four(own_x, x_stride, inputs, a, a_stride, out, parts * max_rank)
            else:
                _shrink_one(own_x, inputs, a, a_stride, out)
        row += 4 if four else 1


@inline
def prefetch_b(lora: Tables, max_rank: int, panel: int, width: int, rows: int) -> None:
    """Ask for a panel of each adapter's B, so that it arrives while the matmul runs."""
    adapters, part = row_of(lora, 0).adapters, int(row_of(lora, panel * width).part_of[0])
    for row in range(rows):
        if row == 0 or adapters[row] != adapters[row - 1]:
            b = row_of(lora, adapters[row] - 1).b + panel * max_rank * width
            for at in range(0, row_of(lora, adapters[row]).ranks[part] * width, 16):
                prefetch(b + at, 16, 2)


def expand_for(width: int) -> Callable[..., None]:
    """The expand for a matmul whose panels have `width` columns.

    It takes half a panel at a time, since a gated panel's halves are two parts.
    """
    half = width // 2

    @inline
    def add(sums: Pointer, own: Vector, delta: Vector) -> None:
        before = load(sums, half)
        store(sums, where(own, before + delta, before))

    @inline
    def expand_one(sums: Pointer, own: Vector, shrunk: Pointer, b: Pointer, rank: int) -> None:
        delta = zeros(half)
        for r in range(rank):
            delta = fma(shrunk[r], load(b + r * width, half), delta)
        add(sums, own, delta)

    @inline
    def expand_four(
        sums: Pointer, own: Vector, shrunk: Pointer, stride: int, b: Pointer, rank: int
    ) -> None:
        first = second = third = fourth = zeros(half)
        for r in range(rank):
            weights = load(b + r * width, half)
            first = fma(shrunk[r], weights, first)
            second = fma(shrunk[stride + r], weights, second)
            third = fma(shrunk[2 * stride + r], weights, third)
            fourth = fma(shrunk[3 * stride + r], weights, fourth)
        add(sums, own, first)
        add(sums + width, own, second)
        add(sums + 2 * width, own, third)
        add(sums + 3 * width, own, fourth)

    @inline
    def expand(
        lora: Tables, parts: int, max_rank: int, panel: int, start: int, end: int, sums: Pointer
    ) -> None:
        """Add B·(A·x) to a panel's sums, [rows from `start` to `end`, width]."""
        adapters = row_of(lora, 0).adapters
        for column in range(0, width, half):
            part_of = row_of(lora, panel * width + column).part_of
            for part in range(int(part_of[0]), int(part_of[half - 1]) + 1):
                own, row = load(part_of, half) == part, start
                while row < end:
                    adapter, four = adapters[row], _four_alike(adapters, row, end)
                    rank = row_of(lora, adapter).ranks[part]
                    b = row_of(lora, adapter - 1).b + (panel * max_rank * width + column)
                    shrunk = row_of(lora, row).shrunk + part * max_rank
                    target = sums + ((row - start) * width + column)
                    if rank > 0 and four:
                        expand_four(target, own, shrunk, parts * max_rank, b, rank)
                    elif rank > 0:
                        expand_one(target, own, shrunk, b, rank)
                    row += 4 if four else 1

    return expand


def embed_lora(
    row: int,
    _: Pointer,
    lora: Tables,
    a_stride: int,
    entries: int,
    tokens: Pointer,
    tokens_stride: int,
    slots: Pointer,
    positions: Pointer,
    by_position: int,
    width: int,
    out: Pointer,
    out_stride: int,
) -> None:
    """A's column for the token stands in for A·x."""
    entry = positions[row] if by_position else tokens[slots[row] * tokens_stride + positions[row]]
    adapter, out = row_of(lora, row).adapters[0], out + row * out_stride
    own = row_of(lora, adapter - 1)
    for r in range(row_of(lora, adapter).ranks[0] if entry < entries else 0):
        factor, b = own.a[r * a_stride + entry], own.b + r * width
        for column in range(width):
            out[column] += factor * b[column]
