"""Turns a `Chat`, whose messages and tools have OpenAI's shapes, into its protobuf message."""

import json
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from lockstep.client._requests import checks
from lockstep.client.inputs import Chat
from lockstep.errors import InvalidRequestError
from lockstep.v1 import tokenizer_pb2 as pb

_TOOL_CHOICES = MappingProxyType(
    {
        "auto": pb.TOOL_CHOICE_UNSPECIFIED,
        "none": pb.TOOL_CHOICE_NONE,
        "required": pb.TOOL_CHOICE_REQUIRED,
    }
)
_MESSAGE_FIELDS = ("role", "content", "name", "tool_calls", "tool_call_id", "reasoning_content")


def chat_message(chat: Chat) -> pb.Chat:
    message = pb.Chat(
        messages=[_message(f"messages[{at}]", it) for at, it in enumerate(chat.messages)],
        add_generation_prompt=chat.add_generation_prompt,
        continue_final_message=chat.continue_final_message,
        chat_template_kwargs_json=checks.json_object(
            "chat_template_kwargs", chat.chat_template_kwargs
        ),
        tools=[_tool(*each) for each in checks.items("tools", chat.tools)],
        parallel_tool_calls=checks.switch("parallel_tool_calls", chat.parallel_tool_calls),
    )
    _set_tool_choice(message, chat.tool_choice)
    return message


def _set_tool_choice(message: pb.Chat, choice: object) -> None:
    if isinstance(choice, str):
        if choice not in _TOOL_CHOICES:
            raise checks.refusal("tool_choice", "'auto', 'none', 'required' or a function", choice)
        message.tool_choice = _TOOL_CHOICES[choice]
        return
    fields = checks.mapping("tool_choice", choice)
    if fields.get("type") != "allowed_tools":
        message.tool_choice = pb.TOOL_CHOICE_REQUIRED
        message.tool_name = _chosen_name("tool_choice", choice)
        return
    param = "tool_choice.allowed_tools"
    allowed = checks.mapping(param, fields.get("allowed_tools"))
    if (mode := allowed.get("mode")) not in ("auto", "required"):
        raise checks.refusal(f"{param}.mode", "'auto' or 'required'", mode)
    message.tool_choice = _TOOL_CHOICES[mode]
    names = [_chosen_name(*each) for each in checks.items(f"{param}.tools", allowed.get("tools"))]
    message.allowed_tools.CopyFrom(pb.AllowedTools(names=names))


def _chosen_name(param: str, value: object) -> str:
    name = checks.text(f"{param}.function.name", _function(param, value).get("name"))
    if not name:
        raise checks.refusal(f"{param}.function.name", "a tool's name", name)
    return name


def _message(param: str, value: object) -> pb.ChatMessage:
    fields = checks.mapping(param, value)
    role = checks.text(f"{param}.role", fields.get("role"))
    if role == "assistant" and fields.get("refusal") and not fields.get("content"):
        fields["content"] = checks.text(f"{param}.refusal", fields["refusal"])
    content = fields.get("content", "" if role == "assistant" else None)
    message = pb.ChatMessage(role=role, content=_content(f"{param}.content", content))
    if tuple(fields) == ("role", "content"):
        return message
    for name in ("function_call", "audio"):
        if fields.get(name):
            raise InvalidRequestError(
                f"{param}.{name} is not supported here, and ignoring it would change the output.",
                f"{param}.{name}",
            )
    if "reasoning" in fields:
        message.reasoning_content = checks.text(f"{param}.reasoning", fields["reasoning"])
    for name in ("name", "tool_call_id", "reasoning_content"):
        if name in fields:
            setattr(message, name, checks.text(f"{param}.{name}", fields[name]))
    if "tool_calls" in fields:
        calls = checks.items(f"{param}.tool_calls", fields["tool_calls"])
        message.tool_calls.extend([_call(*each) for each in calls])
    message.layout_json = _layout_json(param, _blanked(fields, _MESSAGE_FIELDS))
    return message


def _content(param: str, value: object) -> str:
    if not isinstance(value, list | tuple):
        return checks.text(param, value)
    return "\n".join(_part(*each) for each in checks.items(param, value))


def _part(param: str, value: object) -> str:
    fields = checks.mapping(param, value)
    if (kind := fields.get("type")) not in ("text", "refusal"):
        raise checks.refusal(f"{param}.type", "'text' or 'refusal'", kind)
    return checks.text(f"{param}.{kind}", fields.get(kind))


def _call(param: str, value: Any) -> pb.ToolCall:
    function = _function(param, value)
    arguments = function.get("arguments", "")
    as_text = checks.text if isinstance(arguments, str) else checks.json_object
    layout = {**value, "function": _blanked(value["function"], ("name", "arguments"))}
    return pb.ToolCall(
        id=checks.text(f"{param}.id", checks.mapping(param, value).get("id", "")),
        name=checks.text(f"{param}.function.name", function.get("name")),
        arguments=as_text(f"{param}.function.arguments", arguments),
        layout_json=_layout_json(param, layout),
    )


def _tool(param: str, value: Any) -> pb.Tool:
    function, inner = _function(param, value), f"{param}.function"
    blanked = _blanked(value["function"], ("name", "description", "parameters"))
    return pb.Tool(
        name=checks.text(f"{inner}.name", function.get("name")),
        description=checks.text(f"{inner}.description", function.get("description", "")),
        parameters_json=checks.json_object(f"{inner}.parameters", function.get("parameters", {})),
        strict=checks.switch(f"{inner}.strict", function.get("strict", False)),
        layout_json=_layout_json(param, {**value, "function": blanked}),
    )


def _function(param: str, value: object) -> dict[str, Any]:
    """Tools, calls and a named choice are all `{"type": "function", "function": {...}}`."""
    fields = checks.mapping(param, value)
    if fields.get("type", "function") != "function":
        raise checks.refusal(f"{param}.type", "'function'", fields["type"])
    return checks.mapping(f"{param}.function", fields.get("function"))


def _blanked(fields: Mapping[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    """With null for the values that travel in fields of their own, so that none is sent twice."""
    return {key: None if key in names and it else it for key, it in fields.items()}


def _layout_json(param: str, layout: Mapping[str, Any]) -> str:
    """Programs keep their own objects in messages. Templates see only the type's name."""

    def plain(value: object) -> object:
        return dict(value) if isinstance(value, Mapping) else f"<{type(value).__name__}>"

    try:
        return checks.text(param, json.dumps(layout, ensure_ascii=False, default=plain))
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequestError(f"{param} must hold only JSON values: {error}.", param) from None
