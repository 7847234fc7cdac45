"""A tokenizer rebuilt from GGUF gives the original's ids and text."""

import random

import pytest
from tokenizers import AddedToken, Tokenizer
from transformers import AutoTokenizer

from lockstep._service import hub
from lockstep._service.gguf.model import GgufModel
from lockstep._service.gguf.tokenizer import build_tokenizer
from lockstep._service.gguf.vocabulary import GgufVocabulary
from lockstep._service.startup import StartupError
from lockstep.settings import Settings
from lockstep_tokenizer.loading import load_tokenizer
from tests.support.gguf_files import FIXTURES, tokenizer_metadata, write_gguf
from tests.support.tokenizers import (
    CHATML_TEMPLATE,
    write_byte_level_tokenizer,
    write_sentencepiece_tokenizer,
)

FRAGMENTS = [
    *("Hello", " world", " the", "Carol has", "I'VE", "'s", "def f(x):", "?!", "user"),
    *(" ", "  ", " " * 17, "\n", "\n\n", "\r\n", "\t", "1", "23", " 4567.89", "½"),
    *("é", "e\u0301", "日本", "😀", "▁", "<s>", "</s>", "<|im_end|>", "<|endoftext|>", "<é think>"),
]


def texts():
    rng = random.Random(0)
    return ["".join(rng.choices(FRAGMENTS, k=rng.randint(0, 7))) for _ in range(500)]


@pytest.fixture
def byte_level(tmp_path):
    write_byte_level_tokenizer(tmp_path)
    return Tokenizer.from_file(str(tmp_path / "tokenizer.json"))


@pytest.fixture
def sentencepiece(tmp_path):
    write_sentencepiece_tokenizer(tmp_path)
    return Tokenizer.from_file(str(tmp_path / "tokenizer.json"))


def vocabulary_of(folder, metadata):
    return GgufVocabulary(GgufModel(write_gguf(folder / "vocabulary.gguf", metadata, {})))


def assert_alike(folder, original, metadata):
    ours = load_tokenizer(Settings(model=str(write_gguf(folder / "a.gguf", metadata, {}))))
    theirs = load_tokenizer(Settings(model=str(original)))
    assert ours.vocabulary_hash == theirs.vocabulary_hash
    assert ours.vocabulary.special == theirs.vocabulary.special
    for text in texts():
        encoded = theirs.encoder.encode(text, True)
        assert ours.encoder.encode(text, True) == encoded, text
        ids = encoded.ids
        assert ours.vocabulary.decode(ids, False) == theirs.vocabulary.decode(ids, False), text


@pytest.mark.parametrize(
    ("name", "pre"),
    [("HuggingFaceTB/SmolLM2-135M-Instruct", "smollm"), ("openai-community/gpt2", "gpt-2")],
)
def test_a_published_tokenizer(tmp_path, name, pre):
    original = AutoTokenizer.from_pretrained(hub.fetch(name, None)).backend_tokenizer
    assert_alike(tmp_path, name, tokenizer_metadata(original, pre=pre))


def test_added_tokens_that_are_text(tmp_path, byte_level):
    byte_level.add_tokens([AddedToken("<é think>"), AddedToken("café")])
    byte_level.save(str(tmp_path / "tokenizer.json"))
    assert_alike(tmp_path, tmp_path, tokenizer_metadata(byte_level))


def test_sentencepiece(tmp_path, sentencepiece):
    assert_alike(tmp_path, tmp_path, tokenizer_metadata(sentencepiece, bos_token_id=1))


def test_a_file_from_the_converter(tmp_path, byte_level):
    """Its vocabulary is padded, as embeddings often are."""
    ours = load_tokenizer(Settings(model=str(FIXTURES / "qwen3.gguf")))
    assert ours.vocabulary_hash == hub.vocabulary_hash(tmp_path)
    assert (ours.template_source, ours.special_tokens["eos_token"]) == (
        CHATML_TEMPLATE,
        "<|im_end|>",
    )


def extended(tokenizer, names, kind, **changes):
    metadata = tokenizer_metadata(tokenizer, **changes)
    for key, more in [("tokens", names), ("token_type", [kind] * len(names))]:
        metadata[f"tokenizer.ggml.{key}"] += more
    metadata.get("tokenizer.ggml.scores", []).extend([-1000.0] * len(names))
    return metadata


