"""One sequence's ids, from as many Generate calls as it takes.

It reads ahead, so that all that has arrived can be taken at once.
"""

import asyncio
import time
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any

import grpc

from lockstep.client._cancelling import cancel_call
from lockstep.client._replicas.failover import Failover
from lockstep.client._replicas.pool import Pool
from lockstep.client._replicas.replica import CLOSED, Generator
from lockstep.client._replicas.routing import Prefix
from lockstep.errors import ACCEPTED_HEADER, InvalidRequestError, LockstepError, UnavailableError
from lockstep.v1 import generator_pb2

# Tokens held for a caller who is not taking them. Beyond these, gRPC's flow control takes over.
READ_AHEAD = 256


@dataclass(slots=True)
class Arrivals:
    """Consecutive messages, joined."""

    prompt_tokens: list[generator_pb2.Token] = field(default_factory=list)
    tokens: list[generator_pb2.Token] = field(default_factory=list)
    finish: generator_pb2.FinishReason.ValueType = generator_pb2.FINISH_REASON_UNSPECIFIED

    def count(self) -> int:
        return len(self.prompt_tokens) + len(self.tokens)


class Generating:
    def __init__(
        self,
        generators: Pool[Generator],
        request: generator_pb2.GenerateRequest,
        deadline: float | None,
    ) -> None:
        """`request.resume` has the fingerprint. Times are `time.monotonic`'s."""
        self.cached_tokens: int | None = None
        self.first_token_at = self.last_token_at = 0.0
        # All that has arrived, which is what a resumed call must be told.
        self.output_ids: list[int] = []
        self.predicted: list[int] = []  # The positions in it that the prediction foresaw.
        self.fingerprints: dict[int, str] = {}  # Where in it the weights changed, and to what.
        self._prompt_rows = 0
        self._finished = False
        self._request = request
        self._deadline = deadline
        prefix = Prefix(request.cache_salt, request.prompt_ids)
        self._failover = Failover(
            generators, request.resume.fingerprint, request.request_id, prefix
        )
        self._arrivals = Arrivals()
        self._wanted = 1
        self._failure: Exception | None = None
        self._answered = asyncio.Event()
        self._enough = asyncio.Event()
        self._taken = asyncio.Event()
        self._call: grpc.aio.Call | None = None  # While the reader is in it.
        self._cancelled = False
        self._reader = asyncio.create_task(self._read())

    async def wait_until_accepted(self) -> None:
        """Raises a refusal."""
        await self._answered.wait()
        if self._failure and not self._failover.was_accepted:
            raise self._failure

    async def wait_for(self, count: int) -> None:
        """Waits for `count` tokens, at most `READ_AHEAD`, or for the end."""
        self._wanted = count
        if self._arrivals.count() < count and not self._arrivals.finish and not self._failure:
            self._enough.clear()
            await self._enough.wait()
        # Tokens that came before a failure are handed over first: they may complete a stop string.
        if self._failure and not self._arrivals.count() and not self._arrivals.finish:
            raise self._failure

    def take(self) -> Arrivals:
        arrivals, self._arrivals = self._arrivals, Arrivals()
        self._taken.set()
        return arrivals

    def cancel(self) -> None:
        self._cancelled = True
        if self._call is None:
            self._reader.cancel()
        else:  # gRPC leaks a read whose task is cancelled, so the call's end must wake the reader.
            cancel_call(self._call)
            self._taken.set()
        if not self._answered.is_set():
            self._fail(UnavailableError(CLOSED))

    async def _read(self) -> None:
        try:
            await self._failover.run(self._read_from)
        except Exception as error:  # Whatever it is, the caller must not wait forever.
            self._fail(error)

    async def _read_from(self, generator: Generator) -> None:
        if self._finished:  # Only the status was lost.
            return
        _check_understood(self._request, generator)
        resume = self._request.resume
        resume.output_ids[:], resume.prompt_rows = self.output_ids, self._prompt_rows
        timeout = None if self._deadline is None else self._deadline - time.monotonic()
        call = generator.start(generator.stub.Generate, self._request, timeout=timeout)
        self._call = call
        try:
            with generator.calling():
                if (await call.initial_metadata()).get(ACCEPTED_HEADER):
                    self._failover.accepted(generator)
                    self._answered.set()
                await self._read_messages(call)
        finally:
            self._call = None
            cancel_call(call)
            if self._cancelled:
                raise asyncio.CancelledError
        if not self._finished:
            raise LockstepError("The generator ended a sequence without finishing it.")

    async def _read_messages(self, call: Any) -> None:
        async with aclosing(aiter(call)) as messages:
            async for message in messages:
                count = self._add(message)
                if self._finished or count >= self._wanted:
                    self._enough.set()
                if count >= READ_AHEAD and not (self._finished or self._cancelled):
                    self._taken.clear()
                    await self._taken.wait()
                if self._cancelled:  # gRPC also leaks a read that finds a message by now.
                    return

    def _add(self, message: generator_pb2.GenerateResponse) -> int:
        if self.cached_tokens is None:
            self.cached_tokens = message.start.cached_tokens
            self._answered.set()  # Also where a proxy has dropped the header.
        arrivals, tokens = self._arrivals, message.tokens[:]
        self.last_token_at = time.monotonic()
        if not self.output_ids:  # No prompt token follows a generated one.
            self.first_token_at = self.last_token_at
            self._prompt_rows += len(message.prompt_tokens)
            arrivals.prompt_tokens += message.prompt_tokens[:]
        if fingerprint := message.fingerprint:
            self.fingerprints[len(self.output_ids)] = fingerprint
            self._request.resume.fingerprint = self._failover.fingerprint = fingerprint
        arrivals.tokens += tokens
        for token in tokens:
            if token.predicted:
                self.predicted.append(len(self.output_ids))
            self.output_ids.append(token.id)
        if message.HasField("finish"):
            arrivals.finish, self._finished = message.finish.reason, True
        return arrivals.count()

    def _fail(self, error: Exception) -> None:
        self._failure = error
        self._answered.set()
        self._enough.set()


def _check_understood(request: generator_pb2.GenerateRequest, generator: Generator) -> None:
    """A generator skips a field that it does not know. This one came together with `weights`."""
    name = "prompt_logprobs_temperature"
    is_used = request.HasField("prompt_logprobs_temperature") and getattr(request, name) != 1
    if is_used and not generator.info.HasField("weights"):
        raise InvalidRequestError(f"The generator is of a release that has no {name}.", name)
