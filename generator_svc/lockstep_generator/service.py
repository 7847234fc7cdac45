"""The gRPC face of the engine."""

import logging
from typing import Any

import grpc

from lockstep.errors import LockstepError, MismatchError, abort
from lockstep.settings import Settings
from lockstep.v1 import generator_pb2 as pb
from lockstep.v1 import generator_pb2_grpc
from lockstep_generator.loading import Models
from lockstep_generator.messages import read_request, write_update
from lockstep_generator.worker import Worker

logger = logging.getLogger(__name__)

SERVICE_NAME = pb.DESCRIPTOR.services_by_name["GeneratorService"].full_name


class GeneratorService(generator_pb2_grpc.GeneratorServiceServicer):
    def __init__(self, worker: Worker, models: Models, settings: Settings) -> None:
        self._worker, self._models, self._settings = worker, models, settings

    def register(self, server: grpc.aio.Server) -> None:
        generator_pb2_grpc.add_GeneratorServiceServicer_to_server(self, server)

    async def GetInfo(
        self, request: pb.GeneratorServiceGetInfoRequest, context: Any
    ) -> pb.GeneratorServiceGetInfoResponse:
        limits, scheduler = self._worker.engine.limits, self._worker.engine.scheduler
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
        sequence = self._worker.engine.accept(read_request(message))
        with self._worker.running(sequence) as updates:
            logger.debug("request %.80r accepted", message.request_id)
            await context.send_initial_metadata(())
            first = True
            async for update in updates:
                for response in write_update(update):
                    if first:
                        response.start.seed = sequence.request.sampling.seed
                        response.start.fingerprint = fingerprint
                        response.start.cached_tokens = sequence.cached_tokens or 0
                        first = False
                    await context.write(response)
