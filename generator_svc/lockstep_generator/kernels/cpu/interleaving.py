"""Lays a tile's rows out as [input][row], so that multiplying computes no addresses."""

from typing import Any

from numba import types

from lockstep_generator.kernels.cpu.compiler import inline
from lockstep_generator.kernels.cpu.pointers import (
    I64,
    Pointer,
    PointerType,
    Typed,
    operation,
    view,
)
from lockstep_generator.kernels.cpu.tiles import HEIGHT, Tile, for_any_height
from lockstep_generator.kernels.cpu.vectors import LANES, emit_load, emit_store, joined, pick_lanes

SCRATCH = 2 * HEIGHT


@inline
def rows_of(tile: int, tiles: int, rows: int) -> tuple[int, int]:
    """A tile's first row and its height. Heights differ by one at most."""
    height, taller = divmod(rows, tiles)
    return tile * height + min(tile, taller), height + (tile < taller)


@inline
def source_row(sources: Pointer | None, row: int) -> int:
    if sources is None:
        return row
    return int(sources[row])


@operation
def _transpose_lanes(like: Any, x: PointerType, starts: Any, out: Any) -> Typed:
    """LANES inputs of each row."""

    def emit(builder: Any, _: Any, base: Any, starts: Any, out: Any) -> None:
        rows = range(like.count)
        offsets = [builder.load(builder.gep(starts, [I64(row)])) for row in rows]
        whole = joined(
            builder, [emit_load(builder, builder.gep(base, [it]), x, LANES) for it in offsets]
        )
        order = [row * LANES + lane for lane in range(LANES) for row in rows]
        emit_store(builder, out, pick_lanes(builder, whole, whole, order))

    return types.void, emit


@for_any_height
def _transpose(like: Tile, x: Pointer, starts: Pointer, inputs: int, out: Pointer) -> None:
    whole = inputs - inputs % LANES
    for k in range(0, whole, LANES):
        _transpose_lanes(like, x + k, starts, out + k * len(like))
    for k in range(whole, inputs):
        for row in range(len(like)):
            out[k * len(like) + row] = x[starts[row] + k]


@inline
def interleave_tile(
    scratch: Pointer,
    x: Pointer,
    x_stride: int,
    sources: Pointer | None,  # Each row's place in `x`.
    first: int,
    height: int,
    inputs: int,
    out: Pointer,
) -> None:
    starts = view(scratch, "int64")
    for row in range(height):
        starts[row] = source_row(sources, first + row) * x_stride
    _transpose(height, x, starts, inputs, out + first * inputs)


def interleave(
    tile: int,
    scratch: Pointer,
    x: Pointer,
    x_stride: int,
    rows: int,
    tiles: int,
    inputs: int,
    out: Pointer,
) -> None:
    first, height = rows_of(tile, tiles, rows)
    interleave_tile(scratch, x, x_stride, None, first, height, inputs, out)
