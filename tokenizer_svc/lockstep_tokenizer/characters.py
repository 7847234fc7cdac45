"""Bytes into characters, a token at a time."""

from codecs import utf_8_decode


class Characters:
    """The texts from `push` and `flush`, joined, equal `all_bytes.decode(errors="replace")`."""

    def __init__(self, length: int = 0, drop_space: bool = False) -> None:
        #: How many characters are complete.
        self.length = length
        #: The first bytes of the next character.
        self.unfinished = b""
        self._drop_space = drop_space

    def push(self, data: bytes) -> tuple[int, str]:
        """The index of the character that `data`, not empty, starts in; and the text completed."""
        if self._drop_space:
            self._drop_space = False
            data = data.removeprefix(b" ")
        start = self.length
        if self.unfinished:
            start += _count(self.unfinished + data[:1]) - 1
            data = self.unfinished + data
        text, used = utf_8_decode(data, "replace", False)
        self.unfinished = data[used:]
        self.length += len(text)
        # Python also waits on the first two bytes of a surrogate, which nothing can complete.
        if self.unfinished and _count(self.unfinished) > 1:
            text += self.flush()
        return start, text

    def flush(self) -> str:
        """Give up on the unfinished character."""
        text = self.unfinished.decode(errors="replace")
        self.unfinished = b""
        self.length += len(text)
        return text


def _count(data: bytes) -> int:
    return len(data.decode(errors="replace"))
