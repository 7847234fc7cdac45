"""Added tokens are text to a constraint, and a grammar can still name them."""

import json
import random
import re

import pytest
from llguidance import LLMatcher, LLTokenizer, grammar_from
from tokenizers import AddedToken, Tokenizer, normalizers

from lockstep.errors import InvalidRequestError
from lockstep_generator.data.request import Request, Sampling
from lockstep_generator.grammars.compiler import GrammarCompiler
from tests.support.engines import run
from tests.support.grammars import END, allowed, compiler_of, constraint, start, takes, walk
from tests.support.models import write_model
from tests.support.tokenizers import write_byte_level_tokenizer, write_sentencepiece_tokenizer

ADDED = ["<think>", "</think>", "<｜begin｜>", "naïve", AddedToken("<eats>", rstrip=True)]
RL_FORMAT = r"<think>[a-z ]{1,10}</think>(yes|no)"
WRITERS = {"byte-level": write_byte_level_tokenizer, "sentencepiece": write_sentencepiece_tokenizer}


def written(folder, write=write_byte_level_tokenizer, added=ADDED):
    write(folder)
    tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
    tokenizer.add_tokens(added)
    tokenizer.save(f"{folder}/tokenizer.json")
    return tokenizer


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    tokenizer = written(tmp_path_factory.mktemp("added"))
    tokenizer.normalizer = normalizers.NFC()  # As Qwen's has.
    return tokenizer


@pytest.fixture(scope="module")
def compiler(tokenizer):
    return compiler_of(tokenizer, padding=5)


def spelled(text):
    return [3 + byte for byte in text.encode()]


@pytest.mark.parametrize(
    ("kind", "text", "said"),
    [
        ("regex", RL_FORMAT, "<think>hm</think>no"),
        ("regex", r"(?s)<think>.*</think>.*", "<think>a<think></think></think>"),
        ("regex", r"<(think|answer)>x", "<think>x"),
        ("choice", ["<think>a", "b</think>"], "b</think>"),
        ("choice", ["<｜begin｜>naïve"], "<｜begin｜>naïve"),
        ("grammar", 'start: "<think>" /[a-z]+/ "</think>"', "<think>a</think>"),
        ("grammar", 'root ::= "<think>" [a-z]+ "</think>"', "<think>a</think>"),
        ("grammar", 'start: <think> /(.|\\n)*/ </think> "a"', "<think>b<think></think>a"),
        ("grammar", 'start: <think> "<think>" <think>', "<think><think><think>"),
        ("json_schema", {"const": "a<think>"}, '"a<think>"'),
        ("json_schema", {"type": "string"}, '"</think>"'),
    ],
)
def test_the_models_own_tokens_pass(tokenizer, compiler, kind, text, said):
    ids = tokenizer.encode(said).ids
    assert takes(start(compiler, kind, text), ids)
    for cut in range(len(ids)):
        assert takes(start(compiler, kind, text, resumed_ids=ids[:cut]), ids[cut:])


def test_they_pass_only_where_their_text_does(tokenizer, compiler):
    think = tokenizer.token_to_id("<think>")
    for kind, text in [
        ("regex", "[a-z]*"),
        ("regex", ".{1,6}"),
        ("grammar", f"start: <[^{think}]>*"),
    ]:
        assert think not in allowed(start(compiler, kind, text).masks[0])
    assert allowed(start(compiler, "regex", RL_FORMAT).masks[0]) == [think]


def test_a_name_in_a_grammar_is_that_token_alone(tokenizer, compiler):
    think = tokenizer.token_to_id("<think>")
    for name in ("<think>", f"<[{think}]>"):
        assert takes(start(compiler, "grammar", f"start: {name}"), [think])
        assert not takes(start(compiler, "grammar", f"start: {name}"), spelled("<think>"))
    with pytest.raises(InvalidRequestError, match="too large"):
        start(compiler, "grammar", f"start: <[{tokenizer.get_vocab_size() + 5}]>")


@pytest.mark.parametrize("kind", WRITERS)
def test_forced_text_comes_out_exactly(tmp_path, kind):
    """Though the tokenizer would make a special token of it, normalize it or strip it."""
    tokenizer = written(tmp_path, WRITERS[kind])
    tokenizer.normalizer = normalizers.NFC()
    compiler = compiler_of(tokenizer)
    for text in ("a<|im_end|>b<s>c</s>", "ae\u0301", "a<eats>  b", "a</think>\n"):
        ids = walk(start(compiler, "choice", [text]), random.Random(0))
        assert tokenizer.decode(ids, skip_special_tokens=True) == text


@pytest.mark.parametrize("kind", WRITERS)
def test_without_such_tokens_the_masks_are_llguidances_own(tmp_path, kind):
    tokenizer, rng = written(tmp_path, WRITERS[kind], added=[]), random.Random(0)
    compiler, size = compiler_of(tokenizer, padding=40), tokenizer.get_vocab_size() + 40
    reference = LLTokenizer(tokenizer.to_str(), size, [END])
    for kind, text in [
        ("regex", r"(Hello the world|user .{0,5} é日本) Carol (has|is)"),
        ("grammar", "start: <[1]> /.{2}/ <[^0-250]> /( the)+/"),
    ]:
        for _ in range(10):
            ids = walk(start(compiler, kind, text), rng)
            ours, theirs = (
                start(compiler, kind, text),
                LLMatcher(reference, grammar_from(kind, text)),
            )
            for token in ids:
                assert ours.masks == [theirs.compute_bitmask()]
                ours.advance([token])
                theirs.consume_token(token)


def test_a_missed_guess_leaves_no_trace_in_the_next_mask(tokenizer, compiler):
    """After "x" and after "y" the lexer is in one state, but different tokens may follow."""
    text = 'start: "x" A "e" | "y" A "o"\nA: /[Ht]+/'
    (x, y), guessed = spelled("xy"), start(compiler, "grammar", text)
    assert guessed.guess(x)
    guessed.advance([y])
    assert tokenizer.token_to_id("He") not in allowed(guessed.masks[0])
    assert guessed.masks == start(compiler, "grammar", text, resumed_ids=[y]).masks


def test_the_usual_rl_format_is_the_same_with_speculation(workshop, tmp_path):
    tokenizer = written(tmp_path)
    write_model(tmp_path, tokenizer.get_vocab_size() + 3, 0)
    tags = [tokenizer.token_to_id(it) for it in ("<think>", "</think>")]
    named = 'start: <think> /[a-z ]{1,10}/ </think> ("yes" | "no")'
    requests = [
        Request((5, 6), Sampling(seed, logit_bias={tags[1]: 3}), constraint=constraint(*it))
        for seed in range(10)
        for it in (("regex", RL_FORMAT), ("grammar", named))
    ]
    answers = run(workshop.engine(model=str(tmp_path)), requests)
    assert all(re.fullmatch(RL_FORMAT, tokenizer.decode(it.ids)) for it in answers)
    assert any(set(tags) < set(it.ids) for it in answers[::2])
    engine = workshop.engine(model=str(tmp_path), draft=str(tmp_path), speculate=4)
    assert [it.bits for it in run(engine, requests)] == [it.bits for it in answers]


def test_a_tokenizer_that_llguidance_cannot_read_refuses_only_constraints(tokenizer):
    whole = json.loads(tokenizer.to_str()) | {"decoder": None}
    with pytest.raises(InvalidRequestError, match="cannot read the model's tokenizer"):
        start(GrammarCompiler(json.dumps(whole), 400, [END], 100), "regex", "a")
