"""A response, and the events that stream it, as the openai package reads them."""

from collections.abc import Iterable, Iterator
from itertools import count
from types import MappingProxyType

from lockstep.client import AsyncStream
from lockstep_gateway.dialects.answer import Block
from lockstep_gateway.dialects.fields import Json
from lockstep_gateway.dialects.responses import encrypted_content
from lockstep_gateway.dialects.responses.request import ResponsesBody
from lockstep_gateway.dialects.writer import DialectWriter
from lockstep_gateway.errors import describe
from lockstep_gateway.sending import EventWriter

# By the kind of block: the prefix of its item's id, and the stem of its events' types.
_ID_PREFIXES = MappingProxyType({"reasoning": "rs", "text": "msg", "call": "fc"})
_STEMS = MappingProxyType(
    {
        "reasoning": "response.reasoning_text",
        "text": "response.output_text",
        "call": "response.function_call_arguments",
    }
)
# A failed response has its own, closed list of codes.
_FAILURE_CODES = MappingProxyType({400: "invalid_prompt", 429: "rate_limit_exceeded"})


class ResponsesWriter(DialectWriter[ResponsesBody]):
    def __init__(self, body: ResponsesBody, reply_id: str, model: str, stream: AsyncStream) -> None:
        super().__init__(body, reply_id, model, stream)
        self._sequence_numbers = count()
        self._logprobs_sent = 0

    @property
    def _needs_text_block(self) -> bool:
        return self._body.wants_logprobs  # They have no other place.

    def _whole(self) -> Json:
        finish = self._answer.choice.finish_reason
        if finish in ("stop", "tool_calls"):
            return self._so_far("completed")
        # None of OpenAI's reasons fits "abort", which `finish_reason` shows.
        details = {"reason": "max_output_tokens" if finish == "length" else None}
        return self._so_far("incomplete") | {"incomplete_details": details}

    def _opening(self) -> Iterator[Json]:
        response = self._empty("in_progress") | dict.fromkeys(self._answer_fields())
        yield {"type": "response.created", "response": response}
        yield {"type": "response.in_progress", "response": response}

    def _opened(self, block: Block) -> Iterator[Json]:
        item = self._item(block)
        if block.kind != "call":
            item["content"] = []
        yield {"type": "response.output_item.added", "output_index": block.index, "item": item}
        if block.kind != "call":
            part = self._part(block)
            if block.kind == "text":
                part["logprobs"] = []  # Those so far come with the first delta.
            yield _event("response.content_part.added", block, part=part)

    def _grew(self, block: Block) -> Iterator[Json]:
        if block.pieces[-1]:
            yield self._delta(block, block.pieces[-1])

    def _closed(self, block: Block) -> Iterator[Json]:
        done = f"{_STEMS[block.kind]}.done"
        if block.kind == "call":
            yield _event(done, block, name=block.name, arguments=block.text)
        else:
            if block.kind == "text" and self._logprobs_sent < len(self._logprobs):
                yield self._delta(block, "")  # For tokens that add no text, such as the end token.
            part = self._part(block)
            yield _event(done, block, **{it: part[it] for it in ("text", "logprobs") if it in part})
            yield _event("response.content_part.done", block, part=part)
        item = self._item(block)
        yield {"type": "response.output_item.done", "output_index": block.index, "item": item}

    def _closing(self) -> Iterator[Json]:
        response = self._whole()
        yield {"type": f"response.{response['status']}", "response": response}

    def _failed(self, error: Exception) -> Iterator[Json]:
        status, body = describe(error)
        # The event's type has these fields at its top, but the package raises only on `error`.
        yield body["error"] | {"type": "error"} | body
        code = _FAILURE_CODES.get(status, "server_error")
        failure = {"error": {"code": code, "message": body["error"]["message"]}}
        yield {"type": "response.failed", "response": self._so_far("failed") | failure}

    async def _write(self, events: EventWriter, made: Iterable[Json]) -> None:
        numbered = (it | {"sequence_number": next(self._sequence_numbers)} for it in made)
        await super()._write(events, numbered)

    def _empty(self, status: str) -> Json:
        return {
            "id": self._id,
            "object": "response",
            "created_at": self._created,
            "model": self._model,
            "status": status,
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            **self._body.echoed,
            "background": False,
            "previous_response_id": None,
            "store": False,
            "truncation": "disabled",
            **self._request_fields(),
        }

    def _so_far(self, status: str) -> Json:
        usage = self._stream.usage()
        reasoning = {"reasoning_tokens": self._answer.reasoning_tokens}
        counts = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": reasoning | self._prediction_counts(),
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }
        output = list(map(self._item, self._answer.blocks))
        return self._empty(status) | {"output": output, "usage": counts} | self._answer_fields()

    def _item(self, block: Block) -> Json:
        item = {"id": _item_id(block), "status": block.status}
        if block.kind == "call":
            call = {"call_id": block.call_id, "name": block.name, "arguments": block.text}
            return {"type": "function_call", **item, **call}
        if block.kind == "reasoning":
            if block.pieces and "reasoning.encrypted_content" in self._body.include:
                item["encrypted_content"] = encrypted_content.encoded(block.text)
            return {"type": "reasoning", **item, "summary": [], "content": [self._part(block)]}
        return {"type": "message", **item, "role": "assistant", "content": [self._part(block)]}

    def _part(self, block: Block) -> Json:
        if block.kind == "reasoning":
            return {"type": "reasoning_text", "text": block.text}
        logprobs = self._logprobs_from(0)
        return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": logprobs}

    def _delta(self, block: Block, text: str) -> Json:
        event = _event(f"{_STEMS[block.kind]}.delta", block, delta=text)
        if block.kind == "text":
            event["logprobs"] = self._logprobs_from(self._logprobs_sent)
            self._logprobs_sent = len(self._logprobs)
        return event


def _item_id(block: Block) -> str:
    return f"{_ID_PREFIXES[block.kind]}_{block.id}"


def _event(kind: str, block: Block, **fields: object) -> Json:
    place = {} if block.kind == "call" else {"content_index": 0}
    return {"type": kind, "item_id": _item_id(block), "output_index": block.index} | place | fields
