"""One sequence's place in its grammar. It follows from the output's ids alone."""

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from lockstep.errors import InvalidRequestError

if TYPE_CHECKING:
    from llguidance import LLMatcher

    from lockstep_generator.grammars.vocabulary import Vocabulary

# Masks are computed in the engine's thread. A sequence whose masks take longer does not speculate,
_SLOW_MASK_SECONDS = 0.01
# and a grammar that takes longer to compile is never compiled again in that thread.
_SLOW_COMPILE_SECONDS = 0.05


def refusal(problem: str, param: str = "constraint", path: str = "") -> InvalidRequestError:
    """llguidance quotes the user's text at any length, with the cause before it or after."""
    first, *rest = problem.strip().splitlines() or [""]
    lines = [first, *(line for line in rest if line.startswith("error: "))][:2]
    cause = " ".join(map(_shortened, lines)).rstrip(".")
    subject = "The constraint" if param == "constraint" else param
    trouble = f"cannot be enforced at {_shortened(path)}" if path else "cannot be used"
    return InvalidRequestError(f"{subject} {trouble}: {cause}.", param)


def _shortened(text: str) -> str:
    return text if len(text) < 200 else f"{text[:120]}…{text[-80:]}"


class CompiledGrammar:
    """What all the sequences under one constraint start from.

    Copies of a matcher have their own parser but share one lexer, which builds its states as they
    are needed. Once any copy has taken it past llguidance's limits, it fails them all for good.
    """

    def __init__(self, vocabulary: "Vocabulary", definition: str) -> None:
        self.vocabulary, self._definition = vocabulary, definition
        #: Whether a sequence has failed under it, so that the next request must compile its own.
        self.worn_out = False
        started = time.thread_time()
        self._start = vocabulary.matcher(definition)
        self._quick = time.thread_time() - started < _SLOW_COMPILE_SECONDS
        vocabulary.mask(self._start)  # Every copy then has its first mask ready.
        self.problem = self._start.get_error()

    def matcher(self) -> "LLMatcher":
        return self._start.deep_copy()

    def replacement(self) -> "LLMatcher | None":
        """For a matcher that has failed, perhaps through a guess or another sequence's fault."""
        self.worn_out = True
        return self.vocabulary.matcher(self._definition) if self._quick else None


class Grammar:
    def __init__(self, compiled: CompiledGrammar) -> None:
        self._compiled, self._vocabulary = compiled, compiled.vocabulary
        self._output: list[int] = []
        self._matcher = compiled.matcher()  # After the output.
        # After the guesses too. It is a copy, because rolling a matcher back leaves its cached mask
        # in place, to be returned for a different state that looks the same to the lexer.
        self._ahead: LLMatcher | None = None
        self._mask_seconds = 0.0  # A moving average.
        self._near_limits = False
        self.masks: list[bytes] = []  # After the output, then after each guess.

    @property
    def takes_guesses(self) -> bool:
        return not self._near_limits and self._mask_seconds < _SLOW_MASK_SECONDS

    def advance(self, tokens: Sequence[int]) -> None:
        """Add to the output, and drop the guesses."""
        self._output += tokens
        mask = self._mask_after(self._matcher, tokens)
        if self._matcher.is_error() and (fresh := self._compiled.replacement()):
            self._matcher, self._near_limits = fresh, True
            mask = self._mask_after(fresh, self._output)
        if mask is None:
            raise refusal(self._matcher.get_error() or "it allows no token that the model has")
        self._ahead, self.masks = None, [mask]

    def guess(self, token: int) -> bool:
        """Go on as if this token, which is no end token, came next; false if it cannot."""
        if not self.masks[-1][token // 8] >> token % 8 & 1:
            return False
        self._ahead = self._ahead or self._matcher.deep_copy()
        if (mask := self._mask_after(self._ahead, [token])) is None:
            self._near_limits = self._compiled.worn_out = True
            return False
        self.masks.append(mask)
        return True

    def forced(self) -> int | None:
        """The only token that can follow the guesses, if there is only one."""
        bits = int.from_bytes(self.masks[-1], "little")
        return bits.bit_length() - 1 if bits.bit_count() == 1 else None

    def _mask_after(self, matcher: "LLMatcher", tokens: Sequence[int]) -> bytes | None:
        """None if nothing can follow."""
        self._vocabulary.consume(matcher, tokens)
        started = time.perf_counter()
        mask = self._vocabulary.mask(matcher)
        self._mask_seconds += 0.2 * (time.perf_counter() - started - self._mask_seconds)
        return None if matcher.is_error() or mask == bytes(len(mask)) else mask
