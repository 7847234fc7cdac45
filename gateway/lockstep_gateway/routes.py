"""What each route does."""

import asyncio
import logging
import reprlib
import time
import uuid
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from typing import Any

from fastapi import Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.types import Receive, Scope, Send

from lockstep.client import AsyncClient, AsyncStream, Choice, Info
from lockstep.client._requests.checks import renaming
from lockstep.client._tasks import off_loop_if
from lockstep.errors import InvalidRequestError, LockstepError, UnavailableError
from lockstep.settings import Settings
from lockstep_gateway.body import read_body
from lockstep_gateway.errors import UnknownModelError, describe
from lockstep_gateway.metrics import Metrics
from lockstep_gateway.replies import Asked, ChatReply, CompletionReply, Reply
from lockstep_gateway.responses import EventWriter, WhileConnected, json_response
from lockstep_gateway.schemas import Body, ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from lockstep_gateway.translation import Job, chat_job, completion_job, highest_id, tokenize_prompt

logger = logging.getLogger(__name__)

_HEALTH_SECONDS = 5
_CALLER_LEFT = 499  # As nginx logs it.
_MANY_TOKENS = 1024


class Routes:
    def __init__(self, client: AsyncClient, settings: Settings) -> None:
        self._client = client
        self._settings = settings
        self._metrics = Metrics(settings.served_model_name)
        self._started = int(time.time())

    async def completions(self, request: Request) -> Response:
        """Continue or score one or more prompts."""
        with self._counting_refusals():
            body, job = await read_body(request, CompletionBody, completion_job, self._settings)
        return WhileConnected(partial(self._generate, CompletionReply, body, job))

    async def chat_completions(self, request: Request) -> Response:
        """Answer a conversation."""
        with self._counting_refusals():
            body, job = await read_body(request, ChatBody, chat_job, self._settings)
        return WhileConnected(partial(self._generate, ChatReply, body, job))

    async def models(self) -> Response:
        """List the one model that is served."""
        card = self._model_card(await self._info(None))
        return json_response({"object": "list", "data": [card]})

    async def model(self, name: str) -> Response:
        """Describe the model of this name."""
        return json_response(self._model_card(await self._info(name)))

    async def tokenize(self, request: Request) -> Response:
        """Turn a text or a conversation into ids."""
        body, prompt = await read_body(request, TokenizeBody, tokenize_prompt, self._settings)
        info = await self._info(body.model)
        encoding = await self._client.encode(
            prompt,
            add_special_tokens=body.add_special_tokens,
            return_token_names=body.return_token_strs,
        )
        return json_response(
            {
                "count": len(encoding.ids),
                "max_model_len": info.max_model_len,
                "tokens": encoding.ids,
                "token_strs": encoding.token_names if body.return_token_strs else None,
            }
        )

    async def detokenize(self, request: Request) -> Response:
        """Turn ids into text."""
        body, highest = await read_body(request, DetokenizeBody, highest_id, self._settings)
        size = (await self._info(body.model)).vocab_size
        # The tokenizer cannot tell: a model may have ids that its tokenizer lacks.
        if highest >= size:
            message = f"tokens holds {reprlib.repr(highest)}, but the model's ids are below {size}."
            raise InvalidRequestError(message, "tokens")
        with renaming({"ids": "tokens"}):
            text = await self._client.decode(
                body.tokens, skip_special_tokens=body.skip_special_tokens
            )
        return json_response({"prompt": text})

    async def tokenizer_info(self) -> Response:
        """Describe the tokenizer: its class, special tokens and chat template."""
        info = await self._info(None)
        return json_response(
            {
                "tokenizer_class": info.tokenizer_class,
                **dict.fromkeys(("bos_token", "eos_token", "pad_token", "unk_token")),
                **info.special_tokens,
                "chat_template": info.chat_template,
            }
        )

    async def health(self) -> Response:
        """200 when a request would be served, else 503."""
        try:
            async with asyncio.timeout(_HEALTH_SECONDS):
                await self._client.check_health()
        except TimeoutError:
            raise UnavailableError(f"A service did not answer in {_HEALTH_SECONDS} s.") from None
        return json_response({"status": "ok"})

    async def metrics(self) -> Response:
        """The generators' load and counts, and this gateway's timings, for Prometheus."""
        page = self._metrics.page(await self._client.status())
        return Response(page, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @contextmanager
    def _counting_refusals(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._metrics.count(describe(error)[0])
            raise

    async def _generate(
        self,
        kind: type[Reply[Asked]],
        body: Asked,
        job: Job,
        scope: Scope,
        receive: Receive,
        send: Send,
    ) -> None:
        reply_id = job.options["request_id"] = f"{kind.id_prefix}-{uuid.uuid4().hex}"
        events, status = EventWriter(send), _CALLER_LEFT
        try:
            async with self._streaming(body, job) as stream:
                reply = kind(body, reply_id, self._model_name(stream.info), stream)
                if body.stream:
                    await _write_chunks(reply, stream, events)
                else:
                    whole = await stream.collect()
                    plain = await off_loop_if(_is_heavy(whole.choices), reply.plain, whole)
                    await json_response(plain)(scope, receive, send)
            status = 200
        except Exception as error:
            status, event = describe(error)
            if not events.started:
                raise
            if not isinstance(error, LockstepError):
                logger.exception("%s broke off", reply_id)
            await events.write(event)
        finally:
            self._metrics.count(status)
            # The status alone: an error's message may quote the request.
            logger.log(
                logging.WARNING if status >= 500 else logging.DEBUG, "%s: %d", reply_id, status
            )
        if events.started:
            await events.end()

    @asynccontextmanager
    async def _streaming(self, body: Body, job: Job) -> AsyncIterator[AsyncStream]:
        info = await self._info(body.model)
        with renaming(job.sent_as):
            async with self._client.stream(job.prompts, info=info, **job.options) as stream:
                try:
                    yield stream
                finally:
                    self._metrics.observe(self._model_name(info), stream.timings())

    async def _info(self, model: str | None) -> Info:
        """What the services run, which must be `model` if the request names one."""
        info = await self._client.info()
        if model and model != (served := self._model_name(info)):
            message = f"The model {model[:200]!r} does not exist here; this server runs {served!r}."
            raise UnknownModelError(message, "model")
        return info

    def _model_name(self, info: Info) -> str:
        return self._settings.served_model_name or info.model

    def _model_card(self, info: Info) -> dict[str, Any]:
        return {
            "id": self._model_name(info),
            "object": "model",
            "created": self._started,
            "owned_by": "lockstep",
            "root": info.model,
            "max_model_len": info.max_model_len,
        }


def _is_heavy(choices: list[Choice]) -> bool:
    return sum(len(it.prompt_tokens) + len(it.tokens) for it in choices) > _MANY_TOKENS


async def _write_chunks(reply: Reply[Any], stream: AsyncStream, events: EventWriter) -> None:
    async for part in stream:
        # Only a first part, which brings the prompt's scores, can be large.
        heavy = len(part.prompt_tokens) > _MANY_TOKENS
        if not events.started:
            for chunk in await off_loop_if(heavy, reply.opening_chunks, part):
                await events.write(chunk)
        await events.write(await off_loop_if(heavy, reply.chunk, part))
    for chunk in reply.closing_chunks():
        await events.write(chunk)
