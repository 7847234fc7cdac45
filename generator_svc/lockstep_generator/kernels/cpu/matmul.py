"""Matmul over weights packed in panels (panels.py), whose inputs are read in order."""

from lockstep_generator.kernels.cpu.activations import NONE, activate, gated
from lockstep_generator.kernels.cpu.compiler import inline
from lockstep_generator.kernels.cpu.interleaving import rows_of
from lockstep_generator.kernels.cpu.lora import Tables, expand_for, prefetch_b
from lockstep_generator.kernels.cpu.panels import (
    HALF,
    ROUND,
    RUN,
    STREAMS,
    input_offset,
    outputs_a_panel,
    panel_size,
)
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
from lockstep_generator.kernels.cpu.vectors import lane, load, store

WRITE, ADD, GATE = range(3)
_PREFETCH_BYTES, _L1_BLOCK_BYTES, _L2_BLOCK_BYTES = 2**10, 2**14, 2**17
_RUN_WEIGHTS, _RUN_X, _X_AHEAD = RUN * WIDTH, RUN * HEIGHT, 256
_expand = expand_for(WIDTH)


@for_any_height
def _multiply(
    sums: Tile,
    saved: Pointer,
    resume: bool,
    x: Pointer,  # [depth, height]
    weights: Pointer,
    stream_stride: int,
    depth: int,
    ahead: Pointer,
    ahead_step: int,
    is_shared: bool,  # Whether other tiles use these weights too.
) -> None:
    if resume:
        sums = load_tile(sums, saved, WIDTH)
    # One flat loop: given a loop over streams, LLVM unrolls it and spills the sums.
    for run in range(depth // RUN):
        stream, turn = run % STREAMS * stream_stride, run // STREAMS
        prefetch(ahead + (stream + turn * ahead_step), _RUN_WEIGHTS, 2)
        if is_shared:  # Then the weights and `x` come from the second cache, or further.
            prefetch(weights + (stream + (turn + 1) * _RUN_WEIGHTS), _RUN_WEIGHTS, 1)
            prefetch(x + (run * RUN * len(sums) + _X_AHEAD), _RUN_X, 1)
        for i in range(RUN):
            vector = load(weights + (stream + turn * _RUN_WEIGHTS + i * WIDTH), WIDTH)
            sums = accumulate(sums, x + (run * RUN + i) * len(sums), 1, vector)
    for k in range(depth - depth % RUN, depth):
        vector = load(weights + input_offset(k, stream_stride), WIDTH)
        sums = accumulate(sums, x + k * len(sums), 1, vector)
    store_tile(sums, saved, WIDTH)


@inline
def _finish(
    sums: Pointer,
    bias: Pointer,
    biased: int,
    activation: int,
    mode: int,
    out: Pointer,
    count: int,
) -> None:
    if biased:
        store(sums, load(sums, WIDTH) + load(bias, WIDTH))
    if mode == GATE:
        store(sums, gated(load(sums, HALF), load(sums + HALF, HALF), activation))
    elif activation != NONE:
        store(sums, activate(load(sums, WIDTH), activation))
    if mode == ADD:
        store(sums, load(sums, WIDTH) + load(out, WIDTH))
    if count == WIDTH:
        store(out, load(sums, WIDTH))
    elif count == HALF:
        store(out, load(sums, HALF))
    else:
        for column in range(count):
            out[column] = sums[column]


@inline
def blocking(rows: int, inputs: int, row_bytes: int) -> tuple[int, int]:
    """`linear`'s block and prefetch distance.

    A few rows are bound by memory, and prefetch close ahead. Many are bound by arithmetic, and take
    large blocks, to save their sums seldom. One tile reads each weight once, so it needs no blocks.
    """
    if rows <= HEIGHT:
        return inputs, _PREFETCH_BYTES // row_bytes * WIDTH
    block = (_L1_BLOCK_BYTES if rows < 2 * HEIGHT else _L2_BLOCK_BYTES) // row_bytes
    return block, block // STREAMS * WIDTH


def linear(
    panel: int,
    sums: Pointer,  # [rows, WIDTH]
    x: Pointer,  # As `interleave` leaves it.
    rows: int,
    tiles: int,
    inputs: int,
    weights: Pointer,
    stream_stride: int,
    block: int,  # All inputs, or a multiple of ROUND.
    prefetch_distance: int,  # In weights, within each stream.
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
    """One panel, `block` inputs at a time, so that all tiles use a block while it is in cache.

    Meanwhile each tile prefetches its share of what comes next: memory and arithmetic overlap at
    any number of rows. A sum is saved between blocks and resumed, so blocking changes no bit.
    """
    if lora is not None:
        prefetch_b(lora, max_rank, panel, WIDTH, rows)
    share = (_RUN_WEIGHTS + tiles - 1) // tiles
    for k in range(0, inputs, block):
        depth = min(block, inputs - k)
        here = weights + (panel * panel_size(inputs) + k // STREAMS * WIDTH)
        for tile in range(tiles):
            row, height = rows_of(tile, tiles, rows)
            ahead = here + (prefetch_distance + tile * share * (depth // ROUND))
            saved, tile_x = sums + row * WIDTH, x + (row * inputs + k * height)
            reading = here, stream_stride, depth, ahead, share, tiles > 1
            _multiply(height, saved, k > 0, tile_x, *reading)
    if lora is not None:
        _expand(lora, lora_parts, max_rank, panel, 0, rows, sums)
    width = outputs_a_panel(mode == GATE)
    count = min(width, outputs - panel * width)
    bias = bias + biased * panel * WIDTH
    for row in range(rows):
        target = out + (row * out_stride + panel * width)
        _finish(sums + row * WIDTH, bias, biased, activation, mode, target, count)


def embed(
    row: int,
    _: Pointer,
    tokens: Pointer,
    tokens_stride: int,
    slots: Pointer,
    positions: Pointer,
    first_id: int,
    weights: Pointer,
    stream_stride: int,
    vocab_size: int,
    width: int,
    factor: int,
    learned: Pointer,  # [positions, width]
    has_learned: int,
    out: Pointer,
    out_stride: int,
) -> None:
    """Reads a column of the packed table, which a model with tied weights shares with its head."""
    token = tokens[slots[row] * tokens_stride + positions[row]] - first_id
    known = 0 <= token < vocab_size
    panel, column = divmod(token if known else 0, WIDTH)
    scale = real(factor)
    weights = weights + panel * panel_size(width)
    for k in range(width):
        value = lane(load(weights + input_offset(k, stream_stride), WIDTH), column) * scale
        out[row * out_stride + k] = value if known else 0.0
    if has_learned and known:
        for k in range(width):
            out[row * out_stride + k] += learned[positions[row] * width + k]
