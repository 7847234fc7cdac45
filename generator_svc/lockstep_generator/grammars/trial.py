"""Compiles a constraint in a process of its own, where it can do no harm.

A few kilobytes of regex can take llguidance gigabytes, and a long chain of references overflows its
stack. Only what compiles here, with little memory, time and stack, is compiled in the generator.
"""

import json
import resource
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import llguidance
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from lockstep._service.json_layout import ANSWER_LAYOUT
from lockstep_generator.data.request import Constraint

_CPU_SECONDS = 2
_MEMORY_BYTES = 2**29
_STACK_BYTES = 2**21  # A quarter of what the generator's threads have.


def tried_definition(constraint: Constraint, vocab_size: int, named: dict[int, str]) -> str:
    """The constraint in llguidance's own form, or ValueError. `named` are the added tokens."""
    job = [constraint.kind, constraint.text, vocab_size, list(named.items())]
    child = subprocess.run(
        [sys.executable, "-P", "-m", __name__], input=json.dumps(job).encode(), capture_output=True
    )
    if child.returncode:
        raise ValueError("it takes too much time or memory to compile, or is nested too deeply")
    definition, problem = map(str, json.loads(child.stdout))
    if problem:
        raise ValueError(problem)
    return definition


def new_matcher(tokenizer: LLTokenizer, definition: str) -> LLMatcher:
    limits = LLParserLimits(verbose_errors=False)
    return LLMatcher(tokenizer, definition, log_level=0, limits=limits)


class _StandIn:
    """The model's ids and token names, then a token a byte: far quicker to load than its own."""

    bos_token_id = None

    def __init__(self, size: int, named: dict[int, str]) -> None:
        self._size, self.eos_token_id = size, size + 256
        self.tokens = [named.get(token, "").encode() for token in range(size)]
        self.tokens += [*(bytes([byte]) for byte in range(256)), b"<end of the trial>"]
        self.special_token_ids = [*named, self.eos_token_id]

    def __call__(self, text: bytes) -> list[int]:
        return [self._size + byte for byte in text]


def _try(kind: Any, text: str, vocab_size: int, named: list[tuple[int, str]]) -> tuple[str, str]:
    """The definition, and what is wrong with it, if anything."""
    try:
        if kind == "json_schema":
            layout: Any = dict(ANSWER_LAYOUT)
            definition = LLMatcher.grammar_from_json_schema(text, overrides=layout)
        elif kind == "choice" and text == "[]":
            return "", "it has no choices"
        else:
            definition = llguidance.grammar_from(kind, text)
    except ValueError as error:
        return "", str(error)
    stand_in = llguidance.TokenizerWrapper(_StandIn(vocab_size, dict(named)))
    matcher = new_matcher(LLTokenizer(stand_in, slices=[]), definition)
    matcher.compute_bitmask()
    return definition, matcher.get_error()


def _main() -> None:
    for kind, most in (
        (resource.RLIMIT_CPU, _CPU_SECONDS),
        (resource.RLIMIT_DATA, _MEMORY_BYTES),
        (resource.RLIMIT_CORE, 0),
    ):
        with suppress(ValueError):  # It is lower already.
            resource.setrlimit(kind, (most, most))
    threading.stack_size(_STACK_BYTES)
    with ThreadPoolExecutor(1) as thread:
        json.dump(thread.submit(_try, *json.load(sys.stdin)).result(), sys.stdout)


if __name__ == "__main__":
    _main()
