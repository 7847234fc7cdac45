"""From a request's constraint to its grammar."""

import functools
import json
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import TYPE_CHECKING

from lockstep._service.limits import over_limit
from lockstep.errors import InvalidRequestError
from lockstep_generator.data.request import Constraint, Request
from lockstep_generator.grammars.grammar import Grammar, refusal

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_KEPT_CONSTRAINTS = 32


@dataclass
class _Outcome:
    """Of compiling one constraint, which all who ask for it meanwhile wait for."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    start: "LLMatcher | None" = None  # Only ever copied, so no request leaves a trace in it.
    problem: str = ""


class GrammarCompiler:
    """Any thread may use it. Compiling releases the GIL."""

    def __init__(
        self, tokenizer_json: str | None, vocab_size: int, end_ids: Sequence[int], most_bytes: int
    ) -> None:
        self._tokenizer_json, self._vocab_size = tokenizer_json, vocab_size
        self._end_ids, self._most_bytes = list(end_ids), most_bytes
        self._lock = threading.Lock()
        self._outcome = functools.lru_cache(_KEPT_CONSTRAINTS)(lambda _constraint: _Outcome())

    def compile(self, constraint: Constraint, request: Request) -> Grammar:
        """At the place that the request resumes from."""
        self._check(constraint, request)
        with self._lock:
            outcome = self._outcome(constraint)
        with outcome.lock:
            if not (outcome.start or outcome.problem):
                try:
                    outcome.start = self._start_of(constraint)
                except ValueError as error:
                    outcome.problem = str(error)
            if outcome.start is None:
                raise refusal(outcome.problem)
            grammar = Grammar(outcome.start, 4 * -(-self._vocab_size // 32))
        grammar.advance([token for token in request.resumed_ids if token not in self._end_ids])
        return grammar

    def _check(self, constraint: Constraint, request: Request) -> None:
        for name in ("min_tokens", "ignore_eos"):
            if getattr(request, name):
                words = f"{name} cannot go with a constraint, which decides where the output ends."
                raise InvalidRequestError(words, name)
        if (size := len(constraint.text.encode())) > self._most_bytes:
            found = f"The constraint has {size} bytes"
            words = over_limit(found, "max_constraint_bytes", self._most_bytes)
            raise InvalidRequestError(words, "constraint")

    def _start_of(self, constraint: Constraint) -> "LLMatcher":
        if find_spec("llguidance") is None:
            raise ValueError("the generator was installed without llguidance")
        from lockstep_generator.grammars.trial import new_matcher, tried_definition

        with self._lock:
            tokenizer, named = self._vocabulary
        return new_matcher(tokenizer, tried_definition(constraint, tokenizer.vocab_size, named))

    @functools.cached_property
    def _vocabulary(self) -> tuple["LLTokenizer", dict[int, str]]:
        """With its added tokens. Built on first use, as most generators never need it."""
        from llguidance import LLTokenizer

        if self._tokenizer_json is None or not self._end_ids:
            raise ValueError("the model has no tokenizer.json, or no end token")
        whole = json.loads(self._tokenizer_json) | {"padding": None, "truncation": None}
        named = {token["id"]: token["content"] for token in whole.get("added_tokens") or ()}
        size = max(self._vocab_size, max(named, default=0) + 1)
        return LLTokenizer(json.dumps(whole), size, self._end_ids), named


def llguidance_version() -> str:
    """For the fingerprint, since masks change bits. Empty where it is not installed."""
    if find_spec("llguidance") is None:
        return ""
    from llguidance import get_version

    return get_version()
