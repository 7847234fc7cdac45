"""Chooses a token from a row of logits, without sorting it."""

from math import inf

import numpy as np

from lockstep_generator.data.noise import BELOW_ONE, MIX32_A, MIX32_B, MIX64_A, MIX64_B
from lockstep_generator.kernels.cpu.compiler import inline
from lockstep_generator.kernels.cpu.elementary import exp, load_within, log, log1p, row_max
from lockstep_generator.kernels.cpu.pointers import Pointer, view
from lockstep_generator.kernels.cpu.tables import row_of
from lockstep_generator.kernels.cpu.vectors import (
    LANES,
    Vector,
    count_from,
    full,
    lane,
    load,
    reinterpret,
    store,
    to_float,
    total,
    where,
)

_INFINITY_BITS = 0x7F800000


@inline
def _mix64(x: np.uint64) -> np.uint64:
    x = (x ^ (x >> np.uint64(30))) * np.uint64(MIX64_A)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(MIX64_B)
    return x ^ (x >> np.uint64(31))


@inline
def _mix32(x: Vector) -> Vector:
    x = (x ^ (x >> 16)) * MIX32_A
    x = (x ^ (x >> 13)) * MIX32_B
    return x ^ (x >> 16)


@inline
def _position_key(slot_key: int, history: Pointer, length: int) -> np.uint64:
    digest = np.uint64(0)
    for position in range(length):
        digest += _mix64(np.uint64(slot_key ^ (position << 32 | history[position])))
    return _mix64(np.uint64(slot_key) ^ digest)


@inline
def _gumbel(key: np.uint64, ids: Vector) -> Vector:
    bits = _mix32(_mix32(ids ^ key) + (key >> np.uint64(32)))
    u = (to_float(bits) + 0.5) * 2.0**-32
    return 0.0 - log(0.0 - log1p(0.0 - where(u < BELOW_ONE, u, BELOW_ONE)))


