"""A request to generate, from its body's bytes to the last byte of its reply."""

import logging
import uuid
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

from fastapi import Request, Response
from starlette.types import Send

from lockstep.client import AsyncClient, AsyncStream, Info
from lockstep.client._requests.checks import renaming
from lockstep.client._tasks import off_loop_if
from lockstep.errors import InvalidRequestError, LockstepError
from lockstep.settings import Settings
from lockstep_gateway.apis import Api, Writer
from lockstep_gateway.body import BodyReader, RawBody
from lockstep_gateway.dialects.body import DialectBody
from lockstep_gateway.errors import describe, is_over_context
from lockstep_gateway.metrics import Metrics
from lockstep_gateway.replies import Asked
from lockstep_gateway.reply_size import ReplySize
from lockstep_gateway.request_log import CALLER_LEFT, entry_of
from lockstep_gateway.schemas import GenerationBody
from lockstep_gateway.sending import EventWriter, WhileConnected, send_json
from lockstep_gateway.served_model import ServedModel
from lockstep_gateway.translation import Job

logger = logging.getLogger(__name__)


class Generation:
    def __init__(
        self, client: AsyncClient, settings: Settings, bodies: BodyReader, metrics: Metrics
    ) -> None:
        self._client, self._settings = client, settings
        self._bodies, self._metrics = bodies, metrics
        self._model = ServedModel(client, settings)

    async def respond(self, request: Request, api: Api[Asked]) -> Response:
        try:
            raw = await self._bodies.receive(request)
        except Exception as error:
            self._metrics.count(describe(error)[0])
            raise
        entry = entry_of(request.scope)
        entry.reply_id = api.id_prefix + uuid.uuid4().hex
        writer: Writer | None = None

        async def generate(send: Send, events: EventWriter) -> None:
            nonlocal writer
            context = (await self._client.info()).max_model_len if raw.is_large else None
            body, job = await self._bodies.read(raw, api.schema, api.translate, context)
            job.options["request_id"] = entry.reply_id
            async with self._streaming(api, raw, body, job) as (stream, size):
                model = job.options["adapter"] or self._model.name(stream.info)
                writer = api.writer(body, entry.reply_id, model, stream)
                if body.stream:
                    await writer.write_chunks(events, size)
                else:
                    await send_json(send, await writer.plain(size))

        async def answer(send: Send) -> None:
            events, status = EventWriter(send), CALLER_LEFT
            try:
                await generate(send, events)
                status = 200
            except Exception as error:
                status = describe(error)[0]
                if writer is None or not events.started:
                    raise
                if not isinstance(error, LockstepError):
                    logger.exception("%s broke off", entry.reply_id)
                await writer.write_failure(events, error)
            finally:
                entry.status = status
                self._metrics.count(status)
            if writer is not None and events.started:
                await writer.end(events)

        return WhileConnected(answer)

    @asynccontextmanager
    async def _streaming(
        self, api: Api[Asked], raw: RawBody, body: Asked, job: Job
    ) -> AsyncIterator[tuple[AsyncStream, ReplySize]]:
        info = await self._model.info(body.model)
        job.options["adapter"] = self._model.adapter(info, body.model)

        async def open_stream(stack: AsyncExitStack) -> tuple[AsyncStream, ReplySize]:
            size = self._reply_size(body, job, info)
            make_stream = partial(self._client.stream, job.prompts, info=info, **job.options)
            # Making it checks the options, of which some are lists.
            stream = await off_loop_if(
                raw.is_large, partial(make_stream, check_prompt=size.add_prompt)
            )
            return await stack.enter_async_context(stream), size

        with renaming(job.sent_as):
            async with AsyncExitStack() as stack:
                try:
                    stream, size = await open_stream(stack)
                except InvalidRequestError as error:
                    no_room = error.param == "max_tokens" and is_over_context(error)
                    if not (no_room and api.max_tokens_may_pass_context):
                        raise
                    job.options["max_tokens"] = None
                    stream, size = await open_stream(stack)
                try:
                    yield stream, size
                finally:
                    self._metrics.observe(self._model.name(info), stream.timings())

    def _reply_size(self, body: GenerationBody, job: Job, info: Info) -> ReplySize:
        if isinstance(body, DialectBody):  # Its stream ends with all the logprobs, so holds them.
            holds_generated = body.wants_logprobs
        else:
            asked = getattr(body, "logprobs", None)  # A completion's number, or a chat's switch.
            holds_generated = asked is not None and asked is not False and not body.stream
        return ReplySize(job.options, holds_generated, info, self._settings.max_reply_logprobs)
