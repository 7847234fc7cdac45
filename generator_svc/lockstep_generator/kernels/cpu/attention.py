"""Rotary embedding and paged attention.

Keys are [head][page][dimension][entry] and values [head][page][entry][dimension], so both products
are the matmul tile: a score is one chain over dimensions, an output one chain over positions.
"""

from math import inf

from lockstep_generator.data.slots import PAGE_SIZE
from lockstep_generator.kernels.cpu.compiler import inline
from lockstep_generator.kernels.cpu.elementary import exp, load_within, row_max, soft_capped
from lockstep_generator.kernels.cpu.pointers import Pointer, prefetch, real, view
from lockstep_generator.kernels.cpu.rowwise import normalize
from lockstep_generator.kernels.cpu.tiles import (
    HEIGHT,
    WIDTH,
    Tile,
    accumulate,
    for_any_height,
    load_runs,
    store_tile,
)
from lockstep_generator.kernels.cpu.vectors import LANES, fma, full, lane, load, store, total

ROWS_AN_ITEM = 2 * HEIGHT
_PAGES_A_TILE = WIDTH // PAGE_SIZE
_PAGES_AHEAD = 4


def score_stride(max_length: int) -> int:
    """Room for a row of scores; an odd number of cache lines keeps rows out of each other's way."""
    return -(-max_length // WIDTH) * WIDTH + WIDTH + 16


def scratch_size(max_length: int, head_dim: int) -> int:
    return (HEIGHT + 1) * score_stride(max_length) + HEIGHT * (head_dim + WIDTH + LANES) + 64


@inline
def _rotate(x: Pointer, angles: Pointer, rotated: int, head_dim: int, scale: float) -> None:
    half = rotated // 2
    for d in range(half):
        a, b, cos, sin = x[d], x[d + half], angles[d], angles[d + half]
        x[d], x[d + half] = (a * cos - b * sin) * scale, (b * cos + a * sin) * scale
    for d in range(rotated, head_dim):
        x[d] *= scale


def rotate_and_store(
    head: int,
    _: Pointer,
    qkv: Pointer,
    qkv_stride: int,
    rows: int,
    slots: Pointer,
    positions: Pointer,
    pages: Pointer,
    pages_stride: int,
    keys: Pointer,
    values: Pointer,
    head_stride: int,
    kv_heads: int,
    group: int,
    head_dim: int,
    rotary: Pointer,
    rotated: int,
    query_scale: int,
    norms: Pointer,  # [2, head_dim]
    normed: int,
    epsilon: int,
) -> None:
    """One key-value head of every row, with its group of queries."""
    for row in range(rows):
        position = positions[row]
        angles = rotary + position * rotated
        x = qkv + row * qkv_stride
        for query in range(head * group, (head + 1) * group):
            here = x + query * head_dim
            if normed:
                normalize(here, head_dim, norms, real(epsilon), here)
            _rotate(here, angles, rotated, head_dim, real(query_scale))
        key = x + (kv_heads * group + head) * head_dim
        value = key + kv_heads * head_dim
        if normed:
            normalize(key, head_dim, norms + head_dim, real(epsilon), key)
        _rotate(key, angles, rotated, head_dim, real(0x3F800000))
        page = pages[slots[row] * pages_stride + position // PAGE_SIZE]
        start, entry = head * head_stride + page * PAGE_SIZE * head_dim, position % PAGE_SIZE
        for d in range(head_dim):
            keys[start + d * PAGE_SIZE + entry] = key[d]
        for d in range(head_dim):
            values[start + entry * head_dim + d] = value[d]


@for_any_height
def _score(
    zeros: Tile,
    queries: Pointer,
    head_dim: int,
    keys: Pointer,
    offsets: Pointer,
    length: int,
    scores: Pointer,
    stride: int,
) -> None:
    for start in range(0, length, WIDTH):
        sums, here = zeros, offsets + start // PAGE_SIZE
        for d in range(head_dim):
            for page in range(_PAGES_AHEAD, _PAGES_AHEAD + _PAGES_A_TILE):
                prefetch(keys + (here[page] + d * PAGE_SIZE), PAGE_SIZE, 2)
            vector = load_runs(keys + d * PAGE_SIZE, here, PAGE_SIZE)
            sums = accumulate(sums, queries + d, head_dim, vector)
        store_tile(sums, scores + start, stride)


@inline
def _exponentiate(scores: Pointer, length: int, sink: Pointer, has_sink: int) -> float:
    """Softmax's numerators, in place, and its denominator. Entries past `length` are not used."""
    peak, sums = row_max(scores, length), full(0.0)
    for start in range(0, length, LANES):
        weights = exp(load_within(scores, start, length, -inf) - peak)
        store(scores + start, weights)
        sums = sums + weights
    result: float = total(sums)
    if has_sink:
        result += lane(exp(full(sink[0]) - peak), 0)
    return result


@for_any_height
def _mix(
    sums: Tile,
    weights: Pointer,
    stride: int,
    values: Pointer,
    head_dim: int,
    offsets: Pointer,
    hidden: int,
    length: int,
    mixed: Pointer,
) -> None:
    for start in range(0, length, PAGE_SIZE):
        page = start // PAGE_SIZE
        here, ahead = values + offsets[page], values + offsets[page + _PAGES_AHEAD]
        for entry in range(max(0, hidden - start), min(PAGE_SIZE, length - start)):
            prefetch(ahead + entry * head_dim, WIDTH, 2)
            vector = load(here + entry * head_dim, WIDTH)
            sums = accumulate(sums, weights + (start + entry), stride, vector)
    store_tile(sums, mixed, WIDTH)


def attend(
    item: int,
    scratch: Pointer,
    qkv: Pointer,
    qkv_stride: int,
    rows: int,
    slots: Pointer,
    positions: Pointer,
    pages: Pointer,
    pages_stride: int,
    keys: Pointer,
    values: Pointer,
    head_stride: int,
    kv_heads: int,
    group: int,
    head_dim: int,
    window: int,
    cap: int,  # Or 0.
    sinks: Pointer,
    has_sinks: int,
    stride: int,
    out: Pointer,
    out_stride: int,
) -> None:
    """One key-value head of a few rows. Queries of one slot and first key share a tile."""
    head, block = divmod(item, (rows + ROWS_AN_ITEM - 1) // ROWS_AN_ITEM)
    keys, values = keys + head * head_stride, values + head * head_stride
    scores, offsets = scratch, view(scratch + HEIGHT * stride, "int64")
    mixed = scratch + (HEIGHT + 1) * stride
    sums, queries = mixed + HEIGHT * WIDTH, mixed + (HEIGHT * WIDTH + LANES)

    # Query q is member q % group of row q // group.
    first, end = block * ROWS_AN_ITEM * group, min(rows, (block + 1) * ROWS_AN_ITEM) * group
    while first < end:
        slot, height = slots[first // group], 1
        earliest = max(0, positions[first // group] + 1 - window)
        while (
            height < min(HEIGHT, end - first)
            and slots[(first + height) // group] == slot
            and positions[(first + height) // group] + 1 - window <= earliest
        ):
            height += 1
        # Lengths count from the window's first page, so a position keeps its lane in every sum.
        first_page, hidden = divmod(earliest, PAGE_SIZE)
        base, table = earliest - hidden, pages + (slot * pages_stride + first_page)
        shortest = positions[first // group] + 1 - base
        longest = positions[(first + height - 1) // group] + 1 - base
        last_page = (longest - 1) // PAGE_SIZE
        for page in range(last_page + _PAGES_A_TILE + _PAGES_AHEAD + 1):
            offsets[page] = table[min(page, last_page)] * PAGE_SIZE * head_dim
        for q in range(height):
            row, member = divmod(first + q, group)
            query = qkv + (row * qkv_stride + (head * group + member) * head_dim)
            for d in range(head_dim):
                queries[q * head_dim + d] = query[d]

        _score(height, queries, head_dim, keys, offsets, longest, scores, stride)
        for q in range(height):
            row, member = divmod(first + q, group)
            own, length = scores + q * stride, positions[row] + 1 - base
            for t in range(0, length if cap else 0, LANES):
                store(own + t, soft_capped(load(own + t, LANES), real(cap)))
            for t in range(hidden):
                own[t] = -inf
            sums[q] = _exponentiate(own, length, sinks + (head * group + member), has_sinks)

        for d in range(0, head_dim, WIDTH):
            _mix(height, scores, stride, values + d, head_dim, offsets, hidden, shortest, mixed)
            for q in range(height):
                # Each query goes on alone over the positions that not all may see: a weight of
                # zero would not do, as the value might be NaN.
                row, member = divmod(first + q, group)
                vector = load(mixed + q * WIDTH, WIDTH)
                for t in range(shortest, positions[row] + 1 - base):
                    value = values + (offsets[t // PAGE_SIZE] + t % PAGE_SIZE * head_dim + d)
                    vector = fma(load(value, WIDTH), scores[q * stride + t], vector)
                store(mixed + q * WIDTH, vector / sums[q])
                target = out + (row * out_stride + (head * group + member) * head_dim + d)
                for column in range(min(WIDTH, head_dim - d)):
                    target[column] = mixed[q * WIDTH + column]
        first += height