def pieces(folder, metadata, text):
    return build_tokenizer(vocabulary_of(folder, metadata)).encode(text).tokens


@pytest.mark.parametrize(("scores", "expected"), [((-1.0, -2.0), "xy z"), ((-2.0, -1.0), "x yz")])
def test_scores_order_the_merges(tmp_path, sentencepiece, scores, expected):
    metadata = extended(sentencepiece, ["xy", "yz"], 1, add_bos_token=False)
    metadata["tokenizer.ggml.scores"][-2:] = scores
    assert pieces(tmp_path, metadata, "xyz") == ["▁", *expected.split()]


def test_gemmas_runs_of_spaces(tmp_path, sentencepiece):
    metadata = extended(sentencepiece, ["   ", "\n"], 4, add_space_prefix=False, bos_token_id=1)
    assert pieces(tmp_path, metadata, "Hello    the\n") == ["<s>", "Hello", "▁▁▁", "▁the", "\n"]


def test_phi3s_tokens_swallow_whitespace(tmp_path, sentencepiece):
    metadata = extended(sentencepiece, ["<|user|>"], 3, add_bos_token=False)
    metadata["general.architecture"] = "phi3"
    tokenizer = build_tokenizer(vocabulary_of(tmp_path, metadata))
    expected = [tokenizer.token_to_id(it) for it in ("<|user|>", "▁the", "<s>")]
    assert tokenizer.encode("<|user|>\nthe<s> the").ids[:3] == expected


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("gpt-2", ["I", "'", "VE", " 12345", " camelCase", "!", "\n"]),
        ("llama-bpe", ["I", "'VE", " ", "123", "45", " camelCase", "!\n"]),
        ("qwen2", ["I", "'VE", " ", *"12345", " camelCase", "!\n"]),
        ("tekken", ["I", "'VE", " ", *"12345", " camel", "Case", "!\n"]),
    ],
)
def test_each_pre_tokenizer(tmp_path, byte_level, pre, words):
    metadata = tokenizer_metadata(byte_level, pre=pre, bos_token_id=1)
    tokenizer, text = build_tokenizer(vocabulary_of(tmp_path, metadata)), "".join(words)
    assert [text[a:b] for _, (a, b) in tokenizer.pre_tokenizer.pre_tokenize_str(text)] == words
    assert tokenizer.encode("").ids == ([1] if pre in ("llama-bpe", "tekken") else [])
    assert tokenizer.decode(tokenizer.encode("e\u0301").ids) == (
        "é" if pre == "qwen2" else "e\u0301"
    )


def test_end_tokens(tmp_path, byte_level):
    def ends(architecture="llama", template=None, **keys):
        changes = {"general.architecture": architecture, "tokenizer.chat_template": template}
        return vocabulary_of(tmp_path, tokenizer_metadata(byte_level, **keys) | changes).end_ids()

    assert ends(eos_token_id=0) == (0,)
    assert ends(eos_token_id=0, eot_token_id=1) == (0, 1)
    assert ends(template=CHATML_TEMPLATE, eos_token_id=0) == (0, 2)
    assert ends("qwen2", eos_token_id=2) == (0, 2)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model": "bert"}, "tokenizer of the kind 'bert'"),
        ({"model": "llama"}, "no byte fallback"),
        ({"pre": "default"}, "pre-tokenizer 'default'"),
        ({"pre": None}, "lacks the key tokenizer.ggml.pre"),
        ({"merges": ["no such"]}, "the merge 'no such', but not its tokens"),
        ({"token_type": [1]}, "token_type that does not fit"),
        ({"tokens": [1, 2]}, "tokens that is not an array of str"),
        ({"tokens": ["a", "a"], "token_type": [1, 1]}, "the token 'a' twice"),
        ({"eos_token_id": 9999}, "eos_token_id of 9999, which is no token"),
        ({"add_bos_token": True}, "lacks the key tokenizer.ggml.bos_token_id"),
        ({"remove_extra_whitespaces": True}, "sets tokenizer.ggml.remove_extra_whitespaces"),
    ],
)
def test_what_is_refused(tmp_path, byte_level, changes, cause):
    path = write_gguf(tmp_path / "a.gguf", tokenizer_metadata(byte_level, **changes), {})
    with pytest.raises(StartupError, match=cause):
        load_tokenizer(Settings(model=str(path)))
