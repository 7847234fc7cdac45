"""Parses a reply's text into reasoning, content and calls, as it arrives.

Invariant: nothing reported is taken back. Text that may yet become a marker or a call is held,
and what turns out to be neither is content. No text makes it raise.
"""

import json
import re
from collections.abc import Callable
from typing import Protocol

from lockstep.v1 import tokenizer_pb2 as pb
from lockstep_tokenizer.tools.brackets import Brackets
from lockstep_tokenizer.tools.forms import END_THINK, THINK, Form

_OTHER_KEY = re.compile(r'\{\s*"(?!(?:name|arguments|parameters|type|id)")[^"]*"')
# What is held is read again with each token, so these keep the cost linear. The first has room
# for the longest name, an id and their markers.
LONGEST_HEAD = 256
_LONGEST_SPACE = 64


class Listener(Protocol):
    def reasoning(self, text: str) -> None: ...
    def content(self, text: str) -> None: ...
    def call(self, name: str) -> None: ...
    def arguments(self, text: str) -> None: ...
    def call_closed(self) -> None: ...


class Parser:
    """Each state is a method that uses what it can of `_held`, and says whether to go on."""

    def __init__(
        self, form: Form, reading: pb.Reading, spell: Callable[[str], str], listener: Listener
    ) -> None:
        """`spell` gives a marker as it appears in the text that is fed."""
        self._form = form
        self._listener = listener
        self._names = frozenset(reading.tool_names)
        self._may_think = reading.thinking == pb.THINKING_POSSIBLE
        self._json_answer = reading.json_answer
        self._think, self._end_think = spell(THINK), spell(END_THINK)
        self._opener, self._closer = spell(form.opener), spell(form.closer or form.opener)
        self._before_call = re.compile(rf"\s*(?:{re.escape(self._opener)})?\s*\[?\s*")
        self._head = re.compile(form.head_pattern(spell))
        self._breakers = {self._opener[0], self._closer[0]}
        self._brackets = Brackets(self._breakers)
        self._scanned = 0
        self._held = ""
        self._ended = False
        # Line breaks that follow a think tag belong to it.
        self._after_tag = opened = reading.thinking == pb.THINKING_OPEN
        self._state: Callable[[], bool] = self._in_thought if opened else self._at_start

    def feed(self, text: str, last: bool = False) -> None:
        self._held += text
        self._ended = last
        while self._held:
            if self._after_tag:
                self._held = self._held.lstrip("\n")
                self._after_tag = not self._held
            elif not self._state():
                return

    def _at_start(self) -> bool:
        text = self._held.lstrip()
        if self._may_think and text.startswith(self._think):
            self._held, self._after_tag = text.removeprefix(self._think), True
            return self._go(self._in_thought)
        bare = self._form.bare and not self._json_answer and text.startswith("{")
        if self._names and (bare or text.startswith(self._opener)):
            return self._go(self._in_head)
        may_wait = not self._ended and len(self._held) - len(text) <= _LONGEST_SPACE
        if may_wait and (self._think.startswith(text) or self._opener.startswith(text)):
            return False
        return self._go(self._in_text if self._names and not self._json_answer else self._in_rest)

    def _in_thought(self) -> bool:
        if not self._report_until(self._end_think, self._listener.reasoning):
            return False
        self._held = self._held.lstrip().removeprefix(self._end_think)
        self._after_tag, self._may_think = True, False
        return self._go(self._at_start)

    def _in_text(self) -> bool:
        return self._report_until(self._opener, self._listener.content) and self._go(self._in_head)

    def _in_rest(self) -> bool:
        """No marker counts any more."""
        self._listener.content(self._take(len(self._held)))
        return False

    def _in_head(self) -> bool:
        held, before = self._held, self._before_call.match(self._held)
        start = before.end() if before else 0
        head = self._head.match(held, start, start + LONGEST_HEAD)
        if head and head[1] in self._names:
            self._take(head.end())
            self._begin_call(head[1])
            return self._go(self._in_arguments)
        if self._form.key is None:
            waits = not head and len(held) < LONGEST_HEAD and not self._ended
            return not waits and self._give_up(start)
        if start == len(held) < LONGEST_HEAD and not self._ended:
            return False
        if not held.startswith("{", start):
            return self._give_up(start)
        if head or _OTHER_KEY.match(held, start, start + LONGEST_HEAD):
            return self._give_up(start + 1)
        return self._await_whole_call(start)

    def _begin_call(self, name: str) -> None:
        self._listener.call(name)

    def _await_whole_call(self, start: int) -> bool:
        """For a call with its keys in another order, or its arguments missing or in a string."""
        scanned, self._scanned = max(start, self._scanned), len(self._held)
        count = self._brackets.end_in(self._held[scanned:])
        if count is None:
            return self._ended and self._give_up(len(self._held))
        end = scanned + count
        call = _read_call(self._held[start:end])
        if call is None or call[0] not in self._names:
            return self._give_up(end)
        self._take(end)
        self._listener.call(call[0])
        self._listener.arguments(call[1])
        self._listener.call_closed()
        return self._go(self._after_call)

    def _in_arguments(self) -> bool:
        end = self._brackets.end_in(self._held)
        self._listener.arguments(self._take(len(self._held) if end is None else end))
        if end is None:
            return False
        if not self._brackets.closed:
            return self._go(self._after_call)
        self._listener.call_closed()
        return self._go(self._in_tail, depth=1) if self._form.key else self._go(self._after_call)

    def _in_tail(self) -> bool:
        """The rest of the call's object, such as an id that the model made up."""
        end = self._brackets.end_in(self._held)
        self._take(len(self._held) if end is None else end)
        return end is not None and self._go(self._after_call)

    def _after_call(self) -> bool:
        text = self._held = self._held.lstrip(" \t\r\n,;]")
        if text.startswith((self._opener, "{")):
            return self._go(self._in_head)
        if text.startswith(self._closer):
            self._take(len(self._closer))
            return True
        if self._opener.startswith(text) or self._closer.startswith(text):
            return False  # At the end, this drops a marker that was cut off.
        return self._go(self._in_text)

    def _give_up(self, count: int) -> bool:
        self._listener.content(self._take(count))
        return self._go(self._in_text)

    def _report_until(self, marker: str, report: Callable[[str], None]) -> bool:
        """Whether the marker has come. It stays held, with the white space before it."""
        held = self._held
        end = held.find(marker)
        found = end >= 0
        if not found and self._ended:
            report(self._take(len(held)))
            return False
        if not found:
            end = unfinished_marker_at(held, marker)
        report(self._take(max(len(held[:end].rstrip()), end - _LONGEST_SPACE)))
        return found

    def _take(self, count: int) -> str:
        taken, self._held = self._held[:count], self._held[count:]
        return taken

    def _go(self, state: Callable[[], bool], depth: int = 0) -> bool:
        self._state, self._brackets, self._scanned = state, Brackets(self._breakers, depth), 0
        return True


def unfinished_marker_at(text: str, *markers: str) -> int:
    """Where an ending of `text` that may yet become a marker starts. `len(text)` if none may."""
    starts = range(max(0, len(text) - max(map(len, markers))), len(text) + 1)
    return next(at for at in starts if any(marker.startswith(text[at:]) for marker in markers))


def _read_call(text: str) -> tuple[str, str] | None:
    try:
        call = json.loads(text)
        arguments = call.get("arguments", call.get("parameters"))
        if arguments is None and call.keys() <= {"name", "type", "id", "arguments", "parameters"}:
            arguments = {}
        elif isinstance(arguments, str):
            arguments = json.loads(arguments)
        encoded = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        encoded.encode()  # An escape can spell a lone surrogate.
    except (ValueError, RecursionError):
        return None
    name = call.get("name")
    return (name, encoded) if isinstance(name, str) and isinstance(arguments, dict) else None
