"""The gRPC service that gives trainers a sequence's activations. trace.proto documents it."""

import asyncio
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import grpc
import numpy as np

from lockstep._service.limits import check_message_size, check_prompt_length, over_limit
from lockstep.errors import (
    InvalidRequestError,
    LockstepError,
    MismatchError,
    OverloadedError,
    UnavailableError,
    abort,
)
from lockstep.settings import Settings
from lockstep.v1 import trace_pb2 as pb
from lockstep.v1 import trace_pb2_grpc
from lockstep_generator.data.request import Request
from lockstep_generator.execution.failures import report
from lockstep_generator.execution.tracer import Chunk, Tracer
from lockstep_generator.models.decoder import Decoder
from lockstep_generator.server.permission import check_updates_allowed
from lockstep_generator.server.worker import Worker

T = TypeVar("T")

_MESSAGE_BYTES = 4_000_000  # Under the 4 MiB that a gRPC client takes by default.


class TraceService(trace_pb2_grpc.TraceServiceServicer):
    """One trace runs at a time, so together they take one sequence's KV cache and one chunk."""

    def __init__(self, worker: Worker, decoder: Decoder, settings: Settings) -> None:
        self._worker, self._decoder, self._settings = worker, decoder, settings
        self._turn, self._calls = asyncio.Lock(), 0

    def register(self, server: grpc.aio.Server) -> None:
        trace_pb2_grpc.add_TraceServiceServicer_to_server(self, server)

    async def Trace(self, request: pb.TraceRequest, context: Any) -> None:  # type: ignore[override]
        self._calls += 1
        try:
            check_updates_allowed(self._settings)
            scoring = self._read(request)
            if self._calls > (limit := self._settings.max_waiting) + 1:
                raise OverloadedError(f"The queue of traces is full: --max-waiting is {limit}.")
            async with self._turn:
                await self._trace(request, scoring, context)
        except LockstepError as error:
            await abort(context, error)
        finally:
            self._calls -= 1

    def _read(self, message: pb.TraceRequest) -> Request:
        limits = self._worker.engine.limits
        check_prompt_length(len(message.ids), limits.max_model_len, "ids")
        check_message_size(message.ByteSize(), self._settings)
        if len(message.ids) < 2:
            raise InvalidRequestError("ids must have at least 2 tokens.", "ids")
        temperature = message.temperature if message.HasField("temperature") else 1.0
        request = Request(
            tuple(message.ids),
            max_tokens=0,
            prompt_logprobs=0,
            prompt_logprobs_temperature=temperature,
        )
        try:
            limits.check(request)
        except InvalidRequestError as error:  # It names the fields of GenerateRequest.
            words = error.message.replace("prompt_logprobs_temperature", "temperature")
            field = "ids" if error.param == "prompt_ids" else "temperature"
            raise InvalidRequestError(words, field) from None
        return request

    async def _trace(self, message: pb.TraceRequest, scoring: Request, context: Any) -> None:
        engine, name = self._worker.engine, message.adapter

        def begin() -> tuple[str, Tracer]:
            fingerprint = message.fingerprint or engine.fingerprint_of(name)
            return fingerprint, Tracer(self._decoder, scoring, engine.limits, message.logprobs_only)

        def next_chunk() -> Chunk:
            # Updates run on this thread too, so none can come between the check and the pass.
            if (served := engine.fingerprint_of(name)) != fingerprint:
                raise MismatchError(
                    f"This generator's fingerprint is {served}, not the one to trace.",
                    "fingerprint",
                )
            return tracer.next_chunk(engine.adapters.find(name).index if name else None)

        fingerprint, tracer = await self._between_steps(begin)
        while not tracer.done:
            chunk = await self._between_steps(next_chunk)
            if np.isnan(chunk.logprobs).any():
                raise LockstepError("The model's logits are not finite.")
            for response in _messages(chunk):
                await self._write(context, response)

    async def _between_steps(self, work: Callable[[], T]) -> T:
        try:
            return await self._worker.call(work)
        except LockstepError:
            raise
        except Exception as cause:
            raise report(cause) from None

    async def _write(self, context: Any, response: pb.TraceResponse) -> None:
        """A caller who stops reading would hold up every other trace."""
        limit = self._settings.max_unread_seconds
        try:
            async with asyncio.timeout(limit):
                await context.write(response)
        except TimeoutError:
            words = over_limit("The stream was left unread", "max_unread_seconds", limit)
            raise UnavailableError(words) from None


def _messages(chunk: Chunk) -> Iterator[pb.TraceResponse]:
    if chunk.layer_outputs is None:
        yield pb.TraceResponse(logprobs=chunk.logprobs.tolist())
        return
    layers, rows, hidden_size = chunk.layer_outputs.shape
    assert chunk.experts is not None
    most = max(1, _MESSAGE_BYTES // (4 * layers * hidden_size + chunk.experts[0].nbytes))
    for start in range(0, rows, most):
        yield pb.TraceResponse(
            logprobs=chunk.logprobs[start : start + most].tolist(),
            layer_outputs=chunk.layer_outputs[:, start : start + most].tobytes(),
            layers=layers,
            hidden_size=hidden_size,
            experts=chunk.experts[start : start + most].tobytes(),
            expert_layers=chunk.experts.shape[1],
        )
