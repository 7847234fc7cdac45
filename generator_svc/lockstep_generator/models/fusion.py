"""Fuses projections of one input, where a checkpoint has quantized them in different ways."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor

from lockstep_generator.kernels.sources import CHUNK, Float8, Grouped, WeightSource, are_alike


def alike_runs(parts: Sequence[WeightSource]) -> list[slice]:
    """The runs of neighbours that can be stacked into one matrix, as few as possible."""
    cuts = [at for at in range(1, len(parts)) if not are_alike(parts[at - 1 : at + 1])]
    return [slice(start, end) for start, end in pairwise([0, *cuts, len(parts)])]


def in_common_form(parts: Sequence[WeightSource]) -> Sequence[WeightSource] | None:
    """The same weights in one form, as a gate and its up projection need; None if there is none."""
    if are_alike(parts):
        return parts
    grouped = [part for part in parts if isinstance(part, Grouped)]
    float8 = [part for part in parts if isinstance(part, Float8)]
    if len(float8) == len(parts):
        block = _common_block(float8)
        return [replace(it, scales=_spread(it, it.scales, block), block=block) for it in float8]
    if len(grouped) < len(parts):
        return None
    wider = [replace(part, bits=max(it.bits for it in grouped)) for part in grouped]
    if are_alike(wider):
        return wider
    if any(part.encoding.group % CHUNK for part in grouped):
        return None
    block, has_offsets = _common_block(grouped), any(it.offsets is not None for it in grouped)
    widest = [_in_8_bits(part, block, has_offsets) for part in grouped]
    return widest if are_alike(widest) else None  # Their orders may differ.


def _common_block(parts: Sequence[Grouped | Float8]) -> int:
    inputs = parts[0].values.shape[1]
    sizes = [part.encoding.group or part.encoding.block for part in parts]
    return math.gcd(*(size for size in sizes if size < inputs)) or inputs


def _in_8_bits(part: Grouped, block: int, has_offsets: bool) -> Grouped:
    scales = _spread(part, part.scales, block, part.multipliers)
    offsets = torch.zeros_like(scales) if has_offsets else None
    if part.offsets is not None:
        offsets = _spread(part, part.offsets, block, part.offset_multipliers)
    return Grouped(part.values, scales, 8, block, offsets=offsets, order=part.order)


def _spread(
    part: Grouped | Float8, table: Tensor, block: int, multipliers: Tensor | None = None
) -> Tensor:
    """The table for smaller blocks, in float32, which holds a float16 times an int8 exactly."""
    firsts = torch.arange(0, part.values.shape[1], block)
    spread = table.float()[:, firsts // part.block]
    if multipliers is not None:
        spread *= multipliers[:, firsts // part.encoding.group]
    return spread
