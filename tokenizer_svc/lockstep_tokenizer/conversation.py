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
# The first that a message has is its reasoning, as in transformers.
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")

Json = dict[str, Any]


@dataclass(frozen=True)
class Function:
    """A tool that the reply may call."""

    #: Its position in the request's `tools`.
    index: int
    name: str
    parameters: Json
    strict: bool


@dataclass(frozen=True)
class Chat:
    messages: list[Json]
    add_generation_prompt: bool
    continue_final_message: bool
    kwargs: Json
    #: What the template is shown. Empty where `tool_choice` is none.
    tools: list[Json]
    #: Those that `tool_choice` allows.
    functions: list[Function]
    must_call: bool
    tool_name: str
    parallel_tool_calls: bool
    answer_schema: Json | None


def read_chat(chat: pb.Chat, max_depth: int) -> Chat:
    prompts = not chat.continue_final_message
    if chat.HasField("add_generation_prompt"):
        prompts = chat.add_generation_prompt
    functions = [_function(at, it, max_depth) for at, it in enumerate(chat.tools)]
    tools = [_tool(*each, max_depth) for each in zip(functions, chat.tools, strict=True)]
    allowed = _allowed_names(chat)
    messages = [_message(f"messages[{at}]", it, max_depth) for at, it in enumerate(chat.messages)]
    if chat.continue_final_message and messages:
        messages[-1].setdefault("content", "")
    schema = chat.answer_schema_json
    return Chat(
        messages=messages,
        add_generation_prompt=prompts,
        continue_final_message=chat.continue_final_message,
        kwargs=_object(KWARGS, chat.chat_template_kwargs_json, max_depth),
        tools=[] if chat.tool_choice == pb.TOOL_CHOICE_NONE else tools,
        functions=[it for it in functions if it.name in allowed],
        must_call=chat.tool_choice == pb.TOOL_CHOICE_REQUIRED,
        tool_name=chat.tool_name,
        parallel_tool_calls=chat.parallel_tool_calls or not chat.HasField("parallel_tool_calls"),
        answer_schema=_object("answer_schema_json", schema, max_depth) if schema else None,
    )


def filled_message(message: Json) -> Json:
    """With empty values for the keys that it lacks, and for arguments that are not an object."""
    filled = message | {"content": message.get("content", "")}
    if "tool_calls" in message:
        filled["tool_calls"] = list(map(_filled_call, message["tool_calls"]))
    return filled


def filled_tool(tool: Json) -> Json:
    """With empty values for the keys that it lacks."""
    function = tool["function"]
    description = function.get("description") or ""
    parameters = function.get("parameters") or _no_parameters()
    function = function | {"description": description, "parameters": parameters}
    return tool | {"type": "function", "function": function}


def _filled_call(call: Json) -> Json:
    function = call["function"]
    if not isinstance(function.get("arguments"), dict):
        function = function | {"arguments": {}}
    return call | {"id": call.get("id", ""), "type": "function", "function": function}


def _no_parameters() -> Json:
    return {"type": "object", "properties": {}, "additionalProperties": False}


def _allowed_names(chat: pb.Chat) -> set[str]:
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
    chosen = [chat.tool_name] if chat.tool_name else []
    for name in [*chosen, *chat.allowed_tools.names]:
        if name not in names:
            message = f"tool_choice names {reprlib.repr(name)}, which is not among the tools."
            raise InvalidRequestError(message, "tool_choice")
    if chat.tool_name:
        names = {chat.tool_name}
    if chat.HasField("allowed_tools"):
        names.intersection_update(chat.allowed_tools.names)
    if required and not names:
        raise InvalidRequestError("tool_choice asks for a call, but allows no tool.", "tool_choice")
    return set() if chat.tool_choice == pb.TOOL_CHOICE_NONE else names


def _function(index: int, tool: pb.Tool, max_depth: int) -> Function:
    name = _name(f"tools[{index}].function.name", tool.name)
    param = f"tools[{index}].function.parameters"
    parameters = _object(param, tool.parameters_json, max_depth)
    if parameters.get("type", "object") != "object":
        raise InvalidRequestError(f"{param} must be a schema of type 'object'.", param)
    return Function(index, name, parameters or _no_parameters(), tool.strict)


def _tool(function: Function, tool: pb.Tool, max_depth: int) -> Json:
    fields: Json = {"name": tool.name, "description": tool.description}
    if not tool.layout_json or tool.parameters_json not in ("", "{}"):
        fields["parameters"] = function.parameters
    fields["strict"] = tool.strict
    usual = {"type": "function", "function": {"name": None, "description": ""}}
    layout = _object(param := f"tools[{function.index}]", tool.layout_json, max_depth) or usual
    return _with_function(param, layout, _not_empty(fields))


def _message(param: str, message: pb.ChatMessage, max_depth: int) -> Json:
    if not message.role:
        raise InvalidRequestError(f"{param}.role cannot be empty.", f"{param}.role")
    shown: Json = {"role": message.role, "content": message.content}
    if message.layout_json:
        layout = _object(param, message.layout_json, max_depth)
        # Only an assistant's message may have no content.
        if message.role == "assistant" and not message.content and "content" not in layout:
            del shown["content"]
        shown = layout | shown
    for name in ("name", "tool_call_id", "reasoning_content"):
        shown[name] = getattr(message, name) if message.HasField(name) else None
    if message.tool_calls and message.role != "assistant":
        param = f"{param}.tool_calls"
        raise InvalidRequestError(f"{param} is only for the assistant's messages.", param)
    calls = enumerate(message.tool_calls)
    # Not an empty list, which many templates take for a turn of calls.
    shown["tool_calls"] = [
        _call(f"{param}.tool_calls[{n}]", it, max_depth) for n, it in calls
    ] or None
    # From here on, as `apply_chat_template` prepares a message.
    shown = {key: it for key, it in shown.items() if it is not None}
    for key in _REASONING_KEYS:
        if isinstance(reasoning := shown.get(key), str):
            return {"thinking": reasoning} | shown | {"reasoning_content": reasoning}
    return shown


def _call(param: str, call: pb.ToolCall, max_depth: int) -> Json:
    name = _name(f"{param}.function.name", call.name)
    arguments: Json | str
    try:
        # Templates encode the arguments, so a string would be encoded twice.
        arguments = _object(param, call.arguments, max_depth)
    except InvalidRequestError:
        # Models write such calls, and `max_tokens` cuts good ones. The conversation must go on.
        arguments = call.arguments
    usual = {"id": "", "type": "function"}
    layout = _object(param, call.layout_json, max_depth) or usual
    if call.id or "id" in layout:
        layout["id"] = call.id
    return _with_function(param, layout, {"name": name, "arguments": arguments})


def _with_function(param: str, layout: Json, fields: Json) -> Json:
    """The layout of a tool or a call, with these fields written over those of its function."""
    function = layout.get("function") or {}
    if not isinstance(function, dict):
        raise InvalidRequestError(f"{param}.function must be an object.", f"{param}.function")
    return layout | {"function": function | fields}


def _not_empty(fields: Json) -> Json:
    return {key: it for key, it in fields.items() if it}


def _name(param: str, name: str) -> str:
    if not re.fullmatch(NAME, name):
        raise InvalidRequestError(
            f"{param} must be 1 to 128 of the characters A-Z a-z 0-9 _ . : / -, "
            f"not {reprlib.repr(name)}.",
            param,
        )
    return name


def _object(param: str, text: str, max_depth: int) -> Json:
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
