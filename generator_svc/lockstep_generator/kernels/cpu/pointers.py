"""Typed pointers for kernels: `p + n`, `p[i]`, prefetching and atomics.

Floating-point elements of any width are read as float32 and rounded when written.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

Pointer: TypeAlias = Any
Typed: TypeAlias = tuple[Any, Callable[..., Any]]  # An intrinsic's signature and its code.

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32 = ir.FloatType()
_STORAGE = {
    "float32": F32,
    "float16": ir.HalfType(),
    "bfloat16": I16,
    "int8": I8,
    "int16": I16,
    "int32": I32,
    "int64": I64,
}


class PointerType(types.Type):  # type: ignore[misc]
    def __init__(self, element: str) -> None:
        self.element = element
        super().__init__(name=f"{element}*")

    @property
    def storage(self) -> Any:
        return _STORAGE[self.element]

    @property
    def scalar(self) -> Any:
        return types.float32 if "float" in self.element else getattr(types, self.element)


@register_model(PointerType)
class _PointerModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, pointer: PointerType) -> None:
        super().__init__(manager, pointer, pointer.storage.as_pointer())


def operation(function: Callable[..., Typed]) -> Callable[..., Any]:
    """Define an operation for kernels from a function of its argument types.

    That returns the result's type and `emit(builder, *arguments)`. Integer arguments arrive as
    int64; one written as a constant also has a `literal_value` in its type.
    """

    def typer(_: Any, *given: Any) -> Typed:
        result, emit = function(*given)

        def lower(context: Any, builder: Any, _: Any, packed: Any) -> Any:
            values = [
                context.cast(builder, value, kind, types.int64)
                if isinstance(kind, types.Integer)
                else value
                for value, kind in zip(cgutils.unpack_tuple(builder, packed[0]), given, strict=True)
            ]
            value = emit(builder, *values)
            return context.get_dummy_value() if result is types.void else value

        return result(types.StarArgTuple.from_types(given)), lower

    typer.__name__ = typer.__qualname__ = function.__name__
    defined: Callable[..., Any] = intrinsic(prefer_literal=True)(typer)
    return defined


def call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    """Call an LLVM intrinsic or a C function."""
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


@type_callable(operator.add)
def _type_offset(_: Any) -> Any:
    return lambda p, n: p if isinstance(p, PointerType) and isinstance(n, types.Integer) else None


@type_callable(operator.getitem)
def _type_read(_: Any) -> Any:
    return lambda p, _index: p.scalar if isinstance(p, PointerType) else None


@type_callable(operator.setitem)
def _type_write(_: Any) -> Any:
    return lambda p, _index, _value: types.void if isinstance(p, PointerType) else None


@lower_builtin(operator.add, PointerType, types.Integer)
def _offset(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    count = context.cast(builder, values[1], signature.args[1], types.int64)
    return builder.gep(values[0], [count], inbounds=True)


@lower_builtin(operator.getitem, PointerType, types.Integer)
def _read(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    value = builder.load(_offset(context, builder, signature, values))
    return builder.fpext(value, F32) if signature.args[0].element == "float16" else value


@lower_builtin(operator.setitem, PointerType, types.Integer, types.Number)
def _write(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    pointer = signature.args[0]
    value = context.cast(builder, values[2], signature.args[2], pointer.scalar)
    if pointer.element == "float16":
        # Saturate: an infinite key or value would turn a whole row into NaN.
        for comparison, bound in ((">", F32(65504.0)), ("<", F32(-65504.0))):
            value = builder.select(builder.fcmp_ordered(comparison, value, bound), bound, value)
        value = builder.fptrunc(value, pointer.storage)
    builder.store(value, _offset(context, builder, signature, values))
    return context.get_dummy_value()


@operation
def view(pointer: Any, element: Any) -> Typed:
    """The same address, or the address in an integer, as a pointer to the named element."""
    result = PointerType(element.literal_value)

    def emit(builder: Any, value: Any, _: Any) -> Any:
        convert = builder.bitcast if isinstance(pointer, PointerType) else builder.inttoptr
        return convert(value, result.storage.as_pointer())

    return result, emit


@operation
def real(bits: Any) -> Typed:
    """A float argument: a launch passes its float32 bits as an integer."""
    return types.float32, lambda builder, bits: builder.bitcast(builder.trunc(bits, I32), F32)


@operation
def prefetch(pointer: PointerType, count: Any, level: Any) -> Typed:
    """Ask for a constant count of elements in that cache level. Any address is safe."""
    size = count.literal_value * int("".join(filter(str.isdigit, pointer.element))) // 8

    def emit(builder: Any, value: Any, *_: Any) -> None:
        start = builder.bitcast(value, I8.as_pointer())
        for offset in range(0, size, 64):
            line, locality = builder.gep(start, [I64(offset)]), I32(4 - level.literal_value)
            call(builder, "llvm.prefetch.p0", ir.VoidType(), line, I32(0), locality, I32(1))

    return types.void, emit


@operation
def atomic_load(pointer: Any) -> Typed:
    return types.int64, lambda builder, pointer: builder.load_atomic(pointer, "acquire", 8)


@operation
def atomic_add(pointer: Any, amount: Any) -> Typed:
    return types.int64, lambda builder, *values: builder.atomic_rmw("add", *values, "acq_rel")


@operation
def atomic_replace(pointer: Any, expected: Any, new: Any) -> Typed:
    """Write `new` if `expected` is there, and say whether it was."""

    def emit(builder: Any, *values: Any) -> Any:
        return builder.extract_value(builder.cmpxchg(*values, "acq_rel", "acquire"), 1)

    return types.boolean, emit
