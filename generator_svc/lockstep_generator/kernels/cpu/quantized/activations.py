"""Rounds activations to int8, in the order in which a tile of rows reads them."""

from typing import Any

from llvmlite import ir
from numba import types

from lockstep_generator.kernels.cpu.compiler import inline
from lockstep_generator.kernels.cpu.interleaving import rows_of, source_row
from lockstep_generator.kernels.cpu.pointers import F32, I8, I32, Pointer, Typed, call, operation
from lockstep_generator.kernels.cpu.quantized.dot import splat
from lockstep_generator.kernels.cpu.quantized.layout import SCALE, START, SUM
from lockstep_generator.kernels.cpu.quantized.variant import Variant, constant
from lockstep_generator.kernels.cpu.vectors import VectorType, emit_store, pick_lanes, spread
from lockstep_generator.kernels.sources import CHUNK

_FLOATS, _INTEGERS = VectorType("float", CHUNK), VectorType("int", CHUNK)
_SMALLEST_PEAK_BITS = 27 << 23  # 2⁻¹⁰⁰, whose inverse is finite.
_ROUNDER = 1.5 * 2**23  # Adding it rounds to the nearest integer, and leaves that in the low bits.


@operation
def _write_chunk(variant: Variant, x: Any, out: Any) -> Typed:
    layout = variant.layout

    def emit(builder: Any, _: Any, x: Any, out: Any) -> None:
        values = builder.load(builder.bitcast(x, _FLOATS.llvm.as_pointer()), align=4)
        if layout.is_float8:
            emit_store(builder, out, values)
            return
        # As integers NaN is the largest, so that it reaches the scale and spoils the row.
        sizes = builder.and_(
            builder.bitcast(values, _INTEGERS.llvm), splat(_INTEGERS.llvm, 2**31 - 1)
        )
        peak = call(builder, f"llvm.vector.reduce.smax.v{CHUNK}i32", I32, sizes)
        peak = builder.bitcast(
            call(builder, "llvm.smax.i32", I32, peak, I32(_SMALLEST_PEAK_BITS)), F32
        )
        scale, inverse = builder.fdiv(peak, F32(127)), builder.fdiv(F32(127), peak)
        scaled = builder.fmul(values, spread(builder, inverse, _FLOATS))
        rounded = builder.bitcast(
            builder.fadd(scaled, splat(_FLOATS.llvm, _ROUNDER)), _INTEGERS.llvm
        )
        small = builder.trunc(rounded, ir.VectorType(I8, CHUNK))
        emit_store(builder, out, small)

        wide, size = builder.sext(small, _INTEGERS.llvm), layout.group or CHUNK
        sums = [
            call(
                builder,
                f"llvm.vector.reduce.add.v{size}i32",
                I32,
                pick_lanes(builder, wide, wide, range(first, first + size)),
            )
            for first in range(0, CHUNK, size)
        ]
        words = {SCALE: scale}
        if layout.has_offsets:
            words[SUM] = builder.fmul(builder.sitofp(builder.neg(sums[0]), F32), scale)
        for index, total in enumerate(sums):
            words[START + index] = builder.mul(total, I32(-layout.zero_point))
        for word, value in words.items():
            emit_store(builder, builder.gep(out, [I32(word)]), value)

    return types.void, emit


@inline
def quantize_tile(
    padded: Pointer,  # [chunks × CHUNK]
    variant: Variant,
    x: Pointer,
    x_stride: int,
    sources: Pointer | None,  # Each row's place in `x`.
    first: int,
    height: int,
    inputs: int,
    chunks: int,
    order: Pointer,
    is_reordered: int,
    out: Pointer,  # For each tile, [chunks, its rows, words].
) -> None:
    words = constant(variant, "activation_words")
    out = out + first * chunks * words
    for row in range(height):
        values = x + source_row(sources, first + row) * x_stride
        if is_reordered or inputs < chunks * CHUNK:
            for k in range(inputs):
                padded[k] = values[order[k] if is_reordered else k]
            for k in range(inputs, chunks * CHUNK):
                padded[k] = 0.0
            values = padded
        for chunk in range(chunks):
            _write_chunk(variant, values + chunk * CHUNK, out + (chunk * height + row) * words)


def quantize(
    tile: int,
    padded: Pointer,
    variant: Variant,
    x: Pointer,
    x_stride: int,
    rows: int,
    tiles: int,
    inputs: int,
    chunks: int,
    order: Pointer,
    is_reordered: int,
    out: Pointer,
) -> None:
    first, height = rows_of(tile, tiles, rows)
    quantize_tile(
        padded, variant, x, x_stride, None, first, height, inputs, chunks, order, is_reordered, out
    )
