"""Scores a text of any length with a sliding window, as in transformers' guide to perplexity.

Windows start `stride` tokens apart, and each scores the tokens that no earlier one has. Nothing
predicts a window's first token, so the text's first is left out, and with no overlap each window's.
"""

import math
from typing import TYPE_CHECKING

from lockstep._service.limits import over_context
from lockstep.client._calls.many_prompts import deadline
from lockstep.client._calls.scoring import check_options
from lockstep.client._progress import progress
from lockstep.client._requests import checks, wire
from lockstep.client._tasks import map_limited
from lockstep.client.inputs import Options
from lockstep.client.scores import Perplexity, ScoringOptions
from lockstep.errors import InvalidRequestError

if TYPE_CHECKING:
    from lockstep.client.async_client import AsyncClient

# Enough to keep a GPU busy. Only these windows' tokens exist as objects at any time.
_TOKENS_AT_ONCE, _LEAST_WINDOWS_AT_ONCE, _MOST_WINDOWS_AT_ONCE = 2**14, 2, 64


async def perplexity(
    client: "AsyncClient",
    text: str,
    window: int | None,
    stride: int | None,
    options: ScoringOptions,
    use_tqdm: bool,
) -> Perplexity:
    shared = check_options(options) | Options(max_tokens=0, prompt_logprobs=0)
    template = wire.template(shared)
    # With one id and one seed, the generator's fair scheduling counts all windows as one request.
    shared |= Options(request_id=template.generate.request_id, seed=0)
    async with deadline(template.timeout):
        info = await client.info()
        size, step = _window_and_stride(window, stride, info.max_model_len)
        with checks.renaming({"prompt": "text"}):
            encoded = await client.encode(checks.text("text", text))
        ids, offsets = encoded.ids, [*encoded.offsets, len(text)]
        starts = _window_starts(len(ids), size, step)

        def scored_by(start: int) -> range:
            first = start + (max(1, size - step) if start else 1)
            return range(first, min(start + size, len(ids)))

        spans = (text[offsets[it.start] : offsets[it.stop]] for it in map(scored_by, starts))
        if not (byte_count := sum(len(span.encode()) for span in spans)):
            message = "text is too short: it needs two tokens, since nothing predicts the first."
            raise InvalidRequestError(message, "text")

        async def score(start: int) -> float:
            async with client.stream(ids[start : start + size], info=info, **shared) as stream:
                tokens = (await stream.collect(advance)).choices[0].prompt_tokens
            return math.fsum(token.logprob for token in tokens[scored_by(start).start - start :])

        wanted = max(_TOKENS_AT_ONCE // size, _LEAST_WINDOWS_AT_ONCE)
        at_once = min(wanted, _MOST_WINDOWS_AT_ONCE, client._max_open_sequences)
        with progress(len(starts), "window", use_tqdm) as advance:
            logprob = math.fsum(await map_limited(starts, score, at_once))
    token_count = sum(len(scored_by(start)) for start in starts)
    adapter = template.generate.adapter
    fingerprint = (info.with_adapter(adapter) if adapter else info).system_fingerprint
    return Perplexity(logprob, token_count, byte_count, size, step, fingerprint)


def _window_and_stride(window: int | None, stride: int | None, context: int) -> tuple[int, int]:
    size = context if window is None else checks.integer("window", window, low=2)
    if size > context:
        raise over_context(context, f"window is {size}", "window")
    return size, size // 2 if stride is None else checks.integer("stride", stride, 1, size)


def _window_starts(length: int, size: int, step: int) -> range:
    """Up to the first window that reaches the end, of those that have a token to score."""
    return range(0, min(max(length - size, 0) + step, length - 1), step)
