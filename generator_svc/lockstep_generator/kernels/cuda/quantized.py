"""Kernels that read quantized weights, which `quantized_layout` lays out.

A weight is dequantized in registers, in float32, to the very value that `sources.dequantized`
gives. Matmul then rounds it to the activations' type. Activations are never quantized.
"""

import triton
import triton.language as tl

from lockstep_generator.kernels import sources
from lockstep_generator.kernels.cuda import quantized_layout
from lockstep_generator.kernels.cuda.language import Block, Pointer, Scalar
from lockstep_generator.kernels.cuda.quantized_layout import Tables

_CHUNK = tl.constexpr(sources.CHUNK)
_STEP = tl.constexpr(quantized_layout.STEP)


@triton.jit
def _field(record: Block, height: Scalar, BIT: tl.constexpr) -> Block:
    """What starts at that bit of the record, in the low bits."""
    return tl.load(record + BIT // 32 * height) >> BIT % 32


@triton.jit
def _factors(
    tables: Tables,
    height: Scalar,
    output: Block,
    step: Block,
    FIRST: tl.constexpr,
    LAYOUT: tl.constexpr,
    OFFSETS: tl.constexpr,
) -> Block:
    """The scales, or if OFFSETS is 1 the offsets, times their multipliers."""
    record = tables.blocks + output
    if LAYOUT.block == _CHUNK:
        record += step * LAYOUT.block_words * height
    elif LAYOUT.block != 0:
        # FIRST is left out where it changes nothing, so that the whole step shares one load.
        at = step * _STEP + (FIRST if LAYOUT.block % _STEP.value != 0 else 0)
        record += at // LAYOUT.block * LAYOUT.block_words * height
    COUNT: tl.constexpr = LAYOUT.scales_a_record
    bits = _field(record, height, (OFFSETS * COUNT + FIRST // _CHUNK % COUNT) * LAYOUT.scale_bits)
    if LAYOUT.scale_bits == 16:
        factors = bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    else:
        factors = bits.to(tl.float32, bitcast=True)
    if tables.groups is not None:
        record = tables.groups + output + step * height
        bits = _field(record, height, (OFFSETS * _STEP + FIRST) // LAYOUT.group * 8)
        factors *= bits.to(tl.int8).to(tl.float32)
    return factors


@triton.jit
def _dequantize(
    data: Pointer,
    tables: Tables,
    height: Scalar,
    output: Block,  # This and `step` are each a scalar or a column.
    step: Block,
    FIRST: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> Block:
    """The float32 weights of LAYOUT.width inputs, from the step's FIRST.

    They must be an elementwise function of loads and constants alone. Only then does Triton compute
    them in the tensor cores' register layout; else they make a second trip through shared memory.
    That is why every shift is a constant, or comes from the ramp and not from `tl.arange`.
    """
    HALF: tl.constexpr = FIRST // _CHUNK.value
    k = tl.arange(0, LAYOUT.width)[None, :]
    slab = 2 * step + HALF if LAYOUT.bits == 8 else step
    place = data + (tl.cast(slab, tl.int64) * height + output) * _CHUNK
    stored = tl.load(place + (FIRST - HALF * _CHUNK) + k)
    scales = _factors(tables, height, output, step, FIRST, LAYOUT, 0)
    if LAYOUT.is_float8:
        # sm_80 cannot convert e4m3. With its sign, exponent and mantissa moved to float16's
        # places, it reads as 1/256 of its value, subnormals included.
        moved = (stored.to(tl.int8, bitcast=True).to(tl.int16) << 7) & -0x4001
        weights = moved.to(tl.float16, bitcast=True).to(tl.float32) * (scales * 256.0)
    else:
        # Converting an integer is slow. So it becomes the mantissa of a power of two, which is then
        # subtracted: 2²³ for an integer at bit 0, and 2¹⁹ for one at bit 4.
        PLACE: tl.constexpr = 0 if LAYOUT.bits == 8 else 4 * HALF
        values = stored.to(tl.int32)
        if LAYOUT.bits < 8:
            values &= 15 << PLACE
        if tables.high_bits is not None:
            HIGH: tl.constexpr = LAYOUT.bits - 4
            record = tables.high_bits + output + step * (HIGH * _STEP // 32) * height
            high = _field(record, height, FIRST * HIGH) >> tl.load(tables.ramp + k) * HIGH
            values |= (high & (2**HIGH - 1)) << (PLACE + 4)
        floats = (values | (127 + 23 - PLACE) << 23).to(tl.float32, bitcast=True)
        weights = (floats - (2.0 ** (23 - PLACE) + LAYOUT.zero_point)) * scales
    if LAYOUT.has_offsets:
        weights -= _factors(tables, height, output, step, FIRST, LAYOUT, 1)
    return weights


@triton.jit
def multiply(
    data: Pointer,
    tables: Tables,
    height: Scalar,
    output: Block,  # [OUTPUTS, 1]
    x: Block,  # [1, ROWS] pointers
    live: Block,
    start: Scalar,
    end: Scalar,
    RAGGED: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> Block:
    """One part of each of matmul's sums, [OUTPUTS, ROWS]."""
    sums = tl.zeros((output.shape[0], x.shape[1]), tl.float32)
    k = tl.arange(0, LAYOUT.width)[:, None]
    x += start + k
    for step in range(start // _STEP, tl.cdiv(end, _STEP)):
        for first in tl.static_range(0, _STEP, tl.constexpr(LAYOUT.width)):
            wanted = live
            if RAGGED:
                wanted = live & (step * _STEP + first + k < end)
            columns = tl.load(x + first, mask=wanted, other=0.0)
            weights = _dequantize(data, tables, height, output, step, first, LAYOUT)
            sums = tl.dot(weights.to(columns.dtype), columns, sums, input_precision="ieee")
        x += _STEP
    return sums


@triton.jit(do_not_specialize=["tokens_stride", "slots", "positions", "first_id"])
def embed_quantized(
    tokens: Pointer,
    tokens_stride: Scalar,
    slots: Pointer,
    positions: Pointer,
    first_id: Scalar,
    data: Pointer,
    height: Scalar,
    vocab_size: Scalar,
    width: Scalar,
    scale: Scalar,  # Or None.
    learned: Pointer,  # [positions, width], or None.
    out: Pointer,
    out_stride: Scalar,
    tables: Tables,
    order: Pointer,  # Or None.
    LAYOUT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """As `rowwise.embed`. An unknown token, or a step past the last, reads the first instead."""
    row = tl.program_id(0).to(tl.int64)
    slot, position = tl.load(slots + row).to(tl.int64), tl.load(positions + row)
    token = tl.load(tokens + slot * tokens_stride + position, mask=slot >= 0, other=-1) - first_id
    known = (token >= 0) & (token < vocab_size)
    step = tl.arange(0, (BLOCK + _STEP - 1) // _STEP)[:, None]
    output, step_read = tl.where(known, token, 0), tl.where(step * _STEP < width, step, 0)
    for first in tl.static_range(0, _STEP, tl.constexpr(LAYOUT.width)):
        values = _dequantize(data, tables, height, output, step_read, first, LAYOUT)
        values = tl.where(known, values, 0.0)
        column = step * _STEP + first + tl.arange(0, LAYOUT.width)[None, :]
        wanted = column < width
        if order is not None:
            column = tl.load(order + column, mask=wanted, other=0)
        if scale is not None:
            values *= scale
        if learned is not None:
            source = learned + position.to(tl.int64) * width + column
            values += tl.load(source, mask=wanted & known, other=0.0)
        tl.store(out + row * out_stride + column, values, mask=wanted)


@triton.jit
def reorder(
    x: Pointer,
    x_stride: Scalar,
    order: Pointer,
    width: Scalar,
    out: Pointer,
    out_stride: Scalar,
    BLOCK: tl.constexpr,
) -> None:
    """Puts a row's inputs in the weights' order. Gathering them in matmul would stall its loads."""
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    wanted = column < width
    values = tl.load(x + row * x_stride + tl.load(order + column, mask=wanted), mask=wanted)
    tl.store(out + row * out_stride + column, values, mask=wanted)
