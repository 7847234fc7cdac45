"""One sequence's place in its grammar. It follows from the output's ids alone."""

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from lockstep.errors import InvalidRequestError

if TYPE_CHECKING:
    from llguidance import LLMatcher

# Masks are made in the engine's thread, so a sequence with slower ones makes none for guesses.
_SLOW_MASK_SECONDS = 0.01


def refusal(problem: str) -> InvalidRequestError:
    """llguidance quotes the user's text at any length, with the cause before it or after."""
    first, *rest = problem.strip().splitlines() or [""]
    lines = [first, *(line for line in rest if line.startswith("error: "))][:2]
    cause = " ".join(it if len(it) < 200 else f"{it[:120]}…{it[-80:]}" for it in lines).rstrip(".")
    return InvalidRequestError(f"The constraint cannot be used: {cause}.", "constraint")


class Grammar:
    def __init__(self, start: "LLMatcher", mask_bytes: int) -> None:
        self._start, self._matcher, self._mask_bytes = start, start.deep_copy(), mask_bytes
        self._output: list[int] = []
        self._guesses: list[int] = []
        self._mask_seconds = 0.0  # Of late, on average.
        self._rebuilt = False
        self.masks: list[bytes] = []  # After the output, then after each guess.

    @property
    def takes_guesses(self) -> bool:
        return not self._rebuilt and self._mask_seconds < _SLOW_MASK_SECONDS

    def advance(self, tokens: Sequence[int]) -> None:
        """Add to the output, and drop the guesses."""
        if self._guesses:
            self._matcher.rollback(len(self._guesses))
        self._matcher.consume_tokens(list(tokens))
        self._output += tokens
        self._guesses, self.masks = [], [self._mask()]
        if self._matcher.is_error():
            self._rebuild()
            self.masks = [self._mask()]
        if self._matcher.is_error():
            raise refusal(self._matcher.get_error())

    def guess(self, token: int) -> bool:
        """Go on as if this token, which is no end token, came next; false if it cannot."""
        if not self.masks[-1][token // 8] >> token % 8 & 1:
            return False
        self._matcher.consume_token(token)
        mask = self._mask()
        if self._matcher.is_error():
            self._rebuild()
            return False
        self._guesses.append(token)
        self.masks.append(mask)
        return True

    def forced(self) -> int | None:
        """The only token that can follow the guesses, if there is only one."""
        bits = int.from_bytes(self.masks[-1], "little")
        return bits.bit_length() - 1 if bits.bit_count() == 1 else None

    def _rebuild(self) -> None:
        """A guess must fail nothing, yet it can: some grammars cannot be rolled back, and the
        states that it visited count towards llguidance's limits. So start afresh."""
        self._matcher, self._rebuilt = self._start.deep_copy(), True
        self._matcher.consume_tokens(self._output + self._guesses)

    def _mask(self) -> bytes:
        started = time.perf_counter()
        mask = self._matcher.compute_bitmask()[: self._mask_bytes]
        self._mask_seconds += 0.2 * (time.perf_counter() - started - self._mask_seconds)
        return mask
