"""The two kernels that read a quantized matrix."""

import numpy as np

from lockstep_generator.kernels.cpu.activations import NONE, activate, gated
from lockstep_generator.kernels.cpu.compiler import inline
from lockstep_generator.kernels.cpu.interleaving import rows_of
from lockstep_generator.kernels.cpu.lora import Tables, expand_for, prefetch_b
from lockstep_generator.kernels.cpu.matmul import ADD, GATE
from lockstep_generator.kernels.cpu.pointers import Pointer, real, view
from lockstep_generator.kernels.cpu.quantized.layout import PANEL, PLANE_BYTES
from lockstep_generator.kernels.cpu.quantized.tile import multiply_tile
from lockstep_generator.kernels.cpu.quantized.variant import Variant, constant
from lockstep_generator.kernels.cpu.vectors import load, store
from lockstep_generator.kernels.sources import CHUNK

HALF = PANEL // 2
_PREFETCH_BYTES = 2**13
_expand = expand_for(PANEL)


@inline
def _finish(
    sums: Pointer, bias: Pointer, biased: int, activation: int, mode: int, out: Pointer, count: int
) -> None:
    for first in range(0, count, HALF):
        result = load(sums + first, HALF)
        if biased:
            result = result + load(bias + first, HALF)
        if mode == GATE:
            up = load(sums + HALF, HALF)
            result = gated(result, up + load(bias + HALF, HALF) if biased else up, activation)
        elif activation != NONE:
            result = activate(result, activation)
        if mode == ADD:
            result = result + load(out + first, HALF)
        if count - first >= HALF:
            store(out + first, result)
        else:
            store(sums, result)
            for column in range(count - first):
                out[first + column] = sums[column]


def linear(
    panel: int,
    sums: Pointer,  # [a tile's rows, PANEL]
    variant: Variant,
    x: Pointer,  # As `quantize` leaves it.
    rows: int,
    tiles: int,
    weights: Pointer,
    panel_bytes: int,
    records: int,
    chunks: int,
    lora: Tables | None,
    lora_parts: int,
    max_rank: int,
    bias: Pointer,
    biased: int,
    activation: int,
    mode: int,
    out: Pointer,
    out_stride: int,
    outputs: int,
) -> None:
    """One panel. One tile prefetches just ahead of itself; several share the next panel."""
    weights, bias = weights + panel * panel_bytes, bias + biased * panel * PANEL
    width = HALF if mode == GATE else PANEL
    count, out = min(width, outputs - panel * width), out + panel * width
    row_words = records * chunks * constant(variant, "activation_words")
    step = -(-panel_bytes // (tiles * records * chunks))
    if lora is not None:
        prefetch_b(lora, max_rank, panel, PANEL, rows)
    for tile in range(tiles):
        first, height = rows_of(tile, tiles, rows)
        distance = panel_bytes + tile * panel_bytes // tiles if tiles > 1 else _PREFETCH_BYTES
        own_x, ahead = x + first * row_words, weights + distance
        multiply_tile(variant, height, weights, records, chunks, own_x, sums, ahead, step)
        if lora is not None:
            _expand(lora, lora_parts, max_rank, panel, first, first + height, sums)
        for row in range(height):
            target = out + (first + row) * out_stride
            _finish(sums + row * PANEL, bias, biased, activation, mode, target, count)


@inline
def _value(variant: Variant, chunk: Pointer, k: int, column: int) -> np.float32:
    """The weight of a chunk's input k, before scaling."""
    if constant(variant, "is_float8"):
        code = chunk[k * PANEL + column]
        exponent, mantissa = code >> 3 & 15, code & 7
        size = np.float32((mantissa + 8 << exponent - 1) if exponent else mantissa)
        return np.float32((-size if code < 0 else size) * 2.0**-17)
    bits, step, own = constant(variant, "bits"), k // 4, chunk + (4 * column + k % 4)
    if bits == 8:
        value = own[step * PLANE_BYTES] & 255
    else:
        value = own[step // 2 * PLANE_BYTES] >> step % 2 * 4 & 15
        if bits > 4:
            plane, first = divmod(step * (bits - 4), 8)
            value |= (own[(4 + plane) * PLANE_BYTES] >> first & (1 << bits - 4) - 1) << 4
    return np.float32(value - constant(variant, "zero_point"))


@inline
def _factor(
    variant: Variant, blocks: Pointer, multipliers: Pointer, k: int, column: int
) -> np.float32:
    """The scale or the offset of a record's input k."""
    half, group = constant(variant, "scale_bytes") == 2, constant(variant, "group")
    factor = view(blocks, "float16")[column] if half else view(blocks, "float32")[column]
    return np.float32(
        factor * np.float32(multipliers[k // group * PANEL + column]) if group else factor
    )


def embed(
    row: int,
    _: Pointer,
    variant: Variant,
    tokens: Pointer,
    tokens_stride: int,
    slots: Pointer,
    positions: Pointer,
    first_id: int,
    weights: Pointer,
    panel_bytes: int,
    records: int,
    chunks: int,
    order: Pointer,
    is_reordered: int,
    vocab_size: int,
    width: int,
    factor: int,
    learned: Pointer,  # [positions, width]
    has_learned: int,
    out: Pointer,
    out_stride: int,
) -> None:
    """Dequantizes a column of the packed table, which a tied model shares with its head."""
    token = tokens[slots[row] * tokens_stride + positions[row]] - first_id
    known = 0 <= token < vocab_size
    panel, column = divmod(token if known else 0, PANEL)
    out, block = out + row * out_stride, chunks * CHUNK
    for index in range(records):
        record = weights + (panel * panel_bytes + index * (panel_bytes // records))
        values = record + constant(variant, "values_at")
        for k in range(min(block, width - index * block)):
            chunk = values + k // CHUNK * constant(variant, "chunk_bytes")
            scale = _factor(
                variant, record, record + constant(variant, "multipliers_at"), k, column
            )
            weight = _value(variant, chunk, k % CHUNK, column) * scale
            if constant(variant, "has_offsets"):
                offsets = record + constant(variant, "offsets_at")
                multipliers = record + constant(variant, "offset_multipliers_at")
                weight -= _factor(variant, offsets, multipliers, k, column)
            at = index * block + k
            out[order[at] if is_reordered else at] = weight * real(factor) if known else 0.0
    if has_learned and known:
        for k in range(width):
            out[k] += learned[positions[row] * width + k]
