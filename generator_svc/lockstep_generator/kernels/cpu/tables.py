"""Lets a kernel take a named tuple of tensors, such as the slot tables, as one argument.

The argument points to two words for each table: its address and its row stride.
"""

from functools import cache
from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import models, register_model

from lockstep_generator.kernels.cpu.pointers import I64, PointerType, Typed, operation


class TablesType(types.Type):  # type: ignore[misc]
    def __init__(self, named_tuple: Any, pointers: tuple[PointerType, ...]) -> None:
        self.rows = types.BaseTuple.from_types(pointers, named_tuple)
        # The name keys the cache of compiled kernels, so it has all that their code depends on.
        fields = (f"{name}: {it}" for name, it in zip(named_tuple._fields, pointers, strict=True))
        super().__init__(name=f"{named_tuple.__name__}({', '.join(fields)})")


tables_type = cache(TablesType)


@register_model(TablesType)
class _TablesModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, tables: TablesType) -> None:
        super().__init__(manager, tables, I64.as_pointer())


@operation
def row_of(tables: TablesType, index: Any) -> Typed:
    """The named tuple, with a pointer to that row of each table."""

    def emit(builder: Any, words: Any, index: Any) -> Any:
        rows = []
        for at, pointer in enumerate(tables.rows):
            address, stride = (builder.load(builder.gep(words, [I64(2 * at + i)])) for i in (0, 1))
            start = builder.inttoptr(address, pointer.storage.as_pointer())
            rows.append(builder.gep(start, [builder.mul(index, stride)]))
        return cgutils.make_anonymous_struct(builder, rows)

    return tables.rows, emit
