"""The client for blocking programs: `AsyncClient` on an event loop in a thread of its own."""

from collections.abc import Callable, Coroutine, Sequence
from typing import Any, Self, TypeVar, Unpack

from lockstep.client._loop_thread import LoopThread
from lockstep.client._replicas.services import Services
from lockstep.client._weights.methods import WeightMethods
from lockstep.client.async_client import AsyncClient
from lockstep.client.inputs import Chat, ConnectionOptions, Message, Options, Prompt
from lockstep.client.results import Choice, Completion, Encoding, Info, Score, Status, Timing, Usage
from lockstep.client.scores import Perplexity, ScoringOptions
from lockstep.client.stream import AsyncStream
from lockstep.settings import Settings

T = TypeVar("T")


class Stream:
    """The parts of a request's choices, as they are generated.

    Entering it with `with` sends the request and raises a refusal. Leaving it cancels what is
    unfinished. Choices interleave; each one's parts come in order.
    """

    def __init__(self, stream: AsyncStream, loop: LoopThread) -> None:
        self._stream = stream
        self._loop = loop

    @property
    def seed(self) -> int:
        """The seed that was given, or else the one that was chosen."""
        return self._stream.seed

    @property
    def info(self) -> Info:
        """What the services run; known once entered."""
        return self._stream.info

    def usage(self, index: int | None = None) -> Usage:
        """The tokens in the parts read so far: of one choice, or of all."""
        return self._stream.usage(index)

    def timings(self) -> list[Timing]:
        """One for each choice that has had a token."""
        return self._stream.timings()

    def batched(self) -> Self:
        """The same stream in fewer, larger parts, which cost less. Call it before reading."""
        self._loop.run(self._stream.batched())
        return self

    def collect(self) -> Completion:
        """Read the whole stream and join each choice's parts."""
        return self._loop.run(self._stream.collect())

    def close(self) -> None:
        """Cancel the sequences. Reading on raises `UnavailableError` if any was unfinished."""
        if not self._loop.stopped:
            self._loop.run(self._stream.__aexit__())

    def __enter__(self) -> Self:
        self._loop.run(self._stream.__aenter__())
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Choice:
        try:
            return self._loop.run(self._stream.__anext__())
        except StopAsyncIteration:
            raise StopIteration from None


class Client(WeightMethods):
    """Talks to tokenizers and generators, given as for `AsyncClient`, with no gateway between.

    Threads may share one client, and it works where an event loop is running, as in a notebook.
    A request that fails raises a `lockstep.errors.LockstepError`.
    """

    _client: AsyncClient
    _use_tqdm = False  # Unless a call says.

    def __init__(
        self,
        tokenizer: str | Sequence[str] = Settings.tokenizer,
        generator: str | Sequence[str] = Settings.generator,
        **connection: Unpack[ConnectionOptions],
    ) -> None:
        self._client = AsyncClient(tokenizer, generator, **connection)
        self._loop = LoopThread(self._client.close)

    def generate(
        self,
        prompt: Prompt | Sequence[Prompt],
        *,
        use_tqdm: bool | None = None,
        **options: Unpack[Options],
    ) -> Completion:
        """Continue a prompt, or each of any number, `n` times.

        With `use_tqdm`, a long call shows a progress bar if stderr is a terminal.
        """
        shown = self._use_tqdm if use_tqdm is None else use_tqdm
        return self._loop.run(self._client.generate(prompt, use_tqdm=shown, **options))

    def stream(
        self,
        prompt: Prompt | Sequence[Prompt],
        *,
        info: Info | None = None,
        check_prompt: Callable[[int], None] | None = None,
        **options: Unpack[Options],
    ) -> Stream:
        """The same as `generate`, in parts. Enter it with `with`, then iterate.

        With `info` from an earlier call, raises `MismatchError` if the fingerprint has changed.
        `check_prompt` is told each prompt's length before anything is generated, and may raise.
        """

        async def on_the_loop() -> AsyncStream:
            return self._client.stream(prompt, info=info, check_prompt=check_prompt, **options)

        return Stream(self._loop.run(on_the_loop()), self._loop)

    def chat(self, messages: Sequence[Message], **options: Unpack[Options]) -> Completion:
        """Answer a conversation. To stream, or to steer the template, use a `Chat` as a prompt."""
        return self._loop.run(self._client.chat(messages, **options))

    def score(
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
        return self._loop.run(
            self._client.score(
                context,
                continuation,
                logprobs=logprobs,
                truncate_prompt_tokens=truncate_prompt_tokens,
                **options,
            )
        )

    def perplexity(
        self,
        text: str,
        *,
        window: int | None = None,
        stride: int | None = None,
        use_tqdm: bool | None = None,
        **options: Unpack[ScoringOptions],
    ) -> Perplexity:
        """Score a text of any length, in windows that start `stride` tokens apart.

        `window` defaults to the model's context, and `stride` to half of the window.
        """
        shown = self._use_tqdm if use_tqdm is None else use_tqdm
        return self._loop.run(
            self._client.perplexity(text, window=window, stride=stride, use_tqdm=shown, **options)
        )

    def encode(
        self,
        prompt: str | Chat,
        *,
        add_special_tokens: bool | None = None,
        return_token_names: bool = False,
    ) -> Encoding:
        """The ids that `generate` would use for this prompt."""
        return self._loop.run(
            self._client.encode(
                prompt, add_special_tokens=add_special_tokens, return_token_names=return_token_names
            )
        )

    def decode(self, ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        """The text of these ids."""
        return self._loop.run(self._client.decode(ids, skip_special_tokens=skip_special_tokens))

    def info(self) -> Info:
        """What the services run now. Raises `MismatchError` if their vocabularies differ."""
        return self._loop.run(self._client.info())

    def check_health(self) -> None:
        """Raise unless a replica of each service is serving, and they match."""
        self._loop.run(self._client.check_health())

    def status(self) -> Status:
        """Each replica's state and counts. It does not wait for one that is slow or down."""
        return self._loop.run(self._client.status())

    def close(self) -> None:
        """Disconnect. Requests still running raise `UnavailableError`."""
        self._loop.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _with_services(self, call: Callable[[Services], Coroutine[Any, Any, T]]) -> T:
        """For `lockstep.training`, whose calls are no part of the client's interface."""
        return self._loop.run(call(self._client._services))
