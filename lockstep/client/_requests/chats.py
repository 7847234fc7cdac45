"""Turns a `Chat`, whose messages and tools have OpenAI's shapes, into its protobuf message."""

from types import MappingProxyType
from typing import Any

from lockstep.client._requests import checks
from lockstep.client.inputs import Chat
from lockstep.v1 import tokenizer_pb2 as pb

_TOOL_CHOICES = MappingProxyType(
    {
        "auto": pb.TOOL_CHOICE_UNSPECIFIED,
        "none": pb.TOOL_CHOICE_NONE,
        "required": pb.TOOL_CHOICE_REQUIRED,
    }
)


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
    choice = chat.tool_choice
    if not isinstance(choice, str):
        name = _function("tool_choice", choice).get("name")
        if not checks.text("tool_choice.function.name", name):
            raise checks.refusal("tool_choice.function.name", "a tool's name", name)
        message.tool_choice, message.tool_name = pb.TOOL_CHOICE_REQUIRED, str(name)
    elif choice in _TOOL_CHOICES:
        message.tool_choice = _TOOL_CHOICES[choice]
    else:
        raise checks.refusal("tool_choice", "'auto', 'none', 'required' or a function", choice)
    return message


def _message(param: str, value: object) -> pb.ChatMessage:
    fields = checks.mapping(param, value)
    role = checks.text(f"{param}.role", fields.get("role"))
    content = fields.get("content", "" if role == "assistant" else None)
    message = pb.ChatMessage(role=role, content=checks.text(f"{param}.content", content))
    for name in ("name", "tool_call_id", "reasoning_content"):
        if name in fields:
            setattr(message, name, checks.text(f"{param}.{name}", fields[name]))
    if "tool_calls" in fields:
        calls = checks.items(f"{param}.tool_calls", fields["tool_calls"])
        message.tool_calls.extend([_call(*each) for each in calls])
    return message


def _call(param: str, value: object) -> pb.ToolCall:
    function = _function(param, value)
    arguments = function.get("arguments", "")
    as_text = checks.text if isinstance(arguments, str) else checks.json_object
    return pb.ToolCall(
        id=checks.text(f"{param}.id", checks.mapping(param, value).get("id", "")),
        name=checks.text(f"{param}.function.name", function.get("name")),
        arguments=as_text(f"{param}.function.arguments", arguments),
    )


def _tool(param: str, value: object) -> pb.Tool:
    function, param = _function(param, value), f"{param}.function"
    return pb.Tool(
        name=checks.text(f"{param}.name", function.get("name")),
        description=checks.text(f"{param}.description", function.get("description", "")),
        parameters_json=checks.json_object(f"{param}.parameters", function.get("parameters", {})),
        strict=checks.switch(f"{param}.strict", function.get("strict", False)),
    )


def _function(param: str, value: object) -> dict[str, Any]:
    """Tools, calls and a named choice are all `{"type": "function", "function": {...}}`."""
    fields = checks.mapping(param, value)
    if fields.get("type", "function") != "function":
        raise checks.refusal(f"{param}.type", "'function'", fields["type"])
    return checks.mapping(f"{param}.function", fields.get("function"))
