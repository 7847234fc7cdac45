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


class StopMatcher:
    """Keeps only the text that may begin a stop string, so no cost grows with the output."""

    def __init__(self, stops: Sequence[str] = ()) -> None:
        # Of two that complete on the same character, the longer wins.
        self._stops = sorted(set(stops), key=len, reverse=True)
        self._initials = frozenset(stop[0] for stop in stops)
        #: The longest end of the text that is the beginning, but not the whole, of a stop string.
        self.partial = ""

    def feed(self, text: str) -> Match | None:
        """The first stop string to complete within `text`."""
        if not self.partial and self._initials.isdisjoint(text):
            return None
        window = self.partial + text
        match = None
        for stop in self._stops:
            start = window.find(stop, max(0, len(self.partial) - len(stop) + 1))
            overrun = len(window) - start - len(stop)
            if start >= 0 and (match is None or overrun > match.overrun):
                match = Match(stop, overrun)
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
