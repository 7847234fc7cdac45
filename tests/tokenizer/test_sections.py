"""A long text is cut only where that changes no id and no offset."""

import random

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, trainers
from tokenizers.pre_tokenizers import ByteLevel, Metaspace, Sequence, Split

from lockstep_tokenizer import sections
from lockstep_tokenizer.encoder import Encoder
from lockstep_tokenizer.vocabulary import Vocabulary

PARTS = [" ", " ", " ", "  ", "\n", "\r\n", "\t", "\xa0", "a", "e", "'s", "_", "!", ">", "1", "23"]
PARTS += ["\u0301", "\u0958", "\u1100", "\u1161", "日", "😀", "▁", "<s>", "<mask>", "<|end|>"]
TEXT = "".join(random.Random(0).choices(PARTS, k=10_000))
QWEN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
LLAMA_3 = QWEN.replace(r"|\p{N}|", r"|\p{N}{1,3}|")


def trained(splitter, alphabet=(), **options):
    """On the text itself, so that it has every merge that a cut could break."""
    tokenizer = Tokenizer(models.BPE(**options))
    tokenizer.pre_tokenizer = splitter
    trainer = trainers.BpeTrainer(vocab_size=900, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([TEXT], trainer)
    stripping = [AddedToken("<mask>", lstrip=True), AddedToken("<|end|>", rstrip=True)]
    tokenizer.add_special_tokens(["<s>", *stripping])
    return tokenizer


def byte_level(pattern=None, normalizer=None, added=()):
    splitter = ByteLevel(add_prefix_space=pattern is None, use_regex=pattern is None)
    if pattern:
        splitter = Sequence([Split(Regex(pattern), "isolated"), splitter])
    tokenizer = trained(splitter, ByteLevel.alphabet())
    tokenizer.normalizer, tokenizer.decoder = normalizer, decoders.ByteLevel()
    tokenizer.add_tokens(list(added))
    return tokenizer


def sentencepiece(splitter, normalizer=None, merges_words=False):
    tokenizer = trained(Metaspace(split=not merges_words), [], byte_fallback=True)
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, splitter
    tokenizer.decoder = decoders.Metaspace()
    return tokenizer


WHOLE = Metaspace(prepend_scheme="first", split=False)
CUT = {
    "GPT-2": byte_level,
    "Qwen": lambda: byte_level(QWEN, normalizers.NFC()),
    "Llama 3": lambda: byte_level(LLAMA_3),
    "Llama 2": lambda: sentencepiece(WHOLE),
    "Gemma": lambda: sentencepiece(
        Split(" ", "merged_with_previous"), normalizers.Replace(" ", "▁")
    ),
}
NOT_CUT = {
    "words keep their space": lambda: byte_level(r"\S+ ?"),
    "stripped": lambda: byte_level(QWEN, normalizers.Strip()),
    "an added phrase": lambda: byte_level(added=["a e"]),
    "an added word that strips": lambda: byte_level(added=[AddedToken("a", rstrip=True)]),
    "merged words": lambda: sentencepiece(WHOLE, merges_words=True),
}


@pytest.mark.parametrize("kind", CUT | NOT_CUT)
def test_cutting_changes_nothing(kind, monkeypatch):
    tokenizer = (CUT | NOT_CUT)[kind]()
    assert sections.can_be_cut(tokenizer) == (kind in CUT)
    encoder = Encoder(tokenizer, Vocabulary(tokenizer))
    monkeypatch.setattr(sections, "SECTION_LENGTH", len(TEXT))
    whole = encoder.encode(TEXT, add_special_tokens=False)
    monkeypatch.setattr(sections, "SECTION_LENGTH", 1)
    assert len(list(sections.sections(TEXT))) > 300
    assert encoder.encode(TEXT, add_special_tokens=False) == whole
