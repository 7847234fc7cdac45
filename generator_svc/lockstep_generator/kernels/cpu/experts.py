"""Grouped matmul: the dense and the quantized kernels, run on each expert's pairs and panels."""

from lockstep_generator.kernels.cpu import matmul
from lockstep_generator.kernels.cpu.compiler import inline
from lockstep_generator.kernels.cpu.interleaving import interleave_tile, rows_of
from lockstep_generator.kernels.cpu.matmul import blocking
from lockstep_generator.kernels.cpu.panels import panel_size
from lockstep_generator.kernels.cpu.pointers import Pointer
from lockstep_generator.kernels.cpu.quantized import matmul as quantized_matmul
from lockstep_generator.kernels.cpu.quantized.activations import quantize_tile
from lockstep_generator.kernels.cpu.quantized.layout import PANEL
from lockstep_generator.kernels.cpu.quantized.variant import Variant, constant
from lockstep_generator.kernels.cpu.routing import used_group
from lockstep_generator.kernels.cpu.tiles import HEIGHT, WIDTH

_linear, _quantized_linear = inline(matmul.linear), inline(quantized_matmul.linear)


def interleave(
    index: int,
    scratch: Pointer,
    groups: Pointer,
    experts: int,
    x: Pointer,
    x_stride: int,
    sources: Pointer | None,
    inputs: int,
    out: Pointer,
) -> None:
    _, first, rows = used_group(groups, experts, index)
    tiles = -(-rows // HEIGHT)
    for tile in range(tiles):
        row, height = rows_of(tile, tiles, rows)
        interleave_tile(scratch, x, x_stride, sources, first + row, height, inputs, out)


def linear(
    item: int,
    sums: Pointer,
    groups: Pointer,
    experts: int,
    panels: int,  # Of each expert, those that have outputs,
    padded_panels: int,  # and all.
    x: Pointer,
    x_stride: int,
    inputs: int,
    weights: Pointer,
    stream_stride: int,
    row_bytes: int,
    bias: Pointer,
    biased: int,
    activation: int,
    mode: int,
    out: Pointer,
    out_stride: int,
    outputs: int,
) -> None:
    expert, first, rows = used_group(groups, experts, item // panels)
    if rows:
        before, (block, ahead) = expert * padded_panels, blocking(rows, inputs, row_bytes)
        source = x + first * x_stride, rows, -(-rows // HEIGHT), inputs
        matrix = weights + before * panel_size(inputs), stream_stride, block, ahead
        finish = bias + biased * before * WIDTH, biased, activation, mode
        results = out + first * out_stride, out_stride, outputs
        _linear(item % panels, sums, *source, *matrix, None, 0, 0, *finish, *results)


def quantize(
    index: int,
    scratch: Pointer,
    groups: Pointer,
    experts: int,
    variant: Variant,
    height: int,
    x: Pointer,
    x_stride: int,
    sources: Pointer | None,
    inputs: int,
    chunks: int,
    out: Pointer,
) -> None:
    _, first, rows = used_group(groups, experts, index)
    tiles = -(-rows // height)
    for tile in range(tiles):
        row, count = rows_of(tile, tiles, rows)
        source = x, x_stride, sources, first + row, count
        quantize_tile(scratch, variant, *source, inputs, chunks, groups, 0, out)


def quantized_linear(
    item: int,
    sums: Pointer,
    groups: Pointer,
    experts: int,
    panels: int,
    padded_panels: int,
    variant: Variant,
    height: int,
    x: Pointer,
    weights: Pointer,
    panel_bytes: int,
    records: int,
    chunks: int,
    bias: Pointer,
    biased: int,
    activation: int,
    mode: int,
    out: Pointer,
    out_stride: int,
    outputs: int,
) -> None:
    expert, first, rows = used_group(groups, experts, item // panels)
    if rows:
        before, words = expert * padded_panels, constant(variant, "activation_words")
        source = variant, x + first * records * chunks * words, rows, -(-rows // height)
        matrix = weights + before * panel_bytes, panel_bytes, records, chunks
        finish = bias + biased * before * PANEL, biased, activation, mode
        results = out + first * out_stride, out_stride, outputs
        _quantized_linear(item % panels, sums, *source, *matrix, None, 0, 0, *finish, *results)
