"""The process that `trial.py` starts: reads a constraint, and writes the fields of a verdict.

It starts for every new constraint, so it imports as little as it can.
"""

import json
import re
import resource
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count, islice
from typing import Any

import llguidance
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from lockstep._service.json_layout import ANSWER_LAYOUT
from lockstep._service.json_schema import Embedded, Json
from lockstep._service.schema_rules import UnenforceableError, enforceable

_CPU_SECONDS = 2
_MEMORY_BYTES = 2**29
_STACK_BYTES = 2**21  # A quarter of what the generator's threads have.


class _StandIn:
    """The model's ids and token names, and a token a byte: far quicker to load than its own."""

    bos_token_id = None

    def __init__(self, size: int, names: dict[int, str]) -> None:
        *self._bytes, self.eos_token_id = islice((it for it in count() if it not in names), 257)
        known = {token: name.encode() for token, name in names.items()}
        known |= {token: bytes([byte]) for byte, token in enumerate(self._bytes)}
        known[self.eos_token_id] = b"<end of the trial>"
        self.tokens = [known.get(token, b"") for token in range(max(size, self.eos_token_id + 1))]
        self.special_token_ids = [*names, self.eos_token_id]

    def __call__(self, text: bytes) -> list[int]:
        return [self._bytes[byte] for byte in text]


class Trial:
    def __init__(self, vocab_size: int, names: list[tuple[int, str]]) -> None:
        stand_in = llguidance.TokenizerWrapper(_StandIn(vocab_size, dict(names)))
        self._tokenizer = LLTokenizer(stand_in, slices=[])
        self._param = "constraint"  # The field that holds the schema at hand.

    def verdict(self, kind: Any, text: str) -> dict[str, str]:
        try:
            return {"definition": self._definition(kind, text)}
        except (ValueError, RecursionError, MemoryError) as error:
            path = error.path if isinstance(error, UnenforceableError) else ""
            problem = str(error) or "it takes too much memory to compile"
            return {"problem": problem, "param": self._param, "path": path}

    def _definition(self, kind: Any, text: str) -> str:
        """Only what fails is rewritten, so all else has exactly the masks of llguidance."""
        if kind == "choice" and text == "[]":
            raise ValueError("it has no choices")
        if kind == "json_schema":
            layout: Any = dict(ANSWER_LAYOUT)
            definition = LLMatcher.grammar_from_json_schema(text, overrides=layout)
        else:
            definition = llguidance.grammar_from(kind, text)
        if not (problem := self._problem(definition)):
            return definition
        if kind == "json_schema":
            schema = json.loads(definition)["grammars"][0]["json_schema"]
            return LLMatcher.grammar_from_json_schema(enforceable(schema, True, self._check))
        if kind == "grammar" and (rewritten := self._with_enforceable_schemas(text)) is not None:
            if not (problem := self._problem(rewritten)):
                return rewritten
            # The caller never saw the grammar, so a position in it would say nothing.
            problem = re.sub(r"at \d+\(\d+\): ", "", problem)
        raise ValueError(problem)

    def _with_enforceable_schemas(self, grammar: str) -> str | None:
        """None unless the tokenizer service wrote the grammar around a request's schemas."""
        lines, found = grammar.split("\n"), False
        for at, line in enumerate(lines):
            name, _, body = line.partition(": ")
            if embedded := Embedded.parse(body):
                found, self._param = True, embedded.param
                schema = enforceable(embedded.schema, embedded.strict, self._check)
                if embedded.tool is not None:
                    schema["type"] = "object"
                lines[at] = f"{name}: {embedded._replace(schema=schema)}"
        self._param = "constraint"
        return "\n".join(lines) if found else None

    def _check(self, schema: Json) -> str:
        return self._problem(LLMatcher.grammar_from_json_schema(json.dumps(schema)))

    def _problem(self, definition: str) -> str:
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._tokenizer, definition, log_level=0, limits=limits)
        matcher.compute_bitmask()
        return matcher.get_error()


def _main() -> None:
    for limit, most in ((resource.RLIMIT_DATA, _MEMORY_BYTES), (resource.RLIMIT_CORE, 0)):
        with suppress(ValueError):  # It is lower already.
            resource.setrlimit(limit, (most, most))
    kind, text, vocab_size, names = json.load(sys.stdin)
    trial = Trial(vocab_size, names)
    # Nothing else sends SIGPROF, so the parent can tell this end from being killed.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS)
    threading.stack_size(_STACK_BYTES)
    with ThreadPoolExecutor(1) as thread:
        json.dump(thread.submit(trial.verdict, kind, text).result(), sys.stdout)


if __name__ == "__main__":
    _main()
