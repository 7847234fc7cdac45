"""Turns the client's results into OpenAI's replies.

A whole choice and a part of one go through the same code, so joined chunks equal the plain reply.
A field with nothing to say is null, not absent: the openai package has no attribute for an absent
field that is not OpenAI's.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any, ClassVar, Generic, TypeVar

from lockstep.client import AsyncStream, Choice, ToolCall
from lockstep_gateway import logprobs
from lockstep_gateway.schemas import ChatBody, CompletionBody, GenerationBody

Json = dict[str, Any]
Asked = TypeVar("Asked", bound=GenerationBody)


class Reply(ABC, Generic[Asked]):
    """The reply to one request, plain or in chunks."""

    id_prefix: ClassVar[str]
    _plain_object: ClassVar[str]
    _chunk_object: ClassVar[str]
    _null_at_top: ClassVar[tuple[str, ...]] = ()

    def __init__(self, body: Asked, reply_id: str, model: str, stream: AsyncStream) -> None:
        self._body = body
        self._stream = stream
        self._head: Json = {
            "id": reply_id,
            "object": self._chunk_object if body.stream else self._plain_object,
            "created": int(time.time()),
            "model": model,
            "system_fingerprint": stream.info.system_fingerprint,
            "seed": stream.seed,
            **dict.fromkeys(self._null_at_top),
        }

    def plain(self, first: Choice) -> Json:
        """All but the choices, once the stream has been read."""
        return {**self._head, "choices": [], "usage": self._usage()}

    def opening_chunks(self, first: Choice) -> list[Json]:
        """What comes before the chunk of the first part."""
        return []

    def chunk(self, part: Choice) -> Json:
        return self._chunk(self.choice(part))

    def closing_chunks(self) -> Iterator[Json]:
        if self._body.stream_options.include_usage:
            yield {**self._head, "choices": [], "usage": self._usage()}

    @abstractmethod
    def _content(self, choice: Choice) -> Json:
        """The fields of a choice that differ between the routes."""

    def choice(self, choice: Choice) -> Json:
        fields = {
            "index": choice.index,
            **self._content(choice),
            "finish_reason": choice.finish_reason,
            "stop_reason": choice.stop_reason,
            "token_ids": None,
            "drafted": None,
            "fingerprints": list(map(asdict, choice.fingerprints)) or None,
        }
        if self._body.return_token_ids:
            fields["token_ids"] = [token.id for token in choice.tokens]
        if self._body.return_speculation:
            fields["drafted"] = [token.drafted for token in choice.tokens]
        if self._body.return_routed_experts:
            fields["routed_experts"] = choice.routed_experts
        return fields

    def _chunk(self, choice: Json) -> Json:
        chunk = {**self._head, "choices": [choice]}
        options = self._body.stream_options
        if options.include_usage:
            continuous = options.continuous_usage_stats
            chunk["usage"] = self._usage(choice["index"]) if continuous else None
        return chunk

    def _usage(self, index: int | None = None) -> Json:
        usage = self._stream.usage(index)
        fields = _counts(usage.prompt_tokens, usage.completion_tokens)
        fields["prompt_tokens_details"] = {"cached_tokens": usage.cached_tokens}
        if self._body.prediction is not None:
            fields["completion_tokens_details"] = {
                "accepted_prediction_tokens": usage.accepted_prediction_tokens,
                "rejected_prediction_tokens": usage.rejected_prediction_tokens,
            }
        return fields

    def prompt_fields(self, choice: Choice) -> Json:
        """Null but for a whole choice or its first part."""
        fields: Json = {"prompt_token_ids": None, "prompt_logprobs": None}
        if choice.prompt_ids and self._body.return_token_ids:
            fields["prompt_token_ids"] = choice.prompt_ids
        if choice.prompt_ids and (k := self._body.prompt_logprobs) is not None:
            fields["prompt_logprobs"] = logprobs.prompt_logprobs(choice.prompt_tokens, k)
        return fields


class CompletionReply(Reply[CompletionBody]):
    id_prefix = "cmpl"
    _plain_object = _chunk_object = "text_completion"

    def _content(self, choice: Choice) -> Json:
        body, scores = self._body, None
        if body.logprobs is not None:
            tokens = choice.prompt_tokens + choice.tokens if body.echo else choice.tokens
            as_ids = body.return_tokens_as_token_ids
            scores = logprobs.completion_logprobs(tokens, body.logprobs, as_ids)
        text = choice.prompt_text + choice.text
        return {"text": text, "logprobs": scores, **self.prompt_fields(choice)}


class ChatReply(Reply[ChatBody]):
    id_prefix = "chatcmpl"
    _plain_object = "chat.completion"
    _chunk_object = "chat.completion.chunk"
    _null_at_top = ("prompt_token_ids", "prompt_logprobs")

    def plain(self, first: Choice) -> Json:
        return super().plain(first) | self.prompt_fields(first)

    def opening_chunks(self, first: Choice) -> list[Json]:
        chunks = []
        # The openai package's stream helper needs choices to open in order, and would count
        # twice any logprobs in a choice's first chunk.
        for index in range(self._body.n):
            choice = self.choice(Choice(index, "", []))
            choice |= {"delta": {"role": "assistant", **choice["delta"]}, "logprobs": None}
            choice.pop("routed_experts", None)  # The prompt's come with each choice's first part.
            chunk = self._chunk(choice)
            if chunk.get("usage"):
                chunk["usage"] |= _counts(len(first.prompt_ids), 0)
            chunks.append(chunk)
        chunks[0] |= self.prompt_fields(first)
        return chunks

    def _content(self, choice: Choice) -> Json:
        body, scores = self._body, None
        if body.logprobs:
            scores = logprobs.chat_logprobs(choice.tokens, body.return_tokens_as_token_ids)
        fields: Json = {"content": choice.content or self._no_content}
        reasoning = choice.reasoning if body.include_reasoning else None
        fields["reasoning"] = fields["reasoning_content"] = reasoning or None
        if choice.tool_calls:
            fields["tool_calls"] = [_tool_call(it, body.stream) for it in choice.tool_calls]
        if body.stream:
            return {"delta": fields, "logprobs": scores}
        return {"message": {"role": "assistant", **fields, "refusal": None}, "logprobs": scores}

    @property
    def _no_content(self) -> str | None:
        """Beside calls it is null, and a stream's first chunk cannot know whether any will come."""
        return None if self._body.tools and self._body.tool_choice != "none" else ""


def _tool_call(call: ToolCall, streamed: bool) -> Json:
    fields: Json = {"index": call.index} if streamed else {}
    if not call.name:
        return fields | {"function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return fields | {"id": call.id, "type": "function", "function": function}


def _counts(prompt: int, completion: int) -> Json:
    total = prompt + completion
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": total}
