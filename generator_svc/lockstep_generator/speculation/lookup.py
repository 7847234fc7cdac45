"""N-gram lookup: guess whatever followed the longest earlier match of the sequence's end."""

import numba
import numpy as np

from lockstep_generator.data.slots import Array

SHORTEST_MATCH = 2
LONGEST_MATCH = 32  # A longer one says no more about the next token.
_BLOCK = 128


def find_matches(tokens: Array, slots: Array, ends: Array) -> tuple[Array, Array]:
    """For each `tokens[slot, :end]`: its match's length, or 0, and the position that follows it.

    Of equally long matches, the latest counts.
    """
    lengths, followers = np.zeros((2, len(slots)), np.int64)
    _search(tokens, slots, ends, lengths, followers)
    return lengths, followers


def continuations(tokens: Array, slots: Array, ends: Array, followers: Array, count: int) -> Array:
    """[slots, count]. One that runs into the sequence's end goes round again."""
    positions = followers[:, None] + np.arange(count) % (ends - followers)[:, None]
    found: Array = tokens[slots[:, None], positions]
    return found


@numba.njit  # type: ignore[untyped-decorator]
def _search(tokens: Array, slots: Array, ends: Array, lengths: Array, followers: Array) -> None:
    for run in range(len(slots)):
        text, end, best = tokens[slots[run]], ends[run], 0
        before, last = text[end - 2], text[end - 1]
        for top in range(end - 1, SHORTEST_MATCH - 1, -_BLOCK):
            # Most blocks do not hold the last two ids, which this loop finds out with vectors.
            bottom, found = max(top - _BLOCK, SHORTEST_MATCH - 1), False
            firsts, seconds = text[bottom - 1 : top - 1], text[bottom:top]
            for at in range(len(firsts)):
                found |= (firsts[at] == before) & (seconds[at] == last)
            for follower in range(top, bottom if found else top, -1):
                length, most = 0, min(follower, LONGEST_MATCH)
                while length < most and text[follower - 1 - length] == text[end - 1 - length]:
                    length += 1
                if length > max(best, SHORTEST_MATCH - 1):
                    best, followers[run] = length, follower
            if best == LONGEST_MATCH:
                break
        lengths[run] = best
