"""Scores a continuation: finds its tokens among those of context + continuation."""

import math
from typing import TYPE_CHECKING, cast

from lockstep.client._requests import checks
from lockstep.client.inputs import Options
from lockstep.client.results import Score, Token
from lockstep.client.scores import ScoringOptions
from lockstep.errors import InvalidRequestError

if TYPE_CHECKING:
    from lockstep.client.async_client import AsyncClient


def check_options(options: ScoringOptions) -> Options:
    if unknown := sorted(options.keys() - ScoringOptions.__annotations__.keys()):
        raise TypeError(f"There is no scoring option {unknown[0]!r}.")
    return cast(Options, options)


async def score(client: "AsyncClient", context: str, continuation: str, options: Options) -> Score:
    """`options` ask for the prompt's logprobs and nothing more."""
    text = checks.text("context", context) + checks.text("continuation", continuation)

    async def after(start: list[int]) -> Score:
        tokens, fingerprint = await _scored_tokens(client, start, text, options)
        # A token that the tokenizer adds after the text is no part of the continuation.
        tokens = [token for token in tokens if token.offset < len(text)]
        tokens = tokens[_first_of_continuation(tokens, len(context), len(text)) :]
        if tokens and tokens[0].rank == 0 and tokens[0].offset == 0 and not tokens[0].text:
            del tokens[0]  # The tokenizer's own BOS.
        logprob = math.fsum(token.logprob for token in tokens)
        return Score(logprob, all(token.rank == 1 for token in tokens), tokens, fingerprint)

    found = await after([] if context else await _start_ids(client))
    if _has_no_context(found) and context:  # The first token reaches across the boundary.
        found = await after(await _start_ids(client))
    if _has_no_context(found):
        param = "truncate_prompt_tokens"
        raise InvalidRequestError(f"{param} leaves no token before the continuation.", param)
    return found


def _has_no_context(found: Score) -> bool:
    return bool(found.tokens) and found.tokens[0].rank == 0


async def _start_ids(client: "AsyncClient") -> list[int]:
    """What stands for an empty context, as in lm-evaluation-harness: BOS, or else EOS."""
    plain = await client.encode("a", add_special_tokens=False)
    if (await client.encode("a")).ids[:1] != plain.ids[:1]:
        return []  # The tokenizer adds a BOS itself.
    special = (await client.info()).special_tokens
    if not (start := special.get("bos_token") or special.get("eos_token")):
        raise InvalidRequestError(
            "context must have a token of its own: nothing predicts a text's first token, "
            "and this tokenizer has no BOS or EOS token to put before it.",
            "context",
        )
    return (await client.encode(start, add_special_tokens=False)).ids


async def _scored_tokens(
    client: "AsyncClient", start: list[int], text: str, options: Options
) -> tuple[list[Token], str]:
    """The text's own tokens, or those that truncation keeps, with their offsets in the text."""
    if not start and options.get("truncate_prompt_tokens") is None:
        scored = await client.generate(text, **options)
        return scored.choices[0].prompt_tokens, scored.system_fingerprint
    encoded = await client.encode(text)
    scored = await client.generate(start + encoded.ids, **options)
    tokens = scored.choices[0].prompt_tokens
    tokens = tokens[max(0, len(tokens) - len(encoded.ids)) :]
    for token, offset in zip(reversed(tokens), reversed(encoded.offsets), strict=False):
        token.offset = offset
    return tokens, scored.system_fingerprint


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
