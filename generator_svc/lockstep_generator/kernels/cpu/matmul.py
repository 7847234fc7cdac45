"""Matmul over weights packed in panels, [panel][input][WIDTH outputs], which are read in order."""

from math import pi, sqrt

from lockstep_generator.kernels.cpu.compiler import inline
from lockstep_generator.kernels.cpu.elementary import exp
from lockstep_generator.kernels.cpu.pointers import Pointer, prefetch, real
from lockstep_generator.kernels.cpu.tiles import (
    HEIGHT,
    WIDTH,
    Tile,
    accumulate,
    for_any_height,
    load_tile,
    store_tile,
)
from lockstep_generator.kernels.cpu.vectors import Vector, fma, lane, load, store

WRITE, ADD, GATE = range(3)
NONE, SILU, GELU = range(3)
ACTIVATIONS = {None: NONE, "silu": SILU, "gelu": GELU}
GELU_LINEAR = sqrt(8 / pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR
HALF = WIDTH // 2  # A gated panel holds this many gates, then their partners.


@for_any_height
def _multiply(
    sums: Tile,
    saved: Pointer,
    resume: bool,
    x: Pointer,
    x_stride: int,
    weights: Pointer,
    depth: int,
    ahead: Pointer,
    ahead_step: int,
) -> None:
    if resume:
        sums = load_tile(sums, saved, WIDTH)
    for k in range(depth):
        prefetch(ahead + k * ahead_step, WIDTH, 2)
        sums = accumulate(sums, x + k, x_stride, load(weights + k * WIDTH, WIDTH))
    store_tile(sums, saved, WIDTH)


@inline
def _activate(x: Vector, activation: int) -> Vector:
    """Both are x times a sigmoid, since (1 + tanh u) / 2 is the sigmoid of 2u."""
    z = x * fma(x * x, GELU_CUBIC, GELU_LINEAR) if activation == GELU else x
    return x / (exp(0.0 - z) + 1.0)


@inline
def _finish(
    sums: Pointer,
    scales: Pointer,
    bias: Pointer,
    biased: int,
    activation: int,
    mode: int,
    out: Pointer,
    count: int,
) -> None:
    store(sums, load(sums, WIDTH) * load(scales, WIDTH))
    if biased:
        store(sums, load(sums, WIDTH) + load(bias, WIDTH))
    if mode == GATE:
        store(sums, _activate(load(sums, HALF), activation) * load(sums + HALF, HALF))
    elif activation != NONE:
        store(sums, _activate(load(sums, WIDTH), activation))
    if mode == ADD:
        store(sums, load(sums, WIDTH) + load(out, WIDTH))
    if count == WIDTH:
        store(out, load(sums, WIDTH))
    elif count == HALF:
        store(out, load(sums, HALF))
    else:
        for column in range(count):
            out[column] = sums[column]


def linear(
    panel: int,
    sums: Pointer,  # [rows, WIDTH]
    x: Pointer,
    x_stride: int,
    rows: int,
    inputs: int,
    weights: Pointer,
    scales: Pointer,
    scales_stride: int,
    block: int,
    bias: Pointer,
    biased: int,
    activation: int,
    mode: int,
    out: Pointer,
    out_stride: int,
    outputs: int,
) -> None:
    """One panel, `block` inputs at a time, so that all tiles use a block while it is in cache.

    Meanwhile each tile prefetches its share of the next block: memory and arithmetic overlap at
    any number of rows. A sum that is parked between blocks goes on as the same chain.
    """
    tiles = (rows + HEIGHT - 1) // HEIGHT
    share = (WIDTH + tiles - 1) // tiles
    for k in range(0, inputs, block):
        depth = min(block, inputs - k)
        here = weights + (panel * inputs + k) * WIDTH
        row = 0
        for tile in range(tiles):
            height = (rows - row) // (tiles - tile)
            ahead = here + (block * WIDTH + tile * share * depth)
            tile_x = x + (row * x_stride + k)
            _multiply(
                height, sums + row * WIDTH, k > 0, tile_x, x_stride, here, depth, ahead, share
            )
            row += height
    width = HALF if mode == GATE else WIDTH
    count = min(width, outputs - panel * width)
    scales, bias = scales + panel * scales_stride, bias + biased * panel * WIDTH
    for row in range(rows):
        target = out + (row * out_stride + panel * width)
        _finish(sums + row * WIDTH, scales, bias, biased, activation, mode, target, count)


def embed(
    row: int,
    _: Pointer,
    tokens: Pointer,
    tokens_stride: int,
    seats: Pointer,
    positions: Pointer,
    weights: Pointer,
    scales: Pointer,
    scales_stride: int,
    vocab_size: int,
    width: int,
    factor: int,
    learned: Pointer,  # [positions, width]
    has_learned: int,
    out: Pointer,
    out_stride: int,
) -> None:
    """Reads a column of the packed table, which a model with tied weights shares with its head."""
    token = tokens[seats[row] * tokens_stride + positions[row]]
    known = token < vocab_size
    panel, column = divmod(token if known else 0, WIDTH)
    scale = scales[panel * scales_stride + column] * real(factor)
    for k in range(width):
        value = lane(load(weights + (panel * width + k) * WIDTH, WIDTH), column) * scale
        out[row * out_stride + k] = value if known else 0.0
    if has_learned:
        for k in range(width):
            out[row * out_stride + k] += learned[positions[row] * width + k]
