"""Aligns a sequence's output with its prediction, one token at a time.

While the two agree, the position in the prediction moves on by one. After a mismatch it jumps to
where the output's longest suffix occurs in the prediction, nearest to where they last agreed. All
of this is a function of the prediction and the output alone, so it is the same after a resume.
"""

from bisect import bisect_left
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from lockstep_generator.data.slots import Array

_SUFFIX_LENGTHS = (1, 2, 4, 8)
RELIABLE_MATCH = 3  # Shorter matches are often chance.
# After a match this long, the next few tokens are likely to be a small edit.
_LONG_MATCH, _SMALL_EDIT = 6, 3
_ONE_TOKEN_REACH = 16  # A single token counts as a match only this near to the last reliable one.
_BACKWARD_COST = 4  # An edit seldom goes back, so such a jump counts as this many times as far.
_HASH_FACTOR, _LOW_WORD = 0x9E3779B1, 2**32 - 1


class Prediction:
    def __init__(self, ids: Sequence[int]) -> None:
        self.ids = ids
        self.position = 0  # Of the token that is expected next. It may be past the end.
        self.matched = 0  # How many of the output's last tokens are known to match up to there.
        self.has_missed = False
        self.predicted: list[bool] = []  # For each token of the output.
        self._output: list[int] = []
        self._counted = bytearray(len(ids))  # No position is counted as predicted twice.
        self._anchor = self._anchor_in_output = 0  # Where the last reliable match ended, in each.
        self._last_shift = 0  # How many more tokens the last edit removed than it added.
        self._on_track_until = 0  # A length of the output.

    @property
    def is_on_track(self) -> bool:
        """Whether it has never missed, is in a long match, or is a small edit past one."""
        return not self.has_missed or len(self._output) <= self._on_track_until

    def follow(self, tokens: Sequence[int]) -> None:
        """These come next in the output."""
        for token in tokens:
            self._output.append(token)
            at = self.position
            if at < len(self.ids) and self.ids[at] == token:
                self.predicted.append(not self._counted[at])
                self._counted[at] = True
                self.position, self.matched = at + 1, self.matched + 1
            else:
                self.predicted.append(False)
                self.has_missed = True
                self.position, self.matched = self._find_suffix() or (self._after_replacement(), 0)
            if self.matched >= RELIABLE_MATCH:
                self._move_anchor()

    def _move_anchor(self) -> None:
        length = len(self._output)
        if length > self._anchor_in_output + 1:
            shift = (self.position - self._anchor) - (length - self._anchor_in_output)
            self._last_shift = shift if abs(shift) <= _SMALL_EDIT else 0
        self._anchor, self._anchor_in_output = self.position, length
        if self.matched >= _LONG_MATCH:
            self._on_track_until = length + _SMALL_EDIT

    def _after_replacement(self) -> int:
        """With no match, assume that this edit changes the length as the last one did."""
        return max(0, self._anchor + len(self._output) - self._anchor_in_output + self._last_shift)

    def _find_suffix(self) -> tuple[int, int] | None:
        """Where the longest suffix that occurs in the prediction ends there, and its length."""
        found = None
        for length, index in self._indexes.items():
            if length > len(self._output) or (end := self._nearest(length, index)) is None:
                break
            if length > 1 or self._distance(end) <= _ONE_TOKEN_REACH:
                found = end, length
        return found

    def _nearest(self, length: int, index: Sequence[int]) -> int | None:
        """One binary search, however often it occurs. A hash collision only loses a match."""
        suffix, digest = tuple(self._output[-length:]), 0
        for token in suffix:
            digest = (digest * _HASH_FACTOR + token) & _LOW_WORD
        after = bisect_left(index, digest << 32 | self._anchor + 1)
        ends = [key & _LOW_WORD for key in index[max(0, after - 1) : after + 1]]
        ends = [end for end in ends if tuple(self.ids[end - length : end]) == suffix]
        return min(ends, key=self._distance, default=None)

    def _distance(self, end: int) -> int:
        ahead = end - self._anchor
        return ahead if ahead > 0 else (1 - ahead) * _BACKWARD_COST

    @cached_property
    def _indexes(self) -> dict[int, Sequence[int]]:
        """By suffix length. They are built at the first mismatch, so a right answer needs none."""
        ids = np.array(self.ids, np.uint64)
        return {length: _ngram_index(ids, length) for length in _SUFFIX_LENGTHS}


def _ngram_index(ids: Array, length: int) -> Sequence[int]:
    """Sorted keys, one for each n-gram: its hash in the high word, and its end in the low."""
    ends = np.arange(length, len(ids) + 1, dtype=np.uint64)
    digests = np.zeros_like(ends)
    for offset in range(length):
        digests = digests * np.uint64(_HASH_FACTOR) + ids[offset : offset + len(ends)]
    return np.sort(digests << np.uint64(32) | ends).data
