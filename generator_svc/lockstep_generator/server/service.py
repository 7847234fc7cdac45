"""The gRPC face of the engine."""

import asyncio
import logging
from typing import Any

import grpc

from lockstep._service.gate import Gate
from lockstep._service.limits import check_message_size, over_limit
from lockstep.errors import (
    ACCEPTED_HEADER,
    LockstepError,
    MismatchError,
    UnavailableError,
    abort,
)
from lockstep.settings import Settings
from lockstep.v1 import generator_pb2 as pb
from lockstep.v1 import generator_pb2_grpc
from lockstep_generator.server.messages import read_request, write_update
from lockstep_generator.server.worker import Worker
from lockstep_generator.startup.loading import Models

logger = logging.getLogger(__name__)

SERVICE_NAME = pb.DESCRIPTOR.services_by_name["GeneratorService"].full_name
_WATCH_SECONDS = 0.5


class GeneratorService(generator_pb2_grpc.GeneratorServiceServicer):
    def __init__(self, worker: Worker, models: Models, settings: Settings) -> None:
        self._worker, self._models, self._settings = worker, models, settings

    def register(self, server: grpc.aio.Server) -> None:
        generator_pb2_grpc.add_GeneratorServiceServicer_to_server(self, server)

    async def watch(self, gate: Gate) -> None:
        """While the engine is stuck, send its callers elsewhere and take no others."""
        limit, was_stuck = self._settings.max_step_seconds, False
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            refusal = None
            if stuck := self._worker.is_stuck(limit):
                words = over_limit("The engine is stuck in a step", "max_step_seconds", limit)
                self._worker.fail_all(refusal := UnavailableError(words))
            if stuck != was_stuck:
                logger.warning("the engine is %s", "stuck" if stuck else "moving again")
                await gate.refuse_with(refusal)
            was_stuck = stuck

    async def GetInfo(
        self, request: pb.GeneratorServiceGetInfoRequest, context: Any
    ) -> pb.GeneratorServiceGetInfoResponse:
        limits, scheduler = self._worker.engine.limits, self._worker.engine.scheduler
        counters = self._worker.counters
        return pb.GeneratorServiceGetInfoResponse(
            model=self._settings.model,
            draft_model=(self._models.draft and self._settings.draft) or "",
            fingerprint=self._models.fingerprint,
            vocabulary_hash=self._models.vocabulary_hash,
            vocab_size=limits.vocab_size,
            end_token_ids=limits.end_token_ids,
            max_model_len=limits.max_model_len,
            max_logprobs=limits.max_logprobs,
            backend=self._models.target.kernels.name,
            load=pb.Load(
                running_sequences=len(scheduler.running),
                waiting_sequences=len(scheduler.waiting),
                used_pages=scheduler.pool.size - scheduler.pool.available,
                total_pages=scheduler.pool.size,
            ),
            totals=pb.Totals(
                prompt_tokens=counters.prompt_tokens,
                cached_tokens=counters.cached_tokens,
                generated_tokens=counters.generated_tokens,
                drafts=counters.drafts,
                guesses=counters.guesses,
                kept_guesses=counters.kept_guesses,
                preemptions=scheduler.preemptions,
            ),
        )

    async def Generate(self, request: pb.GenerateRequest, context: Any) -> None:  # type: ignore[override]
        try:
            await self._generate(request, context)
        except LockstepError as error:
            logger.debug("request %.80r failed: %s", request.request_id, error.status.name)
            await abort(context, error)

    async def _generate(
        self, message: pb.GenerateRequest, context: "grpc.aio.ServicerContext[Any, Any]"
    ) -> None:
        fingerprint = self._models.fingerprint
        if message.resume.fingerprint not in ("", fingerprint):
            raise MismatchError(
                f"This generator's fingerprint is {fingerprint}, not the one to resume on.",
                "resume",
            )
        # Before any field is copied. Clients match the words that refuse a long prompt.
        self._worker.engine.limits.check_prompt_length(len(message.prompt_ids))
        check_message_size(message.ByteSize(), self._settings)
        request, accept = read_request(message), self._worker.engine.accept
        # Compiling a grammar can take a second, which other streams should not feel.
        sequence = (
            await asyncio.to_thread(accept, request) if request.constraint else accept(request)
        )
        with self._worker.running(sequence) as updates:
            logger.debug("request %.80r accepted", message.request_id)
            await context.send_initial_metadata(((ACCEPTED_HEADER, "1"),))
            first = True
            async for update in updates:
                for response in write_update(update):
                    if first:
                        response.start.seed = sequence.request.sampling.seed
                        response.start.fingerprint = fingerprint
                        response.start.cached_tokens = sequence.cached_tokens or 0
                        first = False
                    await self._write(context, response)

    async def _write(self, context: Any, response: pb.GenerateResponse) -> None:
        """A caller who stops reading loses its place, and may resume when it reads again."""
        limit = self._settings.max_unread_seconds
        try:
            async with asyncio.timeout(limit):
                await context.write(response)
        except TimeoutError:
            words = over_limit("The stream was left unread", "max_unread_seconds", limit)
            raise UnavailableError(words) from None
