"""The register tile that matmul and attention share: a few rows of WIDTH running sums.

Each sum is its own chain of fused multiply-adds, so the tile's size cannot change a bit.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils

from lockstep_generator.kernels.cpu.compiler import cpu_features, inline
from lockstep_generator.kernels.cpu.pointers import I64, PointerType, Typed, operation
from lockstep_generator.kernels.cpu.vectors import (
    VectorType,
    emit_fma,
    emit_load,
    emit_store,
    joined,
    spread,
)

Tile: TypeAlias = Any

# 6 rows of sums take 24 of the 32 registers of AVX-512 or NEON, and 12 of AVX2's 16.
HEIGHT = 6
WIDTH = 64 if "avx512f" in cpu_features() else 16

_ROW = VectorType("float", WIDTH)


def _rows_at(builder: Any, start: Any, stride: Any, count: int) -> list[Any]:
    return [builder.gep(start, [builder.mul(stride, I64(row))]) for row in range(count)]


@operation
def zero_tile(height: Any) -> Typed:
    rows = [ir.Constant(_ROW.llvm, None)] * height.literal_value
    return types.UniTuple(_ROW, len(rows)), lambda builder, _: cgutils.pack_array(builder, rows)


@operation
def load_tile(like: Any, pointer: PointerType, stride: Any) -> Typed:
    def emit(builder: Any, _: Any, start: Any, stride: Any) -> Any:
        rows = _rows_at(builder, start, stride, like.count)
        return cgutils.pack_array(builder, [emit_load(builder, at, pointer, WIDTH) for at in rows])

    return like, emit


@operation
def store_tile(tile: Any, pointer: Any, stride: Any) -> Typed:
    def emit(builder: Any, sums: Any, start: Any, stride: Any) -> None:
        for row, at in enumerate(_rows_at(builder, start, stride, tile.count)):
            emit_store(builder, at, builder.extract_value(sums, row))

    return types.void, emit


@operation
def accumulate(tile: Any, column: Any, stride: Any, vector: Any) -> Typed:
    """tile[row] + column[row · stride] · vector, for every row."""

    def emit(builder: Any, sums: Any, column: Any, stride: Any, vector: Any) -> Any:
        for row, at in enumerate(_rows_at(builder, column, stride, tile.count)):
            factor = spread(builder, builder.load(at), _ROW)
            updated = emit_fma(builder, factor, vector, builder.extract_value(sums, row))
            sums = builder.insert_value(sums, updated, row)
        return sums

    return tile, emit


@operation
def load_runs(pointer: PointerType, offsets: Any, run: Any) -> Typed:
    """WIDTH elements, pieced together from runs of a constant length at pointer + offsets[i]."""

    def emit(builder: Any, start: Any, offsets: Any, _: Any) -> Any:
        parts = [
            emit_load(builder, builder.gep(start, [builder.load(at)]), pointer, run.literal_value)
            for at in _rows_at(builder, offsets, I64(1), WIDTH // run.literal_value)
        ]
        return joined(builder, parts)

    return _ROW, emit


def for_any_height(body: Callable[..., None]) -> Callable[..., None]:
    """Turn `body(zeros, ...)` into `f(height, ...)`, with code of its own for each height."""
    body = inline(body)

    @inline
    def dispatch(height: int, *arguments: Any) -> None:
        if height == 6:
            body(zero_tile(6), *arguments)
        elif height == 5:
            body(zero_tile(5), *arguments)
        elif height == 4:
            body(zero_tile(4), *arguments)
        elif height == 3:
            body(zero_tile(3), *arguments)
        elif height == 2:
            body(zero_tile(2), *arguments)
        else:
            body(zero_tile(1), *arguments)

    return dispatch
