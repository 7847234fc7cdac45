"""Turns the pieces of a chat's reply into the deltas of an assistant's message.

The parser is fed a piece at a time, so how pieces fall into responses changes nothing.
"""

import hashlib
from collections.abc import Sequence
from functools import partial

from lockstep.v1 import tokenizer_pb2 as pb
from lockstep_tokenizer.piece import Piece
from lockstep_tokenizer.tools.dialect import Dialect
from lockstep_tokenizer.tools.harmony_parser import HarmonyParser
from lockstep_tokenizer.tools.parser import Parser
from lockstep_tokenizer.tools.tagged_parser import TaggedParser
from lockstep_tokenizer.vocabulary import Vocabulary

_FIRST_SURROGATE = 0xD800


class Reader:
    def __init__(
        self, dialect: Dialect, vocabulary: Vocabulary, opening: pb.Open, skips_special: bool
    ) -> None:
        # A marker that is a special token reaches the parser as a lone surrogate, skipped or not.
        # Decoded text has none, so spelling the marker out with other tokens opens nothing.
        ids = dialect.marker_ids
        special = [marker for marker in ids if ids[marker] in vocabulary.special]
        signs = {marker: chr(code) for code, marker in enumerate(special, _FIRST_SURROGATE)}
        self._signs = {ids[marker]: sign for marker, sign in signs.items()}
        self._shown = {ord(sign): "" if skips_special else marker for marker, sign in signs.items()}
        self._form = dialect.form
        parser = partial(TaggedParser if dialect.form.tags else Parser, dialect.form)
        self._parser = (HarmonyParser if dialect.form.channels else parser)(
            opening.reading, lambda it: signs.get(it, it), self
        )
        self._single_call = opening.reading.single_call
        source = f"{opening.reading.call_id_salt} {opening.prompt_ids[:]}"
        self._id_source = hashlib.sha256(source.encode()).digest()
        self._begun = self._closed = 0
        self._delta = pb.MessageDelta()

    def read(self, text: str, pieces: Sequence[Piece], last: bool) -> pb.MessageDelta:
        """`text` is the slices of `pieces`, joined."""
        self._delta = pb.MessageDelta()
        ends = [piece.offset - pieces[0].offset for piece in pieces[1:]] + [len(text)]
        start = 0
        for piece, end in zip(pieces, ends, strict=False):
            own, sign = text[start:end], self._signs.get(piece.id)
            # A marker that a stop string has cut from the text counts no more.
            self._parser.feed(sign if sign and own == sign.translate(self._shown) else own)
            start = end
        if last:
            self._parser.feed("", last=True)
            self._delta.calls_complete = self._closed > 0 and (
                self._closed == self._begun or self._single_call
            )
        return self._delta

    def reasoning(self, text: str) -> None:
        self._delta.reasoning += text.translate(self._shown)

    def content(self, text: str) -> None:
        self._delta.content += text.translate(self._shown)

    def call(self, name: str) -> None:
        self._begun += 1
        if not self._dropping:
            call_id = self._form.call_id(self._id_source + str(self._begun).encode())
            self._delta.tool_calls.add(index=self._begun - 1, id=call_id, name=name)

    def arguments(self, text: str) -> None:
        if self._dropping or not text:
            return
        calls = self._delta.tool_calls
        call = calls[-1] if calls else calls.add(index=self._begun - 1)
        call.arguments += text.translate(self._shown)

    def call_closed(self) -> None:
        self._closed += not self._dropping

    @property
    def _dropping(self) -> bool:
        return self._single_call and self._begun > 1
