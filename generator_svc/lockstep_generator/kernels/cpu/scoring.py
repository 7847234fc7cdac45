"""Log-softmax of a row of logits, read off at one token and at the best few."""

from math import inf

from lockstep_generator.kernels.cpu.compiler import inline
from lockstep_generator.kernels.cpu.elementary import exp, load_within, log1p, row_max
from lockstep_generator.kernels.cpu.pointers import Pointer
from lockstep_generator.kernels.cpu.sampling import apply_temperature
from lockstep_generator.kernels.cpu.tables import row_of
from lockstep_generator.kernels.cpu.vectors import (
    LANES,
    any_of,
    count_from,
    full,
    lane,
    load,
    total,
    where,
)


@inline
def _list_best(logits: Pointer, size: int, count: int, ids: Pointer, values: Pointer) -> None:
    """An insertion sort that most of the row never reaches."""
    for start in range(0, size, LANES):
        if start >= count and not any_of(load(logits + start, LANES) > values[count - 1]):
            continue
        for token in range(start, min(start + LANES, size)):
            value = logits[token]
            if token >= count and not value > values[count - 1]:
                continue
            place = min(token, count - 1)
            while place > 0 and value > values[place - 1]:
                ids[place], values[place] = ids[place - 1], values[place - 1]
                place -= 1
            ids[place], values[place] = token, value


def scale_prompt_logits(
    row: int,
    _: Pointer,
    logits: Pointer,
    logits_stride: int,
    size: int,
    slots: Pointer,
    positions: Pointer,
    tables: Pointer,  # The slot tables, which `row_of` reads.
) -> None:
    if slots[row] < 0:
        return
    own = row_of(tables, slots[row])
    if own.prompt_temperature[0] > 0 and positions[row] + 1 < own.prompt_length[0]:
        apply_temperature(logits + row * logits_stride, size, own.prompt_temperature[0])


def score(
    row: int,
    _: Pointer,
    logits: Pointer,
    logits_stride: int,
    size: int,
    ids: Pointer,
    alternatives: Pointer,
    logprobs: Pointer,
    ranks: Pointer,
    top_ids: Pointer,
    top_logprobs: Pointer,
    top_stride: int,
) -> None:
    logits, token = logits + row * logits_stride, ids[row]
    peak, own = row_max(logits, size), logits[token]
    # The peak's own 1 is kept out of the sum, so that a near-certain token does not round to 0.0.
    rest, peaks, ahead = full(0.0), full(0.0), full(0.0)
    for start in range(0, size, LANES):
        x = load_within(logits, start, size, -inf)
        below = x - peak
        rest = rest + where(below == 0.0, 0.0, exp(below))
        peaks = peaks + where(below == 0.0, 1.0, 0.0)
        ahead = ahead + where((x > own) | ((x == own) & (count_from(start) < token)), 1.0, 0.0)
    log_sum = lane(log1p(full(total(rest) + (total(peaks) - 1.0))), 0)
    logprobs[row], ranks[row] = (own - peak) - log_sum, total(ahead) + 1

    if alternatives[row] > 0:
        values = top_logprobs + row * top_stride
        _list_best(logits, size, alternatives[row], top_ids + row * top_stride, values)
        for place in range(alternatives[row]):
            values[place] = (values[place] - peak) - log_sum
