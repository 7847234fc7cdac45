"""Constraints on the output, as masks of the tokens that may come next."""

import json
import threading
from collections.abc import Sequence
from typing import Any

import llguidance
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from lockstep.errors import InvalidRequestError
from lockstep.limits import over_limit
from lockstep_generator.request import Constraint, Request

# No whitespace is left to the model, which could go on with it for ever.
_JSON_STYLE: Any = {
    "item_separator": ", ",
    "key_separator": ": ",
    "whitespace_flexible": False,
    "whitespace_pattern": None,
}


def _refusal(problem: str) -> InvalidRequestError:
    """llguidance quotes the user's text at any length, with the cause before it or after."""
    first, *rest = problem.strip().splitlines() or [""]
    lines = [first, *(line for line in rest if line.startswith("error: "))][:2]
    cause = " ".join(it if len(it) < 200 else f"{it[:120]}…{it[-80:]}" for it in lines).rstrip(".")
    return InvalidRequestError(f"The constraint cannot be used: {cause}.", "constraint")


class Grammar:
    """One sequence's place in its grammar. It follows from the output's ids alone."""

    def __init__(self, start: LLMatcher, mask_bytes: int) -> None:
        self._start, self._matcher, self._mask_bytes = start, start.deep_copy(), mask_bytes
        self._output: list[int] = []
        self._guesses: list[int] = []
        self.masks: list[bytes] = []  # After the output, then after each guess.

    def advance(self, tokens: Sequence[int]) -> None:
        """Add to the output, and drop the guesses."""
        self._output += tokens
        if self._guesses[: len(tokens)] == list(tokens) and len(tokens) < len(self.masks):
            self._undo(len(self._guesses) - len(tokens))
            self.masks = [self.masks[len(tokens)]]
        else:
            self._undo(len(self._guesses))
            self._matcher.consume_tokens(list(tokens))
            self.masks = [self._mask()]
        self._guesses = []
        if self._matcher.is_error():
            raise _refusal(self._matcher.get_error())

    def guess(self, token: int) -> bool:
        """Go on as if this token, which is no end token, came next; false if it cannot."""
        if not self.masks[-1][token // 8] >> token % 8 & 1:
            return False
        self._matcher.consume_token(token)
        mask = self._mask()
        if self._matcher.is_error():  # That is for good, and a mere guess must fail nothing.
            self._matcher = self._start.deep_copy()
            self._matcher.consume_tokens(self._output + self._guesses)
            return False
        self._guesses.append(token)
        self.masks.append(mask)
        return True

    def forced(self) -> int | None:
        """The only token that can follow the guesses, if there is only one."""
        bits = int.from_bytes(self.masks[-1], "little")
        return bits.bit_length() - 1 if bits.bit_count() == 1 else None

    def _undo(self, count: int) -> None:
        if count:
            self._matcher.rollback(count)

    def _mask(self) -> bytes:
        return self._matcher.compute_bitmask()[: self._mask_bytes]


class GrammarCompiler:
    """Any thread may use it. Compiling releases the GIL."""

    def __init__(
        self, tokenizer_json: str | None, vocab_size: int, end_ids: Sequence[int], most_bytes: int
    ) -> None:
        self._tokenizer_json, self._vocab_size = tokenizer_json, vocab_size
        self._end_ids, self._most_bytes = list(end_ids), most_bytes
        self._lock = threading.Lock()
        self._tokenizer: LLTokenizer | None = None

    def compile(self, constraint: Constraint, request: Request) -> Grammar:
        """At the place that the request resumes from."""
        for name in ("min_tokens", "ignore_eos"):
            if getattr(request, name):
                raise InvalidRequestError(
                    f"{name} cannot go with a constraint, which decides where the output ends.",
                    name,
                )
        if (size := len(constraint.text.encode())) > self._most_bytes:
            found = f"The constraint has {size} bytes"
            words = over_limit(found, "max_constraint_bytes", self._most_bytes)
            raise InvalidRequestError(words, "constraint")
        try:
            limits = LLParserLimits(verbose_errors=False)
            start = LLMatcher(
                self._vocabulary(), _definition(constraint), log_level=0, limits=limits
            )
        except ValueError as error:
            raise _refusal(str(error)) from None
        grammar = Grammar(start, 4 * -(-self._vocab_size // 32))
        grammar.advance([token for token in request.resumed_ids if token not in self._end_ids])
        return grammar

    def _vocabulary(self) -> LLTokenizer:
        """Built on first use, as most generators never need it."""
        with self._lock:
            if self._tokenizer is None:
                if self._tokenizer_json is None or not self._end_ids:
                    raise ValueError("the model has no tokenizer.json, or no end token")
                whole = json.loads(self._tokenizer_json) | {"padding": None, "truncation": None}
                added = (token["id"] + 1 for token in whole.get("added_tokens") or ())
                size = max([self._vocab_size, *added])
                self._tokenizer = LLTokenizer(json.dumps(whole), size, self._end_ids)
            return self._tokenizer


def _definition(constraint: Constraint) -> str:
    if constraint.kind == "json_schema":
        return LLMatcher.grammar_from_json_schema(constraint.text, overrides=_JSON_STYLE)
    if constraint.kind == "choice" and constraint.text == "[]":
        raise ValueError("it has no choices")
    return llguidance.grammar_from(constraint.kind, constraint.text)
