"""The bodies of POST /v1/messages and its count_tokens, and the chat that they stand for."""

from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import Annotated, Any, ClassVar, Literal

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
from lockstep_gateway.schemas import Integer, Items, Shape
from lockstep_gateway.translation import Job

INVALID_JSON = "INVALID_JSON"
"""A call's `input` must be an object. Arguments that are not one travel as text under this key."""

_ONLY_FUNCTIONS = "The server runs no tools of its own: give a name and an input_schema."
_STATELESS = "The server stores nothing: send the whole conversation as messages."
_BLOCKS = MappingProxyType(
    {
        "user": ("text", "tool_result"),
        "assistant": ("text", "thinking", "tool_use"),
        "system": ("text",),
    }
)
_TOOL_CHOICES = MappingProxyType({"auto": "auto", "any": "required", "none": "none"})

_IN_TOOL = MappingProxyType(
    {
        "allowed_callers": Unsupported(_ONLY_FUNCTIONS, (["direct"],)),
        "defer_loading": Unsupported("The prompt shows every tool.", (False,)),
        "input_examples": Unsupported("Put them in the description.", ([],)),
    }
)
_IN_MESSAGE = MappingProxyType(
    {"tool_calls": Unsupported("Send each call as a tool_use block.", ([],))}
)
_IN_RESULT = MappingProxyType(
    {"status": Unsupported("Send a result once it is final.", ("completed", "failed"))}
)
_IN_OUTPUT_CONFIG = MappingProxyType(
    {
        "effort": Unsupported("A model has one effort, the default ('high').", ("high",)),
        "task_budget": Unsupported("Use max_tokens."),
    }
)


class Thinking(Shape):
    type: Literal["enabled", "disabled", "adaptive"]
    """The first two set the template's `enable_thinking`."""
    budget_tokens: Annotated[Integer, Field(ge=0)] | None = None
    """A model cannot be made to keep it, so a request whose reasoning passes it fails."""
    display: Literal["summarized", "omitted"] = "summarized"


class CountTokensBody(DialectBody):
    unsupported: ClassVar[Mapping[str, Unsupported]] = MappingProxyType(
        {
            **DialectBody.unsupported,
            "container": Unsupported(_ONLY_FUNCTIONS),
            "mcp_servers": Unsupported(_ONLY_FUNCTIONS, ([],)),
            "thread": Unsupported(_STATELESS),
            "resumption": Unsupported(_STATELESS),
            "compaction": Unsupported("Shorten the messages yourself."),
            "context_management": Unsupported(
                "Shorten the messages yourself.", ({}, {"edits": []})
            ),
            # Other APIs' names
            "input": Unsupported("Send it as messages."),
            "text": Unsupported("Use output_config.format."),
        }
    )

    messages: Annotated[Items[dict[str, Any]], Field(min_length=1)]
    """If the last is the assistant's, the answer continues it."""
    system: Any = ""
    """A string, or text blocks."""
    tool_choice: Any = Field(default={"type": "auto"})
    """Of type `auto`, `any`, `tool` or `none`."""
    thinking: Thinking = Thinking(type="adaptive")
    output_config: dict[str, Any] = Field(default_factory=dict)
    """Its `format` is of type `json_schema`."""
    output_format: dict[str, Any] | None = None
    """The older name of `output_config.format`."""
    stop_sequences: Items[str] = Field(default_factory=list)
    cache_control: dict[str, Any] | None = None
    """Prefixes are always cached. With one here or on a block, `usage` tells how much was."""


class MessagesBody(CountTokensBody):
    """It also takes a chat's sampling fields and extensions, such as `seed` and `min_p`."""

    max_tokens: Integer

    @property
    def shows_reasoning(self) -> bool:
        return super().shows_reasoning and self.thinking.display != "omitted"

    @property
    def asks_for_caching(self) -> bool:
        lists = [self.system, self.tools, *(it["content"] for it in self.messages)]
        blocks = (block for it in lists if isinstance(it, list) for block in it)
        return bool(self.cache_control) or any(it.get("cache_control") for it in blocks)


