"""A lower bound on a text's number of tokens, found without tokenizing it.

Give each byte the weight 1 / L, where L is the length of the longest token that holds that byte.
No token then weighs more than 1, so a text has at least as many tokens as it weighs.
"""

from collections.abc import Iterator

from tokenizers import Tokenizer

from lockstep_tokenizer.vocabulary import Vocabulary

_SLICE_LENGTH = 2**16
# A normalizer may treat the characters beside a cut differently. It cannot be worth more tokens.
_SLACK = 16


class TokenFloor:
    def __init__(self, tokenizer: Tokenizer, vocabulary: Vocabulary) -> None:
        self._normalizer = tokenizer.normalizer
        self._byte_level = vocabulary.byte_level
        added = tokenizer.get_added_tokens_decoder().values()
        splitter = tokenizer.pre_tokenizer.__getstate__() if tokenizer.pre_tokenizer else b""
        self._drops_spaces = b"Whitespace" in splitter or any(t.lstrip or t.rstrip for t in added)

        tokens = vocabulary.data_of(range(vocabulary.size))
        # A byte with no token of its own may be dropped, or vanish into an unknown token.
        unweighed = {data[0] for data in tokens if len(data) == 1}
        drops_text = b"Removed" in splitter or b"CharDelimiterSplit" in splitter
        if drops_text or self._byte_level != (b"ByteLevel" in splitter):
            unweighed.clear()  # The tokens' bytes need not be the text's, so nothing is known.
        tokens += [self._as_tokenized(token.content) for token in added]
        self._weights = [0.0] * 256
        for data in sorted(tokens, key=len, reverse=True):
            for byte in unweighed.intersection(data):
                self._weights[byte] = 1 / len(data)
                unweighed.remove(byte)

    def counts(self, text: str) -> Iterator[int]:
        """A bound after each slice of the text, so that the caller can stop early."""
        count = 0
        for start in range(0, len(text), _SLICE_LENGTH):
            data = self._as_tokenized(text[start : start + _SLICE_LENGTH])
            weight = sum(data.count(byte) * self._weights[byte] for byte in set(data))
            count += max(0, int(weight) - _SLACK)
            yield count

    def _as_tokenized(self, text: str) -> bytes:
        """The bytes that tokens must cover, or fewer."""
        if self._drops_spaces:
            text = "".join(text.split())
        if self._normalizer is not None:
            text = self._normalizer.normalize_str(text)
        return (text if self._byte_level else text.replace("▁", " ")).encode()
