"""The bytes that each id stands for, worked out once from the tokenizer's decoder.

Text is then the concatenation of tokens' bytes, less at most one leading space. A decoder that
does more than that depends on a token's neighbours, and is refused.
"""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tokenizers import Tokenizer
from tokenizers.pre_tokenizers import ByteLevel

from lockstep._service.startup import StartupError

_FOLLOWED = re.compile(r"ByteLevel|(Replace|Metaspace)( ByteFallback)?( Fuse( Strip)?)?")
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")

_Step = dict[str, Any]


class Vocabulary:
    """An id that the tokenizer lacks (models pad their embeddings) has no bytes."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        steps = _decoder_steps(tokenizer)
        self.byte_level = steps[0]["type"] == "ByteLevel"
        #: Whether a space that opens the text is the encoder's own, to be dropped.
        self.has_dummy_space = any(_drops_first_space(step) for step in steps)
        to_bytes = _byte_level_reader() if self.byte_level else _sentencepiece_reader(steps)
        names = tokenizer.get_vocab(with_added_tokens=False)
        self._data = {token_id: to_bytes(name) for name, token_id in names.items()}

        added = tokenizer.get_added_tokens_decoder()
        for token_id, token in added.items():
            # Added tokens are matched in the raw text, so they are not in the byte alphabet.
            literal = token.special or (self.byte_level and token_id not in self._data)
            self._data[token_id] = token.content.encode() if literal else to_bytes(token.content)
        self.special = frozenset(token_id for token_id, token in added.items() if token.special)
        self.size = max(self._data, default=-1) + 1

        self._spellings: dict[int, str] = {}
        #: The spellings of the tokens that are not whole UTF-8.
        self.fragments: dict[int, str] = {}
        for token_id, data in self._data.items():
            try:
                self._spellings[token_id] = data.decode()
            except UnicodeDecodeError:
                self.fragments[token_id] = "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
        self._spellings |= self.fragments

    def data(self, token_id: int) -> bytes:
        return self._data.get(token_id, b"")

    def data_of(self, ids: Iterable[int]) -> list[bytes]:
        find = self._data.get
        return [find(token_id, b"") for token_id in ids]

    def decode(self, ids: Iterable[int], skip_special_tokens: bool) -> str:
        if skip_special_tokens:
            ids = (token_id for token_id in ids if token_id not in self.special)
        text = b"".join(self.data_of(ids)).decode(errors="replace")
        return text.removeprefix(" ") if self.has_dummy_space else text

    def spell_alternatives(self, ids: Sequence[int], chosen: int, spelling: str) -> list[str]:
        """A distinct string for each id. The chosen token has claimed `spelling` already."""
        find = self._spellings.get
        taken = {spelling}
        spellings = []
        for token_id in ids:
            if token_id == chosen:
                spellings.append(spelling)
                continue
            string = find(token_id, "")
            if string in taken:
                string = f"token_id:{token_id}"
            taken.add(string)
            spellings.append(string)
        return spellings


def _decoder_steps(tokenizer: Tokenizer) -> list[_Step]:
    # A decoder's pickled state is its JSON, which spares serializing the whole vocabulary.
    steps = _flatten(json.loads(tokenizer.decoder.__getstate__())) if tokenizer.decoder else []
    kinds = [step["type"] for step in steps]
    if not _FOLLOWED.fullmatch(" ".join(kinds)) or not all(map(_is_per_token, steps)):
        raise StartupError(
            f"The tokenizer's decoder ({', '.join(kinds) or 'none'}) cannot be followed token by "
            "token; byte-level and SentencePiece decoders can."
        )
    return steps


def _flatten(step: _Step) -> list[_Step]:
    if step["type"] != "Sequence":
        return [step]
    return [leaf for inner in step["decoders"] for leaf in _flatten(inner)]


def _is_per_token(step: _Step) -> bool:
    if step["type"] == "Replace":
        return "String" in step["pattern"]
    if step["type"] == "Strip":
        return bool(step["content"] == " " and step["start"] <= 1 and step["stop"] == 0)
    return True


def _drops_first_space(step: _Step) -> bool:
    if step["type"] == "Metaspace":
        return bool(step["prepend_scheme"] != "never")
    return bool(step["type"] == "Strip" and step["start"])


def _byte_level_reader() -> Callable[[str], bytes]:
    # A printable byte is written as itself, and the others, in order, from U+0100 up.
    alphabet = frozenset(ByteLevel.alphabet())
    unprintable = [byte for byte in range(256) if chr(byte) not in alphabet]
    table = dict(enumerate(unprintable, start=256))

    def read(name: str) -> bytes:
        in_alphabet = alphabet.issuperset(name)
        return name.translate(table).encode("latin-1") if in_alphabet else name.encode()

    return read


def _sentencepiece_reader(steps: list[_Step]) -> Callable[[str], bytes]:
    first = steps[0]
    if first["type"] == "Replace":
        old, new = first["pattern"]["String"], first["content"]
    else:
        old, new = first["replacement"], " "
    falls_back = any(step["type"] == "ByteFallback" for step in steps)

    def read(name: str) -> bytes:
        if falls_back and (byte := _FALLBACK_BYTE.fullmatch(name)):
            return bytes.fromhex(byte[1])
        return name.replace(old, new).encode()

    return read
