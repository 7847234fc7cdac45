"""One process of a service: the connection to it, whether it is serving, and its open calls."""

import asyncio
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, Generic, TypeVar

import grpc

from lockstep._service.serving import CHANNEL_OPTIONS
from lockstep.client._cancelling import cancel_call, outcome
from lockstep.errors import (
    DeadlineError,
    DrainingError,
    LockstepError,
    UnavailableError,
    from_rpc_error,
)
from lockstep.settings import Settings
from lockstep.v1 import (
    generator_pb2,
    generator_pb2_grpc,
    tokenizer_pb2,
    tokenizer_pb2_grpc,
    weights_pb2_grpc,
)

logger = logging.getLogger(__name__)

TokenizerInfo = tokenizer_pb2.TokenizerServiceGetInfoResponse
GeneratorInfo = generator_pb2.GeneratorServiceGetInfoResponse
Answer = TypeVar("Answer", TokenizerInfo, GeneratorInfo)

CLOSED = "The request was cut off because the client is shutting down."
_DRAINED = "it was told to shut down"
_UNKNOWN = "it is starting, stopping or stuck, or cannot be reached"
# A server that stops cancels the calls that outlast its grace.
_GONE = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)
_SLOW_SECONDS = 1
_MESSAGES_IN_FLIGHT = 32


class Replica(ABC, Generic[Answer]):
    """It connects at its first check, since a channel belongs to the loop that made it."""

    service: ClassVar[str]
    info: Answer
    """Its latest answer, once `has_answered`."""

    def __init__(self, address: str, name: str, settings: Settings, roots: bytes | None) -> None:
        """`name` is the address as it was given, which a certificate must match."""
        self.address, self.name = address, name
        self.hung = False
        self.draining = False  # Stays so once it has exited, until it serves again.
        self.kept_out = ""  # Why it takes no requests although it answers.
        self.trouble: LockstepError | None = self.unavailable()
        self.was_checked = self.has_answered = False
        self.on_answer: Callable[[Any], None] = lambda replica: None
        self.calls: set[grpc.aio.Call] = set()
        self._roots = roots
        self._hang_seconds = settings.hang_seconds
        key = settings.api_key
        self._metadata = (("authorization", f"Bearer {key}"),) if key else None
        self._channel: grpc.aio.Channel | None = None
        self._checking: asyncio.Task[None] | None = None
        self._check_began = 0.0
        self._closed = False

    @property
    def usable(self) -> bool:
        return not self.kept_out and self.reachable

    @property
    def reachable(self) -> bool:
        # The channel knows of a death before the next check does.
        return self.trouble is None and self._state() == grpc.ChannelConnectivity.READY

    @property
    def slow(self) -> bool:
        """Whether a check is overdue: it may be about to count as hung."""
        waiting = self._checking is not None and not self._checking.done()
        return waiting and time.monotonic() - self._check_began > _SLOW_SECONDS

    @property
    def load(self) -> int:
        return len(self.calls)

    def has(self, fingerprint: str) -> bool:
        """By its latest answer."""
        return fingerprint == self.info.fingerprint

    def check(self) -> asyncio.Task[None]:
        """Find out how it is. Callers share the task, so they must not cancel it."""
        if self._checking is None or self._checking.done():
            self._checking = asyncio.create_task(self._check())
            self._check_began = time.monotonic()
        return self._checking

    async def refresh(self) -> None:
        """Wait for a check that began after this call: one under way may bring old news."""
        if self._checking is not None and not self._checking.done():
            await asyncio.wait([self._checking])
        if not self.hung:
            await asyncio.wait([self.check()])

    async def ask_info(self, timeout: float | None = None) -> Answer:
        with self.calling():
            self.info = await self._get_info(timeout)
        self.has_answered = True
        self.on_answer(self)
        return self.info

    async def ask(self, method: Callable[..., Any], request: Any) -> Any:
        """A unary call, whether or not it is kept out."""
        if not self.reachable:
            raise self.unavailable()
        with self.calling():
            return await outcome(self.start(method, request))

    def start(self, method: Callable[..., Any], *request: Any, timeout: float | None = None) -> Any:
        """Start a call, which is cut off if the replica hangs."""
        if self._closed:
            raise UnavailableError(CLOSED)
        call = method(*request, metadata=self._metadata, timeout=timeout)
        self.calls.add(call)
        call.add_done_callback(self.calls.discard)
        return call

    @contextmanager
    def calling(self) -> Iterator[None]:
        """Raises a failed call as the `LockstepError` that it stands for."""
        try:
            yield
        except grpc.aio.AioRpcError as error:
            failure = from_rpc_error(error)
            if isinstance(failure, DrainingError):
                raise DrainingError(self._unavailable_because(_DRAINED)) from None
            if error.code() in _GONE:
                raise self.unavailable() from error
            raise failure from None
        except asyncio.CancelledError:
            # gRPC also raises this in a task that nobody cancelled, when only its call was.
            task = asyncio.current_task()
            if task is not None and not task.cancelling():
                raise self.unavailable() from None
            raise

    def unavailable(self) -> UnavailableError:
        if self.kept_out and self.reachable:
            return UnavailableError(self._unavailable_because(self.kept_out))
        return UnavailableError(self._unavailable_because(_DRAINED if self.draining else _UNKNOWN))

    async def close(self) -> None:
        self._closed = True
        if self._checking is not None:
            if self.reachable:
                # gRPC never frees a connection whose cancelled call ends after its loop has.
                await asyncio.wait([self._checking], timeout=_SLOW_SECONDS)
            self._checking.cancel()
        self.trouble = UnavailableError(CLOSED)
        await self._disconnect()

    @abstractmethod
    def _attach(self, channel: grpc.aio.Channel) -> None:
        """Make the stub."""

    @abstractmethod
    async def _get_info(self, timeout: float | None) -> Answer: ...

    async def _check(self) -> None:
        if self._closed:
            return
        # A new channel connects at once, where a failed one would sit out its back-off.
        if self._state() == grpc.ChannelConnectivity.TRANSIENT_FAILURE:
            await self._disconnect()
        if self._channel is None:
            self._connect()
        try:
            await self.ask_info(self._hang_seconds)
        except DeadlineError:
            self._note(self.unavailable(), hung=True)
            await self._disconnect()
        except LockstepError as error:
            self._note(error)
        else:
            self._note(None)

    def _note(self, trouble: LockstepError | None, hung: bool = False) -> None:
        if trouble is None or isinstance(trouble, DrainingError):
            self.draining = trouble is not None
        if trouble and not self.trouble:
            state = "hung" if hung else "draining" if self.draining else "not serving"
            logger.info("the %s at %s is %s", self.service, self.address, state)
        self.trouble, self.hung, self.was_checked = trouble, hung, True

    def _unavailable_because(self, cause: str) -> str:
        return f"The {self.service} at {self.address} is not available: {cause}."

    def _state(self) -> grpc.ChannelConnectivity | None:
        return None if self._channel is None else self._channel.get_state()

    def _connect(self) -> None:
        options = [*CHANNEL_OPTIONS]
        if self.name != self.address:
            options.append(("grpc.default_authority", self.name))  # type: ignore[arg-type]
        if self._roots is None:
            self._channel = grpc.aio.insecure_channel(self.address, options)
        else:
            credentials = grpc.ssl_channel_credentials(self._roots)
            self._channel = grpc.aio.secure_channel(self.address, credentials, options)
        self._attach(self._channel)

    async def _disconnect(self) -> None:
        channel, self._channel = self._channel, None
        for call in list(self.calls):
            cancel_call(call)
        if channel is not None:
            await channel.close()


