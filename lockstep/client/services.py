"""The connections to the two services, and what their failures mean to a caller."""

import asyncio
import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, Generic, TypeAlias, TypeVar, cast

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from lockstep.client import wire
from lockstep.client.inputs import Chat
from lockstep.client.results import Encoding, Info
from lockstep.client.tasks import together
from lockstep.errors import MismatchError, UnavailableError, from_rpc_error
from lockstep.serving import CHANNEL_OPTIONS
from lockstep.v1 import generator_pb2, generator_pb2_grpc, tokenizer_pb2, tokenizer_pb2_grpc

Stub = TypeVar("Stub")

# A server that stops cancels the calls that outlast its grace.
_GONE = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)
_MESSAGES_IN_FLIGHT = 32
CLOSED = "The request was cut off because the client is shutting down."


class Service(Generic[Stub]):
    """One service. It connects on first use, since a channel belongs to the loop that made it."""

    def __init__(self, name: str, address: str, stub_class: type[Any]) -> None:
        self.name = name
        self._address = address
        self._stub_class = stub_class
        self._channel: grpc.aio.Channel | None = None
        self._closed = False

    @cached_property
    def stub(self) -> Stub:
        return cast(Stub, self._stub_class(self._connect()))

    @contextmanager
    def calling(self) -> Iterator[None]:
        """Raises a failed call as the `LockstepError` that it stands for."""
        if self._closed:
            raise UnavailableError(CLOSED)
        try:
            yield
        except grpc.aio.AioRpcError as error:
            if error.code() in _GONE:
                raise self.unavailable() from error
            raise from_rpc_error(error) from None
        except asyncio.CancelledError:
            # gRPC also raises this in a task that nobody cancelled, when only its call was.
            task = asyncio.current_task()
            if task is not None and not task.cancelling():
                raise UnavailableError(CLOSED) from None
            raise

    def unavailable(self) -> UnavailableError:
        return UnavailableError(
            f"The {self.name} at {self._address} is not available: "
            "it is still starting, has stopped, or cannot be reached."
        )

    async def check_health(self) -> None:
        with self.calling():
            stub = health_pb2_grpc.HealthStub(self._connect())
            answer = await stub.Check(health_pb2.HealthCheckRequest())
        if answer.status != health_pb2.HealthCheckResponse.SERVING:
            raise self.unavailable()

    async def close(self) -> None:
        self._closed = True
        if self._channel is not None:
            await self._channel.close()

    def _connect(self) -> grpc.aio.Channel:
        if self._channel is None:
            self._channel = grpc.aio.insecure_channel(self._address, CHANNEL_OPTIONS)
        return self._channel


# Quoted, because the stubs' async types exist only for the type checker.
Tokenizer: TypeAlias = "Service[tokenizer_pb2_grpc.TokenizerServiceAsyncStub]"
Generator: TypeAlias = "Service[generator_pb2_grpc.GeneratorServiceAsyncStub]"


class Services:
    """A tokenizer and a generator, and the calls to them that have a single answer."""

    def __init__(self, tokenizer: str, generator: str) -> None:
        self.tokenizer: Tokenizer = Service(
            "tokenizer", tokenizer, tokenizer_pb2_grpc.TokenizerServiceStub
        )
        self.generator: Generator = Service(
            "generator", generator, generator_pb2_grpc.GeneratorServiceStub
        )
        # A message costs far more than a token in it. A sequence that must wait for its turn
        # gathers tokens meanwhile, so messages grow with the load; with little, nothing waits.
        self.turns = asyncio.Semaphore(_MESSAGES_IN_FLIGHT)

    async def info(self) -> Info:
        """Never cached: either service may have restarted with another model since last asked."""
        answers: list[Any] = await together([self.tokenizer_info(), self._generator_info()])
        return _joined(*answers)

    async def tokenizer_info(self) -> tokenizer_pb2.TokenizerServiceGetInfoResponse:
        with self.tokenizer.calling():
            return await self.tokenizer.stub.GetInfo(tokenizer_pb2.TokenizerServiceGetInfoRequest())

    async def _generator_info(self) -> generator_pb2.GeneratorServiceGetInfoResponse:
        with self.generator.calling():
            return await self.generator.stub.GetInfo(generator_pb2.GeneratorServiceGetInfoRequest())

    async def encode(
        self, prompt: str | Chat, add_special_tokens: bool | None, return_token_names: bool = False
    ) -> Encoding:
        request = wire.encode_request(prompt, add_special_tokens, return_token_names)
        with self.tokenizer.calling():
            answer = await self.tokenizer.stub.Encode(request)
        text = prompt if isinstance(prompt, str) else answer.text
        return Encoding(answer.ids[:], answer.offsets[:], text, answer.token_names[:])

    async def decode(self, ids: list[int], skip_special_tokens: bool) -> str:
        request = tokenizer_pb2.DecodeRequest(ids=ids, skip_special_tokens=skip_special_tokens)
        with self.tokenizer.calling():
            return (await self.tokenizer.stub.Decode(request)).text

    async def close(self) -> None:
        await together([self.tokenizer.close(), self.generator.close()])


def _joined(
    tokenizer: tokenizer_pb2.TokenizerServiceGetInfoResponse,
    generator: generator_pb2.GeneratorServiceGetInfoResponse,
) -> Info:
    known_vocabularies = {tokenizer.vocabulary_hash, generator.vocabulary_hash} - {""}
    if len(known_vocabularies) > 1:
        raise MismatchError(
            f"The tokenizer runs {tokenizer.model!r} and the generator {generator.model!r}, "
            "whose vocabularies differ."
        )
    both = f"{tokenizer.fingerprint}\n{generator.fingerprint}"
    return Info(
        model=generator.model,
        draft_model=generator.draft_model or None,
        backend=generator.backend,
        vocab_size=generator.vocab_size,
        max_model_len=generator.max_model_len,
        max_logprobs=generator.max_logprobs,
        tokenizer_class=tokenizer.tokenizer_class,
        chat_template=tokenizer.chat_template if tokenizer.HasField("chat_template") else None,
        special_tokens=dict(tokenizer.special_tokens),
        tokenizer_fingerprint=tokenizer.fingerprint,
        generator_fingerprint=generator.fingerprint,
        system_fingerprint="fp_" + hashlib.sha256(both.encode()).hexdigest()[:16],
    )


def changed(service: str) -> MismatchError:
    return MismatchError(f"The {service} restarted with another model as the request began.")
