"""Chat messages into the text of a prompt."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from jinja2 import Template, TemplateError

# The sandbox, filters and tags that templates are written for. The public functions around it
# give no way to replace its clock.
from transformers.utils.chat_template_utils import _compile_jinja_template

from lockstep.errors import InvalidRequestError
from lockstep.hub import first_line
from lockstep.limits import is_deeper, over_limit
from lockstep.settings import Settings
from lockstep.startup import StartupError
from lockstep_tokenizer.special_text import SpecialText

# With the real date, an answer could not be replayed tomorrow.
FIXED_NOW = "2026-01-01"
_KWARGS = "chat_template_kwargs"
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


@dataclass(frozen=True)
class Chat:
    messages: list[dict[str, Any]]
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    kwargs_json: str = ""


class ChatTemplate:
    def __init__(
        self,
        source: str,
        special_tokens: Mapping[str, str],
        special_text: SpecialText,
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
        self._max_depth = settings.max_json_depth
        self._reserved = {*_RESERVED, *special_tokens, *self._template.globals}

    def render(self, chat: Chat) -> list[str]:
        """The prompt as [text, special token, text, ..., text]."""
        if not chat.messages:
            raise InvalidRequestError("A chat needs at least one message.", "messages")
        if chat.continue_final_message and chat.add_generation_prompt:
            raise InvalidRequestError(
                "continue_final_message and add_generation_prompt cannot both be true.",
                "continue_final_message",
            )
        messages = [self._guard_message(message) for message in chat.messages]
        kwargs = self._read_kwargs(chat.kwargs_json)
        if chat.continue_final_message:
            *earlier, last = messages
            messages = [*earlier, {**last, "content": last["content"] + _OPEN_END}]
        variables = {
            "tools": None,
            "documents": None,
            **kwargs,
            **self._special_tokens,
            "messages": messages,
            "add_generation_prompt": chat.add_generation_prompt,
            "strftime_now": _read_now(kwargs).strftime,
        }
        try:
            rendered = self._template.render(variables)
        except Exception as error:  # A template is a program, and can fail in any way.
            cause = self._special_text.restore(first_line(error))[:_MAX_QUOTE]
            raise InvalidRequestError(
                f"The chat template refused these messages: {cause}.", "messages"
            ) from error
        if chat.continue_final_message:
            rendered = _cut_at_open_end(rendered)
        return self._special_text.split(rendered)

    def _guard(self, value: Any) -> Any:
        return value if self._trust_messages else self._special_text.hide(value)

    def _guard_message(self, message: dict[str, Any]) -> dict[str, Any]:
        if self._trust_messages:
            return message
        hidden: dict[str, Any] = self._special_text.hide(message)
        return hidden | {"content": self._special_text.hide_ending(hidden["content"])}

    def _read_kwargs(self, kwargs_json: str) -> dict[str, Any]:
        try:
            kwargs = self._guard(json.loads(kwargs_json or "{}"))
            # An escape can spell a lone surrogate, which no tokenizer takes.
            json.dumps(kwargs, ensure_ascii=False).encode()
        except (ValueError, RecursionError) as error:
            raise InvalidRequestError(
                f"{_KWARGS} is not valid JSON text ({first_line(error)}).", _KWARGS
            ) from error
        if not isinstance(kwargs, dict):
            raise InvalidRequestError(f"{_KWARGS} must be a JSON object.", _KWARGS)
        if is_deeper(kwargs, self._max_depth):
            found = f"{_KWARGS} is nested too deeply"
            raise InvalidRequestError(over_limit(found, "max_json_depth", self._max_depth), _KWARGS)
        if reserved := sorted(self._reserved.intersection(kwargs)):
            raise InvalidRequestError(f"{_KWARGS} cannot set {', '.join(reserved)}.", _KWARGS)
        return kwargs


def _read_now(kwargs: Mapping[str, Any]) -> datetime:
    try:
        return datetime.fromisoformat(kwargs.get("now", FIXED_NOW))
    except (TypeError, ValueError) as error:
        raise InvalidRequestError(
            f"{_KWARGS}.now must be an ISO 8601 date, such as {FIXED_NOW}.", _KWARGS
        ) from error


def _cut_at_open_end(rendered: str) -> str:
    text, found, rest = rendered.rpartition(_OPEN_END.rstrip())
    if not found:
        raise InvalidRequestError(
            "The chat template does not write the final message, so it cannot be continued.",
            "continue_final_message",
        )
    return text if rest.startswith(" ") else text.rstrip()
