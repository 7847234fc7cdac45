"""The formats of tool calls (`--tool-format`), which the prompt, grammar and parser all follow."""

import hashlib
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

THINK, END_THINK = "<think>", "</think>"
ARGS, CALL_ID = "[ARGS]", "[CALL_ID]"
#: A tool's name needs no escaping in JSON.
NAME = r"[A-Za-z0-9_.:/-]{1,128}"


@dataclass(frozen=True)
class Form:
    """Calls are `opener before CALL between CALL ... after`. A marker is an item of its own."""

    opener: str
    before: tuple[str, ...]
    between: tuple[str, ...]
    after: tuple[str, ...]
    #: A call is `{"name": NAME, KEY: ARGUMENTS}`, or with no key, `NAME[ARGS]ARGUMENTS`.
    key: str | None = "arguments"
    closer: str | None = None
    #: Whether a reply that begins with a call may leave the opener out.
    bare: bool = False
    #: Whether templates insist on ids of nine letters and digits.
    short_ids: bool = False

    @property
    def markers(self) -> list[str]:
        """The texts that a vocabulary may hold as single added tokens."""
        return [self.opener, *filter(None, [self.closer]), *([] if self.key else [ARGS, CALL_ID])]

    def around_arguments(self, name: str) -> tuple[list[str], list[str]]:
        return ([f'{{"name": "{name}", "{self.key}": '], ["}"]) if self.key else ([name, ARGS], [])

    def write(self, calls: Sequence[tuple[str, Any]]) -> str:
        """The text of calls, each a name and its arguments. Those that are text stay as is."""
        texts = []
        for name, arguments in calls:
            head, tail = self.around_arguments(name)
            if not isinstance(arguments, str):
                arguments = json.dumps(arguments, ensure_ascii=False)
            texts.append("".join([*head, arguments, *tail]))
        opener = "" if self.bare else self.opener
        return "".join([opener, *self.before, "".join(self.between).join(texts), *self.after])

    def head_pattern(self, spell: Callable[[str], str] = str) -> str:
        """Matches a call up to its arguments. The one group is the name."""
        if self.key:
            return rf'\{{\s*"name"\s*:\s*"({NAME})"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{{)'
        call_id, args = re.escape(spell(CALL_ID)), re.escape(spell(ARGS))
        return rf"({NAME})(?:{call_id}\w+)?{args}\s*(?=\{{)"

    def call_id(self, source: bytes) -> str:
        digest = hashlib.sha256(source).hexdigest()
        return digest[:9] if self.short_ids else f"call_{digest[:24]}"


HERMES = Form(
    opener="<tool_call>",
    before=("\n",),
    between=("\n", "</tool_call>", "\n", "<tool_call>", "\n"),
    after=("\n", "</tool_call>"),
    closer="</tool_call>",
)
FORMS: Mapping[str, Form] = MappingProxyType(
    {
        "hermes": HERMES,
        "mistral": Form("[TOOL_CALLS]", ("[",), (", ",), ("]",), short_ids=True),
        "mistral-args": Form("[TOOL_CALLS]", (), ("[TOOL_CALLS]",), (), key=None, short_ids=True),
        "llama3": Form("<|python_tag|>", (), ("; ",), (), key="parameters", bare=True),
    }
)
