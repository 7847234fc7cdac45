"""Rebuilds the tokenizer that a GGUF file was converted from, as transformers would load it.

The file holds the tokens, but only a name for the rules that split a text into words.
"""

from collections.abc import Mapping
from typing import NamedTuple

from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE
from tokenizers.processors import TemplateProcessing

from lockstep._service.gguf.vocabulary import PREFIX, GgufVocabulary, TokenType

_CONTRACTIONS_AND_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_SIGNS_AND_SPACES = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class _PreTokenizer(NamedTuple):
    pattern: str | None = None  # In place of GPT-2's.
    nfc: bool = False
    ignore_merges: bool = False  # Whether a word that is a token is never split.
    adds_bos: bool = False  # Where the file does not say.


_QWEN2 = _PreTokenizer(_CONTRACTIONS_AND_WORDS + r"\p{N}" + _SIGNS_AND_SPACES, nfc=True)
_LLAMA3 = _PreTokenizer(
    _CONTRACTIONS_AND_WORDS + r"\p{N}{1,3}" + _SIGNS_AND_SPACES, ignore_merges=True, adds_bos=True
)
_PRE_TOKENIZERS: Mapping[str, _PreTokenizer] = {
    "gpt-2": _PreTokenizer(),
    # Its tokenizer.json also splits off digits, but transformers leaves that step out.
    "smollm": _PreTokenizer(),
    "llama-bpe": _LLAMA3,
    "llama3": _LLAMA3,
    "llama-v3": _LLAMA3,
    "qwen2": _QWEN2,
    "deepseek-r1-qwen": _QWEN2,
    "tekken": _PreTokenizer(_TEKKEN, ignore_merges=True, adds_bos=True),
}
_ADDED = (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
# Phi-3's other added tokens swallow the whitespace that follows them, which no file records.
_PHI3_KEEPING_SPACES = ("<unk>", "<s>", "<|endoftext|>")


def build_tokenizer(vocabulary: GgufVocabulary) -> Tokenizer:
    model = vocabulary.model
    for key in (PREFIX + "remove_extra_whitespaces", PREFIX + "precompiled_charsmap"):
        if model.metadata.get(key):
            raise model.refusal(f"sets {key}, which is not supported")
    if vocabulary.byte_level:
        rules = _pre_tokenizer(vocabulary)
        tokenizer, adds_bos = _byte_level(vocabulary, rules), rules.adds_bos
    else:
        tokenizer, adds_bos = _sentencepiece(vocabulary), True

    added = [token for token in vocabulary.names if vocabulary.types[token] in _ADDED]
    tokenizer.add_tokens([_added_token(vocabulary, token) for token in added])
    for token in added:
        if tokenizer.token_to_id(name := vocabulary.names[token]) != token:
            raise model.refusal(f"has the token {name!r}, which cannot be given its id {token}")

    before, after = _around_text(vocabulary, "bos", adds_bos), _around_text(vocabulary, "eos")
    if before or after:
        # Under plain labels, since a template cannot spell every name.
        tokenizer.post_processor = TemplateProcessing(
            single=[*before, "$A", *after],
            special_tokens=[
                {"id": role, "ids": [token], "tokens": [vocabulary.names[token]]}
                for role, token in (before | after).items()
            ],
        )
    return tokenizer


def _pre_tokenizer(vocabulary: GgufVocabulary) -> _PreTokenizer:
    name = vocabulary.model.require(PREFIX + "pre", str)
    if name not in _PRE_TOKENIZERS:
        raise vocabulary.model.refusal(
            f"has the pre-tokenizer {name!r}, and only these are supported: "
            f"{', '.join(_PRE_TOKENIZERS)}"
        )
    return _PRE_TOKENIZERS[name]


def _byte_level(vocabulary: GgufVocabulary, rules: _PreTokenizer) -> Tokenizer:
    pieces, merges = _pieces(vocabulary), []
    for merge in vocabulary.model.array(PREFIX + "merges", str):
        left, _, right = merge.partition(" ")
        if not (left in pieces and right in pieces and left + right in pieces):
            raise vocabulary.model.refusal(f"has the merge {merge!r}, but not its tokens")
        merges.append((left, right))
    tokenizer = Tokenizer(BPE(pieces, merges, ignore_merges=rules.ignore_merges))
    if rules.nfc:
        tokenizer.normalizer = normalizers.NFC()
    if rules.pattern is None:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=vocabulary.adds_space)
    else:
        words = pre_tokenizers.Split(Regex(rules.pattern), behavior="isolated")
        spelling = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, spelling])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentencepiece(vocabulary: GgufVocabulary) -> Tokenizer:
    pieces, unknown = _pieces(vocabulary), vocabulary.special_tokens().get("unk_token")
    # The file does not say whether it is BPE or Unigram. Those that fall back on bytes are BPE.
    if not all(f"<0x{byte:02X}>" in pieces for byte in range(256)):
        raise vocabulary.model.refusal("has a SentencePiece tokenizer with no byte fallback")
    merges = _merges_from_scores(vocabulary, pieces)
    unknown = unknown if unknown in pieces else None
    tokenizer = Tokenizer(BPE(pieces, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    mark_spaces = normalizers.Replace(" ", "▁")
    if not vocabulary.adds_space:  # As Gemma's.
        tokenizer.normalizer = mark_spaces
        tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", behavior="merged_with_previous")
    elif vocabulary.model.architecture == "phi3":  # A dummy space follows each added token too.
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), mark_spaces])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    if vocabulary.adds_space:
        steps.append(decoders.Strip(" ", left=1))
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