class Tokenizer(Replica[TokenizerInfo]):
    service = "tokenizer"

    def __init__(self, address: str, name: str, settings: Settings, roots: bytes | None) -> None:
        super().__init__(address, name, settings, roots)
        # A message costs far more than a token in it. A sequence that must wait for its turn
        # gathers tokens meanwhile, so messages grow with the load; with little, nothing waits.
        self.turns = asyncio.Semaphore(_MESSAGES_IN_FLIGHT)

    def _attach(self, channel: grpc.aio.Channel) -> None:
        self.stub = tokenizer_pb2_grpc.TokenizerServiceStub(channel)

    async def _get_info(self, timeout: float | None) -> TokenizerInfo:
        request = tokenizer_pb2.TokenizerServiceGetInfoRequest()
        info: TokenizerInfo = await outcome(self.start(self.stub.GetInfo, request, timeout=timeout))
        return info


class Generator(Replica[GeneratorInfo]):
    service = "generator"
    _others = 0  # Other clients' sequences, when it last answered.

    @property
    def load(self) -> int:
        return len(self.calls) + self._others

    def has(self, fingerprint: str) -> bool:
        adapters = self.info.adapters
        return super().has(fingerprint) or any(it.fingerprint == fingerprint for it in adapters)

    def _attach(self, channel: grpc.aio.Channel) -> None:
        self.channel = channel
        self.stub = generator_pb2_grpc.GeneratorServiceStub(channel)
        self.weights = weights_pb2_grpc.WeightsServiceStub(channel)

    async def _get_info(self, timeout: float | None) -> GeneratorInfo:
        request, own = generator_pb2.GeneratorServiceGetInfoRequest(), len(self.calls)
        info: GeneratorInfo = await outcome(self.start(self.stub.GetInfo, request, timeout=timeout))
        sequences = info.load.running_sequences + info.load.waiting_sequences
        self._others = max(0, sequences - max(own, len(self.calls)))
        return info
