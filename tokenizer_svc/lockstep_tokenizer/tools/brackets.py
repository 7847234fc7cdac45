"""Finds where a JSON object ends, in text that arrives in parts and may be malformed."""

from collections.abc import Container


class Brackets:
    def __init__(self, breakers: Container[str], depth: int = 0) -> None:
        """Outside a string, one of `breakers` ends the object before it has closed."""
        self._breakers = breakers
        self._depth = depth
        self._in_string = self._escaped = False

    @property
    def closed(self) -> bool:
        return self._depth == 0

    @property
    def in_string(self) -> bool:
        return self._in_string and self._depth > 0

    def end_in(self, text: str) -> int | None:
        """How much of this next part belongs to the object, or None if it goes on."""
        for at, character in enumerate(text):
            if self._escaped:
                self._escaped = False
            elif self._in_string:
                self._escaped = character == "\\"
                self._in_string = character != '"'
            elif character == '"':
                self._in_string = True
            elif character in "{[":
                self._depth += 1
            elif character in "}]":
                self._depth -= 1
                if self._depth == 0:
                    return at + 1
            elif character in self._breakers:
                return at
        return None
