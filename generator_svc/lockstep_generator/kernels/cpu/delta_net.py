"""The gated delta net, one position after another. recurrence.py describes its state."""

from math import sqrt

from torch import Tensor

from lockstep_generator.kernels.cpu.activations import SILU, activate
from lockstep_generator.kernels.cpu.compiler import inline
from lockstep_generator.kernels.cpu.elementary import exp, load_within, log1p, sigmoid, store_within
from lockstep_generator.kernels.cpu.pointers import Pointer, real, view
from lockstep_generator.kernels.cpu.rowwise import normalize
from lockstep_generator.kernels.cpu.team import Launch, strided
from lockstep_generator.kernels.cpu.vectors import (
    LANES,
    fma,
    full,
    lane,
    load,
    store,
    total,
    where,
    zeros,
)
from lockstep_generator.kernels.interface import Rows, Slots
from lockstep_generator.kernels.recurrence import (
    COLUMNS,
    HEADER,
    L2_EPSILON,
    RING,
    SPARE,
    DeltaShape,
    DeltaWeights,
)


@inline
def _convolve(
    ring: Pointer,
    ring_width: int,
    position: int,
    kernel: Pointer,
    stride: int,
    taps: int,
    width: int,
    out: Pointer,
) -> None:
    for start in range(0, width, LANES):
        sums = full(0.0)
        for tap in range(max(0, taps - 1 - position), taps):
            x = load(ring + ((position + tap + 1 - taps) % RING * ring_width + start), LANES)
            sums = fma(x, load(kernel + (tap * stride + start), LANES), sums)
        store_within(out, start, width, activate(sums, SILU))


@inline
def _to_length(x: Pointer, width: int, length: float) -> None:
    squares = full(0.0)
    for start in range(0, width, LANES):
        values = load_within(x, start, width, 0.0)
        squares = fma(values, values, squares)
    scale = length / sqrt(total(squares) + L2_EPSILON)
    for start in range(0, width, LANES):
        store_within(x, start, width, load(x + start, LANES) * scale)


@inline
def _gates(b: float, a: float, rates: Pointer) -> tuple[float, float]:
    """How much of the new value is written, and how much of the state remains."""
    x = full(a) + rates[1]
    softplus = where(x > 20.0, x, log1p(exp(x)))
    return lane(sigmoid(full(b)), 0), lane(exp(0.0 - exp(full(rates[0])) * softplus), 0)


@inline
def _update(
    old: Pointer, new: Pointer, key_dim: int, width: int, qkv: Pointer, beta: float, decay: float
) -> None:
    """The delta rule. What the query reads takes the value's place. `new` may be `old`."""
    query, key, value = qkv, qkv + key_dim, qkv + 2 * key_dim
    for start in range(0, width, COLUMNS):
        recalled, read = zeros(COLUMNS), zeros(COLUMNS)
        for k in range(key_dim):
            recalled = fma(load(old + (k * width + start), COLUMNS), key[k], recalled)
        delta = (load(value + start, COLUMNS) - recalled * decay) * beta
        for k in range(key_dim):
            state = fma(delta, key[k], load(old + (k * width + start), COLUMNS) * decay)
            store(new + (k * width + start), state)
            read = fma(state, query[k], read)
        store(value + start, read)


def delta_net(
    item: int,
    scratch: Pointer,  # [2 key_dim + width], then a state for guesses.
    x: Pointer,
    x_stride: int,
    rows: int,
    slots: Pointer,
    positions: Pointer,
    known: Pointer,
    states: Pointer,
    states_stride: int,
    key_heads: int,
    value_heads: int,
    key_dim: int,
    value_dim: int,
    width: int,  # Of the state.
    ring_width: int,
    convolution: Pointer,
    taps: int,
    rates: Pointer,
    norm: Pointer,
    epsilon: int,
    out: Pointer,
    out_stride: int,
) -> None:
    """One value head of the slot whose rows start at this one."""
    head, first = divmod(item, rows)
    slot, start, last = slots[first], positions[first], first
    if first and slots[first - 1] == slot:
        return
    while last + 1 < rows and slots[last + 1] == slot:
        last += 1
    end = positions[last] + 1

    keys, values = key_heads * key_dim, value_heads * value_dim
    channels, query = 2 * keys + values, head // (value_heads // key_heads) * key_dim
    # Of q, k and v: where each lies in a row, where in the ring, and its size.
    parts = (
        (query, 0, key_dim),
        (keys + query, key_dim, key_dim),
        (2 * keys + head * value_dim, 2 * key_dim, value_dim),
    )
    b_at, b_in_ring = channels + values + head, 2 * key_dim + value_dim
    record = states + (slot * states_stride + head * (HEADER + key_dim * width + RING * ring_width))
    stored_at, stored = view(record, "int32"), record + HEADER
    ring, value = stored + key_dim * width, scratch + 2 * key_dim
    guessed = value + width
    if start == 0:
        stored_at[0] = 0
        for word in range(key_dim * width):
            stored[word] = 0.0
    for column in range(value_dim, width):
        value[column] = 0.0

    state = stored
    for position in range(stored_at[0], end):
        row, entry = first + position - start, ring + position % RING * ring_width
        own = x + row * x_stride
        if position >= start:
            for at, within, size in parts:
                for d in range(size):
                    entry[within + d] = own[at + d]
            entry[b_in_ring], entry[b_in_ring + 1] = own[b_at], own[b_at + value_heads]
        for at, within, size in parts:
            kernel = convolution + at, channels + SPARE, taps
            _convolve(ring + within, ring_width, position, *kernel, size, scratch + within)
        _to_length(scratch, key_dim, 1 / sqrt(key_dim))
        _to_length(scratch + key_dim, key_dim, 1.0)
        beta, decay = _gates(entry[b_in_ring], entry[b_in_ring + 1], rates + 2 * head)
        new = stored if position < known[slot] else guessed
        _update(state, new, key_dim, width, scratch, beta, decay)
        state = new
        if position >= start:
            normalize(value, value_dim, norm, real(epsilon), value)
            z, target = own + channels + head * value_dim, out + row * out_stride + head * value_dim
            for d in range(0, value_dim, LANES):
                gate = activate(load(z + d, LANES), SILU)
                store_within(target, d, value_dim, load(value + d, LANES) * gate)
    stored_at[0] = min(end, known[slot])


def launch(
    projected: Tensor,
    shape: DeltaShape,
    weights: DeltaWeights,
    epsilon: float,
    states: Tensor,
    slots: Slots,
    rows: Rows,
    out: Tensor,
) -> Launch:
    arguments = (
        *(*strided(projected), len(rows), rows.slots, rows.positions, slots.known),
        *(*strided(states), *shape, shape.state_width, shape.ring_width),
        *(weights.convolution, len(weights.convolution), weights.rates, weights.norm),
        *(float(epsilon), *strided(out)),
    )
    scratch = 2 * shape.key_dim + (1 + shape.key_dim) * shape.state_width
    return Launch(delta_net, shape.value_heads * len(rows), arguments, len(rows), scratch)
