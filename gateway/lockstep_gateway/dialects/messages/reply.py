"""A message, and the events that stream it, as the anthropic package reads them."""

from collections.abc import Iterator
from types import MappingProxyType

import orjson

from lockstep.client import Choice
from lockstep.errors import InvalidRequestError
from lockstep_gateway.dialects.answer import Block, is_object
from lockstep_gateway.dialects.fields import Json
from lockstep_gateway.dialects.messages.request import INVALID_JSON, MessagesBody
from lockstep_gateway.dialects.writer import DialectWriter
from lockstep_gateway.errors import describe, in_anthropic_shape
from lockstep_gateway.reply_size import ReplySize

_STOP_REASONS = MappingProxyType(
    {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use", "abort": "pause_turn"}
)


class MessagesWriter(DialectWriter[MessagesBody]):
    def _whole(self) -> Json:
        content = list(map(_content_block, self._answer.blocks))
        ending = {"content": content, **self._stop(), "usage": self._usage()}
        return self._empty() | ending | self._answer_fields()

    def _opening(self) -> Iterator[Json]:
        nothing_yet = {"output_tokens": 0, "output_tokens_details": None}
        message = self._empty() | {"usage": self._usage() | nothing_yet}
        yield {"type": "message_start", "message": message}

    def _opened(self, block: Block) -> Iterator[Json]:
        empty: dict[str, Json] = {"reasoning": {"signature": ""}, "call": {"input": {}}}
        begun = _content_block(block) | empty.get(block.kind, {})
        yield {"type": "content_block_start", "index": block.index, "content_block": begun}

    def _grew(self, block: Block) -> Iterator[Json]:
        if block.kind == "call":
            yield _delta(block, type="input_json_delta", partial_json=_input_json(block))
        elif block.kind == "reasoning":
            yield _delta(block, type="thinking_delta", thinking=block.pieces[-1])
        else:
            yield _delta(block, type="text_delta", text=block.pieces[-1])

    def _closed(self, block: Block) -> Iterator[Json]:
        if block.kind == "reasoning":
            yield _delta(block, type="signature_delta", signature=block.id)
        yield {"type": "content_block_stop", "index": block.index}

    def _closing(self) -> Iterator[Json]:
        ending = {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}
        yield ending | self._answer_fields()
        yield {"type": "message_stop"}

    def _failed(self, error: Exception) -> Iterator[Json]:
        yield in_anthropic_shape(*describe(error))

    def _take(self, part: Choice, size: ReplySize) -> None:
        super()._take(part, size)
        budget = self._body.thinking.budget_tokens
        if budget is not None and self._answer.reasoning_tokens > budget:
            raise InvalidRequestError(
                f"The model's reasoning passed thinking.budget_tokens, which is {budget}, and it "
                "cannot be made to stop early. Raise the budget, or use the type 'adaptive'.",
                "thinking.budget_tokens",
            )

    def _answer_fields(self) -> Json:
        logprobs = self._logprobs_from(0) if self._body.wants_logprobs else None
        return super()._answer_fields() | {"logprobs": logprobs}

    def _empty(self) -> Json:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            **self._request_fields(),
        }

    def _stop(self) -> Json:
        choice = self._answer.choice
        assert choice.finish_reason is not None
        if choice.finish_reason == "stop" and isinstance(choice.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": choice.stop_reason}
        if choice.finish_reason == "length" and len(self._answer.token_ids) < self._body.max_tokens:
            return {"stop_reason": "model_context_window_exceeded", "stop_sequence": None}
        return {"stop_reason": _STOP_REASONS[choice.finish_reason], "stop_sequence": None}

    def _usage(self) -> Json:
        usage = self._stream.usage()
        # Anthropic's `input_tokens` leaves out cache reads, which only a request that asks has.
        cached = usage.cached_tokens if self._body.asks_for_caching else 0
        return {
            "input_tokens": usage.prompt_tokens - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"thinking_tokens": self._answer.reasoning_tokens},
            **self._prediction_counts(),
        }


def _content_block(block: Block) -> Json:
    if block.kind == "call":
        call = {"id": block.call_id, "name": block.name}
        return {"type": "tool_use", **call, "input": orjson.Fragment(_input_json(block))}
    if block.kind == "reasoning":
        # The signature is never checked, but some clients drop a block that has none.
        return {"type": "thinking", "thinking": block.text, "signature": block.id}
    return {"type": "text", "text": block.text}


def _input_json(call: Block) -> str:
    """The model's own text, so that its numbers keep all their digits."""
    if not is_object(arguments := call.text):
        return orjson.dumps({INVALID_JSON: arguments}).decode()
    return " ".join(arguments.replace("\r", "").split("\n"))


def _delta(block: Block, **delta: str) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}
