"""A request's chat as checked, plain values, in the shapes that templates expect."""

import json
import re
import reprlib
from dataclasses import dataclass
from typing import Any

from lockstep._service.hub import first_line
from lockstep._service.limits import is_deeper, over_limit
from lockstep.errors import InvalidRequestError
from lockstep.v1 import tokenizer_pb2 as pb
from lockstep_tokenizer.tools.forms import NAME

KWARGS = "chat_template_kwargs"


@dataclass(frozen=True)
class Function:
    """A tool that the reply may call."""

    #: Its position in the request's `tools`.
    index: int
    name: str
    parameters: dict[str, Any]
    strict: bool


@dataclass(frozen=True)
class Chat:
    messages: list[dict[str, Any]]
    add_generation_prompt: bool
    continue_final_message: bool
    kwargs: dict[str, Any]
    #: What the template is shown. Empty where `tool_choice` is none.
    tools: list[dict[str, Any]]
    #: Those that `tool_choice` allows.
    functions: list[Function]
    must_call: bool
    tool_name: str
    parallel_tool_calls: bool
    answer_schema: dict[str, Any] | None


def read_chat(chat: pb.Chat, max_depth: int) -> Chat:
    prompts = not chat.continue_final_message
    if chat.HasField("add_generation_prompt"):
        prompts = chat.add_generation_prompt
    tools = [_tool(f"tools[{at}].function", it, max_depth) for at, it in enumerate(chat.tools)]
    _check_choice(chat)
    if chat.tool_choice == pb.TOOL_CHOICE_NONE:
        tools = []
    functions = [
        Function(at, sent.name, tool["function"]["parameters"], sent.strict)
        for at, (sent, tool) in enumerate(zip(chat.tools, tools, strict=False))
        if chat.tool_name in ("", sent.name)
    ]
    schema = chat.answer_schema_json
    return Chat(
        messages=[_message(at, it, max_depth) for at, it in enumerate(chat.messages)],
        add_generation_prompt=prompts,
        continue_final_message=chat.continue_final_message,
        kwargs=_object(KWARGS, chat.chat_template_kwargs_json, max_depth),
        tools=tools,
        functions=functions,
        must_call=chat.tool_choice == pb.TOOL_CHOICE_REQUIRED,
        tool_name=chat.tool_name,
        parallel_tool_calls=chat.parallel_tool_calls or not chat.HasField("parallel_tool_calls"),
        answer_schema=_object("answer_schema_json", schema, max_depth) if schema else None,
    )


def _check_choice(chat: pb.Chat) -> None:
    names: set[str] = set()
    for at, tool in enumerate(chat.tools):
        if tool.name in names:
            param = f"tools[{at}].function.name"
            raise InvalidRequestError(f"{param} repeats the name {tool.name!r}.", param)
        names.add(tool.name)
    required = chat.tool_choice == pb.TOOL_CHOICE_REQUIRED
    if required and not names:
        raise InvalidRequestError("tool_choice asks for a call, but tools is empty.", "tool_choice")
    if chat.tool_name and not required:
        raise InvalidRequestError("tool_name needs TOOL_CHOICE_REQUIRED.", "tool_name")
    if chat.tool_name and chat.tool_name not in names:
        message = f"tool_choice names {reprlib.repr(chat.tool_name)}, which is not among the tools."
        raise InvalidRequestError(message, "tool_choice")


def _tool(param: str, tool: pb.Tool, max_depth: int) -> dict[str, Any]:
    function: dict[str, Any] = {"name": _name(f"{param}.name", tool.name)}
    # Some templates fail on a tool that lacks either.
    function["description"] = tool.description
    parameters = _object(param := f"{param}.parameters", tool.parameters_json, max_depth)
    if parameters.get("type", "object") != "object":
        raise InvalidRequestError(f"{param} must be a schema of type 'object'.", param)
    nothing = {"type": "object", "properties": {}, "additionalProperties": False}
    function["parameters"] = parameters or nothing
    return {"type": "function", "function": function | ({"strict": True} if tool.strict else {})}


def _message(index: int, message: pb.ChatMessage, max_depth: int) -> dict[str, Any]:
    fields: dict[str, Any] = {"role": message.role, "content": message.content}
    for name in ("name", "tool_call_id", "reasoning_content"):
        if message.HasField(name):
            fields[name] = getattr(message, name)
    for at, call in enumerate(message.tool_calls):
        param = f"messages[{index}].tool_calls"
        if message.role != "assistant":
            raise InvalidRequestError(f"{param} is only for the assistant's messages.", param)
        function = {
            "name": _name(f"{param}[{at}].function.name", call.name),
            # Templates encode the arguments, so a string would be encoded twice.
            "arguments": _object(f"{param}[{at}].function.arguments", call.arguments, max_depth),
        }
        calls = fields.setdefault("tool_calls", [])
        calls.append({"id": call.id, "type": "function", "function": function})
    return fields


def _name(param: str, name: str) -> str:
    if not re.fullmatch(NAME, name):
        raise InvalidRequestError(
            f"{param} must be 1 to 128 of the characters A-Z a-z 0-9 _ . : / -, "
            f"not {reprlib.repr(name)}.",
            param,
        )
    return name


def _object(param: str, text: str, max_depth: int) -> dict[str, Any]:
    """No text is the empty object."""
    try:
        value = json.loads(text or "{}")
        # An escape can spell a lone surrogate, which no tokenizer takes.
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(
            f"{param} is not valid JSON text ({first_line(error)}).", param
        ) from error
    if not isinstance(value, dict):
        raise InvalidRequestError(f"{param} must be a JSON object.", param)
    if is_deeper(value, max_depth):
        found = f"{param} is nested too deeply"
        raise InvalidRequestError(over_limit(found, "max_json_depth", max_depth), param)
    return value