@inline
def _restrict(z: Pointer, size: int, mask: Pointer) -> None:
    for start in range(0, size, LANES):
        bits = full(mask[start // 32]) >> count_from(start % 32)
        store(z + start, where((bits & 1) == 1, load(z + start, LANES), -inf))


@inline
def _penalise(
    z: Pointer,
    vocab_size: int,
    seen: Pointer,
    history: Pointer,
    length: int,
    prompt_length: int,
    repetition: float,
    frequency: float,
    presence: float,
) -> None:
    """`seen` gets 1 for a token of the history, plus 1 for each time it is in the output."""
    for position in range(length):
        seen[min(history[position], vocab_size)] = 1  # A draft may lack some of the ids.
    for position in range(prompt_length, length):
        seen[min(history[position], vocab_size)] += 1
    for position in range(length):
        token = history[position]
        if token < vocab_size and seen[token] > 0:
            z[token] = z[token] / repetition if z[token] > 0 else z[token] * repetition
            if seen[token] > 1:
                z[token] -= frequency * np.float32(seen[token] - 1) + presence
            seen[token] = 0


@inline
def apply_temperature(z: Pointer, size: int, temperature: float) -> None:
    """Leaves the best logit at 0. It also writes the row's padding, up to a whole vector."""
    peak = row_max(z, size)
    for start in range(0, size, LANES):
        store(z + start, (load(z + start, LANES) - peak) / temperature)


@inline
def _depth(z: Vector) -> Vector:
    """For z ≤ 0, an integer that grows as z falls."""
    return reinterpret(0.0 - z)


@inline
def _keep_best(z: Pointer, weights: Pointer, size: int, wanted: float) -> None:
    """Keep the fewest best tokens whose weights reach `wanted`, with all that tie with the last.

    Bisects on the cut. A sum in a fixed order never falls when a term is added, rounding included.
    """
    low, high = 0, _INFINITY_BITS
    while low < high:
        middle, sums = (low + high) // 2, full(0.0)
        for start in range(0, size, LANES):
            kept = _depth(load(z + start, LANES)) <= middle
            sums = sums + where(kept, load(weights + start, LANES), 0.0)
        low, high = (low, middle) if total(sums) >= wanted else (middle + 1, high)
    for start in range(0, size, LANES):
        values = load(z + start, LANES)
        store(z + start, where(_depth(values) <= low, values, -inf))


@inline
def _truncate(
    z: Pointer, weights: Pointer, size: int, min_p: float, top_k: int, top_p: float
) -> None:
    """The best of `z` is 0."""
    if min_p > 0:
        for start in range(0, size, LANES):
            values = load(z + start, LANES)
            store(z + start, where(exp(values) < min_p, -inf, values))
    if 0 < top_k < size:
        for start in range(0, size, LANES):
            store(weights + start, full(1.0))
        _keep_best(z, weights, size, float(top_k))
    if top_p < 1:
        sums = full(0.0)
        for start in range(0, size, LANES):
            probabilities = exp(load(z + start, LANES))
            store(weights + start, probabilities)
            sums = sums + probabilities
        _keep_best(z, weights, size, float(top_p * total(sums)))


@inline
def _choose(z: Pointer, size: int, noisy: bool, key: np.uint64) -> tuple[int, float]:
    """The best token, the lowest id among equals, and its margin over the next."""
    best, second, best_ids = full(-inf), full(-inf), full(0)
    for start in range(0, size, LANES):
        ids, values = count_from(start), load(z + start, LANES)
        if noisy:
            values = values + _gumbel(key, ids)
        better = values > best
        second = where(better, best, where(values > second, values, second))
        best, best_ids = where(better, values, best), where(better, ids, best_ids)
    token, top, runner_up = 0, -inf, -inf
    for index in range(LANES):
        value, candidate = lane(best, index), lane(best_ids, index)
        runner_up = max(runner_up, lane(second, index), min(value, top))
        if value > top or (value == top and candidate < token):
            token, top = candidate, value
    return token, top - runner_up


def sample(
    row: int,
    scratch: Pointer,  # Two rows of logits, each padded by 2·LANES.
    logits: Pointer,
    logits_stride: int,
    size: int,
    slots: Pointer,
    positions: Pointer,
    tables: Pointer,  # The slot tables, which `row_of` reads.
    ids: Pointer,
    margins: Pointer,
) -> None:
    slot, length = slots[row], positions[row] + 1
    if slot < 0:
        return
    logits, own = logits + row * logits_stride, row_of(tables, slot)
    z, spare = scratch, scratch + (size // LANES + 1) * LANES
    for start in range(0, size, LANES):
        store(z + start, load_within(logits, start, size, -inf))

    if own.constrained[0]:
        _restrict(z, size, row_of(tables, own.mask_origin[0] + positions[row]).masks)
    for entry in range(own.bias_count[0]):
        if own.bias_ids[entry] < size:
            z[own.bias_ids[entry]] += own.bias_values[entry]
    if length < own.min_length[0]:
        for entry in range(own.stop_count[0]):
            if own.stop_ids[entry] < size:
                z[own.stop_ids[entry]] = -inf
    penalties = own.repetition_penalty[0], own.frequency_penalty[0], own.presence_penalty[0]
    if penalties != (1.0, 0.0, 0.0):
        seen = view(spare, "int32")
        _penalise(z, size, seen, own.tokens, length, own.prompt_length[0], *penalties)

    temperature, key = own.temperature[0], np.uint64(0)
    if temperature > 0:
        apply_temperature(z, size, temperature)
        _truncate(z, spare, size, own.min_p[0], own.top_k[0], own.top_p[0])
        key = _position_key(own.noise_key[0], own.tokens, length)
    ids[row], margins[row] = _choose(z, size, temperature > 0, key)
    if own.keep_processed[0]:
        for token in range(size):
            logits[token] = z[token]


def append(
    row: int,
    _: Pointer,
    ids: Pointer,
    slots: Pointer,
    positions: Pointer,
    tokens: Pointer,
    tokens_stride: int,
) -> None:
    tokens[slots[row] * tokens_stride + positions[row] + 1] = ids[row]


def next_ids(
    row: int,
    _: Pointer,
    ids: Pointer,
    slots: Pointer,
    positions: Pointer,
    tokens: Pointer,
    tokens_stride: int,
) -> None:
    ids[row] = tokens[slots[row] * tokens_stride + positions[row] + 1]