def messages_job(body: CountTokensBody, settings: Settings) -> Job:
    chat = ChatBuilder(body, "messages")
    if system := joined_text("system", body.system, ("text",)):
        chat.begin("system").texts.append(system)
    for param, message in objects("messages", body.messages):
        _add_message(chat, param, message)
    last = chat.turns[-1]
    if last.role == "assistant" and not last.calls and not body.add_generation_prompt:
        chat.fields["continue_final_message"] = True
    for param, tool in objects("tools", body.tools):
        one_of(f"{param}.type", tool.get("type", "custom"), ("custom",), _ONLY_FUNCTIONS)
        refuse(tool, _IN_TOOL, param)
        checks.mapping(f"{param}.input_schema", tool.get("input_schema"))
        chat.add_tool(param, tool, "input_schema")
    _set_tool_choice(chat, checks.mapping("tool_choice", body.tool_choice))
    if body.stop_sequences:
        chat.set("stop", body.stop_sequences, "stop_sequences")
    chat.set_max_tokens(body.max_tokens, "max_tokens")
    if body.thinking.type != "adaptive":
        chat.set_thinking(body.thinking.type == "enabled")
    _set_format(chat, body)
    return chat.job(settings)


def _add_message(chat: ChatBuilder, param: str, message: Json) -> None:
    """Consecutive messages of one role are one turn, as they are for Anthropic."""
    role = one_of(f"{param}.role", message.get("role"), tuple(_BLOCKS))
    refuse(message, _IN_MESSAGE, param)
    for path, block in _blocks(f"{param}.content", message.get("content")):
        advice = f"Only those are supported in a message of the role {role!r}."
        match one_of(f"{path}.type", block.get("type"), _BLOCKS[role], advice):
            case "text":
                chat.current(role).texts.append(required_text(path, block, "text"))
            case "thinking":
                chat.current(role).thoughts.append(required_text(path, block, "thinking"))
            case "tool_use":
                call_id, name = required_text(path, block, "id"), required_text(path, block, "name")
                chat.add_call(path, call_id, name, _arguments(f"{path}.input", block.get("input")))
            case "tool_result":
                chat.add_result(required_text(path, block, "tool_use_id"), _result(path, block))


def _blocks(param: str, content: object) -> Iterator[tuple[str, Json]]:
    if isinstance(content, str) or content == []:
        return iter([(param, {"type": "text", "text": checks.text(param, content or "")})])
    if not isinstance(content, list):
        raise checks.refusal(param, "a string or a list of blocks", content)
    return objects(param, content)


def _arguments(param: str, given: object) -> str:
    if isinstance(given, dict) and given.keys() == {INVALID_JSON}:
        return checks.text(f"{param}.{INVALID_JSON}", given[INVALID_JSON])
    return checks.json_object(param, given)


def _result(param: str, block: Json) -> str:
    refuse(block, _IN_RESULT, param)
    text = joined_text(f"{param}.content", block.get("content", ""), ("text",))
    is_error = checks.switch(f"{param}.is_error", block.get("is_error", False))
    # No chat template has a place for the flag, and the model should know.
    return f"Error: {text}" if is_error or block.get("status") == "failed" else text


def _set_tool_choice(chat: ChatBuilder, choice: Json) -> None:
    kind = one_of("tool_choice.type", choice.get("type"), (*_TOOL_CHOICES, "tool"))
    if kind != "tool":
        chat.fields["tool_choice"] = _TOOL_CHOICES[kind]
    elif name := required_text("tool_choice", choice, "name"):
        chat.fields["tool_choice"] = {"type": "function", "function": {"name": name}}
    else:
        raise checks.refusal("tool_choice.name", "a tool's name", name)
    param = "tool_choice.disable_parallel_tool_use"
    if checks.switch(param, choice.get("disable_parallel_tool_use", False)):
        chat.set("parallel_tool_calls", False, param)


def _set_format(chat: ChatBuilder, body: CountTokensBody) -> None:
    refuse(body.output_config, _IN_OUTPUT_CONFIG, "output_config")
    param, given = "output_config.format", body.output_config.get("format")
    if body.output_format is not None:
        if given is not None:
            raise InvalidRequestError(f"Give {param} or output_format, not both.", "output_format")
        param, given = "output_format", body.output_format
    if given is not None:
        form = checks.mapping(param, given)
        one_of(f"{param}.type", form.get("type"), ("json_schema",))
        chat.set_schema(form.get("schema"), param)
