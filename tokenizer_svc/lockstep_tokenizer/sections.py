"""Cuts a long text where that cannot change its ids: before a space that follows a word.

The tokenizers library keeps over a hundred bytes for each character of a call, so once a text
outgrows the CPU's caches, ten times the text costs it some fifteen times the time.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from tokenizers import Tokenizer
from tokenizers.models import BPE

SECTION_LENGTH = 4096
_CUT = re.compile(r"(?<=\w) ")
# A token's name with a space that a cut could come before. A cut never follows `>`,
# unless that ends the name of a fallback byte, such as `<0x41>`.
_ACROSS_A_CUT = re.compile(r"(?:[^ ▁>]|<0x..>)[ ▁]")
# Qwen's and Llama 3's. Like GPT-2's, they end a word before such a space and never look behind.
_WORD_PATTERNS = tuple(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
    + digits
    + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    for digits in (r"\p{N}", r"\p{N}{1,3}")
)


def can_be_cut(tokenizer: Tokenizer) -> bool:
    added = tokenizer.get_added_tokens_decoder().values()
    if any(_ACROSS_A_CUT.search(token.content + " " * token.rstrip) for token in added):
        return False
    normalizer, splitter = _settings(tokenizer.normalizer), _settings(tokenizer.pre_tokenizer)
    match normalizer, splitter:
        case None | {"type": "NFC"}, _ if _splits_words(splitter):  # NFC joins nothing to a space.
            return True
        case None, {"type": "Metaspace", "replacement": "▁"}:  # It adds no second dummy space.
            return _never_merges_words(tokenizer)
        case {"pattern": {"String": " "}, "content": "▁"}, {"pattern": {"String": " "}}:  # Gemma's.
            return _never_merges_words(tokenizer)
    return False


def sections(text: str) -> Iterator[tuple[int, str]]:
    """Each section's offset and text."""
    start = 0
    while cut := _CUT.search(text, start + SECTION_LENGTH):
        yield start, text[start : cut.start()]
        start = cut.start()
    yield start, text[start:]


def _settings(step: Any) -> Any:
    return None if step is None else json.loads(step.__getstate__())


def _splits_words(splitter: Any) -> bool:
    match splitter:
        case {"type": "ByteLevel", "use_regex": True}:
            return True
        case {"pretokenizers": [{"behavior": "Isolated"} as split, {"type": "ByteLevel"}]}:
            return split.get("pattern", {}).get("Regex") in _WORD_PATTERNS
    return False


def _never_merges_words(tokenizer: Tokenizer) -> bool:
    """SentencePiece's BPE takes the whole text as one word, but can only make tokens that exist."""
    model = tokenizer.model
    return (
        isinstance(model, BPE)
        and model.byte_fallback
        and not (model.ignore_merges or model.continuing_subword_prefix or model.end_of_word_suffix)
        and not any(map(_ACROSS_A_CUT.search, tokenizer.get_vocab(with_added_tokens=False)))
    )
