"""Emits the loop that multiplies one panel by a few rows, for one layout and instruction set."""

from collections.abc import Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from lockstep_generator.kernels.cpu.pointers import F32, I8, I16, I32, I64, Typed, call, operation
from lockstep_generator.kernels.cpu.quantized.dot import Dot, splat
from lockstep_generator.kernels.cpu.quantized.layout import (
    PANEL,
    PLANE_BYTES,
    SCALE,
    START,
    STEPS,
    SUM,
)
from lockstep_generator.kernels.cpu.quantized.variant import Variant
from lockstep_generator.kernels.cpu.vectors import VectorType, emit_fma, emit_store, spread
from lockstep_generator.kernels.sources import CHUNK

_EACH_BYTE = 0x01010101
_LINE = 64


@operation
def multiply_tile(variant: Variant, *_: Any) -> Typed:
    """(variant, height, panel, records, chunks, x, sums, ahead, ahead_step)

    Writes float32 `sums` [height, PANEL]. With each chunk it prefetches about a chunk's bytes at
    `ahead`, which then moves on by `ahead_step`.
    """

    def emit(builder: Any, _: Any, height: Any, *arguments: Any) -> None:
        for rows in range(1, variant.instructions.height + 1):
            with builder.if_then(builder.icmp_signed("==", height, I64(rows))):
                _Tile(builder, variant, rows).emit(*arguments)

    return types.void, emit


