"""The gRPC service that updates weights and pauses. weights.proto shows the flow of an update."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from typing import Any, TypeAlias, TypeVar

import grpc

from lockstep._service.limits import over_limit
from lockstep._service.startup import StartupError
from lockstep.errors import DeadlineError, InvalidRequestError, LockstepError, abort
from lockstep.v1 import weights_pb2 as pb
from lockstep.v1 import weights_pb2_grpc
from lockstep_generator.models.formats.copies import TensorCopies
from lockstep_generator.server.changes import Change, Generator, begin, is_streamed
from lockstep_generator.server.hold import Hold
from lockstep_generator.server.permission import check_updates_allowed

logger = logging.getLogger(__name__)

_T = TypeVar("_T")
_Chunk: TypeAlias = pb.TensorChunk | memoryview  # As `update_codec.decode` leaves it.


class WeightsService(weights_pb2_grpc.WeightsServiceServicer):
    def __init__(self, generator: Generator, hold: Hold) -> None:
        self._generator, self._hold = generator, hold
        self._turn = asyncio.Lock()

    def register(self, server: grpc.aio.Server) -> None:
        weights_pb2_grpc.add_WeightsServiceServicer_to_server(self, server)

    def state(self) -> pb.WeightsState:
        state = pb.WeightsState(paused=self._hold.paused, pause_version=self._hold.pause_version)
        state.MergeFrom(self._generator.served.state)
        return state

    async def warm_memory(self) -> None:
        """A little at a time, so that an update which comes meanwhile need not wait for it."""
        memory = self._generator.memory
        while not memory.is_warm:
            async with self._turn:
                await _to_its_end(asyncio.to_thread(memory.warm_some))

    async def Update(self, requests: Any, context: Any) -> None:  # type: ignore[override]
        async with self._answering(context), self._turn:
            await context.write(pb.UpdateResponse(turn=self.state()))
            with ExitStack() as stack:
                change, message = None, await self._read(context, "change", "commit")
                if message.HasField("change"):
                    change = await self._receive(context, message.change, stack)
                    with _refusing("tensors" if change.copies else "folder"):
                        checked = await _to_its_end(asyncio.to_thread(change.check))
                    await context.write(pb.UpdateResponse(checked=checked))
                    message = await self._read(context, "commit")
                await _to_its_end(self._commit(change, message.commit))
                await context.write(pb.UpdateResponse(committed=self.state()))

    async def Pause(self, request: pb.PauseRequest, context: Any) -> pb.PauseResponse:
        async with self._answering(context):
            await self._hold.pause(request.mode, request.version)
        return pb.PauseResponse()

    async def Resume(self, request: pb.ResumeRequest, context: Any) -> pb.ResumeResponse:
        async with self._answering(context):
            self._hold.resume(request.version)
        return pb.ResumeResponse()

    async def IsPaused(self, request: pb.IsPausedRequest, context: Any) -> pb.IsPausedResponse:
        async with self._answering(context):
            return pb.IsPausedResponse(paused=self._hold.paused)

    async def ResetPrefixCache(
        self, request: pb.ResetPrefixCacheRequest, context: Any
    ) -> pb.ResetPrefixCacheResponse:
        worker = self._generator.worker
        async with self._answering(context):
            await worker.call(worker.engine.reset_prefix_cache)
        return pb.ResetPrefixCacheResponse()

    @asynccontextmanager
    async def _answering(self, context: Any) -> AsyncIterator[None]:
        try:
            check_updates_allowed(self._generator.settings)
            yield
        except LockstepError as error:
            logger.debug("refused: %r", error.message)
            await abort(context, error)

    async def _receive(self, context: Any, message: pb.Change, stack: ExitStack) -> Change:
        """A refusal waits for the last tensor: gRPC drops a status that crosses a write."""
        streamed = is_streamed(message)
        chunks = self._chunks(context)
        try:
            with _refusing("tensors" if streamed else "folder"):
                change = begin(message, self._generator)
                stack.callback(change.close)
                if change.copies:
                    await _copy(chunks, change.copies)
        except LockstepError:
            if streamed:
                async for _ in chunks:
                    pass
            raise
        return change

    async def _chunks(self, context: Any) -> AsyncIterator[_Chunk]:
        while _step(message := await self._read(context, "tensor", "end")) == "tensor":
            yield message if isinstance(message, memoryview) else message.tensor

    async def _read(self, context: Any, *steps: str) -> Any:
        """The next message that is not empty, which must be one of these steps."""
        limit = self._generator.settings.max_unread_seconds
        while True:
            try:
                async with asyncio.timeout(limit):
                    message = await context.read()
            except TimeoutError:
                silent = "The sender of the update was silent"
                raise DeadlineError(over_limit(silent, "max_unread_seconds", limit)) from None
            if (step := _step(message)) in steps:
                return message
            if step:
                raise InvalidRequestError(f"The update needs {' or '.join(steps)}, and got {step}.")

    async def _commit(self, change: Change | None, commit: pb.Commit) -> None:
        with self._hold.updating():
            if change:
                await change.apply()
            self._generator.served.changed(commit.target if commit.HasField("target") else None)


def _step(message: Any) -> str | None:
    if message is grpc.aio.EOF:
        return "the end of the call"
    return "tensor" if isinstance(message, memoryview) else message.WhichOneof("step")


async def _copy(chunks: AsyncIterator[_Chunk], copies: TensorCopies) -> None:
    incoming = None
    async for chunk in chunks:
        if isinstance(chunk, pb.TensorChunk) and chunk.name:
            if incoming:
                incoming.check_complete()
            incoming = copies.expect(chunk.name, chunk.dtype, tuple(chunk.shape))
        elif incoming is None:
            raise StartupError("The first chunk of a tensor must have its name.")
        incoming.add(chunk if isinstance(chunk, memoryview) else chunk.data)
    if incoming:
        incoming.check_complete()


@contextmanager
def _refusing(param: str) -> Iterator[None]:
    """What would stop a generator from starting only refuses an update."""
    try:
        yield
    except StartupError as error:
        words = str(error).encode(errors="backslashreplace").decode()
        raise InvalidRequestError(words[:2000], param) from None


async def _to_its_end(work: Awaitable[_T]) -> _T:
    """If the sender goes away, the work goes on, and the next update waits for it."""
    task = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(task)
    finally:
        await asyncio.wait([task])
