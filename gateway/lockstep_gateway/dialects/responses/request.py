"""The body of POST /v1/responses, and the chat that it stands for."""

import json
from collections.abc import Mapping
from functools import cached_property
from types import MappingProxyType
from typing import Any, ClassVar

import orjson
from pydantic import Field

from lockstep.client._requests import checks
from lockstep.errors import InvalidRequestError
from lockstep.settings import Settings
from lockstep_gateway.dialects.body import DialectBody
from lockstep_gateway.dialects.chat_builder import ChatBuilder
from lockstep_gateway.dialects.fields import (
    Json,
    Unsupported,
    joined_text,
    objects,
    one_of,
    refuse,
    required_text,
)
from lockstep_gateway.dialects.responses import encrypted_content
from lockstep_gateway.schemas import Integer, Items
from lockstep_gateway.translation import Job

_STATELESS = "The server stores nothing: send the whole conversation as input."
_ONLY_FUNCTIONS = "The server runs no tools of its own, and the model calls only functions."
_TEXT_PARTS = ("input_text", "output_text", "text", "refusal")
_ROLES = ("user", "assistant", "system", "developer")
_ITEMS = ("message", "reasoning", "function_call", "function_call_output")

_IN_TEXT = MappingProxyType({"verbosity": Unsupported("Ask for it in the prompt.", ("medium",))})
_IN_REASONING = MappingProxyType(
    {
        "effort": Unsupported(
            "A model reasons as it does by default ('medium'), or not at all ('none').",
            ("none", "medium"),
        ),
        "context": Unsupported("The chat template picks the reasoning to show.", ("auto",)),
        "mode": Unsupported("Leave it out.", ("standard",)),
        "experimental": Unsupported("Leave it out.", ({},)),
    }
)
_IN_TOOL = MappingProxyType(
    {
        "function": Unsupported("Here a tool has its name and parameters beside its type."),
        "allowed_callers": Unsupported(_ONLY_FUNCTIONS, (["direct"],)),
        "async": Unsupported("Send each call's output in the next request.", (False,)),
        "defer_loading": Unsupported("The prompt shows every tool.", (False,)),
        "output_schema": Unsupported("Describe the output in the description.", ({},)),
    }
)
_IN_MESSAGE = MappingProxyType(
    {"tool_calls": Unsupported("Send each call as a function_call item.", ([],))}
)
_IN_CALL = MappingProxyType({"namespace": Unsupported("Give each tool its own name.", ("",))})
_IN_CACHE_OPTIONS = MappingProxyType(
    {"prewarm": Unsupported("Set max_output_tokens to 0 instead.", (False,))}
)


class ResponsesBody(DialectBody):
    """It also takes a chat's sampling fields and extensions, such as `seed` and `top_k`."""

    unsupported: ClassVar[Mapping[str, Unsupported]] = MappingProxyType(
        {
            **DialectBody.unsupported,
            "previous_response_id": Unsupported(_STATELESS),
            "conversation": Unsupported(_STATELESS),
            "prompt": Unsupported(_STATELESS),
            "background": Unsupported("The server stores nothing: wait for the reply.", (False,)),
            "context_management": Unsupported("Shorten the input yourself.", ([],)),
            "truncation": Unsupported(
                "Drop old items yourself, or use truncate_prompt_tokens.", ("disabled",)
            ),
            # Other APIs' names
            "messages": Unsupported("Send them as input."),
            "system": Unsupported("Send it as instructions."),
            "stop_sequences": Unsupported("Send them as stop.", ([],)),
            "thinking": Unsupported("Use reasoning.effort."),
        }
    )

    input: Any
    """A string, or a list of items: messages, reasoning, function calls and their outputs."""
    instructions: str | None = None
    """The system message."""
    max_output_tokens: Integer | None = None
    """Unset: until the context is full."""
    text: dict[str, Any] = Field(default_factory=dict)
    """Its `format` is of type `text`, `json_object` or `json_schema`."""
    reasoning: dict[str, Any] = Field(default_factory=dict)
    """An `effort` of `none` gives the template `enable_thinking: false`."""
    include: Items[str] = Field(default_factory=list)
    """`message.output_text.logprobs` and `reasoning.encrypted_content`. Others add nothing."""
    prompt_cache_options: dict[str, Any] = Field(default_factory=dict)
    metadata: dict[str, Any] = Field(default_factory=dict)
    """It comes back in the reply."""

    @property
    def wants_logprobs(self) -> bool:
        return super().wants_logprobs or "message.output_text.logprobs" in self.include

    @cached_property
    def echoed(self) -> Json:
        """The request's fields that a reply repeats."""
        fields = {
            "instructions": self.instructions,
            "max_output_tokens": self.max_output_tokens,
            "metadata": self.metadata,
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning": {"effort": None, "summary": None} | self.reasoning,
            "temperature": 1.0 if self.temperature is None else self.temperature,
            "text": self.text | {"format": self.text.get("format") or {"type": "text"}},
            "tool_choice": self.tool_choice,
            "tools": self.tools,
            "top_logprobs": self.top_logprobs,
            "top_p": 1.0 if self.top_p is None else self.top_p,
        }
        return {name: _as_json(name, value) for name, value in fields.items()}


