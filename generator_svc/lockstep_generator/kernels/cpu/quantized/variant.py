"""What a quantized kernel is compiled for, as the type of one of its arguments."""

from typing import Any

from numba import types
from numba.extending import models, register_model

from lockstep_generator.kernels.cpu.pointers import I64, Typed, operation
from lockstep_generator.kernels.cpu.quantized.dot import INSTRUCTION_SETS
from lockstep_generator.kernels.cpu.quantized.layout import Layout


class Variant(types.Type):  # type: ignore[misc]
    def __init__(self, layout: Layout, instruction_set: str) -> None:
        self.layout, self.instructions = layout, INSTRUCTION_SETS[instruction_set]
        super().__init__(name="_".join(map(str, ("variant", *layout, instruction_set))))


@register_model(Variant)
class _VariantModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, variant: Variant) -> None:
        super().__init__(manager, variant, I64)


@operation
def constant(variant: Variant, name: Any) -> Typed:
    """That attribute of the variant's layout."""
    value = int(getattr(variant.layout, name.literal_value))
    return types.int64, lambda *_: I64(value)
