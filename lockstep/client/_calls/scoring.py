"""Finds a continuation's tokens among those of context + continuation."""

import math

from lockstep.client.results import Completion, Score, Token
from lockstep.errors import InvalidRequestError


def continuation_score(scored: Completion, boundary: int, length: int) -> Score:
    """`scored` is of a text of `length` characters, whose continuation starts at `boundary`."""
    # A token that the tokenizer adds after the text is no part of the continuation.
    tokens = [token for token in scored.choices[0].prompt_tokens if token.offset < length]
    tokens = tokens[_first_of_continuation(tokens, boundary, length) :]
    if tokens and tokens[0].rank == 0:
        if tokens[0].text:
            raise InvalidRequestError(
                "context must have a token of its own: nothing predicts a text's first token, "
                "and this tokenizer adds no BOS.",
                "context",
            )
        del tokens[0]
    return Score(
        math.fsum(token.logprob for token in tokens),
        all(token.rank == 1 for token in tokens),
        tokens,
        scored.system_fingerprint,
    )


def _first_of_continuation(tokens: list[Token], boundary: int, length: int) -> int:
    first = sum(token.offset < boundary for token in tokens)
    if first == len(tokens):
        return max(first - 1, 0) if boundary < length else first
    # The token before reaches across the boundary if it has a character beyond it, or the
    # first bytes of one.
    if first and (tokens[first].offset > boundary or _starts_inside_character(tokens[first])):
        return first - 1
    return first


def _starts_inside_character(token: Token) -> bool:
    return b"\x80" <= token.data[:1] <= b"\xbf"
