"""Chat messages into the text of a prompt."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any

from jinja2 import Template, TemplateError

# The sandbox, filters and tags that templates are written for. The public functions around it
# give no way to replace its clock.
from transformers.utils.chat_template_utils import _compile_jinja_template

from lockstep._service.hub import first_line
from lockstep._service.startup import StartupError
from lockstep.errors import InvalidRequestError
from lockstep.settings import Settings
from lockstep_tokenizer.conversation import KWARGS, Chat
from lockstep_tokenizer.special_text import SpecialText
from lockstep_tokenizer.tools.dialect import Json, find_dialect
from lockstep_tokenizer.tools.prompting import arrange

# With the real date, an answer could not be replayed tomorrow.
FIXED_NOW = "2026-01-01"
_RESERVED = (
    "messages",
    "tools",
    "add_generation_prompt",
    "continue_final_message",
    "chat_template",
)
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
    ) -> None:
        try:
            self._template: Template = _compile_jinja_template(source)
        except TemplateError as error:
            raise StartupError(
                f"The chat template is not valid Jinja ({first_line(error)}); "
                "give another with --chat-template."
            ) from error
        self._special_tokens = dict(special_tokens)
        self._special_text = special_text
        self._trust_messages = settings.trust_message_tokens
        self._reserved = {*_RESERVED, *special_tokens, *self._template.globals}
        self.dialect = find_dialect(source, self._run, added_tokens, settings.tool_format)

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
        messages = [self._guard_message(message) for message in chat.messages]
        if chat.continue_final_message:
            *earlier, last = messages
            messages = [*earlier, {**last, "content": last["content"] + _OPEN_END}]
        messages, tools = arrange(self.dialect, messages, self._guard(chat.tools))
        rendered = self._run(messages, tools, self._guard(chat.kwargs), chat.add_generation_prompt)
        if chat.continue_final_message:
            rendered = _cut_at_open_end(rendered)
        return self._special_text.split(rendered)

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
        return hidden | {"content": self._special_text.hide_ending(hidden["content"])}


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
