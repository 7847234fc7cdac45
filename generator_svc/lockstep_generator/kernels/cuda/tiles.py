"""Tile sizes for matmul and attention. Those that change a result depend only on the model."""

from typing import NamedTuple

import torch

from lockstep_generator.kernels.cuda import quantized_layout
from lockstep_generator.kernels.matrix import Matrix

# A packed weight is padded to multiples of these, so that it is read with no mask.
OUTPUTS_MULTIPLE, INPUTS_MULTIPLE = 128, 64
ENOUGH_PROGRAMS = 128  # About one for each SM of the largest chips, to use all their bandwidth.
_SHALLOWEST_PART = 256
_STEP_BYTES = 128  # Of each row of dense weights.
_RESERVED_BYTES = 1024  # Of an SM's shared memory, what CUDA keeps for each program.
_FEWEST_STAGES = 3  # With fewer, a load no longer overlaps a whole step's product.
_MOST_STAGES = 8  # An SM tracks 63 groups of copies, and a quantized stage takes about 8.


class Tile(NamedTuple):
    outputs: int
    rows: int
    warps: int
    stages: int
    spread: bool = False  # Split-K: whether each part of a sum has a program of its own.


class Operands(NamedTuple):
    """What a matmul is cut up by, besides its rows."""

    outputs: int  # Padded, as are the inputs.
    inputs: int
    step: int  # How many inputs a program multiplies at a time.
    itemsize: int  # Of the activations.
    weight_bytes: int  # What one output's weights take in a stage of the pipeline.
    quantized: bool = False
    adapted: bool = False  # Whether it ends with LoRA's expand.
    whole_outputs: int = 0  # Padded too. Of the whole matrix, where these are one rank's share.


class AttentionTile(NamedTuple):
    queries: int
    keys: int  # Changes the numerics.
    stages: int  # About half of them go to reading the page table ahead.


# By the most rows that each serves. No tile has under 64 outputs for every four warps: Hopper
# would then take other tensor-core instructions, which need not round alike.
_IN_ONE_PART = {
    16: Tile(64, 16, 4, 5),
    32: Tile(64, 32, 4, 5),
    64: Tile(64, 64, 4, 4),
    128: Tile(128, 128, 8, 4),
    None: Tile(128, 256, 8, 4),
}
# Smaller, since such a matrix has few outputs, and a program holds a part's sums and the total.
_IN_PARTS = {
    16: Tile(64, 16, 4, 6, spread=True),
    32: Tile(64, 32, 4, 6, spread=True),
    64: Tile(64, 64, 4, 5, spread=True),
    128: Tile(64, 64, 4, 5),
    256: Tile(64, 128, 4, 4),
    None: Tile(128, 128, 8, 4),
}
_MOST_SHARED_ROWS = 128  # A wider tile's registers leave no room on its SM for another.
_MOST_ADAPTED_ROWS = 128  # The expand holds two sets of sums.
_MOST_FLOAT32_ROWS = 32  # It uses no tensor cores, so larger tiles only spill registers.


def operands_of(matrix: Matrix, activations: torch.dtype) -> Operands:
    itemsize, whole = activations.itemsize, (matrix.whole_outputs or 0) * (1 + matrix.gated)
    whole += -whole % OUTPUTS_MULTIPLE
    if matrix.encoding is None:
        sizes = matrix.data.shape[0], matrix.data.shape[1], _STEP_BYTES // itemsize
        return Operands(*sizes, itemsize, _STEP_BYTES, whole_outputs=whole)
    step, layout = quantized_layout.STEP, quantized_layout.layout_of(matrix.encoding, matrix.inputs)
    inputs = matrix.inputs + -matrix.inputs % step
    sizes = matrix.data.shape[1], inputs, step
    return Operands(*sizes, itemsize, layout.step_bytes, quantized=True, whole_outputs=whole)


def parts_of(operands: Operands) -> int:
    """Into how many parts each sum is cut, so that even one row keeps the whole chip busy.

    The parts decide the bits, so a rank's share is cut as the whole matrix is.
    """
    outputs, inputs = operands.whole_outputs or operands.outputs, operands.inputs
    return max(1, min(-(-ENOUGH_PROGRAMS // (outputs // 64)), inputs // _SHALLOWEST_PART))


def _stage_bytes(tile: Tile, operands: Operands) -> int:
    return tile.outputs * operands.weight_bytes + tile.rows * operands.step * operands.itemsize


def choose_tile(operands: Operands, rows: int, shared_memory: int, hopper: bool = False) -> Tile:
    tiles = _IN_ONE_PART if parts_of(operands) == 1 else _IN_PARTS
    if operands.itemsize == 4 and rows > _MOST_FLOAT32_ROWS:
        tile = tiles[_MOST_FLOAT32_ROWS]._replace(spread=False)
    else:
        tile = next(tile for most, tile in tiles.items() if most is None or rows <= most)
    if operands.adapted:
        tile = tile._replace(rows=min(tile.rows, _MOST_ADAPTED_ROWS))
    if operands.quantized and not hopper:
        # There the warps divide a wide tile by rows, so each widens every weight, and spills.
        tile = tile._replace(rows=min(tile.rows, tile.outputs))
    stage_bytes = _stage_bytes(tile, operands)
    # Quantized weights take more stages, to have as many bytes in flight.
    wanted = tile.stages * (tile.outputs + tile.rows) * _STEP_BYTES // stage_bytes
    stages = min(wanted, _MOST_STAGES, shared_memory // stage_bytes)

    # A few programs left over for a second wave would have too few loads in flight to use the
    # chip. So give up stages if that lets all the programs be resident at once.
    programs = operands.outputs // tile.outputs * (parts_of(operands) if tile.spread else 1)
    share = (shared_memory + _RESERVED_BYTES) // -(-programs // ENOUGH_PROGRAMS) - _RESERVED_BYTES
    may_share = tile.rows * (1 + operands.adapted) <= _MOST_SHARED_ROWS
    if may_share and _FEWEST_STAGES <= share // stage_bytes < stages:
        stages = share // stage_bytes
    return tile._replace(stages=stages)


def expert_tile(operands: Operands, rows: int, shared_memory: int) -> Tile:
    """For a batch of so many rows. The experts keep the chip busy, so a sum is in one part."""
    most = _MOST_FLOAT32_ROWS if operands.itemsize == 4 else 64
    tile = _IN_ONE_PART[16 if rows <= 64 else most]
    stage_bytes = _stage_bytes(tile, operands)
    return tile._replace(stages=min(tile.stages, shared_memory // stage_bytes))


def attention_tile(group: int, head_bytes: int, shared_memory: int) -> AttentionTile:
    """For `group` query heads to a key-value head. It takes fewer keys rather than no prefetch."""
    queries, keys = max(64, 1 << (group - 1).bit_length()), 64 if head_bytes <= 256 else 32
    # Five stages hold the queries, and up to three blocks each of keys and of values.
    if (queries + 6 * keys) * head_bytes + _RESERVED_BYTES > shared_memory:
        keys //= 2
    fits = (queries + 6 * keys) * head_bytes + _RESERVED_BYTES <= shared_memory
    return AttentionTile(queries, keys, 5 if fits else 1)
