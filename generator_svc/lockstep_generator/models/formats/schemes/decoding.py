"""From stored tensors to weight sources: the steps that the schemes share."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from lockstep_generator.kernels.sources import Float8, Grouped
from lockstep_generator.models.formats.schemes.base import FLOATS, Form, Module

WORD = (torch.int32,)  # What integers are packed into.


def words(count: int, bits: int) -> int:
    return -(-count * bits // 32)


def blocks(form: Form, inputs: int) -> int:
    return -(-inputs // form.block)


def unpack_columns(packed: Tensor, bits: int, columns: int) -> Tensor:
    """uint8, where each int32 holds adjacent columns, the first in its lowest bits."""
    codes = packed.contiguous().view(torch.uint8)
    if bits == 4:
        pairs = codes.to(torch.int16)
        codes = pairs.bitwise_or_(pairs << 4).bitwise_and_(0x0F0F).view(torch.uint8)
    return codes[:, :columns]


def unpack_rows(packed: Tensor, bits: int, rows: int, places: Sequence[int] = ()) -> Tensor:
    """uint8, where each int32 holds adjacent rows: the nth in its nth lowest bits, or else in
    those that `places[n]` numbers."""
    packed, places = packed.contiguous(), places or range(32 // bits)
    codes = [((packed >> bits * place) & (2**bits - 1)).to(torch.uint8) for place in places]
    return torch.stack(codes, dim=1).flatten(0, 1)[:rows]


def read_table(
    module: Module,
    part: str,
    dtypes: Collection[torch.dtype],
    form: Form,
    outputs: int,
    inputs: int,
) -> Tensor:
    """A value for each tile, as [outputs, blocks]."""
    tiles = module.read(part, dtypes, -(-outputs // form.tile_outputs), blocks(form, inputs))
    tiles = tiles if tiles.dtype in (torch.float16, torch.int8) else tiles.float()
    return finite(module, part, tiles)[torch.arange(outputs) // form.tile_outputs]


def finite(module: Module, part: str, scales: Tensor) -> Tensor:
    if not scales.isfinite().all():
        raise module.error(part, "holds an infinity or a NaN")
    return scales


def read_order(module: Module, part: str, form: Form, inputs: int) -> Tensor | None:
    """With act-order, `part` gives each input's block. Sorting by it makes blocks contiguous."""
    if part not in module:
        return None
    stored = module.read(part, (torch.int32, torch.int64), inputs)
    in_order, order = stored.long().sort(stable=True)
    if not torch.equal(in_order, torch.arange(inputs) // form.block):
        raise module.error(part, "does not put the inputs in groups of the config's group_size")
    return None if torch.equal(order, torch.arange(inputs)) else order.int()


def grouped(
    form: Form, codes: Tensor, scales: Tensor, zeros: Tensor | None, order: Tensor | None = None
) -> Grouped:
    """weight = scale × (code - zero), both uint8. With no zeros, zero is the middle code."""
    codes = codes if order is None else codes.index_select(1, order)
    signed = zeros is None or form.bits == 8
    shift = 2 ** (form.bits - 1) * signed
    values = (codes - shift).view(torch.int8).contiguous()  # uint8 wraps around, as it must here.
    if zeros is not None or scales.dtype != torch.float16:
        scales = scales.float()  # Which holds a 16-bit scale times a zero point exactly.
    offsets = None if zeros is None else (scales * (zeros.float() - shift)).contiguous()
    block = min(form.block, codes.shape[1])
    return Grouped(values, scales.contiguous(), form.bits, block, signed, offsets, order=order)


def read_float8(module: Module, scale: str, form: Form, outputs: int, inputs: int) -> Float8:
    values = module.read("weight", (torch.float8_e4m3fn,), outputs, inputs)
    if (values.view(torch.uint8) | 0x80).max() == 0xFF:
        raise module.error("weight", "holds a NaN")
    scales = read_table(module, scale, (*FLOATS, torch.float8_e8m0fnu), form, outputs, inputs)
    return Float8(values, scales.float(), min(form.block, inputs))
