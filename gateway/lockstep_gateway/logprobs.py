"""Tokens in the three shapes that replies give their logprobs."""

import math
from types import MappingProxyType
from typing import Any

from lockstep.client import Alternative, Token

_PROBABILITY_ZERO = -9999.0
# JSON has no infinity. A logprob that really is -9999 moves by one double's step, which still
# reads back as the same float32.
_in_json = MappingProxyType(
    {-math.inf: _PROBABILITY_ZERO, _PROBABILITY_ZERO: math.nextafter(_PROBABILITY_ZERO, 0)}
).get


def completion_logprobs(tokens: list[Token], k: int, as_ids: bool) -> dict[str, Any]:
    spell = _as_id if as_ids else _as_text
    logprobs: list[float | None] = []
    rows: list[dict[str, float] | None] = []
    for token in tokens:
        if token.rank == 0:
            logprobs.append(None)
            rows.append(None)
            continue
        row = {spell(it): _in_json(it.logprob, it.logprob) for it in token.alternatives[:k]}
        row[spell(token)] = logprob = _in_json(token.logprob, token.logprob)
        logprobs.append(logprob)
        rows.append(row)
    return {
        "tokens": list(map(spell, tokens)),
        "token_logprobs": logprobs,
        "top_logprobs": rows,
        "text_offset": [token.offset for token in tokens],
    }


def chat_logprobs(tokens: list[Token], as_ids: bool) -> dict[str, Any]:
    spell = _as_id if as_ids else _as_text

    def entry(it: Token | Alternative) -> dict[str, Any]:
        logprob = _in_json(it.logprob, it.logprob)
        return {"token": spell(it), "logprob": logprob, "bytes": list(it.data)}

    content = [
        {**entry(token), "top_logprobs": list(map(entry, token.alternatives))} for token in tokens
    ]
    return {"content": content, "refusal": None}


def prompt_logprobs(tokens: list[Token], k: int) -> list[dict[str, Any] | None]:
    """vLLM's shape: a row for each token, keyed by id, with the actual token first."""

    def entry(it: Token | Alternative, rank: int) -> dict[str, Any]:
        return {"logprob": _in_json(it.logprob, it.logprob), "rank": rank, "decoded_token": it.text}

    def row(token: Token) -> dict[str, Any]:
        best = {str(it.id): entry(it, rank) for rank, it in enumerate(token.alternatives[:k], 1)}
        return {str(token.id): entry(token, token.rank), **best}

    return [row(token) if token.rank else None for token in tokens]


def _as_text(token: Token | Alternative) -> str:
    return token.text


def _as_id(token: Token | Alternative) -> str:
    return f"token_id:{token.id}"
