"""Vectors for kernels, with Python's operators. LLVM maps them onto the registers a CPU has.

A lane is a float32, an unsigned 32-bit integer or a truth value. A scalar beside a vector is
converted to the lanes' type and repeated.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, models, register_model, type_callable

from lockstep_generator.kernels.cpu.pointers import F32, I32, PointerType, Typed, call, operation

Vector: TypeAlias = Any

# Sums along a row run in this many lanes on every CPU. Changing it changes the bits.
LANES = 16

_ELEMENTS = {"float": F32, "int": I32, "bool": ir.IntType(1)}


class VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, kind: str, lanes: int) -> None:
        self.kind, self.lanes = kind, lanes
        super().__init__(name=f"{kind}x{lanes}")

    @property
    def llvm(self) -> Any:
        return ir.VectorType(_ELEMENTS[self.kind], self.lanes)


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: VectorType) -> None:
        super().__init__(manager, vector, vector.llvm)


def _constants(values: Any) -> Any:
    return ir.Constant(ir.VectorType(I32, len(values)), list(values))


def pick_lanes(builder: Any, first: Any, second: Any, lanes: Any) -> Any:
    """Those lanes of two vectors laid end to end."""
    return builder.shuffle_vector(first, second, _constants(lanes))


def joined(builder: Any, parts: list[Any]) -> Any:
    """Vectors of one length, end to end. Their number is padded to a power of two."""
    while len(parts) > 1:
        pairs = zip(parts[::2], [*parts[1::2], parts[-1]], strict=False)
        parts = [pick_lanes(builder, a, b, range(2 * a.type.count)) for a, b in pairs]
    return parts[0]


def spread(builder: Any, value: Any, like: VectorType) -> Any:
    """`value` as a vector like `like`, if it is not one yet."""
    if isinstance(value.type, ir.VectorType):
        return value
    if isinstance(value.type, ir.IntType):
        value = builder.sitofp(value, F32) if like.kind == "float" else builder.trunc(value, I32)
    else:
        value = builder.fptrunc(value, F32)
    first = builder.insert_element(ir.Constant(like.llvm, ir.Undefined), value, I32(0))
    return pick_lanes(builder, first, first, [0] * like.lanes)


def _vector_among(*kinds: Any) -> Any:
    return next((kind for kind in kinds if isinstance(kind, VectorType)), None)


def _define(symbol: Any, emit: Callable[..., Any], result: str | None = None) -> None:
    def typer(left: Any, right: Any) -> Any:
        like = _vector_among(left, right)
        return None if like is None else VectorType(result or like.kind, like.lanes)

    def lower(_: Any, builder: Any, signature: Any, values: Any) -> Any:
        like = _vector_among(*signature.args)
        return emit(builder, like.kind == "float", *(spread(builder, it, like) for it in values))

    type_callable(symbol)(lambda _: typer)
    for pair in ((VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType)):
        lower_builtin(symbol, *pair)(lower)


def _arithmetic(name: str) -> Callable[..., Any]:
    return lambda builder, floats, *values: getattr(builder, "f" * floats + name)(*values)


def _comparison(sign: str) -> Callable[..., Any]:
    def emit(builder: Any, floats: bool, *values: Any) -> Any:
        return (builder.fcmp_ordered if floats else builder.icmp_unsigned)(sign, *values)

    return emit


for _symbol, _name in (
    (operator.add, "add"),
    (operator.sub, "sub"),
    (operator.mul, "mul"),
    (operator.truediv, "div"),
    (operator.and_, "and_"),
    (operator.or_, "or_"),
    (operator.xor, "xor"),
    (operator.lshift, "shl"),
    (operator.rshift, "lshr"),
):
    _define(_symbol, _arithmetic(_name))
for _symbol, _name in (
    (operator.lt, "<"),
    (operator.le, "<="),
    (operator.eq, "=="),
    (operator.gt, ">"),
):
    _define(_symbol, _comparison(_name), "bool")


@operation
def full(value: Any) -> Typed:
    """LANES copies of a float, or of an integer."""
    result = VectorType("int" if isinstance(value, types.Integer) else "float", LANES)
    return result, lambda builder, value: spread(builder, value, result)


@operation
def zeros(lanes: Any) -> Typed:
    result = VectorType("float", lanes.literal_value)
    return result, lambda *_: ir.Constant(result.llvm, None)


@operation
def count_from(start: Any) -> Typed:
    """start, start + 1, ... in LANES lanes."""
    result = VectorType("int", LANES)
    return result, lambda builder, start: builder.add(
        spread(builder, start, result), _constants(range(LANES))
    )


def emit_load(builder: Any, pointer: Any, kind: PointerType, lanes: int) -> Any:
    """Consecutive elements as float32. bfloat16 comes interleaved: 0, lanes/2, 1, lanes/2+1, ..."""
    result = VectorType("float", lanes).llvm
    if kind.element == "bfloat16":
        # A bfloat16 is the top half of a float32, so a shift and a mask unpack a pair.
        half = lanes // 2
        pairs = builder.bitcast(pointer, ir.VectorType(I32, half).as_pointer())
        pairs = builder.load(pairs, align=1)
        low = builder.shl(pairs, _constants([16] * half))
        high = builder.and_(pairs, _constants([-(2**16)] * half))
        return builder.bitcast(pick_lanes(builder, low, high, range(lanes)), result)
    stored = builder.bitcast(pointer, ir.VectorType(kind.storage, lanes).as_pointer())
    value = builder.load(stored, align=1)
    if kind.element == "float32":
        return value
    return builder.fpext(value, result)


def emit_store(builder: Any, pointer: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=1)


def emit_fma(builder: Any, *values: Any) -> Any:
    return call(builder, f"llvm.fma.v{values[0].type.count}f32", values[0].type, *values)


@operation
def load(pointer: PointerType, lanes: Any) -> Typed:
    count = lanes.literal_value
    return VectorType("float", count), lambda builder, at, _: emit_load(builder, at, pointer, count)


@operation
def store(pointer: Any, vector: Any) -> Typed:
    return types.void, emit_store


@operation
def fma(a: Any, b: Any, c: Any) -> Typed:
    """a·b + c, rounded once."""
    like = _vector_among(a, b, c)
    return like, lambda builder, *values: emit_fma(
        builder, *(spread(builder, value, like) for value in values)
    )


@operation
def where(mask: VectorType, yes: Any, no: Any) -> Typed:
    like = _vector_among(yes, no) or VectorType("float", mask.lanes)
    return like, lambda builder, mask, *values: builder.select(
        mask, *(spread(builder, value, like) for value in values)
    )


@operation
def reinterpret(vector: VectorType) -> Typed:
    """A float's bits as an integer, or the reverse."""
    result = VectorType("int" if vector.kind == "float" else "float", vector.lanes)
    return result, lambda builder, value: builder.bitcast(value, result.llvm)


@operation
def to_float(vector: VectorType) -> Typed:
    result = VectorType("float", vector.lanes)
    return result, lambda builder, value: builder.uitofp(value, result.llvm)


@operation
def any_of(mask: VectorType) -> Typed:
    packed = ir.IntType(mask.lanes)
    return types.boolean, lambda builder, mask: builder.icmp_unsigned(
        "!=", builder.bitcast(mask, packed), packed(0)
    )


@operation
def lane(vector: VectorType, index: Any) -> Typed:
    result = types.float32 if vector.kind == "float" else types.int32
    return result, lambda builder, value, index: builder.extract_element(value, index)


@operation
def total(vector: VectorType) -> Typed:
    """The sum of the lanes, by folding the upper half onto the lower until one is left."""

    def emit(builder: Any, value: Any) -> Any:
        while (half := value.type.count // 2) > 0:
            low = pick_lanes(builder, value, value, range(half))
            value = builder.fadd(low, pick_lanes(builder, value, value, range(half, 2 * half)))
        return builder.extract_element(value, I32(0))

    return types.float32, emit
