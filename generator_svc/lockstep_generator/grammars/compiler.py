"""From a request's constraint to its grammar: a cache, and a fair queue of compilations."""

import asyncio
import threading
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from lockstep._service.limits import over_limit
from lockstep.errors import InvalidRequestError
from lockstep_generator.data.request import Constraint, Request
from lockstep_generator.grammars.grammar import CompiledGrammar, Grammar, refusal
from lockstep_generator.grammars.trial import Verdict, try_constraint

if TYPE_CHECKING:
    from lockstep_generator.grammars.vocabulary import Vocabulary

_CACHED_CONSTRAINTS = 32
_CONCURRENT_COMPILATIONS = 2

_Outcome = CompiledGrammar | Verdict  # The verdict is a refusal.


def llguidance_version() -> str:
    """For the fingerprint, since masks change bits. Empty where it is not installed."""
    if find_spec("llguidance") is None:
        return ""
    from llguidance import get_version

    return get_version()


class GrammarCompiler:
    """Any thread may call `compile`, and one event loop `compile_async`."""

    def __init__(
        self, tokenizer_json: str | None, vocab_size: int, end_ids: Sequence[int], most_bytes: int
    ) -> None:
        self._end_ids, self._most_bytes = frozenset(end_ids), most_bytes
        self._vocabulary = _vocabulary(tokenizer_json, vocab_size, end_ids)
        self._cache: OrderedDict[Constraint, _Outcome] = OrderedDict()  # Least recently used first.
        self._cache_lock = threading.Lock()
        self._threads = ThreadPoolExecutor(_CONCURRENT_COMPILATIONS, "grammar")
        self._turns: WeakValueDictionary[Hashable, asyncio.Lock] = WeakValueDictionary()

    def compile(self, constraint: Constraint, request: Request) -> Grammar:
        """At the place that the request resumes from."""
        self._check(constraint, request)
        outcome = self._cached(constraint) or self._compile(constraint, threading.Event())
        return self._start(outcome, request)

    async def compile_async(self, constraint: Constraint, request: Request) -> Grammar:
        """The same, taking turns with other requests. Cancelling it stops the compilation."""
        self._check(constraint, request)
        if (outcome := self._cached(constraint)) is None:
            # A request has one place in the threads' queue at a time, so requests take turns. So
            # has a constraint, so that those who wait for the same one find it in the cache.
            async with self._turn(request.request_id or object()), self._turn(constraint):
                outcome = self._cached(constraint) or await self._compile_in_turn(constraint)
        return await asyncio.to_thread(self._start, outcome, request)

    def _check(self, constraint: Constraint, request: Request) -> None:
        for name in ("min_tokens", "ignore_eos"):
            if getattr(request, name):
                words = f"{name} cannot go with a constraint, which decides where the output ends."
                raise InvalidRequestError(words, name)
        if (size := len(constraint.text.encode())) > self._most_bytes:
            found = f"The constraint has {size} bytes"
            words = over_limit(found, "max_constraint_bytes", self._most_bytes)
            raise InvalidRequestError(words, "constraint")

    def _cached(self, constraint: Constraint) -> _Outcome | None:
        with self._cache_lock:
            outcome = self._cache.get(constraint)
            if outcome is None or (isinstance(outcome, CompiledGrammar) and outcome.worn_out):
                return None
            self._cache.move_to_end(constraint)
            return outcome

    def _turn(self, key: Hashable) -> asyncio.Lock:
        return self._turns.setdefault(key, asyncio.Lock())

    async def _compile_in_turn(self, constraint: Constraint) -> _Outcome:
        abandoned = threading.Event()
        try:
            return await asyncio.wrap_future(
                self._threads.submit(self._compile, constraint, abandoned)
            )
        finally:
            abandoned.set()

    def _compile(self, constraint: Constraint, abandoned: threading.Event) -> _Outcome:
        if isinstance(vocabulary := self._vocabulary, Verdict):
            return vocabulary
        outcome: _Outcome
        outcome = verdict = try_constraint(constraint, vocabulary.size, vocabulary.names, abandoned)
        if not verdict.problem:
            compiled = CompiledGrammar(vocabulary, verdict.definition)
            outcome = Verdict(problem=compiled.problem) if compiled.problem else compiled
        with self._cache_lock:
            self._cache[constraint] = outcome
            self._cache.move_to_end(constraint)
            if len(self._cache) > _CACHED_CONSTRAINTS:
                self._cache.popitem(last=False)
        return outcome

    def _start(self, outcome: _Outcome, request: Request) -> Grammar:
        if isinstance(outcome, Verdict):
            raise refusal(outcome.problem, outcome.param, outcome.path)
        grammar = Grammar(outcome)
        grammar.advance([token for token in request.resumed_ids if token not in self._end_ids])
        return grammar


def _vocabulary(
    tokenizer_json: str | None, vocab_size: int, end_ids: Sequence[int]
) -> "Vocabulary | Verdict":
    """Or why every constraint is refused. A generator without one serves all other requests."""
    if tokenizer_json is None or not end_ids:
        return Verdict(problem="the model has no tokenizer.json, or no end token")
    if find_spec("llguidance") is None:
        return Verdict(problem="the generator was installed without llguidance")
    from lockstep_generator.grammars.vocabulary import Vocabulary

    try:
        return Vocabulary(tokenizer_json, vocab_size, end_ids)
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # A panic in Rust is not an Exception.
        return Verdict(problem=f"llguidance cannot read the model's tokenizer.json: {error}")
