"""Text into ids, with offsets that tile the text as it was sent."""

import secrets
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import accumulate, islice
from typing import NamedTuple

from tokenizers import AddedToken, Encoding, Tokenizer

from lockstep_tokenizer.sections import can_be_cut, sections
from lockstep_tokenizer.token_floor import TokenFloor
from lockstep_tokenizer.vocabulary import Vocabulary

# A noncharacter that no vocabulary has learned.
_UNKNOWN = "\U0010fffe"
# In characters. A shorter text is quick to encode whole, which gives a refusal its exact count.
_LONG = 2**16
_HUGE = 2**18

Progress = Callable[[int], None]
"""Is told, as a long text is encoded, a number of tokens that it has at least. It may raise."""


class Encoded(NamedTuple):
    ids: list[int]
    offsets: list[int]


class Encoder:
    """Safe to call from several threads. It takes over the tokenizer that it is given."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: Vocabulary) -> None:
        tokenizer.no_truncation()
        tokenizer.no_padding()
        tokenizer.encode_special_tokens = False
        if getattr(tokenizer.model, "dropout", None):
            tokenizer.model.dropout = None
        #: What the tokenizer puts before and after a text.
        self.bos, self.eos = _added_around_text(tokenizer)
        # Post-processors also trim spaces off spans, which would hand them to the wrong token.
        tokenizer.post_processor = None
        self._tokenizer = tokenizer
        self._vocabulary = vocabulary
        self._can_be_cut = can_be_cut(tokenizer)
        self._floor = TokenFloor(tokenizer, vocabulary)
        self._huge_call = threading.Lock()
        self._literal = _LiteralEncoder(tokenizer, vocabulary)
        self._dropped_bytes = b""
        if vocabulary.byte_level:
            known = {data for data in vocabulary.data_of(range(vocabulary.size)) if len(data) == 1}
            self._dropped_bytes = bytes(b for b in range(256) if bytes([b]) not in known)

    def encode(
        self, text: str, add_special_tokens: bool, progress: Progress | None = None
    ) -> Encoded:
        """The text of a special token is that token."""
        ids, starts = self._encode(text, progress)
        bos, eos = (self.bos, self.eos) if add_special_tokens else ([], [])
        return self._tile(text, ids, starts, bos, eos)

    def encode_chat(
        self, parts: Sequence[str], add_special_tokens: bool, progress: Progress | None = None
    ) -> Encoded:
        """Of [text, special token, text, ..., text], only the odd parts become special tokens."""
        text = "".join(parts)
        ids, starts = self._encode(text, progress)
        if not self._literal.agrees(parts, ids):
            with self._room_for(text):
                ids, starts = self._literal.encode(parts)
        bos, eos = (self.bos, self.eos) if add_special_tokens else ([], [])
        return self._tile(text, ids, starts, [] if ids[: len(bos)] == bos else bos, eos)

    def names(self, ids: Sequence[int]) -> list[str]:
        return [self._tokenizer.id_to_token(token_id) or "" for token_id in ids]

    def _encode(self, text: str, progress: Progress | None) -> tuple[list[int], list[int]]:
        ids: list[int] = []
        starts: list[int] = []
        if progress and len(text) > _LONG:
            for count in self._floor.counts(text):
                progress(count)
        for offset, section in sections(text) if self._can_be_cut else [(0, text)]:
            if progress and offset > _LONG:
                progress(len(ids))
            with self._room_for(section):
                encoding = _run(self._tokenizer, section)
                ids += encoding.ids
                starts += (offset + start for start, _ in _spans(encoding))
        return ids, starts

    def _room_for(self, text: str) -> AbstractContextManager[object]:
        """Huge calls go one at a time: each takes over a hundred bytes for every character."""
        return self._huge_call if len(text) > _HUGE else nullcontext()

    def _tile(
        self, text: str, ids: list[int], starts: list[int], bos: list[int], eos: list[int]
    ) -> Encoded:
        """A token's slice runs to the next one's start: an overlap is the later's, a gap not."""
        if not ids:
            return Encoded(bos + eos, [0] * len(bos + eos))
        starts = self._starts_past_dropped_bytes(text, ids) or starts
        offsets = [0] * (len(bos) + 1)
        # A normalizer may reorder characters, so starts do not always rise.
        for start in islice(starts, 1, None):
            offsets.append(max(start, offsets[-1]))
        offsets += [len(text)] * len(eos)
        return Encoded([*bos, *ids, *eos], offsets)

    def _starts_past_dropped_bytes(self, text: str, ids: list[int]) -> list[int] | None:
        """BPE skips a byte that it has no token for, and then misplaces the rest of the word."""
        if not self._dropped_bytes:
            return None
        data = text.encode()
        kept = data.translate(None, self._dropped_bytes)
        if len(kept) == len(data):
            return None
        tokens = self._vocabulary.data_of(ids)
        if b"".join(tokens) != kept:  # Normalized as well, so the bytes cannot be lined up.
            return None
        owners = [
            index
            for index, character in enumerate(text)
            for byte in character.encode()
            if byte not in self._dropped_bytes
        ]
        return [owners[position] for position in accumulate(map(len, tokens[:-1]), initial=0)]


