"""Chat messages into the text of a prompt."""

import re
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from jinja2 import TemplateError

from lockstep._service.hub import first_line
from lockstep._service.startup import StartupError
from lockstep.errors import InvalidRequestError
from lockstep.settings import Settings
from lockstep_tokenizer.conversation import KWARGS, Chat, filled_message, filled_tool
from lockstep_tokenizer.sandbox import compile_template
from lockstep_tokenizer.special_text import SpecialText
from lockstep_tokenizer.tools.dialect import Dialect, Json, find_dialect
from lockstep_tokenizer.tools.prompting import arrange

# With the real date, an answer could not be replayed tomorrow.
FIXED_NOW = "2026-01-01"
_RESERVED = (
    "messages",
    "tools",
    "add_generation_prompt",
    "continue_final_message",
    "chat_template",
    "strftime_now",
)
_COMMON_ROLES = ("system", "user", "assistant", "tool")
# Follows the final message to show where it ends. The space shows whether the template trims.
_OPEN_END = "7465839201 "
# An error's message travels in a gRPC trailer, which is small.
_MAX_QUOTE = 300


class ChatTemplate:
    def __init__(
        self,
        source: str,
        special_tokens: Mapping[str, str],
        special_text: SpecialText,
        added_tokens: Mapping[str, int],
        settings: Settings,
        for_tools: bool = False,
    ) -> None:
        """`for_tools` marks the template that a model names `tool_use`."""
        try:
            self._template = compile_template(source)
        except TemplateError as error:
            raise StartupError(
                f"The chat template is not valid Jinja ({first_line(error)}); "
                "give another with --chat-template."
            ) from error
        self._special_tokens = dict(special_tokens)
        self._special_text = special_text
        self._trust_messages = settings.trust_message_tokens
        self._reserved = {*_RESERVED, *special_tokens, *self._template.globals}
        self.dialect = find_dialect(
            source, self._run, added_tokens, settings.tool_format, for_tools
        )
        # The roles that the template knows by name are among these.
        self._quoted = frozenset(re.findall(r"""(?=["']([\w-]+)["'])""", source))
        self._reads_reasoning = bool(re.search(r"""[."']reasoning\b""", source))

    def render(self, chat: Chat) -> list[str]:
        """The prompt as [text, special token, text, ..., text]."""
        if not chat.messages:
            raise InvalidRequestError("A chat needs at least one message.", "messages")
        if chat.continue_final_message and chat.add_generation_prompt:
            raise InvalidRequestError(
                "continue_final_message and add_generation_prompt cannot both be true.",
                "continue_final_message",
            )
        if reserved := sorted(self._reserved.intersection(chat.kwargs)):
            raise InvalidRequestError(f"{KWARGS} cannot set {', '.join(reserved)}.", KWARGS)
        adapted = map(self._adapted, range(len(chat.messages)), chat.messages)
        messages = list(map(self._guard_message, adapted))
        if chat.continue_final_message:
            *earlier, last = messages
            messages = [*earlier, {**last, "content": last["content"] + _OPEN_END}]
        messages, tools = arrange(self.dialect, messages, self._guard(chat.tools))
        options = self._guard(chat.kwargs), chat.add_generation_prompt
        try:
            rendered = self._run(messages, tools, *options)
        except InvalidRequestError:
            # Many templates fail without keys that OpenAI's API makes optional.
            filled = list(map(filled_message, messages)), tools and list(map(filled_tool, tools))
            if filled == (messages, tools):
                raise
            rendered = self._run(*filled, *options)
        if chat.continue_final_message:
            rendered = _cut_at_open_end(rendered)
        return self._special_text.split(rendered)

    def _adapted(self, index: int, message: Json) -> Json:
        """The message with the names that this template has for its role and its reasoning."""
        if self._reads_reasoning and "reasoning_content" in message:
            message = message | {
                "reasoning": message.get("reasoning", message["reasoning_content"])
            }
        # Harmony's templates write the content before a call as its reasoning, and refuse both.
        if (
            self.dialect.form.channels
            and "reasoning_content" in message
            and not message.get("content")
        ):
            message = {"thinking": message["reasoning_content"]} | message
        role = message["role"]
        if role in _COMMON_ROLES or role in self._quoted:
            return message
        if role == "developer":
            return message | {"role": "system"}
        if self.dialect.drops_unknown_roles:
            param = f"messages[{index}].role"
            raise InvalidRequestError(
                f"{param} is {reprlib.repr(role)}, which this model's chat template does not know. "
                "It would leave the message out.",
                param,
            )
        return message

    def _run(
        self,
        messages: list[Json],
        tools: list[Json] | None,
        kwargs: Json | None = None,
        add_generation_prompt: bool = True,
    ) -> str:
        kwargs = kwargs or {}
        variables = {
            "tools": tools,
            "documents": None,
            **kwargs,
            **self._special_tokens,
            "messages": messages,
            "add_generation_prompt": add_generation_prompt,
            "strftime_now": _read_now(kwargs).strftime,
        }
        try:
            return self._template.render(variables)
        except Exception as error:  # A template is a program, and can fail in any way.
            cause = self._special_text.restore(first_line(error))[:_MAX_QUOTE]
            raise InvalidRequestError(
                f"The chat template refused these messages: {cause}.", "messages"
            ) from error

    def _guard(self, value: Any) -> Any:
        return value if self._trust_messages else self._special_text.hide(value)

    def _guard_message(self, message: dict[str, Any]) -> dict[str, Any]:
        if self._trust_messages:
            return message
        hidden: dict[str, Any] = self._special_text.hide(message)
        if "content" in hidden:
            hidden["content"] = self._special_text.hide_ending(hidden["content"])
        return hidden


@dataclass(frozen=True)
class ChatTemplates:
    """A model's templates by their names in transformers. It has at least one."""

    default: ChatTemplate | None = None
    tool_use: ChatTemplate | None = None

    def pick(self, chat: Chat) -> ChatTemplate:
        template = (self.tool_use if chat.tools else None) or self.default
        if template is None:
            raise InvalidRequestError(
                "This model has a chat template only for requests with tools; send tools, "
                "or start the server with --chat-template.",
                "messages",
            )
        return template

    @property
    def reply_dialect(self) -> Dialect:
        """It reads any reply: calls follow a prompt with tools, and think tags never differ."""
        template = self.tool_use or self.default
        assert template is not None
        return template.dialect


def _read_now(kwargs: Mapping[str, Any]) -> datetime:
    try:
        return datetime.fromisoformat(kwargs.get("now", FIXED_NOW))
    except (TypeError, ValueError) as error:
        raise InvalidRequestError(
            f"{KWARGS}.now must be an ISO 8601 date, such as {FIXED_NOW}.", KWARGS
        ) from error


def _cut_at_open_end(rendered: str) -> str:
    text, found, rest = rendered.rpartition(_OPEN_END.rstrip())
    if not found:
        raise InvalidRequestError(
            "The chat template does not write the final message, so it cannot be continued.",
            "continue_final_message",
        )
    return text if rest.startswith(" ") else text.rstrip()
