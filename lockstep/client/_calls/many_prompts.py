"""Runs a list of prompts of any length, with only so many sequences open at once.

A sequence's bits depend on its prompt, the seed and its sample index, and not on its place in the
list. So a long list is sent as several requests with one seed, and gives what one would.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import astuple
from typing import TYPE_CHECKING, Any

from lockstep.client._progress import progress
from lockstep.client._requests import checks, wire
from lockstep.client._tasks import map_limited
from lockstep.client.inputs import Chat, Options, Prompt
from lockstep.client.results import Completion, Usage
from lockstep.errors import DeadlineError

if TYPE_CHECKING:
    from lockstep.client.async_client import AsyncClient

# Enough that a few slow sequences, each holding up its group, leave the batch full.
_GROUPS_AT_ONCE = 8
_CHECKS_AT_ONCE = 4


async def generate(
    client: "AsyncClient", prompt: Prompt | Sequence[Prompt], options: Options, use_tqdm: bool
) -> Completion:
    prompts: list[Any] = wire.prompt_list(prompt)
    sequences = len(prompts) * checks.integer("n", options.get("n") or 1, low=1)
    with progress(sequences, "choice", use_tqdm) as advance:
        if len(prompts) == 1 or sequences <= client._max_open_sequences:
            async with client.stream(prompts, **options) as stream:
                return await stream.collect(advance)
        template = wire.template(options)
        async with deadline(template.timeout):
            return await _in_groups(client, prompts, options, template, advance)


@asynccontextmanager
async def deadline(seconds: float | None) -> AsyncIterator[None]:
    """One `timeout` for all the requests that a call is sent as."""
    try:
        async with asyncio.timeout(seconds):
            yield
    except TimeoutError:
        raise DeadlineError(f"The request did not finish in {seconds:g} seconds.") from None


async def _in_groups(
    client: "AsyncClient",
    prompts: list[Any],
    options: Options,
    template: wire.Template,
    advance: Callable[[], object],
) -> Completion:
    seed, request_id = template.generate.sampling.seed, template.generate.request_id
    shared: Options = {**options, "seed": seed, "request_id": request_id, "follow_updates": False}
    info = await client.info()
    # Opened and dropped, so that a wrong prompt is refused now and not after hours of work.
    extremes, one_sample = await _extremes(client, prompts, template), shared | Options(n=1)
    for each in extremes:
        async with client.stream([each], info=info, **one_sample):
            pass

    room = max(1, client._max_open_sequences // template.n)  # In prompts.
    size = max(1, room // _GROUPS_AT_ONCE)

    async def run(first: int) -> Completion:
        async with client.stream(prompts[first : first + size], info=info, **shared) as stream:
            group = await stream.collect(advance)
        for choice in group.choices:
            choice.index += first * template.n
        return group

    groups = await map_limited(range(0, len(prompts), size), run, room // size)
    choices = [choice for group in groups for choice in group.choices]
    usage = Usage(*map(sum, zip(*(astuple(group.usage) for group in groups), strict=True)))
    return Completion(choices, usage, seed, groups[0].system_fingerprint)


async def _extremes(
    client: "AsyncClient", prompts: list[Any], template: wire.Template
) -> list[Any]:
    """The shortest prompt, the longest, and the one with the largest id. If those pass, all do."""

    async def measure(prompt: Any) -> tuple[int, int]:
        if isinstance(prompt, str | Chat):
            ids = (await client.encode(prompt, add_special_tokens=template.add_special_tokens)).ids
        else:
            await asyncio.sleep(0)  # Lets other requests, and a cancellation, through.
            ids = checks.token_ids("prompt", prompt)
        return len(ids), max(ids, default=0)

    lengths, largest = zip(*await map_limited(prompts, measure, _CHECKS_AT_ONCE), strict=True)
    found = {lengths.index(min(lengths)), lengths.index(max(lengths)), largest.index(max(largest))}
    return [prompts[at] for at in sorted(found)]