class _LiteralEncoder:
    """The same model, with each special token under an alias that no message can guess.

    The chat is still encoded in one call, so a token's text merges with its neighbours like any
    other text, and dummy spaces and stripping around the real tokens stay as they were.
    """

    def __init__(self, tokenizer: Tokenizer, vocabulary: Vocabulary) -> None:
        self._tokenizer = Tokenizer(tokenizer.model)
        self._tokenizer.normalizer = tokenizer.normalizer
        self._tokenizer.pre_tokenizer = tokenizer.pre_tokenizer
        secret = secrets.token_hex(16)
        self._aliases: dict[str, str] = {}
        self._special_ids: dict[str, int] = {}
        added: dict[int, AddedToken] = {}
        for token_id, token in tokenizer.get_added_tokens_decoder().items():
            added[token_id] = token
            if token.special:
                alias = self._aliases[token.content] = f"<{secret}:{token_id}>"
                self._special_ids[token.content] = token_id
                added[token_id] = AddedToken(
                    alias, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False
                )
        self._tokenizer.add_tokens(list(added.values()))
        # For each added token's id here: its real id, and by how much its alias is longer.
        self._added = {
            self._tokenizer.token_to_id(token.content): (
                token_id,
                len(token.content) - len(vocabulary.data(token_id).decode())
                if token_id in vocabulary.special
                else 0,
            )
            for token_id, token in added.items()
        }
        self._special = vocabulary.special
        # The unknown token is special too, but any text may need it.
        self._control = vocabulary.special - {t.id for t in tokenizer.model.tokenize(_UNKNOWN)}

    def agrees(self, parts: Sequence[str], ids: Sequence[int]) -> bool:
        """Whether the ordinary encoding found no special token beyond those that were meant."""
        meant = [self._special_ids[token] for token in parts[1::2]]
        return meant == [token_id for token_id in ids if token_id in self._special]

    def encode(self, parts: Sequence[str]) -> tuple[list[int], list[int]]:
        aliased = list(parts)
        aliased[1::2] = [self._aliases[token] for token in parts[1::2]]
        encoding = _run(self._tokenizer, "".join(aliased))
        ids, starts, shift = [], [], 0
        for token_id, (start, end) in zip(encoding.ids, _spans(encoding), strict=True):
            if token_id in self._control and token_id not in self._added:
                # A Unigram model has its special tokens among its pieces: spell the text out.
                for index, letter in enumerate(self._tokenizer.id_to_token(token_id) or ""):
                    for token in self._tokenizer.model.tokenize(letter):
                        ids.append(token.id)
                        starts.append(min(start + index, end) - shift)
                continue
            real_id, longer_by = self._added.get(token_id, (token_id, 0))
            ids.append(real_id)
            starts.append(start - shift)
            shift += longer_by
        return ids, starts


def _run(tokenizer: Tokenizer, text: str) -> Encoding:
    # Unlike `encode`, this lets go of the GIL.
    (encoding,) = tokenizer.encode_batch([text], add_special_tokens=False)
    return encoding


def _spans(encoding: Encoding) -> Iterator[tuple[int, int]]:
    # `encoding.offsets` would hold the GIL until it had built millions of tuples.
    for index in range(len(encoding)):
        yield encoding.token_to_chars(index) or (0, 0)


def _added_around_text(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    probe = tokenizer.encode("a")
    own = [index for index, sequence in enumerate(probe.sequence_ids) if sequence is not None]
    return (probe.ids[: own[0]], probe.ids[own[-1] + 1 :]) if own else (probe.ids, [])
