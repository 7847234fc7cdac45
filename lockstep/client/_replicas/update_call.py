"""One `Update` call to one generator: wait for its turn, send a change, check it, commit it."""

import asyncio
from collections.abc import Awaitable
from contextlib import suppress
from typing import Any, Self

import grpc

from lockstep._service import update_codec
from lockstep.client._cancelling import cancel_call, outcome
from lockstep.client._replicas.replica import Generator
from lockstep.errors import LockstepError
from lockstep.v1 import weights_pb2 as pb

# A generator gives its turn to the next sender after --max-unread-seconds, at least 1, of silence.
_KEEPALIVE_SECONDS = 0.5


class UpdateCall:
    """Entering it waits for the generator's turn. Leaving it before `commit` changes nothing."""

    state: pb.WeightsState
    """As it was when the turn began. No other sender can change it until this call ends."""

    def __init__(self, generator: Generator) -> None:
        self.generator = generator
        # Held for a write and for the wait for its answer. A keepalive that raced with a refusal
        # would make gRPC report an internal error in place of the refusal.
        self._sending = asyncio.Lock()
        self._keepalive: asyncio.Task[None] | None = None

    async def __aenter__(self) -> Self:
        generator = self.generator
        if not generator.reachable:
            raise generator.unavailable()
        method = generator.channel.stream_stream(
            update_codec.UPDATE_METHOD, update_codec.encode, pb.UpdateResponse.FromString
        )
        self._call = generator.start(method)
        try:
            self.state = (await self._read()).turn
        except BaseException:
            self.close()
            raise
        self._keepalive = asyncio.create_task(self._keep_alive())
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()

    async def send(self, request: pb.UpdateRequest | bytes) -> None:
        """A message that has no answer. It may be encoded already."""
        async with self._sending:
            await self._write(request)

    async def check(self, last: pb.UpdateRequest) -> pb.Checked:
        """Send the change's last message. Raises if the generator refuses the change."""
        return (await self._exchange(last)).checked

    async def commit(self, target: pb.Target) -> pb.WeightsState:
        """Returns its new state, once it serves the change."""
        return (await self._exchange(pb.UpdateRequest(commit=pb.Commit(target=target)))).committed

    def close(self) -> None:
        if self._keepalive is not None:
            self._keepalive.cancel()
        cancel_call(self._call)

    async def _keep_alive(self) -> None:
        with suppress(LockstepError):  # The next step meets the same failure.
            while True:
                await asyncio.sleep(_KEEPALIVE_SECONDS)
                await self.send(pb.UpdateRequest())

    async def _exchange(self, request: pb.UpdateRequest) -> pb.UpdateResponse:
        async with self._sending:
            await self._write(request)
            return await self._read()

    async def _write(self, request: pb.UpdateRequest | bytes) -> None:
        try:
            await self._finish(self._call.write(request))
        except asyncio.InvalidStateError:  # The call has ended, and reading raises its status.
            await self._read()

    async def _read(self) -> pb.UpdateResponse:
        answer = await self._finish(self._call.read())
        if answer is grpc.aio.EOF:
            raise self.generator.unavailable()
        assert isinstance(answer, pb.UpdateResponse)
        return answer

    async def _finish(self, operation: Awaitable[Any]) -> Any:
        try:
            with self.generator.calling():
                return await outcome(self._call, operation)
        except LockstepError as error:
            # gRPC reports some broken connections as internal errors.
            if type(error) is LockstepError:
                await self.generator.refresh()
                if not self.generator.reachable:
                    raise self.generator.unavailable() from error
            raise
