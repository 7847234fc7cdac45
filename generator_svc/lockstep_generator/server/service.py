"""The gRPC face of the engine."""

import asyncio
import logging
from typing import Any

import grpc

from lockstep._service.fairness import Quotas
from lockstep._service.gate import Gate
from lockstep._service.limits import check_count, check_message_size, over_limit
from lockstep._service.watchdog import watch_for_stalls
from lockstep.errors import (
    ACCEPTED_HEADER,
    InvalidRequestError,
    LockstepError,
    MismatchError,
    UnavailableError,
    abort,
)
from lockstep.settings import Settings
from lockstep.v1 import generator_pb2 as pb
from lockstep.v1 import generator_pb2_grpc, trace_pb2, weights_pb2
from lockstep_generator.scheduling.sequence import Sequence
from lockstep_generator.server.changes import Generator
from lockstep_generator.server.hold import Hold
from lockstep_generator.server.messages import read_request, write_update
from lockstep_generator.server.queue_shares import QueueShares
from lockstep_generator.server.served import Served
from lockstep_generator.server.tracing import TraceService
from lockstep_generator.server.weights_service import WeightsService
from lockstep_generator.server.worker import Worker
from lockstep_generator.startup.loading import Models
from lockstep_generator.startup.reloading import update_memory

logger = logging.getLogger(__name__)

SERVICE_NAME = pb.DESCRIPTOR.services_by_name["GeneratorService"].full_name
OTHER_SERVICES = (
    weights_pb2.DESCRIPTOR.services_by_name["WeightsService"].full_name,
    trace_pb2.DESCRIPTOR.services_by_name["TraceService"].full_name,
)
_LONG_PROMPT = 1024


class GeneratorService(generator_pb2_grpc.GeneratorServiceServicer):
    def __init__(self, worker: Worker, models: Models, settings: Settings) -> None:
        self._worker, self._models, self._settings = worker, models, settings
        self._queue_shares = QueueShares()
        self._turn, self._turn_quotas = asyncio.Lock(), Quotas(1)
        self._served = Served(worker.engine, models, settings)
        self._hold = Hold(worker, settings.max_waiting)
        generator = Generator(
            worker, self._served, models, settings, update_memory(models, settings)
        )
        self._weights = WeightsService(generator, self._hold)

    def register(self, server: grpc.aio.Server) -> None:
        generator_pb2_grpc.add_GeneratorServiceServicer_to_server(self, server)
        self._weights.register(server)
        TraceService(self._worker, self._models.target, self._settings).register(server)

    async def watch(self, gate: Gate) -> None:
        """While the engine is stuck, send its callers elsewhere and take no others.

        A drain also sends away those that a pause holds. Meanwhile it prepares for updates.
        """
        worker, limit = self._worker, self._settings.max_step_seconds

        def fail_calls(error: UnavailableError | None) -> None:
            if error:
                worker.fail_all(error)
                self._models.target.shard.give_up(error.message)

        async def follow_drain() -> None:
            await gate.draining.wait()
            self._hold.drain()

        stalls = watch_for_stalls("engine", gate, limit, worker.is_stuck, fail_calls)
        await asyncio.gather(stalls, follow_drain(), self._weights.warm_memory())

    async def GetInfo(
        self, request: pb.GeneratorServiceGetInfoRequest, context: Any
    ) -> pb.GeneratorServiceGetInfoResponse:
        limits, scheduler = self._worker.engine.limits, self._worker.engine.scheduler
        counters = self._worker.counters
        return pb.GeneratorServiceGetInfoResponse(
            model=self._settings.model,
            draft_model=(self._models.draft and self._settings.draft) or "",
            fingerprint=self._served.fingerprint,
            vocabulary_hash=self._models.vocabulary_hash,
            vocab_size=limits.vocab_size,
            end_token_ids=limits.end_token_ids,
            max_model_len=limits.max_model_len,
            max_logprobs=limits.max_logprobs,
            backend=self._models.target.kernels.name,
            load=pb.Load(
                running_sequences=len(scheduler.running),
                waiting_sequences=len(scheduler.waiting) + self._hold.waiting,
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
            adapters=[
                pb.Adapter(name=name, fingerprint=fingerprint)
                for name, fingerprint in self._served.adapters.items()
            ],
            weights=self._weights.state(),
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
        self._check_sizes(message)
        owner = message.request_id, message.sampling.seed
        if len(message.prompt_ids) > _LONG_PROMPT:
            await self._wait_for_turn(owner)
        sequence = await self._accept(message)
        fingerprint = sequence.fingerprint
        with (
            self._queue_shares.holding(owner) as uncounted,
            self._worker.running(sequence, uncounted) as updates,
        ):
            logger.debug("request %.80r accepted", message.request_id)
            await context.send_initial_metadata(((ACCEPTED_HEADER, "1"),))
            first, scoring = True, message.HasField("prompt_logprobs")
            async for update in updates:
                if scoring:
                    await self._wait_for_turn(owner)
                for response in write_update(update):
                    if first:
                        response.start.seed = sequence.request.sampling.seed
                        response.start.fingerprint = fingerprint
                        response.start.cached_tokens = sequence.cached_tokens or 0
                        first = False
                    await self._write(context, response)
                    if scoring := scoring and not response.tokens:
                        await self._wait_for_turn(owner)

    async def _accept(self, message: pb.GenerateRequest) -> Sequence:
        """Under the weights that will be served once any pause or update is over."""
        engine = self._worker.engine
        while True:
            self._served.check_up_to_date()
            if not self._hold.is_open:
                await self._hold.wait_until_open()
                continue
            fingerprint = engine.fingerprint_of(message.adapter)
            if message.resume.fingerprint not in ("", fingerprint):
                raise MismatchError(
                    f"This generator's fingerprint is {fingerprint}, not the one to resume on.",
                    "resume",
                )
            sequence = await engine.accept_async(read_request(message))
            # A pause or an update may have come while a constraint was compiled.
            if self._hold.is_open and sequence.fingerprint == fingerprint:
                return sequence

    def _check_sizes(self, message: pb.GenerateRequest) -> None:
        """Before any field is copied."""
        limits, settings = self._worker.engine.limits, self._settings
        limits.check_prompt_length(len(message.prompt_ids))
        limits.check_prediction_length(len(message.prediction_ids))
        if len(message.resume.output_ids) > limits.max_model_len:
            raise InvalidRequestError("resume holds more than the request yields.", "resume")
        check_count("stop_token_ids", len(message.stop_token_ids), "max_logit_bias", settings)
        check_count("logit_bias", len(message.sampling.logit_bias), "max_logit_bias", settings)
        written = max(len(message.cache_salt), len(message.request_id))
        check_message_size(message.ByteSize(), settings, written)

    async def _wait_for_turn(self, owner: object) -> None:
        """Large messages are handled one to a pass of the event loop, round-robin by request.

        A hundred in one pass would keep every other call waiting, health checks included.
        """
        async with self._turn_quotas.of(owner), self._turn:
            await asyncio.sleep(0)

    async def _write(self, context: Any, response: pb.GenerateResponse) -> None:
        """A caller who stops reading loses its place, and may resume when it reads again."""
        limit = self._settings.max_unread_seconds
        try:
            async with asyncio.timeout(limit):
                await context.write(response)
        except TimeoutError:
            words = over_limit("The stream was left unread", "max_unread_seconds", limit)
            raise UnavailableError(words) from None
