"""Builds the chat request that a dialect's request stands for."""

from dataclasses import dataclass, field
from typing import Any

from lockstep.errors import InvalidRequestError
from lockstep.settings import Settings
from lockstep_gateway.dialects.body import DialectBody
from lockstep_gateway.dialects.fields import Json, required_text
from lockstep_gateway.schemas import ChatBody, ChatMessage
from lockstep_gateway.translation import Job, chat_job

_INHERITED = tuple(ChatBody.model_fields.keys() & DialectBody.model_fields.keys())


@dataclass
class Turn:
    """One chat message, which may be made of several items or blocks."""

    role: str
    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)
    call_id: str | None = None
    """In a tool's result."""

    def message(self) -> ChatMessage:
        """With the keys in the order of a chat's reply, since a template can see the order."""
        fields: Json = {"role": self.role}
        if self.call_id is not None:
            fields["tool_call_id"] = self.call_id
        if (text := "\n".join(self.texts)) or not self.calls:
            fields["content"] = text
        if reasoning := "\n".join(self.thoughts):
            fields["reasoning"] = fields["reasoning_content"] = reasoning
        if self.calls:
            fields["tool_calls"] = self.calls
        return ChatMessage.model_validate(fields)


class ChatBuilder:
    """It also notes where each piece came from, so that a refusal names the field as sent."""

    def __init__(self, body: DialectBody, messages_sent_as: str) -> None:
        self.turns: list[Turn] = []
        self.fields: Json = {name: getattr(body, name) for name in _INHERITED}
        self.fields |= {"tools": [], "logprobs": body.wants_logprobs}
        self._body = body
        self._sent_as = {"messages": messages_sent_as}

    def begin(self, role: str) -> Turn:
        self.turns.append(Turn(role))
        return self.turns[-1]

    def current(self, role: str) -> Turn:
        """The last turn if it has this role, or else a new one."""
        return self.turns[-1] if self.turns and self.turns[-1].role == role else self.begin(role)

    def add_call(self, param: str, call_id: str, name: str, arguments: str) -> None:
        calls = self.current("assistant").calls
        in_chat = f"messages[{len(self.turns) - 1}].tool_calls[{len(calls)}]"
        self._sent_as[f"{in_chat}.function.name"] = f"{param}.name"
        function = {"name": name, "arguments": arguments}
        calls.append({"id": call_id, "type": "function", "function": function})

    def add_result(self, call_id: str, text: str) -> None:
        self.turns.append(Turn("tool", [text], call_id=call_id))

    def add_tool(self, param: str, tool: Json, schema_key: str) -> None:
        """The keys keep their order, as a chat's do, since the prompt shows them."""
        required_text(param, tool, "name")
        keys = {it: it for it in ("name", "description", "strict")} | {schema_key: "parameters"}
        function = {keys[key]: value for key, value in tool.items() if key in keys}
        self.fields["tools"].append({"type": "function", "function": function})
        self._sent_as |= {f"{param}.function.{keys[key]}": f"{param}.{key}" for key in keys}

    def set(self, name: str, value: Any, sent_as: str) -> None:
        """Sets a chat's field from the dialect's field `sent_as`."""
        if name in self._body.model_fields_set and getattr(self._body, name) != value:
            raise InvalidRequestError(f"Give {sent_as} or {name}, not both.", name)
        self.fields[name], self._sent_as[name] = value, sent_as

    def set_max_tokens(self, limit: int | None, sent_as: str) -> None:
        if limit is not None:
            self.set("max_tokens", limit, sent_as)
            self.set("max_completion_tokens", limit, sent_as)

    def set_schema(self, schema: object, sent_as: str) -> None:
        wrapped = {"type": "json_schema", "json_schema": {"schema": schema}}
        self.set("response_format", wrapped, sent_as)
        self._sent_as["response_format.json_schema.schema"] = f"{sent_as}.schema"

    def set_thinking(self, enabled: bool) -> None:
        """As with a chat's `reasoning_effort`, the request's own template variables win."""
        given = self._body.chat_template_kwargs
        self.fields["chat_template_kwargs"] = {"enable_thinking": enabled} | given

    def job(self, settings: Settings) -> Job:
        messages = [turn.message() for turn in self.turns]
        # Not validated again: the inherited fields have been, and the client checks all values.
        job = chat_job(ChatBody.model_construct(messages=messages, **self.fields), settings)
        job.sent_as.update(self._sent_as)
        return job
