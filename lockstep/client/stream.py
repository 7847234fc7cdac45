"""One request: its sequences start together, share one stream of parts, and fail together."""

import asyncio
import time
from collections import abc
from typing import Self

from lockstep.client._calls.generating import READ_AHEAD
from lockstep.client._calls.sequence import Sequence
from lockstep.client._replicas.replica import CLOSED
from lockstep.client._replicas.services import EncodedPrompt, Services
from lockstep.client._requests import checks, wire
from lockstep.client._tasks import together
from lockstep.client.inputs import Chat, Options, Prompt
from lockstep.client.results import Choice, Completion, Info, Timing, Usage
from lockstep.errors import DeadlineError, InvalidRequestError, UnavailableError


class AsyncStream:
    """The parts of a request's choices, as they are generated.

    Entering it with `async with` sends the request and raises a refusal. Leaving it cancels what
    is unfinished. Choices interleave; each one's parts come in order.
    """

    info: Info
    """What the services run; known once entered."""

    def __init__(
        self,
        services: Services,
        prompt: Prompt | abc.Sequence[Prompt],
        options: Options,
        info: Info | None,
    ) -> None:
        self._services = services
        self._prompts = wire.prompt_list(prompt)
        self._template = wire.template(options)
        self._sent_as = _sent_as(self._prompts[0], self._template)
        self._given_info = info
        self._sequences: list[Sequence] = []
        self._pumps: list[asyncio.Task[None]] = []
        self._unfinished = len(self._prompts) * self._template.n
        self._token_counts: list[int] = []
        # None only wakes the reader. Each pump waits for room, so an idle reader costs no memory.
        self._parts = asyncio.Queue[Choice | None](self._unfinished)
        self._failure: Exception | None = None
        self._began = 0.0
        self._alarm: asyncio.TimerHandle | None = None

    @property
    def seed(self) -> int:
        """The seed that was given, or else the one that was chosen."""
        return self._template.generate.sampling.seed

    def usage(self, index: int | None = None) -> Usage:
        """The tokens in the parts read so far: of one choice, or of all."""
        if index is not None:
            sequence = self._sequences[index]
            cached = sequence.cached_tokens or 0
            return Usage(len(sequence.prompt_ids), self._token_counts[index], cached)
        n = self._template.n
        prompts = [self._sequences[at : at + n] for at in range(0, len(self._sequences), n)]
        return Usage(
            sum(len(samples[0].prompt_ids) for samples in prompts),
            sum(self._token_counts),
            # The sample that computed a prompt is the one that found least of it cached.
            sum(min(each.cached_tokens or 0 for each in samples) for samples in prompts),
        )

    def timings(self) -> list[Timing]:
        """One for each choice that has had a token."""
        return [timing for each in self._sequences if (timing := each.timing(self._began))]

    async def collect(self) -> Completion:
        """Read the whole stream and join each choice's parts."""
        # With no stop string to watch for, nobody needs a token's text early.
        self._start_pumps(1 if self._template.open.stop else READ_AHEAD)
        choices: dict[int, Choice] = {}
        async for part in self:
            if choices.setdefault(part.index, part) is not part:
                choices[part.index].extend(part)
        ordered = [choices[index] for index in sorted(choices)]
        return Completion(ordered, self.usage(), self.seed, self.info.system_fingerprint)

    def close(self) -> None:
        """Cancel the sequences. Reading on raises `UnavailableError` if any was unfinished."""
        self._fail(UnavailableError(CLOSED))

    async def __aenter__(self) -> Self:
        self._began, seconds = time.monotonic(), self._template.timeout
        deadline = None if seconds is None else self._began + seconds
        try:
            with checks.renaming(self._sent_as):
                async with asyncio.timeout(seconds):
                    await self._open(deadline)
        except BaseException as error:
            self.close()
            if isinstance(error, TimeoutError):
                raise self._too_late() from None
            raise
        if deadline is not None:
            self._alarm = asyncio.get_running_loop().call_later(
                deadline - time.monotonic(), self._fail, self._too_late()
            )
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Choice:
        if not self._unfinished:
            raise StopAsyncIteration
        self._start_pumps(1)
        part = None if self._failure and self._parts.empty() else await self._parts.get()
        if part is None:
            assert self._failure is not None
            raise self._failure
        self._token_counts[part.index] += len(part.tokens)
        self._unfinished -= part.finish_reason is not None
        return part

    async def _open(self, deadline: float | None) -> None:
        self.info = self._given_info or await self._services.info()
        prompts = await together([self._encoded(prompt) for prompt in self._prompts])
        samples = [prompt for prompt in prompts for _ in range(self._template.n)]
        self._sequences = [
            Sequence(self._services, self._template, prompt, index)
            for index, prompt in enumerate(samples)
        ]
        self._token_counts = [0] * len(samples)
        # The longest goes alone, so that an oversized request is refused once and not sent in
        # a thousand copies.
        scout = max(self._sequences, key=lambda each: len(each.prompt_ids))
        await scout.open(self.info, deadline)
        others = [each for each in self._sequences if each is not scout]
        await together([each.open(self.info, deadline) for each in others])

    async def _encoded(self, prompt: str | Chat | list[int]) -> EncodedPrompt | list[int]:
        encoded: EncodedPrompt | list[int]
        if isinstance(prompt, list):
            encoded = ids = prompt
        else:
            encoded = await self._services.encode(
                prompt,
                self._template.add_special_tokens,
                fingerprint=self.info.tokenizer_fingerprint,
                answer_schema=self._template.generate.constraint.json_schema,
            )
            ids = encoded.ids
        if not ids:
            raise InvalidRequestError("prompt_ids must come to at least one token.", "prompt_ids")
        return encoded

    def _start_pumps(self, at_least: int) -> None:
        if self._pumps or self._failure:
            return
        if not self._sequences:
            raise RuntimeError("Enter the stream with `async with` before reading it.")
        self._pumps = [asyncio.create_task(self._pump(it, at_least)) for it in self._sequences]

    async def _pump(self, sequence: Sequence, at_least: int) -> None:
        try:
            with checks.renaming(self._sent_as):
                while (part := await sequence.next_part(at_least)).finish_reason is None:
                    await self._parts.put(part)
            sequence.cancel()
            await self._parts.put(part)
        except Exception as error:  # Whatever it is, the reader must raise it and not wait forever.
            self._fail(error)

    def _too_late(self) -> DeadlineError:
        return DeadlineError(f"The request did not finish in {self._template.timeout:g} seconds.")

    def _fail(self, error: Exception) -> None:
        self._failure = self._failure or error
        if self._alarm is not None:
            self._alarm.cancel()
        for pump in self._pumps:
            pump.cancel()
        for sequence in self._sequences:
            sequence.cancel()
        if self._parts.empty():
            self._parts.put_nowait(None)


def _sent_as(prompt: str | Chat | list[int], template: wire.Template) -> dict[str, str]:
    """The caller's name for each field that a service may refuse."""
    option = template.constraint_option or "tools"
    if not isinstance(prompt, Chat):
        return {"prompt_ids": "prompt", "constraint": option}
    must_call = prompt.tool_choice not in ("auto", "none")
    constraint = "tools" if must_call else option
    return {"prompt_ids": "messages", "constraint": constraint, "answer_schema_json": option}
