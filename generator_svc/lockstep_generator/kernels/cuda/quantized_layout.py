"""How quantized weights lie in GPU memory, at about their stored bits.

    data      uint8 [slabs, height, 32]
    a table   int32 [records × words a record, height]

`height` counts the padded outputs. The inputs are the outer axis, so what a program reads in one
step is contiguous. A slab holds 32 inputs of 8 bits, or the low 4 bits of 64: input k of those
shares its byte with input k + 32. Integers are stored with their zero point added, so none is
negative. Records are whole words, since an asynchronous copy moves at least 4 bytes.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from lockstep_generator.kernels.sources import CHUNK, Encoding, Grouped, Quantized

STEP = 2 * CHUNK  # The inputs are padded to a multiple of this.


class Tables(NamedTuple):
    """Those that an encoding does not need are None."""

    blocks: Tensor  # A record for each block, or each step if that is longer: scales, then offsets.
    groups: Tensor | None  # A record for each step: multipliers, then offset multipliers.
    high_bits: Tensor | None  # A record for each step: of 5 or 6 bits, those above the low 4.
    ramp: Tensor | None  # With high bits: int32 0, 1, ... 31.


class Layout(NamedTuple):
    """What a kernel is compiled for."""

    bits: int
    zero_point: int
    is_float8: bool
    has_offsets: bool
    block: int  # 0 for the whole row.
    scale_bits: int
    scales_a_record: int
    block_words: int  # Of a record of `blocks`.
    group: int
    width: int  # So many inputs share their factors and their word of high bits.

    @property
    def step_bytes(self) -> int:
        """What a step reads for one output."""
        return self.bits * STEP // 8 + 4 * self.block_words + 4 * bool(self.group)


@functools.cache
def layout_of(encoding: Encoding, inputs: int) -> Layout:
    bits, is_float8, has_offsets = encoding.bits, encoding.is_float8, encoding.has_offsets
    zero_point = 2 ** (bits - 1) if encoding.signed and not is_float8 else 0
    block = 0 if encoding.block >= inputs else encoding.block
    scale_bits, scales = 8 * encoding.scale_dtype.itemsize, 2 if block == CHUNK else 1
    words = -(-scale_bits * scales * (1 + has_offsets) // 32)
    width = 16 if bits == 6 or encoding.group == 16 else CHUNK
    return Layout(
        *(bits, zero_point, is_float8, has_offsets),
        *(block, scale_bits, scales, words, encoding.group, width),
    )


def allocate(
    device: torch.device, layout: Layout, height: int, inputs: int
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """A `Matrix`'s data and tables."""
    steps = -(-inputs // STEP)
    records = -(-steps * STEP // (layout.block * layout.scales_a_record)) if layout.block else 1
    zeros = functools.partial(torch.zeros, dtype=torch.int32, device=device)
    tables = [zeros(records * layout.block_words, height)]
    if layout.group:
        tables.append(zeros(steps, height))
    if layout.bits in (5, 6):
        tables.append(zeros(steps * (layout.bits - 4) * STEP // 32, height))
        tables.append(torch.arange(CHUNK, dtype=torch.int32, device=device))
    slabs = steps * (2 if layout.bits == 8 else 1)
    return zeros(slabs, height, CHUNK, dtype=torch.uint8), tuple(tables)


def named(layout: Layout, tables: tuple[Tensor, ...]) -> Tables:
    high_bits, ramp = tables[-2:] if layout.bits in (5, 6) else (None, None)
    return Tables(tables[0], tables[1] if layout.group else None, high_bits, ramp)


def write(layout: Layout, data: Tensor, tables: Tables, rows: slice, source: Quantized) -> None:
    """Put the source's outputs in these rows. It makes a few copies of them on the device."""

    def write_records(table: Tensor, entries: int, *fields: Tensor | None) -> None:
        runs = [_runs(field.to(data.device), entries) for field in fields if field is not None]
        records = torch.cat(runs, dim=2).view(torch.uint8)
        words = _runs(records, 4).view(torch.int32).flatten(1)
        table[: words.shape[1], rows].copy_(words.T)

    values = _runs(source.values.view(torch.uint8).to(data.device), STEP).add_(layout.zero_point)
    if layout.bits == 8:
        slabs = values.view(len(values), -1, CHUNK)
    else:
        slabs = values[:, :, :CHUNK] & 15 | values[:, :, CHUNK:] << 4
    data[:, rows].copy_(slabs.transpose(0, 1))
    offsets = source.offsets if isinstance(source, Grouped) else None
    write_records(tables.blocks, layout.scales_a_record, source.scales, offsets)
    if tables.groups is not None and isinstance(source, Grouped):
        fields = source.multipliers, source.offset_multipliers
        write_records(tables.groups, STEP // layout.group, *fields)
    if tables.high_bits is not None:
        write_records(tables.high_bits, 4, _packed_bits(values.flatten(1) >> 4, layout.bits - 4))


def _runs(values: Tensor, length: int) -> Tensor:
    """A copy with the last axis cut into runs of this length, and filled up with zeros."""
    *outer, size = values.shape
    padded = values.new_zeros(*outer, size + -size % length)
    padded[..., :size] = values
    return padded.view(*outer, -1, length)


def _packed_bits(values: Tensor, bits: int) -> Tensor:
    """Several to a byte, the first in its lowest bits."""
    shifted = (values[:, at :: 8 // bits] << at * bits for at in range(8 // bits))
    return functools.reduce(torch.bitwise_or, shifted)
