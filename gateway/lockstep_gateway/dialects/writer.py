"""What the dialects' replies share: reading the stream, and Lockstep's own fields."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import Generic, TypeVar

import orjson

from lockstep.client import AsyncStream, Choice
from lockstep_gateway.dialects.answer import Answer, Block
from lockstep_gateway.dialects.body import DialectBody
from lockstep_gateway.dialects.fields import Json
from lockstep_gateway.logprobs import chat_logprobs
from lockstep_gateway.reply_size import ReplySize
from lockstep_gateway.sending import EventWriter

Asked = TypeVar("Asked", bound=DialectBody)

# Calls are held until the answer ends, and proxies close a connection that stays silent.
_KEEP_ALIVE_SECONDS = 10


class DialectWriter(ABC, Generic[Asked]):
    """A subclass gives its vendor's shapes: the whole reply, and the events of a stream."""

    def __init__(self, body: Asked, reply_id: str, model: str, stream: AsyncStream) -> None:
        self._body, self._id, self._model, self._stream = body, reply_id, model, stream
        self._created = int(time.time())
        self._answer = Answer(stream.seed, body.shows_reasoning, self._needs_text_block)
        self._logprobs: list[bytes] = []
        """For each part, the JSON of its tokens' entries, which is far smaller than they are."""

    async def plain(self, size: ReplySize) -> list[bytes]:
        async for part in await self._stream.batched():
            self._take(part, size)
            list(self._answer.steps(part))
        return [orjson.dumps(self._whole())]

    async def write_chunks(self, events: EventWriter, size: ReplySize) -> None:
        makers = {"opened": self._opened, "grew": self._grew, "closed": self._closed}
        last_write = time.monotonic()
        async for part in self._stream:
            self._take(part, size)
            if not events.started:
                await self._write(events, self._opening())
            for step, block in self._answer.steps(part):
                await self._write(events, makers[step](block))
                last_write = time.monotonic()
            if time.monotonic() - last_write >= _KEEP_ALIVE_SECONDS:
                await events.keep_alive()
                last_write = time.monotonic()
        await self._write(events, self._closing())

    async def write_failure(self, events: EventWriter, error: Exception) -> None:
        await self._write(events, self._failed(error))

    async def end(self, events: EventWriter) -> None:
        await events.end()

    @property
    def _needs_text_block(self) -> bool:
        """Whether even an answer with no text has a block for it."""
        return False

    @abstractmethod
    def _whole(self) -> Json: ...

    @abstractmethod
    def _opening(self) -> Iterator[Json]: ...

    @abstractmethod
    def _opened(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def _grew(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def _closed(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def _closing(self) -> Iterator[Json]: ...

    @abstractmethod
    def _failed(self, error: Exception) -> Iterator[Json]: ...

    async def _write(self, events: EventWriter, made: Iterable[Json]) -> None:
        for event in made:
            await events.write_named(event["type"], event)

    def _take(self, part: Choice, size: ReplySize) -> None:
        size.add_generated(len(part.tokens))
        self._answer.add(part)
        if self._body.wants_logprobs and part.tokens:
            entries = chat_logprobs(part.tokens, self._body.return_tokens_as_token_ids)["content"]
            self._logprobs.append(orjson.dumps(entries)[1:-1])

    def _logprobs_from(self, first_part: int) -> orjson.Fragment:
        return orjson.Fragment(b"[%b]" % b",".join(self._logprobs[first_part:]))

    def _request_fields(self) -> Json:
        """Those of Lockstep's fields that are known from the first part on."""
        prompt_ids = self._answer.choice.prompt_ids
        return {
            "seed": self._stream.seed,
            "system_fingerprint": self._stream.info.system_fingerprint,
            "prompt_token_ids": prompt_ids if self._body.return_token_ids else None,
        }

    def _answer_fields(self) -> Json:
        """Those that are known at the end. Each is as in a chat's choice."""
        answer, body = self._answer, self._body
        return {
            "finish_reason": answer.choice.finish_reason,
            "token_ids": answer.token_ids if body.return_token_ids else None,
            "drafted": answer.drafted if body.return_speculation else None,
            "fingerprints": list(map(asdict, answer.choice.fingerprints)) or None,
        }

    def _prediction_counts(self) -> Json:
        if self._body.prediction is None:
            return {}
        usage = self._stream.usage()
        return {
            "accepted_prediction_tokens": usage.accepted_prediction_tokens,
            "rejected_prediction_tokens": usage.rejected_prediction_tokens,
        }
