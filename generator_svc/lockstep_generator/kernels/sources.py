"""The forms in which a weight reaches a backend, whatever file format it was stored in.

A source holds the stored values unchanged. In every source, each tensor but `order` has a row for
each output.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch
from torch import Tensor

CHUNK = 32  # A block is a multiple of this many inputs, or else the whole row.
SUPER_BLOCK = 256  # The block of a source that has multipliers.


class Encoding(NamedTuple):
    """How a quantized source holds its weights: all that decides which kernel reads them."""

    bits: int  # 4, 5, 6 or 8
    block: int  # How many inputs share a scale. The last block may be shorter.
    scale_dtype: torch.dtype = torch.float32  # Or float16.
    signed: bool = True
    has_offsets: bool = False
    group: int = 0  # How many inputs share a multiplier: 16, 32, or 0 with no multipliers.
    is_float8: bool = False
    is_reordered: bool = False


@dataclass(frozen=True)
class Dense:
    values: Tensor  # [outputs, inputs], in the model's dtype

    @property
    def encoding(self) -> None:
        return None


@dataclass(frozen=True)
class Grouped:
    """weight = scale × multiplier × value - offset × offset multiplier

    What is None is left out of that. Only GGUF's K-quants have multipliers: their blocks of
    SUPER_BLOCK inputs have groups of 16 or 32, and those with offsets have groups of 32.
    """

    values: Tensor  # int8 [outputs, inputs], within `bits`
    scales: Tensor  # float16 or float32 [outputs, blocks]
    bits: int
    block: int
    signed: bool = True  # Else values start at 0. Those of 8 bits are always signed.
    offsets: Tensor | None = None  # As `scales`.
    multipliers: Tensor | None = None  # int8 [outputs, groups]
    offset_multipliers: Tensor | None = None  # As `multipliers`, where it has those and offsets.
    order: Tensor | None = None  # int32 [inputs]: column k multiplies input order[k], as in GPTQ.

    @property
    def encoding(self) -> Encoding:
        inputs = self.values.shape[1]
        return Encoding(
            *(self.bits, min(self.block, inputs), self.scales.dtype, self.signed),
            has_offsets=self.offsets is not None,
            group=0 if self.multipliers is None else inputs // self.multipliers.shape[1],
            is_reordered=self.order is not None,
        )


@dataclass(frozen=True)
class Float8:
    """weight = scale × value"""

    values: Tensor  # float8_e4m3fn [outputs, inputs], none of them NaN
    scales: Tensor  # float32 [outputs, blocks]
    block: int

    @property
    def encoding(self) -> Encoding:
        return Encoding(8, min(self.block, self.values.shape[1]), is_float8=True)


Quantized: TypeAlias = Grouped | Float8
WeightSource: TypeAlias = Dense | Quantized
Source = TypeVar("Source", bound=WeightSource)


def are_alike(parts: Sequence[WeightSource]) -> bool:
    """Whether they can be stacked, or be a gate and its up projection."""
    orders = [it.order for it in parts if isinstance(it, Grouped) and it.order is not None]
    forms = {(part.encoding, part.values.dtype) for part in parts}
    return len(forms) == 1 and all(torch.equal(orders[0], order) for order in orders)


def stack(parts: Sequence[Source]) -> Source:
    """One weight with the outputs of all the parts, which are alike."""
    if len(parts) == 1:
        return parts[0]
    return _with(parts[0], lambda name: torch.cat([getattr(part, name) for part in parts]))


def take_outputs(weight: Source, outputs: slice | Tensor) -> Source:
    """A slice copies nothing."""
    return _with(weight, lambda name: getattr(weight, name)[outputs])


def split(weight: Source, outputs: list[int]) -> list[Source]:
    """The reverse of `stack`."""
    ends = [sum(outputs[: index + 1]) for index in range(len(outputs))]
    return [take_outputs(weight, slice(end - n, end)) for n, end in zip(outputs, ends, strict=True)]


def with_outputs(weight: Source, outputs: int) -> Source:
    """Padded with weights of zero."""

    def padded(name: str) -> Tensor:
        own: Tensor = getattr(weight, name)
        return torch.cat([own, own.new_zeros(outputs - len(own), own.shape[1])])

    return weight if len(weight.values) == outputs else _with(weight, padded)


def dequantized(weight: WeightSource) -> Tensor:
    """What the source means, as float32 [outputs, inputs]."""
    values = weight.values.float()
    inputs = values.shape[1]
    if isinstance(weight, Dense):
        return values

    def spread(blocks: Tensor, multipliers: Tensor | None) -> Tensor:
        each = blocks.float().repeat_interleave(min(weight.block, inputs), dim=1)[:, :inputs]
        if multipliers is None:
            return each
        return each * multipliers.repeat_interleave(inputs // multipliers.shape[1], dim=1)

    if isinstance(weight, Float8):
        return values * spread(weight.scales, None)
    values *= spread(weight.scales, weight.multipliers)
    if weight.offsets is not None:
        values -= spread(weight.offsets, weight.offset_multipliers)
    return values if weight.order is None else values[:, weight.order.argsort()]


def _with(weight: Source, tensor_for: Callable[[str], Tensor]) -> Source:
    names = [name for name, it in vars(weight).items() if isinstance(it, Tensor)]
    changes: Any = {name: tensor_for(name) for name in names if name != "order"}
    return replace(weight, **changes)
