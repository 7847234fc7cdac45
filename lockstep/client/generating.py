"""One Generate call, read ahead so that all that has arrived can be taken at once."""

import asyncio
from dataclasses import dataclass, field

from lockstep.client.services import Generator, changed
from lockstep.errors import LockstepError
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
        self, generator: Generator, request: generator_pb2.GenerateRequest, fingerprint: str
    ) -> None:
        self.cached_tokens: int | None = None
        self._generator = generator
        self._fingerprint = fingerprint
        self._arrivals = Arrivals()
        self._wanted = 1
        self._failure: LockstepError | None = None
        self._enough = asyncio.Event()
        self._taken = asyncio.Event()
        with generator.calling():
            self._call = generator.stub.Generate(request)
        self._reader = asyncio.create_task(self._read())

    async def wait_until_answered(self) -> None:
        """Waits for the headers, and raises a refusal that is known by then."""
        with self._generator.calling():
            await self._call.wait_for_connection()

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
        self._reader.cancel()
        self._call.cancel()

    async def _read(self) -> None:
        try:
            with self._generator.calling():
                async for message in self._call:
                    count = self._add(message)
                    finished = bool(self._arrivals.finish)
                    if finished or count >= self._wanted:
                        self._enough.set()
                    if count >= READ_AHEAD and not finished:
                        self._taken.clear()
                        await self._taken.wait()
            # A caller stops at the finish, so it meets this only where there was none.
            raise LockstepError("The generator ended a sequence without finishing it.")
        except LockstepError as error:
            self._failure = error
            self._enough.set()

    def _add(self, message: generator_pb2.GenerateResponse) -> int:
        if self.cached_tokens is None:
            if message.start.fingerprint != self._fingerprint:
                raise changed("generator")
            self.cached_tokens = message.start.cached_tokens
        arrivals = self._arrivals
        if not arrivals.tokens:  # No prompt token follows a generated one.
            arrivals.prompt_tokens += message.prompt_tokens[:]
        arrivals.tokens += message.tokens[:]
        if message.HasField("finish"):
            arrivals.finish = message.finish.reason
        return arrivals.count()
