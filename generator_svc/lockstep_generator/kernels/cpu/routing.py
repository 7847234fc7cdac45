"""Chooses each row's experts, sorts the pairs, and adds their results up again."""

from math import inf

from lockstep_generator.kernels.cpu.compiler import inline
from lockstep_generator.kernels.cpu.elementary import (
    exp,
    load_within,
    row_max,
    sigmoid,
    store_within,
)
from lockstep_generator.kernels.cpu.pointers import Pointer, real
from lockstep_generator.kernels.cpu.vectors import LANES, fma, full, load, store, total
from lockstep_generator.kernels.routing import LOWEST_KEY


@inline
def _best(keys: Pointer, count: int) -> int:
    best = 0
    for index in range(1, count):
        if keys[index] > keys[best]:
            best = index
    return best


@inline
def _drop_groups(keys: Pointer, size: int, groups: int, kept: int, merits: Pointer) -> None:
    for group in range(groups):
        own = keys + group * size
        best = _best(own, size)
        first, own[best] = own[best], -inf
        merits[group], own[best] = first + own[_best(own, size)], first
    for _ in range(kept):
        merits[_best(merits, groups)] = -inf
    for expert in range(groups * size):
        if merits[expert // size] > -inf:
            keys[expert] = LOWEST_KEY


def choose(
    row: int,
    scratch: Pointer,  # [3, count + LANES]
    logits: Pointer,
    logits_stride: int,
    count: int,
    chosen: int,
    normalized: int,
    is_sigmoid: int,
    groups: int,
    chosen_groups: int,
    gain: int,
    bias: Pointer,
    biased: int,
    experts: Pointer,
    experts_stride: int,
    weights: Pointer,
    weights_stride: int,
) -> None:
    logits, scores, keys = logits + row * logits_stride, scratch, scratch + (count + LANES)
    experts, weights = experts + row * experts_stride, weights + row * weights_stride
    peak, sums = row_max(logits, count), full(0.0)
    for start in range(0, count, LANES):
        x = load_within(logits, start, count, -inf)
        x = sigmoid(x) if is_sigmoid else exp(x - peak)
        store(scores + start, x)
        sums = sums + x
    for expert in range(count):
        key = scores[expert] if is_sigmoid else logits[expert]
        key = key + bias[expert] if biased else key
        keys[expert] = key if key > LOWEST_KEY else LOWEST_KEY
    if groups > 1:
        _drop_groups(keys, count // groups, groups, chosen_groups, keys + count)

    taken = 0.0
    for place in range(chosen):
        experts[place] = best = _best(keys, count)
        keys[best] = -inf
        taken += scores[best]
    divisor = taken + 1e-20 if normalized else 1.0 if is_sigmoid else total(sums)
    for place in range(chosen):
        weights[place] = scores[experts[place]] / divisor * real(gain)


def sort(
    _item: int,
    _: Pointer,
    experts: Pointer,
    experts_stride: int,
    rows: int,
    chosen: int,
    count: int,
    places: Pointer,
    sources: Pointer,
    groups: Pointer,
) -> None:
    """A counting sort. After the groups' bounds it lists how many have pairs, and which."""
    for expert in range(count + 1):
        groups[expert] = 0
    for row in range(rows):
        for place in range(chosen):
            groups[experts[row * experts_stride + place]] += 1
    used = 0
    for expert in range(count):
        if groups[expert]:
            groups[count + 2 + used] = expert
            used += 1
    groups[count + 1] = used
    for expert in range(count):
        groups[expert + 1] += groups[expert]
    for row in range(rows - 1, -1, -1):
        for place in range(chosen):
            expert = experts[row * experts_stride + place]
            groups[expert] -= 1
            places[row * chosen + place], sources[groups[expert]] = groups[expert], row


@inline
def used_group(groups: Pointer, count: int, index: int) -> tuple[int, int, int]:
    """Of the experts that have pairs, that one, its first pair and how many. Past them, none."""
    is_used = index < groups[count + 1]
    expert = groups[count + 2 + index] if is_used else 0
    return expert, groups[expert], groups[expert + 1] - groups[expert] if is_used else 0


def combine(
    row: int,
    _: Pointer,
    results: Pointer,
    results_stride: int,
    width: int,
    chosen: int,
    places: Pointer,
    weights: Pointer,
    weights_stride: int,
    out: Pointer,
    out_stride: int,
) -> None:
    places, weights = places + row * chosen, weights + row * weights_stride
    out = out + row * out_stride
    for start in range(0, width, LANES):
        sums = full(0.0)
        for place in range(chosen):
            result = load(results + (places[place] * results_stride + start), LANES)
            sums = fma(result, weights[place], sums)
        store_within(out, start, width, load(out + start, LANES) + sums)
