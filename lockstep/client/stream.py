"""One request: its sequences start together, share one stream of parts, and fail together."""

import asyncio
import time
from collections import abc
from contextlib import nullcontext
from typing import Self

from lockstep.client._calls.generating import READ_AHEAD
from lockstep.client._calls.prompt_scores import PromptScores
from lockstep.client._calls.sequence import Sequence
from lockstep.client._replicas.replica import CLOSED
from lockstep.client._replicas.services import EncodedPrompt, Services
from lockstep.client._requests import checks, wire
from lockstep.client._requests.encoding import RequestEncoder
from lockstep.client._tasks import map_limited
from lockstep.client.inputs import Chat, Options, Prompt
from lockstep.client.results import Choice, Completion, Info, Timing, Usage
from lockstep.errors import DeadlineError, MismatchError, UnavailableError

# A request may have a thousand sequences. These keep its share of the event loop, and of the
# services' queues, to that of a few small requests.
_OPENING_AT_ONCE = 16
_PARTS_AT_ONCE = 4
# These bound what waits for the reader: parts, and prompt logprobs in parts that are being made.
_UNREAD_PARTS = 32
_UNREAD_PROMPT_LOGPROBS = 2**15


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
        check_prompt: abc.Callable[[int], None] | None = None,
    ) -> None:
        self._services = services
        self._prompts = wire.prompt_list(prompt)
        self._template = wire.template(options)
        if options.get("follow_updates") is None:
            self._template.generate.follow_updates = info is None
        self._sent_as = _sent_as(self._prompts[0], self._template)
        self._given_info = info
        self._check_prompt = check_prompt
        self._scoring_places: asyncio.Semaphore | None = None
        self._sequences: list[Sequence] = []
        self._pumps: list[asyncio.Task[None]] = []
        self._unfinished = len(self._prompts) * self._template.n
        self._token_counts: list[int] = []
        # None only wakes the reader. Each pump waits for room, so an idle reader costs no memory.
        self._parts = asyncio.Queue[Choice | None](min(self._unfinished, _UNREAD_PARTS))
        self._failure: Exception | None = None
        self._began = 0.0
        self._alarm: asyncio.TimerHandle | None = None

    @property
    def seed(self) -> int:
        """The seed that was given, or else the one that was chosen."""
        return self._template.generate.sampling.seed

    def usage(self, index: int | None = None) -> Usage:
        """The tokens in the parts read so far: of one choice, or of all."""
        if index is None:
            n, sequences, counts = self._template.n, self._sequences, self._token_counts
        else:
            n, sequences, counts = 1, [self._sequences[index]], [self._token_counts[index]]
        prompts = [sequences[at : at + n] for at in range(0, len(sequences), n)]
        accepted = sum(map(Sequence.predicted_among, sequences, counts))
        return Usage(
            sum(len(samples[0].prompt_ids) for samples in prompts),
            sum(counts),
            # The sample that computed a prompt is the one that found least of it cached.
            sum(min(each.cached_tokens or 0 for each in samples) for samples in prompts),
            accepted,
            sum(len(each.prediction_ids) for each in sequences) - accepted,
        )

    def timings(self) -> list[Timing]:
        """One for each choice that has had a token."""
        return [timing for each in self._sequences if (timing := each.timing(self._began))]

    async def batched(self) -> Self:
        """The same stream in fewer, larger parts, which cost less. Call it before reading."""
        # With no stop string to watch for, nobody needs a token's text early.
        self._start_pumps(1 if self._template.open.stop else READ_AHEAD)
        return self

    async def collect(self, on_finish: abc.Callable[[], object] | None = None) -> Completion:
        """Read the whole stream and join each choice's parts, calling `on_finish` as each ends."""
        choices: dict[int, Choice] = {}
        async for part in await self.batched():
            if choices.setdefault(part.index, part) is not part:
                choices[part.index].extend(part)
            if on_finish and part.finish_reason:
                on_finish()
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
        if self._scoring_places and part.prompt_tokens and part.index % self._template.n == 0:
            self._scoring_places.release()
        self._token_counts[part.index] += len(part.tokens)
        self._unfinished -= part.finish_reason is not None
        return part

    async def _open(self, deadline: float | None) -> None:
        self.info = self._for_adapter(self._given_info or await self._services.info())
        encoder = RequestEncoder(self._services, self._template, self.info, self._check_prompt)
        prompts = await encoder.prompts(self._prompts)
        predictions = await encoder.predictions(len(prompts) * self._template.n)
        while True:
            try:
                return await self._open_sequences(prompts, predictions, deadline)
            except MismatchError:
                if not await self._follow_update():
                    raise

    async def _follow_update(self) -> bool:
        """After an update that came while the request was opening, all its choices begin anew."""
        for sequence in self._sequences:
            sequence.cancel()
        if not self._template.generate.follow_updates:
            return False
        old, self.info = self.info, self._for_adapter(await self._services.info())
        same_text = self.info.tokenizer_fingerprint == old.tokenizer_fingerprint
        return same_text and self.info.generator_fingerprint != old.generator_fingerprint

    def _for_adapter(self, info: Info) -> Info:
        adapter = self._template.generate.adapter
        return info.with_adapter(adapter) if adapter else info

    async def _open_sequences(
        self,
        prompts: list[EncodedPrompt | list[int]],
        predictions: list[list[int]],
        deadline: float | None,
    ) -> None:
        self._sequences = []
        n, request = self._template.n, self._template.generate
        if request.HasField("prompt_logprobs"):
            most = max(len(_ids(it)) for it in prompts) * (1 + request.prompt_logprobs)
            self._scoring_places = asyncio.Semaphore(max(2, _UNREAD_PROMPT_LOGPROBS // most))
        for at, encoded in enumerate(prompts):
            scores = PromptScores(n, self._scoring_places) if self._scoring_places else None
            self._sequences += [
                Sequence(self._services, self._template, encoded, index, scores, predictions[index])
                for index in range(at * n, (at + 1) * n)
            ]
        self._token_counts = [0] * len(self._sequences)
        # The longest goes alone, so that a wrong request is refused once and not sent in a
        # thousand copies.
        longest = max(self._sequences, key=lambda each: len(each.prompt_ids))
        await self._open_one(longest, deadline)
        others = [each for each in self._sequences if each is not longest]
        await map_limited(others, lambda it: self._open_one(it, deadline), _OPENING_AT_ONCE)

    async def _open_one(self, sequence: Sequence, deadline: float | None) -> None:
        if self._failure:  # The stream was closed while others were opening.
            raise self._failure
        await sequence.open(self.info, deadline)

    def _start_pumps(self, at_least: int) -> None:
        if self._pumps or self._failure:
            return
        if not self._sequences:
            raise RuntimeError("Enter the stream with `async with` before reading it.")
        few = len(self._sequences) <= _PARTS_AT_ONCE
        turn = nullcontext() if few else asyncio.Semaphore(_PARTS_AT_ONCE)

        async def pump(sequence: Sequence) -> None:
            try:
                with checks.renaming(self._sent_as):
                    await sequence.run(at_least, turn, self._parts.put)
            except Exception as error:  # The reader must raise it, and not wait forever.
                self._fail(error)

        self._pumps = [asyncio.create_task(pump(it)) for it in self._sequences]

    def _too_late(self) -> DeadlineError:
        return DeadlineError(f"The request did not finish in {self._template.timeout:g} seconds.")

    def _fail(self, error: Exception) -> None:
        self._failure = self._failure or error
        if self._alarm is not None:
            self._alarm.cancel()
        for pump, sequence in zip(self._pumps, self._sequences, strict=False):
            if not sequence.is_exchanging:
                pump.cancel()
        for sequence in self._sequences:
            sequence.cancel()
        if self._parts.empty():
            self._parts.put_nowait(None)


def _ids(prompt: EncodedPrompt | list[int]) -> list[int]:
    return prompt if isinstance(prompt, list) else prompt.ids


def _sent_as(prompt: object, template: wire.Template) -> dict[str, str]:
    """The caller's name for each field that a service may refuse."""
    option = template.constraint_option or "tools"
    names = {"prompt_ids": "prompt", "prediction_ids": "prediction", "constraint": option}
    if isinstance(prompt, Chat):
        names |= {"prompt_ids": "messages", "answer_schema_json": option}
        if prompt.tool_choice not in ("auto", "none"):
            names["constraint"] = "tools"
    return names
