"""The model's tokens, as llguidance is shown them.

llguidance takes every added token of the form `<...>` for a special one, which a grammar can name
but no regex or string can match. Qwen3's `<think>` is ordinary text, though, and must work both
ways. So each such token gets an alias: an extra id, past the model's own, that is its text. Masks
and ids are translated here, and no alias is seen outside this file.
"""

import json
import re
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

_SPECIAL = b"\xff"  # llguidance's prefix for a special token, which no UTF-8 text has.


class Vocabulary:
    """Building one holds the GIL throughout, so it is done before the generator serves."""

    def __init__(self, tokenizer_json: str, vocab_size: int, end_ids: Sequence[int]) -> None:
        whole = json.loads(tokenizer_json)
        if whole.get("padding") or whole.get("truncation"):
            tokenizer_json = json.dumps(whole | {"padding": None, "truncation": None})
        added = whole.get("added_tokens") or ()
        #: The added tokens' names, by id.
        self.names: dict[int, str] = {token["id"]: token["content"] for token in added}
        self.size = max(vocab_size, max(self.names, default=0) + 1)
        self._vocab_size, self._mask_bytes = vocab_size, 4 * -(-vocab_size // 32)

        plain = LLTokenizer(tokenizer_json, self.size, list(end_ids), slices=[])
        tokens = [_bytes_of(plain, token) for token in range(self.size)]
        byte_level = "ByteLevel" in json.dumps(whole.get("decoder"))
        self._aliases: dict[int, int] = {}
        for entry in added:
            token, name = entry["id"], entry["content"]
            if entry.get("special") or token in end_ids or token >= vocab_size:
                continue
            if plain.is_special_token(token):
                self._aliases[token] = len(tokens)
                tokens.append((name if byte_level else name.replace("▁", " ")).encode())
            elif byte_level and name not in whole["model"]["vocab"]:
                tokens[token] = name.encode()  # llguidance reads it in the byte alphabet.
        self._aliased = np.array(list(self._aliases), np.intp)
        if self._aliases:
            # No grammar names this one, so only a wildcard such as `<[^5]>` allows it.
            tokens.append(_SPECIAL + b"<any other token>")
        encoder = _Encoder(plain, tokens, {tokens[it]: it for it in self._aliases.values()})
        self._tokenizer = LLTokenizer(TokenizerWrapper(encoder), eos_token=list(end_ids))

    def matcher(self, definition: str) -> LLMatcher:
        """Compiles, without the GIL."""
        limits = LLParserLimits(verbose_errors=False)
        return LLMatcher(self._tokenizer, definition, log_level=0, limits=limits)

    def mask(self, matcher: LLMatcher) -> bytes:
        """A bit for each of the model's ids, in whole 32-bit words."""
        mask = matcher.compute_bitmask()
        if not self._aliases:
            return mask[: self._mask_bytes]
        bits = np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")
        end = self.size + len(self._aliases)
        if not bits[end]:  # A wildcard allows every alias, even that of a token which it excludes.
            bits[self._aliased] |= bits[self.size : end]
        bits[self._vocab_size :] = 0
        return np.packbits(bits[: 8 * self._mask_bytes], bitorder="little").tobytes()

    def consume(self, matcher: LLMatcher, tokens: Iterable[int]) -> None:
        """Where the grammar names a token that it could also take as text, the name wins."""
        for token in tokens:
            as_text = token in self._aliases and not matcher.validate_tokens([token])
            matcher.consume_token(self._aliases[token] if as_text else token)


def _bytes_of(tokenizer: LLTokenizer, token: int) -> bytes:
    data = tokenizer.decode_bytes([token])
    if tokenizer.is_special_token(token):
        return _SPECIAL + data
    return b"" if data == b"<[%d]>" % token else data  # That is how it shows an unused id.


class _Encoder:
    """Tokenizes the text that a grammar forces. The tokens must spell exactly that text."""

    bos_token_id = None

    def __init__(self, plain: LLTokenizer, tokens: list[bytes], aliases: Mapping[bytes, int]):
        self.tokens, self.eos_token_id = tokens, plain.eos_token
        self._plain, self._aliases = plain, aliases
        longest_first = b"|".join(map(re.escape, sorted(aliases, key=len, reverse=True)))
        self._alias_texts = re.compile(b"(%s)" % (longest_first or b"(?!)"))

    def __call__(self, text: bytes) -> list[int]:
        return [token for part in self._alias_texts.split(text) for token in self._encode(part)]

    def _encode(self, text: bytes) -> list[int]:
        if text in self._aliases:
            return [self._aliases[text]]
        ids = self._plain.tokenize_bytes(text)
        if b"".join(self.tokens[it] for it in ids) == text:
            return ids
        # The tokenizer normalized the text, or found a special token's name in it.
        return self._plain.greedy_tokenize(text.decode())
