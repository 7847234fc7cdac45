"""Finds stop strings in text that arrives in parts."""

from collections.abc import Sequence
from typing import NamedTuple

from lockstep._service.limits import over_limit
from lockstep.errors import InvalidRequestError
from lockstep.settings import Settings


class Match(NamedTuple):
    stop: str
    #: How many characters have been fed after its last.
    overrun: int
    #: How many of its characters are in the output: all but those of skipped special tokens.
    length: int


class Stops:
    """Matches the output both as it is shown and with its skipped special tokens written out."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._shown = StopMatcher(stops)
        # The two texts are the same until a token is skipped, which in most outputs is never.
        self._full: StopMatcher | None = None
        # For each character of `_full.partial`: 1 if it is shown, else 0.
        self._is_shown = b""

    @property
    def pending(self) -> int:
        """How many of the last shown characters may yet be part of a stop string."""
        return max(len(self._shown.partial), self._is_shown.count(1))

    def feed(self, text: str) -> Match | None:
        """The first stop string to complete within this shown text."""
        shown = self._shown.feed(text)
        if self._full is None:
            return shown
        matches = filter(None, [shown, self._feed_full(self._full, text, is_shown=True)])
        return max(matches, key=lambda it: (it.overrun, len(it.stop)), default=None)

    def feed_skipped(self, token: str, splits_character: bool) -> Match | None:
        """The same for the text of a special token that is left out of the output."""
        if self._full is None:
            self._full = StopMatcher(self._stops)
            self._full.partial = self._shown.partial
            self._is_shown = b"\1" * len(self._shown.partial)
        if splits_character:  # The character's first bytes lie between the text and the token.
            self._full.partial, self._is_shown = "", b""
        return self._feed_full(self._full, token, is_shown=False)

    def _feed_full(self, full: "StopMatcher", text: str, is_shown: bool) -> Match | None:
        flags = self._is_shown + bytes([is_shown]) * len(text)
        # A stop such as "end" is not meant for the inside of a skipped `<|im_end|>`.
        match = full.feed(text, matches_inside=is_shown)
        self._is_shown = flags[len(flags) - len(full.partial) :]
        if match is None:
            return None
        end = len(flags) - match.overrun
        return Match(match.stop, flags.count(1, end), flags.count(1, end - match.length, end))


class StopMatcher:
    """Keeps only the text that may begin a stop string, so no cost grows with the output."""

    def __init__(self, stops: Sequence[str] = ()) -> None:
        # Of two that complete on the same character, the longer wins.
        self._stops = sorted(set(stops), key=len, reverse=True)
        self._initials = frozenset(stop[0] for stop in stops)
        #: The longest end of the text that is the beginning, but not the whole, of a stop string.
        self.partial = ""

    def feed(self, text: str, matches_inside: bool = True) -> Match | None:
        """The first stop string to complete within `text`.

        Without `matches_inside`, it must be the whole of `text` or begin before it.
        """
        if not self.partial and self._initials.isdisjoint(text):
            return None
        window = self.partial + text
        match = None
        for stop in self._stops:
            start = window.find(stop, max(0, len(self.partial) - len(stop) + 1))
            if not matches_inside and start >= len(self.partial) and stop != text:
                continue
            overrun = len(window) - start - len(stop)
            if start >= 0 and (match is None or overrun > match.overrun):
                match = Match(stop, overrun, len(stop))
        self.partial = self._longest_partial(window)
        return match

    def _longest_partial(self, window: str) -> str:
        # A start that fails here leaves the window for good: each character fails at most once.
        for start, character in enumerate(window):
            if character in self._initials:
                end = window[start:]
                if any(stop.startswith(end) and stop != end for stop in self._stops):
                    return end
        return ""


def check_stops(stops: Sequence[str], settings: Settings) -> None:
    most, longest = settings.max_stop_strings, settings.max_stop_length
    if len(stops) > most:
        found = f"stop has {len(stops)} strings"
        raise InvalidRequestError(over_limit(found, "max_stop_strings", most), "stop")
    for stop in stops:
        if not stop:
            raise InvalidRequestError("A stop string cannot be empty.", "stop")
        if len(stop) > longest:
            found = f"A stop string has {len(stop)} characters"
            raise InvalidRequestError(over_limit(found, "max_stop_length", longest), "stop")