def responses_job(body: ResponsesBody, settings: Settings) -> Job:
    chat = ChatBuilder(body, "input")
    if body.instructions:
        chat.begin("system").texts.append(checks.text("instructions", body.instructions))
    _add_input(chat, body.input)
    for param, tool in objects("tools", body.tools):
        one_of(f"{param}.type", tool.get("type"), ("function",), _ONLY_FUNCTIONS)
        refuse(tool, _IN_TOOL, param)
        chat.add_tool(param, tool, "parameters")
    chat.fields["tool_choice"] = _tool_choice(body.tool_choice)
    chat.set_max_tokens(body.max_output_tokens, "max_output_tokens")
    _set_format(chat, body.text)
    refuse(body.prompt_cache_options, _IN_CACHE_OPTIONS, "prompt_cache_options")
    refuse(body.reasoning, _IN_REASONING, "reasoning")
    if body.reasoning.get("effort") == "none":
        chat.set_thinking(False)
    _ = body.echoed  # Now, so that a value that JSON cannot hold is refused before any work.
    return chat.job(settings)


def _add_input(chat: ChatBuilder, given: object) -> None:
    if isinstance(given, str):
        chat.begin("user").texts.append(checks.text("input", given))
        return
    if not isinstance(given, list) or not given:
        raise checks.refusal("input", "a string or a list of at least one item", given)
    for param, item in objects("input", given):
        kind = item.get("type", "item_reference" if item.keys() == {"id"} else "message")
        advice = _STATELESS if kind == "item_reference" else ""
        match one_of(f"{param}.type", kind, _ITEMS, advice):
            case "message":
                _add_message(chat, param, item)
            case "reasoning":
                _add_reasoning(chat, param, item)
            case "function_call":
                refuse(item, _IN_CALL, param)
                texts = (required_text(param, item, it) for it in ("call_id", "name", "arguments"))
                chat.add_call(param, *texts)
            case "function_call_output":
                output = joined_text(f"{param}.output", item.get("output"), _TEXT_PARTS)
                chat.add_result(required_text(param, item, "call_id"), output)


def _add_message(chat: ChatBuilder, param: str, item: Json) -> None:
    role = one_of(f"{param}.role", item.get("role"), _ROLES)
    refuse(item, _IN_MESSAGE, param)
    # An assistant's text is in one turn with the reasoning and the calls that are beside it.
    turn = chat.current(role) if role == "assistant" else chat.begin(role)
    if turn.texts:
        turn = chat.begin(role)
    turn.texts.append(joined_text(f"{param}.content", item.get("content"), _TEXT_PARTS))


def _add_reasoning(chat: ChatBuilder, param: str, item: Json) -> None:
    text = joined_text(f"{param}.content", item.get("content", ""), ("reasoning_text",))
    if not text and item.get("encrypted_content"):
        content = required_text(param, item, "encrypted_content")
        text = encrypted_content.decoded(f"{param}.encrypted_content", content)
    text = text or joined_text(f"{param}.summary", item.get("summary", ""), ("summary_text",))
    if not text:
        return
    turn = chat.current("assistant")
    if turn.texts and not turn.calls:  # Calls stay in one turn, just before their results.
        turn = chat.begin("assistant")
    turn.thoughts.append(text)


def _tool_choice(choice: object) -> object:
    if isinstance(choice, str):
        return choice
    fields = checks.mapping("tool_choice", choice)
    if fields.get("type") != "allowed_tools":
        return _chosen("tool_choice", fields)
    mode = one_of("tool_choice.mode", fields.get("mode"), ("auto", "required"))
    tools = [_chosen(*each) for each in objects("tool_choice.tools", fields.get("tools"))]
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}


def _chosen(param: str, fields: Json) -> Json:
    one_of(f"{param}.type", fields.get("type"), ("function",), _ONLY_FUNCTIONS)
    if not (name := required_text(param, fields, "name")):
        raise checks.refusal(f"{param}.name", "a tool's name", name)
    return {"type": "function", "function": {"name": name}}


def _set_format(chat: ChatBuilder, text: Json) -> None:
    refuse(text, _IN_TEXT, "text")
    if text.get("format") is None:
        return
    form = checks.mapping("text.format", text["format"])
    kind = one_of("text.format.type", form.get("type"), ("text", "json_object", "json_schema"))
    if kind == "json_schema":
        chat.set_schema(form.get("schema"), "text.format")
    elif kind == "json_object":
        chat.set("response_format", form, "text.format")


def _as_json(param: str, value: object) -> orjson.Fragment:
    """By the standard library, which can write a schema's 30-digit integer; orjson cannot."""
    try:
        return orjson.Fragment(
            checks.text(param, json.dumps(value, ensure_ascii=False, allow_nan=False))
        )
    except ValueError:
        raise InvalidRequestError(f"{param} holds a number that is not finite.", param) from None
