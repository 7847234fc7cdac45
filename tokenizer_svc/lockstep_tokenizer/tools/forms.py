"""The formats of tool calls (`--tool-format`), which the prompt, grammar and parser all follow."""

import hashlib
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any

THINK, END_THINK = "<think>", "</think>"
# gpt-oss's harmony: a reply is messages, each `START assistant CHANNEL name MESSAGE text END`.
START, CHANNEL, MESSAGE, END = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"
CONSTRAIN, CALL, RETURN = "<|constrain|>", "<|call|>", "<|return|>"
ARGS, CALL_ID = "[ARGS]", "[CALL_ID]"
#: A tool's name needs no escaping in JSON.
NAME = r"[A-Za-z0-9_.:/-]{1,128}"


@dataclass(frozen=True)
class Tags:
    """A call that has each argument between tags: a text as it is, and any other value as JSON."""

    around_name: tuple[tuple[str, ...], tuple[str, ...]]
    around_key: tuple[tuple[str, ...], tuple[str, ...]]
    value_closer: str
    gap: tuple[str, ...] = ("\n",)  # After each value's closer.
    padding: str = ""  # On either side of a value.
    call_closer: str | None = None

    def before_value(self, key: str) -> list[str]:
        return [*self.around_key[0], key, *self.around_key[1], *self.padding]

    def write(self, arguments: Mapping[str, Any]) -> str:
        texts = []
        for key, value in arguments.items():
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            texts += [*self.before_value(key), text, self.padding, self.value_closer, *self.gap]
        return "".join(texts)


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
    #: In place of a JSON object of arguments.
    tags: Tags | None = None
    #: Whether the reply is harmony's messages, of which a call is the last.
    channels: bool = False

    @property
    def markers(self) -> list[str]:
        """The texts that a vocabulary may hold as single added tokens."""
        if self.channels:
            return [START, CHANNEL, MESSAGE, END, CONSTRAIN, CALL, RETURN]
        if tags := self.tags:
            texts = [*tags.around_key[0], *tags.around_key[1], tags.value_closer, tags.call_closer]
            return [it for it in (self.opener, self.closer, *texts) if it and len(it) > 1]
        return [self.opener, *filter(None, [self.closer]), *([] if self.key else [ARGS, CALL_ID])]

    def around_arguments(self, name: str) -> tuple[list[str], list[str]]:
        if self.channels:
            return [f"commentary to=functions.{name} ", CONSTRAIN, "json", MESSAGE], []
        if self.tags:
            (before, after), closer = self.tags.around_name, self.tags.call_closer
            return [*before, name, *after], [closer] if closer else []
        return ([f'{{"name": "{name}", "{self.key}": '], ["}"]) if self.key else ([name, ARGS], [])

    def write(self, calls: Sequence[tuple[str, Any]]) -> str:
        """The text of calls, each a name and its arguments. Those that are text stay as is."""
        texts = []
        for name, arguments in calls:
            head, tail = self.around_arguments(name)
            if self.tags and isinstance(arguments, Mapping):
                arguments = self.tags.write(arguments)
            elif not isinstance(arguments, str):
                arguments = json.dumps(arguments, ensure_ascii=False)
            texts.append("".join([*head, arguments, *tail]))
        opener = "" if self.bare else self.opener
        return "".join([opener, *self.before, "".join(self.between).join(texts), *self.after])

    def head_pattern(self, spell: Callable[[str], str] = str) -> str:
        """Matches a call up to its arguments. The one group is the name."""
        if self.tags:
            before, after = (tag_pattern(it, spell) for it in self.tags.around_name)
            return rf"{before}({NAME})(?=[^A-Za-z0-9_.:/-]){after}"
        if self.key:
            return rf'\{{\s*"name"\s*:\s*"({NAME})"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{{)'
        call_id, args = re.escape(spell(CALL_ID)), re.escape(spell(ARGS))
        return rf"({NAME})(?:{call_id}\w+)?{args}\s*(?=\{{)"

    def call_id(self, source: bytes) -> str:
        digest = hashlib.sha256(source).hexdigest()
        return digest[:9] if self.short_ids else f"call_{digest[:24]}"


def tag_pattern(texts: Sequence[str], spell: Callable[[str], str]) -> str:
    """Models are not exact about the line breaks between tags."""
    return "".join(r"\s*" if it == "\n" else re.escape(spell(it)) for it in texts)


HERMES = Form(
    opener="<tool_call>",
    before=("\n",),
    between=("\n", "</tool_call>", "\n", "<tool_call>", "\n"),
    after=("\n", "</tool_call>"),
    closer="</tool_call>",
)
_QWEN_TAGS = Tags(
    around_name=(("<function=",), (">", "\n")),
    around_key=(("<parameter=",), (">",)),
    value_closer="</parameter>",
    padding="\n",
    call_closer="</function>",
)


def _glm(*gap: str) -> Form:
    around_key = ("<arg_key>",), ("</arg_key>", *gap, "<arg_value>")
    tags = Tags(((), gap), around_key, "</arg_value>", gap)
    between = "</tool_call>", *gap, "<tool_call>"
    return replace(HERMES, before=(), between=between, after=between[:1], key=None, tags=tags)


FORMS: Mapping[str, Form] = MappingProxyType(
    {
        "hermes": HERMES,
        "mistral": Form("[TOOL_CALLS]", ("[",), (", ",), ("]",), short_ids=True),
        "mistral-args": Form("[TOOL_CALLS]", (), ("[TOOL_CALLS]",), (), key=None, short_ids=True),
        "llama3": Form("<|python_tag|>", (), ("; ",), (), key="parameters", bare=True),
        "granite": Form("<|tool_call|>", ("[",), (", ",), ("]",)),
        "qwen-xml": replace(HERMES, key=None, tags=_QWEN_TAGS),
        "glm": _glm("\n"),
        "glm-compact": _glm(),
        "harmony": Form(CHANNEL, (), (), (), key=None, channels=True),
    }
)
