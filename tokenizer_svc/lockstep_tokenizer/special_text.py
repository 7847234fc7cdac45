"""Tells the special tokens that a chat template writes from their text inside a message."""

import re
from collections.abc import Iterable
from itertools import groupby
from typing import Any

# Digits survive a template's trim, upper and tojson. The first occurs once, so the mark cannot
# overlap itself; and where a message holds the mark, that is hidden like a token's text.
_MARK = "9081726354"
_INDEX_DIGITS = 6


class SpecialText:
    def __init__(self, special_tokens: Iterable[str]) -> None:
        tokens = sorted(set(special_tokens))
        #: Matches a special token's text, the longest where several start alike. One group.
        self.pattern = re.compile(f"({_any_of(tokens)})" if tokens else "((?!))")
        hidden = sorted({*tokens, _MARK})
        self._hidden = re.compile(_any_of(hidden))
        self._placeholder = re.compile(rf"{_MARK}[0-9]{{{_INDEX_DIGITS}}}")
        self._beginnings = {token[:end] for token in tokens for end in range(1, len(token))}
        self._longest = max(map(len, self._beginnings), default=0)
        self._placeholders = {
            text: f"{_MARK}{index:0{_INDEX_DIGITS}}"
            for index, text in enumerate(sorted({*hidden, *self._beginnings}))
        }
        self._texts = {placeholder: text for text, placeholder in self._placeholders.items()}

    def hide(self, value: Any) -> Any:
        """A JSON value with a placeholder for each special token's text in its strings."""
        if isinstance(value, str):
            return self._hidden.sub(lambda match: self._placeholders[match[0]], value)
        if isinstance(value, list):
            return [self.hide(item) for item in value]
        if isinstance(value, dict):
            return {self.hide(key): self.hide(item) for key, item in value.items()}
        return value

    def hide_ending(self, text: str) -> str:
        """Hide an ending such as `<|im_`, which the next message could complete."""
        end = len(text.rstrip())
        for start in range(max(0, end - self._longest), end):
            if text[start:end] in self._beginnings:
                return text[:start] + self._placeholders[text[start:end]] + text[end:]
        return text

    def restore(self, text: str) -> str:
        return self._placeholder.sub(lambda match: self._texts.get(match[0], match[0]), text)

    def split(self, rendered: str) -> list[str]:
        """[text, a token that the template wrote, text, ..., text], with placeholders restored."""
        parts = self.pattern.split(rendered)
        parts[::2] = map(self.restore, parts[::2])
        return parts


def _any_of(words: list[str]) -> str:
    """A pattern for sorted words, as a trie: a flat list would try every word at every `<`."""
    branches = [
        re.escape(initial) + _any_of([word[1:] for word in group])
        for initial, group in groupby(filter(None, words), key=lambda word: word[0])
    ]
    if len(words) == 1:
        return "".join(branches)
    return f"(?:{'|'.join(branches)})" + ("" if words[0] else "?")