def _merges_from_scores(
    vocabulary: GgufVocabulary, pieces: Mapping[str, int]
) -> list[tuple[str, str]]:
    """SentencePiece joins the two neighbours that make the token with the highest score.

    Ties go by id, the order in which tokens were learned: a file made from a tokenizer.json has
    one score for all.
    """
    scores = vocabulary.model.array(PREFIX + "scores", float)
    if len(scores) != len(vocabulary.model.array(PREFIX + "tokens", str)):
        raise vocabulary.model.refusal(f"has a {PREFIX}scores that does not fit its tokens")
    ranked = sorted(
        (-scores[token], token, pieces[left], pieces[right], left, right)
        for name, token in pieces.items()
        if vocabulary.types[token] == TokenType.NORMAL
        for cut in range(1, len(name))
        if (left := name[:cut]) in pieces and (right := name[cut:]) in pieces
    )
    return [(left, right) for *_, left, right in ranked]


def _pieces(vocabulary: GgufVocabulary) -> dict[str, int]:
    """The BPE model's own tokens. Added ones that come last are left out, as in the original,
    unless there is a gap in the ids: the library numbers them on from the model's last."""
    names = vocabulary.names
    if len(names) <= max(names, default=0):
        return vocabulary.ids
    last = max((token for token in names if vocabulary.types[token] not in _ADDED), default=-1)
    return {name: token for token, name in names.items() if token <= last}


def _added_token(vocabulary: GgufVocabulary, token: int) -> AddedToken:
    name, special = vocabulary.names[token], vocabulary.types[token] != TokenType.USER_DEFINED
    if vocabulary.byte_level:
        return AddedToken(name, special=special, normalized=False)
    strips = vocabulary.model.architecture == "phi3" and name not in _PHI3_KEEPING_SPACES
    # A run of ▁ is to match spaces, which the normalizer has made ▁.
    normalized = "▁" in name and not (special or vocabulary.adds_space)
    return AddedToken(name, special=special, normalized=normalized, rstrip=strips)


def _around_text(vocabulary: GgufVocabulary, role: str, default: bool = False) -> dict[str, int]:
    if not vocabulary.model.get(f"{PREFIX}add_{role}_token", default):
        return {}
    if (token := vocabulary.stated_id(role)) is None:
        raise vocabulary.model.refusal(f"lacks the key {PREFIX}{role}_token_id")
    return {role: token}
