"""Parses the forms that write each argument between tags, and reports the arguments as JSON."""

import json
import re
from collections.abc import Callable

from lockstep.v1 import tokenizer_pb2 as pb
from lockstep_tokenizer.tools.forms import Form, tag_pattern
from lockstep_tokenizer.tools.parameters import KEY
from lockstep_tokenizer.tools.parser import LONGEST_HEAD, Listener, Parser, unfinished_marker_at

# Qwen's templates write these as Python does.
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


class TaggedParser(Parser):
    def __init__(
        self, form: Form, reading: pb.Reading, spell: Callable[[str], str], listener: Listener
    ) -> None:
        super().__init__(form, reading, spell, listener)
        assert form.tags is not None
        before, after = (tag_pattern(it, spell) for it in form.tags.around_key)
        self._key = re.compile(rf"{before}({KEY}){after}")
        self._key_opener, self._padding = spell(form.tags.around_key[0][0]), form.tags.padding
        self._value_closer = spell(form.tags.value_closer)
        self._call_closer = spell(form.tags.call_closer or form.closer or form.opener)
        self._nullable = {(it.tool, it.name): it.nullable for it in reading.text_parameters}
        self._tool, self._separator = "", "{"
        self._value: list[str] | None = None  # Unless it is a text that is reported as it comes.
        self._is_text = False

    def _begin_call(self, name: str) -> None:
        super()._begin_call(name)
        self._tool, self._separator = name, "{"

    def _in_arguments(self) -> bool:
        text = self._held = self._held.lstrip()
        if key := self._key.match(text, 0, LONGEST_HEAD):
            self._take(key.end())
            nullable = self._nullable.get((self._tool, key[1]))
            self._is_text, self._value = nullable is not None, None if nullable is False else []
            quote = '"' if self._value is None else ""
            self._listener.arguments(f"{self._separator}{_quoted(key[1])}: {quote}")
            self._separator = ", "
            return self._go(self._before_value)
        closers = self._call_closer, self._closer
        if text.startswith(closers):
            self._held = text.removeprefix(self._call_closer)
            self._listener.arguments("{}" if self._separator == "{" else "}")
            self._listener.call_closed()
            return self._go(self._after_call)
        is_begun = text.startswith(self._key_opener) and len(text) < LONGEST_HEAD
        if is_begun or any(it.startswith(text) for it in (self._key_opener, *closers)):
            return False
        return self._go(self._after_call)

    def _before_value(self) -> bool:
        self._held = self._held.removeprefix(self._padding)
        return self._go(self._in_value)

    def _in_value(self) -> bool:
        held, ending = self._held, self._padding + self._value_closer
        text, closer, rest = held.partition(self._value_closer)
        is_on_its_own_line = text.endswith("\n")
        if closer:
            text, self._held = text.removesuffix(self._padding), rest
        else:
            text = self._take(unfinished_marker_at(held, ending, self._value_closer))
        if self._value is None:
            self._listener.arguments(_quoted(text)[1 : None if closer else -1])
        else:
            self._value.append(text)
            self._brackets.end_in(text)
            if closer and self._brackets.in_string and not (self._is_text or is_on_its_own_line):
                self._value.append(closer)  # It is part of a string within a list or an object.
                return True
            if closer:
                self._listener.arguments(_as_json("".join(self._value), self._is_text))
        return bool(closer) and self._go(self._in_arguments)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _as_json(text: str, is_text: bool) -> str:
    """A value that is no JSON is a text after all."""
    value = _PYTHON_WORDS.get(text.strip(), text.strip())
    if is_text:
        return value if value == "null" else _quoted(text)
    try:
        json.loads(value, parse_constant=int)  # JSON has no NaN.
    except (ValueError, RecursionError):
        return _quoted(text)
    return value
