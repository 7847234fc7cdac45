"""How matmul and attention are cut up. The model's shape alone decides all that can move a bit."""

from typing import NamedTuple

from torch import Tensor

# A packed weight is padded to multiples of these, so that it is read with no mask.
OUTPUTS_MULTIPLE, INPUTS_MULTIPLE = 128, 64
ENOUGH_PROGRAMS = 128  # About one for each SM of the largest chips, to use all their bandwidth.
_SHALLOWEST_PART = 256
_RESERVED_BYTES = 1024  # Of an SM's shared memory, what CUDA keeps for each program.
_FEWEST_STAGES = 3  # With fewer, a load no longer overlaps a whole step's product.


class Tile(NamedTuple):
    outputs: int
    rows: int
    warps: int
    stages: int
    spread: bool = False  # Split-K: whether each part of a sum has a program of its own.


class AttentionTile(NamedTuple):
    queries: int
    keys: int  # Moves bits.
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
_MOST_FLOAT32_ROWS = 32  # It uses no tensor cores, so larger tiles only spill registers.


def parts_of(weights: Tensor) -> int:
    """Into how many parts each sum is cut, so that even one row keeps the whole chip busy."""
    outputs, inputs = weights.shape
    return max(1, min(-(-ENOUGH_PROGRAMS // (outputs // 64)), inputs // _SHALLOWEST_PART))


def step_of(weights: Tensor) -> int:
    """How many inputs a program multiplies at a time: 128 bytes of each row."""
    return 128 // weights.element_size()


def choose_tile(weights: Tensor, rows: int, shared_memory: int) -> Tile:
    tiles = _IN_ONE_PART if parts_of(weights) == 1 else _IN_PARTS
    if weights.element_size() == 4 and rows > _MOST_FLOAT32_ROWS:
        tile = tiles[_MOST_FLOAT32_ROWS]._replace(spread=False)
    else:
        tile = next(tile for most, tile in tiles.items() if most is None or rows <= most)
    stage_bytes = (tile.outputs + tile.rows) * step_of(weights) * weights.element_size()
    stages = min(tile.stages, shared_memory // stage_bytes)

    # A few programs left over for a second wave would have too few loads in flight to use the
    # chip. So give up stages if that lets all the programs be resident at once.
    programs = len(weights) // tile.outputs * (parts_of(weights) if tile.spread else 1)
    share = (shared_memory + _RESERVED_BYTES) // -(-programs // ENOUGH_PROGRAMS) - _RESERVED_BYTES
    if _FEWEST_STAGES <= share // stage_bytes < stages:
        stages = share // stage_bytes
    return tile._replace(stages=stages)


def attention_tile(group: int, head_bytes: int, shared_memory: int) -> AttentionTile:
    """For `group` query heads to a key-value head. It takes fewer keys rather than no prefetch."""
    queries, keys = max(64, 1 << (group - 1).bit_length()), 64 if head_bytes <= 256 else 32
    # Five stages hold the queries, and up to three blocks each of keys and of values.
    if (queries + 6 * keys) * head_bytes + _RESERVED_BYTES > shared_memory:
        keys //= 2
    return AttentionTile(queries, keys, 5)
