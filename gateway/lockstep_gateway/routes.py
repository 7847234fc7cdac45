"""What each route does."""

import asyncio
import reprlib
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import orjson
from fastapi import Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.types import Send

from lockstep.client import AsyncClient, Chat, Info
from lockstep.client._requests.checks import renaming
from lockstep.errors import InvalidRequestError, UnavailableError
from lockstep.settings import Settings
from lockstep_gateway import apis
from lockstep_gateway.body import BodyReader, RawBody
from lockstep_gateway.dialects.messages.request import CountTokensBody, messages_job
from lockstep_gateway.dialects.responses.request import ResponsesBody, responses_job
from lockstep_gateway.generation import Generation
from lockstep_gateway.metrics import Metrics
from lockstep_gateway.replies import Asked
from lockstep_gateway.schemas import DetokenizeBody, TokenizeBody
from lockstep_gateway.sending import WhileConnected, json_response, send_json
from lockstep_gateway.served_model import ServedModel
from lockstep_gateway.translation import Job, highest_id, tokenize_prompt

_HEALTH_SECONDS = 5


class Routes:
    def __init__(self, client: AsyncClient, settings: Settings) -> None:
        self._client = client
        self._model = ServedModel(client, settings)
        self._bodies = BodyReader(settings)
        self._metrics = Metrics(settings.served_model_name)
        self._generation = Generation(client, settings, self._bodies, self._metrics)
        self._started = int(time.time())

    async def completions(self, request: Request) -> Response:
        """Continue or score one or more prompts."""
        return await self._generation.respond(request, apis.COMPLETIONS)

    async def chat_completions(self, request: Request) -> Response:
        """Answer a conversation."""
        return await self._generation.respond(request, apis.CHAT)

    async def responses(self, request: Request) -> Response:
        """Answer a conversation, in the shapes of OpenAI's Responses API."""
        return await self._generation.respond(request, apis.RESPONSES)

    async def input_tokens(self, request: Request) -> Response:
        """Count the tokens in the prompt that /v1/responses would make."""
        head = {"object": "response.input_tokens"}
        count = partial(self._count, ResponsesBody, responses_job, head)
        return await self._while_connected(request, count)

    async def messages(self, request: Request) -> Response:
        """Answer a conversation, in the shapes of Anthropic's Messages API."""
        return await self._generation.respond(request, apis.MESSAGES)

    async def count_tokens(self, request: Request) -> Response:
        """Count the tokens in the prompt that /v1/messages would make."""
        count = partial(self._count, CountTokensBody, messages_job, {})
        return await self._while_connected(request, count)

    async def models(self) -> Response:
        """List the model that is served, and its LoRA adapters."""
        info = await self._model.info()
        cards = [self._model_card(info, name) for name in self._model.names(info)]
        return json_response({"object": "list", "data": cards})

    async def model(self, name: str) -> Response:
        """Describe the model of this name."""
        return json_response(self._model_card(await self._model.info(name), name))

    async def tokenize(self, request: Request) -> Response:
        """Turn a text or a conversation into ids."""
        return await self._while_connected(request, self._tokenize)

    async def detokenize(self, request: Request) -> Response:
        """Turn ids into text."""
        return await self._while_connected(request, self._detokenize)

    async def tokenizer_info(self) -> Response:
        """Describe the tokenizer: its class, special tokens and chat template."""
        info = await self._model.info()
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

    async def _while_connected(
        self, request: Request, work: Callable[[RawBody], Awaitable[object]]
    ) -> Response:
        raw = await self._bodies.receive(request)

        async def answer(send: Send) -> None:
            await send_json(send, [orjson.dumps(await work(raw))])

        return WhileConnected(answer)

    async def _tokenize(self, raw: RawBody) -> dict[str, Any]:
        body, prompt = await self._bodies.read(raw, TokenizeBody, tokenize_prompt)
        info = await self._model.info(body.model)
        encoding = await self._client.encode(
            prompt,
            add_special_tokens=body.add_special_tokens,
            return_token_names=body.return_token_strs,
        )
        return {
            "count": len(encoding.ids),
            "max_model_len": info.max_model_len,
            "tokens": encoding.ids,
            "token_strs": encoding.token_names if body.return_token_strs else None,
        }

    async def _count(
        self,
        schema: type[Asked],
        translate: Callable[[Asked, Settings], Job],
        head: dict[str, Any],
        raw: RawBody,
    ) -> dict[str, Any]:
        body, job = await self._bodies.read(raw, schema, translate)
        await self._model.info(body.model)
        (chat,) = job.prompts
        assert isinstance(chat, Chat)
        with renaming(job.sent_as):
            encoding = await self._client.encode(chat, add_special_tokens=body.add_special_tokens)
        return head | {"input_tokens": len(encoding.ids)}

    async def _detokenize(self, raw: RawBody) -> dict[str, Any]:
        body, highest = await self._bodies.read(raw, DetokenizeBody, highest_id)
        size = (await self._model.info(body.model)).vocab_size
        # The tokenizer cannot tell: a model may have ids that its tokenizer lacks.
        if highest >= size:
            message = f"tokens holds {reprlib.repr(highest)}, but the model's ids are below {size}."
            raise InvalidRequestError(message, "tokens")
        with renaming({"ids": "tokens"}):
            text = await self._client.decode(
                body.tokens, skip_special_tokens=body.skip_special_tokens
            )
        return {"prompt": text}

    def _model_card(self, info: Info, name: str) -> dict[str, Any]:
        return {
            "id": name,
            "object": "model",
            "created": self._started,
            "owned_by": "lockstep",
            "root": info.model,
            "parent": self._model.name(info) if self._model.adapter(info, name) else None,
            "max_model_len": info.max_model_len,
        }