class _Tile:
    """A strip is as many of the panel's outputs as a register holds, named by the first of them."""

    def __init__(self, builder: Any, variant: Variant, height: int) -> None:
        self._builder, self._layout, self._rows = builder, variant.layout, range(height)
        self._instructions, lanes = variant.instructions, variant.instructions.lanes
        self._floats, self._integers = VectorType("float", lanes), VectorType("int", lanes)
        self._strips = range(0, PANEL, lanes)
        zeros = splat(self._floats.llvm, 0.0)
        self._sums = {
            (row, strip): cgutils.alloca_once_value(builder, zeros)
            for row in self._rows
            for strip in self._strips
        }

    def emit(
        self, panel: Any, records: Any, chunks: Any, x: Any, out: Any, ahead: Any, ahead_step: Any
    ) -> None:
        builder, layout = self._builder, self._layout
        if layout.group:
            chunks = I64(STEPS)  # A super-block.
        record_bytes = builder.add(
            builder.mul(chunks, I64(layout.chunk_bytes)), I64(layout.values_at)
        )
        with cgutils.for_range(builder, records) as outer:
            self._record = builder.gep(panel, [builder.mul(outer.index, record_bytes)])
            with cgutils.for_range(builder, chunks) as inner:
                self._chunk = inner.index
                index = builder.add(builder.mul(outer.index, chunks), inner.index)
                self._x = self._at(x, 0, index, len(self._rows) * layout.activation_words)
                self._values = self._at(
                    self._record, layout.values_at, inner.index, layout.chunk_bytes
                )
                self._prefetch(builder.gep(ahead, [builder.mul(index, ahead_step)]))
                # Two strips at a time: they share each load of an activation.
                for strips in zip(self._strips[::2], self._strips[1::2], strict=True):
                    (self._float8_chunk if layout.is_float8 else self._integer_chunk)(strips)
        for (row, strip), sums in self._sums.items():
            emit_store(builder, self._at(out, row * PANEL + strip), builder.load(sums))

    def _integer_chunk(self, strips: tuple[int, int]) -> None:
        builder, layout = self._builder, self._layout
        groups = CHUNK // (layout.group or CHUNK)
        steps = zip(*map(self._unpacked, strips), strict=True)
        for group in range(groups):
            dots: dict[tuple[int, int], Dot] = {}
            for row in self._rows:
                start = splat(self._integers.llvm, 0)
                if layout.zero_point:
                    start = self._activation(row, START + group, self._integers)
                dots |= {
                    (row, it): Dot(builder, self._instructions, layout.bits, start) for it in strips
                }
            for step in range(group * STEPS // groups, (group + 1) * STEPS // groups):
                weights = next(steps)
                for row in self._rows:
                    x = self._activation(row, step, self._integers)
                    for strip, own in zip(strips, weights, strict=True):
                        dots[row, strip].add(own, x)
            for strip in strips:
                scales = self._factors(strip, 0, layout.multipliers_at, group)
                for row in self._rows:
                    sums = builder.sitofp(dots[row, strip].total(), self._floats.llvm)
                    scale = self._activation(row, SCALE, self._floats)
                    self._accumulate(row, strip, builder.fmul(sums, scales), scale)
        for strip in strips if layout.has_offsets else ():
            offsets = self._factors(strip, layout.offsets_at, layout.offset_multipliers_at, 0)
            for row in self._rows:
                self._accumulate(row, strip, offsets, self._activation(row, SUM, self._floats))

    def _float8_chunk(self, strips: tuple[int, int]) -> None:
        builder, lanes = self._builder, self._floats.lanes
        words, halves = ir.VectorType(I16, lanes), ir.VectorType(ir.HalfType(), lanes)
        sums = {(row, it): splat(self._floats.llvm, 0.0) for row in self._rows for it in strips}
        for k in range(CHUNK):
            for strip in strips:
                # As a float16, a float8's bits mean 1/256 of it. The scales make up for that.
                bits = builder.sext(
                    self._load(self._at(self._values, k * PANEL + strip), I8), words
                )
                bits = builder.and_(builder.shl(bits, splat(words, 7)), splat(words, ~0x4000))
                weights = builder.fpext(builder.bitcast(bits, halves), self._floats.llvm)
                for row in self._rows:
                    x = self._activation(row, k, self._floats)
                    sums[row, strip] = emit_fma(builder, weights, x, sums[row, strip])
        for (row, strip), total in sums.items():
            self._accumulate(row, strip, total, self._factors(strip, 0, 0, 0))

    def _unpacked(self, strip: int) -> Iterator[Any]:
        """Each step's unsigned weights, a byte each."""
        builder, bits, kind = self._builder, self._layout.bits, self._integers.llvm

        def field(plane: int, first: int, width: int, to: int) -> Any:
            """So many bits of each byte, moved."""
            word = self._load(self._at(self._values, plane * PLANE_BYTES + 4 * strip), I32)
            shift = builder.lshr if first > to else builder.shl
            mask = (2**width - 1 << to) * _EACH_BYTE
            return builder.and_(shift(word, splat(kind, abs(first - to))), splat(kind, mask))

        for step in range(STEPS):
            if bits == 8:
                yield field(step, 0, 8, 0)
                continue
            low, (plane, first) = field(step // 2, step % 2 * 4, 4, 0), divmod(step * (bits - 4), 8)
            yield builder.or_(low, field(4 + plane, first, bits - 4, 4)) if bits > 4 else low

    def _factors(self, strip: int, blocks_at: int, multipliers_at: int, group: int) -> Any:
        """The scales or the offsets of a group of this chunk."""
        builder, layout, kind = self._builder, self._layout, self._floats.llvm
        stored = self._at(self._record, blocks_at + strip * layout.scale_bytes)
        if layout.scale_bytes == 2:
            factors = builder.fpext(self._load(stored, ir.HalfType()), kind)
        else:
            factors = self._load(stored, F32)
        if not layout.group:
            return factors
        first, stride = multipliers_at + group * PANEL + strip, CHUNK // layout.group * PANEL
        multipliers = self._load(self._at(self._record, first, self._chunk, stride), I8)
        return builder.fmul(factors, builder.sitofp(multipliers, kind))

    def _activation(self, row: int, word: int, like: VectorType) -> Any:
        """One word of a row's chunk, in every lane."""
        at = self._at(self._x, row * self._layout.activation_words + word)
        value = self._builder.load(self._builder.bitcast(at, like.llvm.element.as_pointer()))
        return spread(self._builder, value, like)

    def _accumulate(self, row: int, strip: int, a: Any, b: Any) -> None:
        sums = self._sums[row, strip]
        self._builder.store(emit_fma(self._builder, a, b, self._builder.load(sums)), sums)

    def _prefetch(self, start: Any) -> None:
        header = self._layout.values_at // (STEPS if self._layout.group else 1)
        for offset in range(0, self._layout.chunk_bytes + header, _LINE):
            line = self._at(start, offset)
            call(self._builder, "llvm.prefetch.p0", ir.VoidType(), line, I32(0), I32(2), I32(1))

    def _at(self, pointer: Any, offset: int, index: Any = None, stride: int = 0) -> Any:
        if index is not None:
            pointer = self._builder.gep(pointer, [self._builder.mul(index, I64(stride))])
        return self._builder.gep(pointer, [I64(offset)])

    def _load(self, pointer: Any, element: Any) -> Any:
        kind = ir.VectorType(element, self._floats.lanes)
        return self._builder.load(self._builder.bitcast(pointer, kind.as_pointer()), align=1)
