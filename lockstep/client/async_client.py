"""The client for asyncio programs."""

import re
from collections.abc import Callable, Sequence
from operator import length_hint
from typing import Self, Unpack
from weakref import WeakSet

from lockstep.client._calls import many_prompts, perplexity, scoring
from lockstep.client._replicas.services import Services
from lockstep.client._requests import checks
from lockstep.client._tasks import off_loop_if
from lockstep.client._weights.methods import AsyncWeightMethods
from lockstep.client.inputs import Chat, ConnectionOptions, Message, Options, Prompt
from lockstep.client.results import Completion, Encoding, Info, Score, Status
from lockstep.client.scores import Perplexity, ScoringOptions
from lockstep.client.stream import AsyncStream
from lockstep.settings import Settings

_MANY_IDS = 2**16


class AsyncClient(AsyncWeightMethods):
    """Talks to tokenizers and generators, with no gateway between.

    Each is given as HOST:PORT, or as several. A name stands for all of its addresses. A sequence
    that loses its replica carries on at another, or at the same one when it is back.

    One client serves any number of tasks on one event loop. A request that fails raises a
    `lockstep.errors.LockstepError`; cancelling a task frees its sequences.
    """

    _max_open_sequences: int = Settings.max_waiting
    """`generate` sends a list with more sequences than this in groups, so that it fits a queue."""

    def __init__(
        self,
        tokenizer: str | Sequence[str] = Settings.tokenizer,
        generator: str | Sequence[str] = Settings.generator,
        **connection: Unpack[ConnectionOptions],
    ) -> None:
        if unknown := sorted(connection.keys() - ConnectionOptions.__annotations__.keys()):
            raise TypeError(f"There is no connection option {unknown[0]!r}.")
        # gRPC would fail every call on such a header, and the service would seem to be down.
        if not re.fullmatch("[!-~]*", connection.get("api_key") or ""):
            raise ValueError("api_key must be printable ASCII, with no spaces or line breaks.")
        self._services = Services(tokenizer, generator, Settings(**connection))
        self._streams = WeakSet[AsyncStream]()

    async def generate(
        self,
        prompt: Prompt | Sequence[Prompt],
        *,
        use_tqdm: bool = False,
        **options: Unpack[Options],
    ) -> Completion:
        """Continue a prompt, or each of any number, `n` times.

        With `use_tqdm`, a long call shows a progress bar if stderr is a terminal.
        """
        return await many_prompts.generate(self, prompt, options, use_tqdm)

    def stream(
        self,
        prompt: Prompt | Sequence[Prompt],
        *,
        info: Info | None = None,
        check_prompt: Callable[[int], None] | None = None,
        **options: Unpack[Options],
    ) -> AsyncStream:
        """The same as `generate`, in parts. Enter it with `async with`, then iterate.

        With `info` from an earlier call, raises `MismatchError` if the fingerprint has changed.
        `check_prompt` is told each prompt's length before anything is generated, and may raise.
        """
        stream = AsyncStream(self._services, prompt, options, info, check_prompt)
        self._streams.add(stream)
        return stream

    async def chat(self, messages: Sequence[Message], **options: Unpack[Options]) -> Completion:
        """Answer a conversation. To stream, or to steer the template, use a `Chat` as a prompt."""
        return await self.generate(Chat(messages), **options)

    async def score(
        self,
        context: str,
        continuation: str,
        *,
        logprobs: int = 0,
        truncate_prompt_tokens: int | None = None,
        **options: Unpack[ScoringOptions],
    ) -> Score:
        """How likely `continuation` is after `context`, with `logprobs` alternatives a token.

        The two are encoded together; a token across the boundary belongs to the continuation.
        An empty context stands for the tokenizer's BOS token, or else its EOS token.
        """
        asked = scoring.check_options(options) | Options(
            max_tokens=0, prompt_logprobs=logprobs, truncate_prompt_tokens=truncate_prompt_tokens
        )
        with checks.renaming({"prompt": "context", "prompt_logprobs": "logprobs"}):
            return await scoring.score(self, context, continuation, asked)

    async def perplexity(
        self,
        text: str,
        *,
        window: int | None = None,
        stride: int | None = None,
        use_tqdm: bool = False,
        **options: Unpack[ScoringOptions],
    ) -> Perplexity:
        """Score a text of any length, in windows that start `stride` tokens apart.

        `window` defaults to the model's context, and `stride` to half of the window.
        """
        return await perplexity.perplexity(self, text, window, stride, options, use_tqdm)

    async def encode(
        self,
        prompt: str | Chat,
        *,
        add_special_tokens: bool | None = None,
        return_token_names: bool = False,
    ) -> Encoding:
        """The ids that `generate` would use for this prompt."""
        encoded = await self._services.encode(prompt, add_special_tokens, return_token_names)
        return Encoding(encoded.ids, encoded.offsets, encoded.text, encoded.token_names)

    async def decode(self, ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        """The text of these ids."""
        checked = await off_loop_if(length_hint(ids) > _MANY_IDS, checks.token_ids, "ids", ids)
        return await self._services.decode(checked, skip_special_tokens)

    async def info(self) -> Info:
        """What the services run now. Raises `MismatchError` if their vocabularies differ."""
        return await self._services.info()

    async def check_health(self) -> None:
        """Raise unless a replica of each service is serving, and they match."""
        await self._services.info()  # A service answers this only while it is serving.

    async def status(self) -> Status:
        """Each replica's state and counts. It does not wait for one that is slow or down."""
        return await self._services.status()

    async def close(self) -> None:
        """Disconnect. Requests still running raise `UnavailableError`."""
        for stream in list(self._streams):
            stream.close()
        await self._services.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()
