"""Parses gpt-oss's replies: messages, whose headers say if each is reasoning, content or a call."""

import re
from collections.abc import Callable

from lockstep.v1 import tokenizer_pb2 as pb
from lockstep_tokenizer.tools.brackets import Brackets
from lockstep_tokenizer.tools.forms import CALL, CHANNEL, END, MESSAGE, NAME, RETURN, START
from lockstep_tokenizer.tools.parser import LONGEST_HEAD, Listener, unfinished_marker_at

_RECIPIENT = re.compile(rf"\bto=functions\.({NAME})")


class HarmonyParser:
    """As with `Parser`, nothing reported is taken back, and no text makes it raise."""

    def __init__(
        self, reading: pb.Reading, spell: Callable[[str], str], listener: Listener
    ) -> None:
        self._listener, self._names = listener, frozenset(reading.tool_names)
        self._message, self._analysis = spell(MESSAGE), f"{spell(CHANNEL)}analysis"
        self._header_marks = spell(START), spell(CHANNEL)
        self._enders = [spell(it) for it in (END, CALL, RETURN)]
        self._ender = re.compile("|".join(map(re.escape, self._enders)))
        self._held, self._brackets = "", Brackets(())
        self._report: Callable[[str], None] | None = None  # Who hears the message under way.

    def feed(self, text: str, last: bool = False) -> None:
        self._held += text
        while self._in_message(self._report, last) if self._report else self._in_header(last):
            pass

    def _in_header(self, last: bool) -> bool:
        header, marker, rest = self._held.partition(self._message)
        if not marker:
            is_cut_off = last and any(it in header for it in self._header_marks)
            if is_cut_off or not (last or len(header) > LONGEST_HEAD):
                return False
            self._report = self._listener.content  # The model wrote no header.
            return True
        self._held, recipient = rest, _RECIPIENT.search(header)
        if recipient and recipient[1] in self._names:
            self._listener.call(recipient[1])
            self._report, self._brackets = self._arguments, Brackets(())
        else:
            is_thought = self._analysis in header
            self._report = self._listener.reasoning if is_thought else self._listener.content
        return True

    def _in_message(self, report: Callable[[str], None], last: bool) -> bool:
        held = self._held
        if ender := self._ender.search(held):
            report(held[: ender.start()])
            self._held, self._report = held[ender.end() :], None
            return True
        end = unfinished_marker_at(held, *self._enders)
        self._held = "" if last else held[end:]
        report(held if last else held[:end])
        return False

    def _arguments(self, text: str) -> None:
        end = self._brackets.end_in(text)
        self._listener.arguments(text[:end])
        if end is not None:
            self._listener.call_closed()
            self._report = lambda _: None
