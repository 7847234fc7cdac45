"""Cuts a long text where that cannot change its ids.

The tokenizers library keeps over a hundred bytes for each character of a call, so once a text
outgrows the CPU's caches, ten times the text costs it some fifteen times the time.
"""

import re
from collections.abc import Iterator

from tokenizers import Tokenizer
from tokenizers.pre_tokenizers import ByteLevel

SECTION_LENGTH = 4096
# GPT-2's pattern ends a word before any white space, and never looks behind.
_END_OF_WORD = re.compile(r"(?<=[\w!-~])[ \n]")


def can_be_cut(tokenizer: Tokenizer) -> bool:
    """Whether GPT-2's pattern alone decides where words end."""
    splitter = tokenizer.pre_tokenizer
    return (
        tokenizer.normalizer is None
        and isinstance(splitter, ByteLevel)
        and splitter.use_regex
        and not splitter.add_prefix_space
        and not any(
            token.rstrip or _END_OF_WORD.search(token.content)
            for token in tokenizer.get_added_tokens_decoder().values()
        )
    )


def sections(text: str) -> Iterator[tuple[int, str]]:
    """Each section's offset and text."""
    start = 0
    while cut := _END_OF_WORD.search(text, start + SECTION_LENGTH):
        yield start, text[start : cut.start()]
        start = cut.start()
    yield start, text[start:]
