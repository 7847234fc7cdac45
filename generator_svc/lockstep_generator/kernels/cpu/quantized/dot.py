"""Exact sums of unsigned weights times int8 activations, with each CPU's best instruction.

Weights and activations are vectors of int32 lanes, each of which holds the 4 bytes of one step.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from llvmlite import ir

from lockstep_generator.kernels.cpu.compiler import cpu_features
from lockstep_generator.kernels.cpu.pointers import I8, I16, call

_LARGEST_ACTIVATION = 127


class InstructionSet(NamedTuple):
    needs: frozenset[str]  # CPU features.
    lanes: int
    height: int  # The most rows whose integer sums fit the registers.
    vnni: str = ""
    multiply_bytes: str = ""  # Adds pairs of products into int16, and saturates.
    multiply_words: str = ""  # Adds pairs of products into int32.


# The fastest first. They all give the same sums.
INSTRUCTION_SETS: Mapping[str, InstructionSet] = {
    "avx512-vnni": InstructionSet(
        frozenset({"avx512vnni", "avx512bw"}), 16, 6, vnni="avx512.vpdpbusd.512"
    ),
    "avx512": InstructionSet(
        frozenset({"avx512bw"}), 16, 6, "", "avx512.pmaddubs.w.512", "avx512.pmaddw.d.512"
    ),
    "avx-vnni": InstructionSet(frozenset({"avxvnni"}), 8, 5, vnni="avx512.vpdpbusd.256"),
    "avx2": InstructionSet(frozenset({"avx2"}), 8, 4, "", "avx2.pmadd.ub.sw", "avx2.pmadd.wd"),
    "portable": InstructionSet(frozenset(), 8, 4),
}


def usable_instruction_sets() -> list[str]:
    return [name for name, each in INSTRUCTION_SETS.items() if each.needs <= cpu_features()]


def splat(kind: Any, value: float) -> Any:
    return ir.Constant(kind, [value] * kind.count)


class Dot:
    """Emits one vector of running sums."""

    def __init__(self, builder: Any, instructions: InstructionSet, bits: int, start: Any) -> None:
        self._builder, self._instructions, self._sums = builder, instructions, start
        # Without VNNI, products gather in int16 for as many steps as cannot overflow it. Even one
        # step of 8 bits could, so their two nibbles are summed apart.
        self._nibbles = bits == 8
        largest = 15 if self._nibbles else 2**bits - 1
        self._most_steps = (2**15 - 1) // (2 * largest * _LARGEST_ACTIVATION)
        self._steps = 0
        self._partials: list[Any] = []

    def add(self, weights: Any, activations: Any) -> None:
        builder, kind = self._builder, weights.type
        if self._instructions.vnni:
            self._sums = self._call(self._instructions.vnni, kind, self._sums, weights, activations)
        elif self._instructions.multiply_bytes:
            self._add_in_int16(weights, activations)
        else:
            for shift in (24, 16, 8, 0):
                weight = builder.lshr(builder.shl(weights, splat(kind, shift)), splat(kind, 24))
                x = builder.ashr(builder.shl(activations, splat(kind, shift)), splat(kind, 24))
                self._sums = builder.add(self._sums, builder.mul(weight, x))

    def total(self) -> Any:
        kind = self._sums.type
        for partial, factor in zip(self._partials, (1, 16), strict=False):
            factors = splat(partial.type, factor)
            widened = self._call(self._instructions.multiply_words, kind, partial, factors)
            self._sums = self._builder.add(self._sums, widened)
        self._steps, self._partials = 0, []
        return self._sums

    def _add_in_int16(self, weights: Any, activations: Any) -> None:
        builder, kind = self._builder, weights.type
        as_bytes, words = ir.VectorType(I8, 4 * kind.count), ir.VectorType(I16, 2 * kind.count)
        parts = [weights]
        if self._nibbles:
            parts.append(builder.lshr(weights, splat(kind, 4)))
            parts = [builder.and_(part, splat(kind, 0x0F0F0F0F)) for part in parts]
        x, multiply = builder.bitcast(activations, as_bytes), self._instructions.multiply_bytes
        products = [self._call(multiply, words, builder.bitcast(it, as_bytes), x) for it in parts]
        if self._steps:
            products = list(map(builder.add, self._partials, products))
        self._steps, self._partials = self._steps + 1, products
        if self._steps == self._most_steps:
            self.total()

    def _call(self, name: str, result: Any, *arguments: Any) -> Any:
        return call(self._builder, f"llvm.x86.{name}", result, *arguments)
