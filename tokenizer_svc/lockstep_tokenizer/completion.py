"""Generated ids into final text and pieces.

Invariant: what has been released never changes, and the tokens' slices join to its text. How often
`release` is called changes only how the result is split.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from lockstep_tokenizer.characters import Characters
from lockstep_tokenizer.piece import Piece
from lockstep_tokenizer.stops import Match, Stops
from lockstep_tokenizer.vocabulary import Vocabulary


@dataclass(frozen=True)
class TextOptions:
    echo: bool = False
    stop: Sequence[str] = ()
    include_stop_str_in_output: bool = False
    min_tokens: int = 0
    skip_special_tokens: bool = True


@dataclass(slots=True)
class _Held:
    id: int
    top_ids: Sequence[int]
    #: Its `bytes:` spelling, if it needs one.
    fragment: str | None
    offset: int
    #: One past the last character that it has a byte in. The token is held until that is final.
    reach: int


class Completion:
    def __init__(self, vocabulary: Vocabulary, characters: Characters, options: TextOptions):
        self._vocabulary = vocabulary
        self._characters = characters
        self._options = options
        self._stops = Stops(options.stop)
        self._count = 0
        self._held: deque[_Held] = deque()
        # Tokens with no bytes that came inside a character; the next byte decides their offset.
        self._unplaced: list[_Held] = []
        # The characters from index `_released` on, in parts.
        self._parts: list[str] = []
        self._released = characters.length
        self._in_prompt_character = bool(characters.unfinished)
        self._prompt_remainder = ""
        # The length of the whole text, once it is known.
        self._end: int | None = None
        #: The stop string that matched.
        self.stop: str | None = None

    @property
    def finished(self) -> bool:
        return self._end is not None

    def push(self, token_id: int, top_ids: Sequence[int] = (), is_end_token: bool = False) -> None:
        """Take the next token. Those after a stop string are ignored."""
        if self._end is not None:
            return
        vocabulary, characters, options = self._vocabulary, self._characters, self._options
        self._count += 1
        silent = is_end_token and not options.include_stop_str_in_output
        skipped = options.skip_special_tokens and token_id in vocabulary.special
        data = b"" if silent or skipped else vocabulary.data(token_id)
        offset, text = characters.push(data) if data else (characters.length, "")
        fragment = vocabulary.fragments.get(token_id) if data else None
        reach = characters.length + bool(characters.unfinished)
        self._held.append(_Held(token_id, top_ids, fragment, offset, reach))
        if data:
            self._append(offset, text)
        elif characters.unfinished:
            self._unplaced.append(self._held[-1])
        if skipped and not silent:
            token = vocabulary.data(token_id).decode()
            match = self._stops.feed_skipped(token, bool(characters.unfinished))
            if match and self._count > options.min_tokens:
                self.finish()
                self._stop_at(match)

    def finish(self) -> None:
        """No more tokens will come."""
        if self._end is None:
            text = self._characters.flush()
            self._append(self._characters.length, text)
        if self._end is None:
            self._end = self._characters.length

    def release(self) -> tuple[str, list[Piece]]:
        """The text and the pieces that have become final since the last call."""
        held, base, end = self._held, self._released, self._end
        final = limit = self._characters.length if end is None else end
        if end is None and not self._options.include_stop_str_in_output:
            final -= self._stops.pending
        text = "".join(self._parts)
        pieces = []
        while held and (end is not None or held[0].reach <= final):
            token = held.popleft()
            start = min(token.offset, limit)
            self._released = min(held[0].offset, limit) if held else limit
            if token.fragment and token.reach <= final:
                spelling = token.fragment
            else:
                spelling = text[start - base : self._released - base]
            pieces.append(Piece(token.id, spelling, start, token.top_ids))
        remainder, self._prompt_remainder = self._prompt_remainder, ""
        self._parts = [text[self._released - base :]]
        return remainder + text[: self._released - base], pieces

    def _append(self, offset: int, text: str) -> None:
        """Add the characters completed by bytes that start in character `offset`."""
        while self._unplaced:
            self._unplaced.pop().offset = offset
        if self._in_prompt_character:
            # Unless these bytes continue the prompt's last character, its U+FFFD is the prompt's.
            self._in_prompt_character = False
            count, self._released = offset - self._released, offset
            self._prompt_remainder = text[:count] if self._options.echo else ""
            text = text[count:]
        self._parts.append(text)
        match = self._stops.feed(text)
        if match and self._count > self._options.min_tokens:
            self._stop_at(match)

    def _stop_at(self, match: Match) -> None:
        self.stop = match.stop
        self._end = self._characters.length - match.overrun
        if not self._options.include_stop_str_in_output:
            self._end -= match.length
