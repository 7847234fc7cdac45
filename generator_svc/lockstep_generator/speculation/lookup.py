"""Guesses with no model: whatever followed the longest earlier match of the sequence's end."""

import sys
from collections.abc import Iterable
from typing import NamedTuple

SHORTEST_MATCH = 2
LONGEST_MATCH = 32  # A longer one says no more about the next token.


class Match(NamedTuple):
    length: int
    follower: int  # The position after the earlier occurrence.


class Lookup:
    """Holds one character for each id, so that the search is `str.rfind`."""

    def __init__(self) -> None:
        self._text = ""

    def __len__(self) -> int:
        return len(self._text)

    def extend(self, ids: Iterable[int]) -> None:
        self._text += "".join([chr(min(token, sys.maxunicode)) for token in ids])

    def truncate(self, length: int) -> None:
        self._text = self._text[:length]

    def token(self, match: Match) -> int:
        return ord(self._text[match.follower])

    def find(self) -> Match | None:
        """Of equally long matches, the latest."""
        text, best = self._text, None
        length, end = SHORTEST_MATCH, len(text) - 1
        while length <= LONGEST_MATCH and (start := text.rfind(text[-length:], 0, end)) >= 0:
            end = start + length
            while length < min(end, LONGEST_MATCH) and text[end - length - 1] == text[-length - 1]:
                length += 1
            best = Match(length, end)
            length += 1
        return best
