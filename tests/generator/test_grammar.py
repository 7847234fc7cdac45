"""Constrained output is valid, and keeps the promise."""

import json
import random
import re
from dataclasses import replace

import jsonschema
import pytest
from tokenizers import Tokenizer

from lockstep.errors import InvalidRequestError
from lockstep_generator.data.request import Constraint, FinishReason, Request, Sampling
from tests.support.engines import random_ids, random_requests, run, run_one
from tests.support.models import write_model
from tests.support.tokenizers import write_byte_level_tokenizer


def closed(**properties):
    required = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties} | required


def short_list(items):
    return {"type": "array", "items": items, "maxItems": 3}


NAME = {"type": "string", "maxLength": 6}
SCHEMAS = [
    closed(name=NAME, age={"type": "integer", "minimum": 0, "maximum": 130}),
    closed(colour={"enum": ["red", "green", "日本"]}, flags=short_list({"type": "boolean"})),
    closed(
        code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
        note={"anyOf": [NAME, {"type": "null"}]},
    ),
    short_list({"$ref": "#/$defs/point"}) | {"$defs": {"point": closed(x={"const": 1.5}, y=NAME)}},
]
CHAIN = {
    "$ref": "#/$defs/0",
    "$defs": {n: {"$ref": f"#/$defs/{n + 1}"} for n in range(3000)} | {3000: {"type": "null"}},
}


def constrained(kind, text, seed=0, **options):
    text = text if isinstance(text, str) else json.dumps(text, ensure_ascii=False)
    return Request((5, 6 + seed % 9), Sampling(seed), constraint=Constraint(kind, text), **options)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    made = {name: tmp_path_factory.mktemp(name) for name in ("self", "other")}
    for seed, folder in enumerate(made.values()):
        write_model(folder, write_byte_level_tokenizer(folder) + 7 + 30 * seed, seed)
    return {name: str(folder) for name, folder in made.items()} | {"none": None}


@pytest.fixture(scope="module")
def plain(workshop, folders):
    return workshop.engine(model=folders["self"])


@pytest.fixture(scope="module")
def tokenizer(folders):
    return Tokenizer.from_file(f"{folders['self']}/tokenizer.json")


@pytest.fixture(scope="module")
def text_of(tokenizer):
    def text(answer):
        assert answer.finish_reason == FinishReason.END_TOKEN
        return tokenizer.decode(answer.ids[:-1], skip_special_tokens=False)

    return text


@pytest.fixture(scope="module")
def two_hundred(plain, tokenizer):
    def banning(pattern, sampling):
        """Random weights would indent at such length that some answers outgrew the context."""
        ids = range(tokenizer.get_vocab_size())
        bans = {it: -100 for it in ids if re.search(pattern, tokenizer.decode([it]))}
        return replace(sampling, logit_bias={**sampling.logit_bias, **bans})

    rng = random.Random(0)
    requests = [
        replace(
            constrained("json_schema", SCHEMAS[seed % 4]),
            prompt_ids=random_ids(rng, rng.randint(1, 30)),
            sampling=banning("^[ \t]" if seed % 3 else "\n", mixed.sampling),
            logprobs=3,
            processed_logprobs=mixed.processed_logprobs,
        )
        for seed, mixed in enumerate(random_requests(rng, 200))
    ]
    return requests, run(plain, requests)


def test_two_hundred_answers_are_valid(two_hundred, text_of):
    texts = list(map(text_of, two_hundred[1]))
    for seed, text in enumerate(texts):
        jsonschema.validate(json.loads(text), SCHEMAS[seed % 4])
    assert len(set(texts)) > 100


@pytest.mark.parametrize(
    ("draft", "speculate"), [("self", 1), ("self", 8), ("other", 3), ("other", "auto"), ("none", 4)]
)
def test_and_the_same_with_speculation_preemption_and_free_neighbours(
    workshop, folders, plain, two_hundred, draft, speculate
):
    settings = {"draft": folders[draft], "speculate": speculate, "kv_cache_tokens": 320}
    engine, free = (
        workshop.engine(model=folders["self"], **settings),
        random_requests(random.Random(1), 8),
    )
    answers = run(engine, free + two_hundred[0])
    assert [it.bits for it in answers] == [it.bits for it in run(plain, free) + two_hundred[1]]
    assert engine.scheduler.preemptions > 0
    if draft == "self":  # So its masks were right too.
        assert all(it.sequence.kept_guesses == it.sequence.guesses for it in answers)


def test_a_resumed_answer_takes_up_its_place_in_the_grammar(plain, two_hundred):
    rng = random.Random(0)
    for request, answer in list(zip(*two_hundred, strict=True))[:40]:
        cut = rng.choice([len(answer.ids), rng.randrange(len(answer.ids))])
        rest = run_one(plain, replace(request, resumed_ids=tuple(answer.ids[:cut])))
        assert rest.bits == ([], answer.bits[1][cut:], answer.finish_reason)


@pytest.mark.parametrize("option", ['stop=";"', "max_tokens=3"])
def test_a_grammar_that_cannot_be_rolled_back(workshop, folders, plain, option):
    engine = workshop.engine(model=folders["self"], draft=folders["other"], speculate=3)
    text = f'start: a "X" a\na[{option}]: /[a-z ]*/'
    requests = [constrained("grammar", text, seed, max_tokens=30) for seed in range(10)]
    assert [it.bits for it in run(engine, requests)] == [it.bits for it in run(plain, requests)]


def test_a_grammar_can_name_a_special_token(plain):
    for name in ("<|im_start|>", "<[1]>"):
        assert run_one(plain, constrained("grammar", f'start: {name} "a"')).ids == [
            1,
            3 + ord("a"),
            2,
        ]


def test_a_model_that_wants_only_white_space_gets_a_bounded_amount(plain, text_of):
    wants = Sampling(temperature=0, logit_bias={3 + ord("\n"): 100, 3 + ord(" "): 90})
    schema = {"type": "array", "items": {"const": 1}, "minItems": 1, "maxItems": 1}
    answer = run_one(plain, replace(constrained("json_schema", schema), sampling=wants))
    assert text_of(answer) == "[~1~]".replace("~", "\n" + " " * 32)


def test_forced_tokens_are_guessed_with_no_draft(workshop, folders, text_of):
    engine = workshop.engine(model=folders["self"], speculate=1)
    answer = run_one(engine, constrained("choice", ["Quickly, five boxing wizards jump."]))
    assert text_of(answer) == "Quickly, five boxing wizards jump."
    assert sum(not token.drafted for token in answer.tokens) <= 3


@pytest.mark.parametrize(
    ("kind", "text", "pattern"),
    [
        ("regex", r"[a-c]{2,4}\.[0-9]", r"[a-c]{2,4}\.[0-9]"),
        ("choice", ["yes", 'say "no"', "😀\\", "a\nb"], r'yes|say "no"|😀\\|a\nb'),
        ("grammar", 'start: "(" ITEM ")"\nITEM: "x" | "yy"', r"\((x|yy)\)"),
        ("grammar", 'root ::= "<" [0-1] [0-1]? ">"', "<[01]{1,2}>"),
        (
            "json_schema",
            closed(a=short_list({"enum": [0, 1]}) | {"minItems": 2})
            | {"x-guidance": {"whitespace_pattern": " +"}},
            r'\{~"a"~:~\[~[01](~,~[01])+~\]~\}'.replace("~", r"( |\n[ \t]{0,32})?"),
        ),
    ],
)
def test_each_kind_of_constraint(plain, text_of, kind, text, pattern):
    texts = set(map(text_of, run(plain, [constrained(kind, text, seed) for seed in range(30)])))
    assert len(texts) > 1
    assert all(re.fullmatch(pattern, it) for it in texts), texts


@pytest.mark.parametrize(
    ("kind", "text", "cause"),
    [
        ("json_schema", "{", "EOF"),
        ("json_schema", {"type": "colour"}, "colour"),
        ("json_schema", {"type": "array", "uniqueItems": True}, "uniqueItems"),
        ("json_schema", {"type": "integer", "minimum": 3, "maximum": 2}, "minimum"),
        ("json_schema", '{"items":' * 5000 + "{}" + "}" * 5000, "recursion"),
        ("json_schema", {"description": "x" * 2**17}, "--max-constraint-bytes"),
        ("regex", "(", "unclosed group"),
        ("regex", "(" * 9000 + ")" * 9000, "nested"),
        ("grammar", "start: missing", "missing"),
        ("grammar", "start: " + "(" * 9000 + '"x"' + ")" * 9000, "nested"),
        ("grammar", "root ::= " + "(" * 9000 + '"x"' + ")" * 9000, "recursion"),
        ("choice", [], "no choices"),
        ("regex", "a?" * 30_000, "too much time or memory"),
        ("json_schema", CHAIN, "nested too deeply"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_constraint_is_refused_with_its_cause(plain, kind, text, cause):
    with pytest.raises(InvalidRequestError, match=cause) as caught:
        plain.accept(constrained(kind, text))
    assert caught.value.param == "constraint"
    assert len(caught.value.message) < 500


@pytest.mark.parametrize("name", ["min_tokens", "ignore_eos"])
def test_options_that_would_keep_the_output_from_ending_are_refused(plain, name):
    with pytest.raises(InvalidRequestError, match=name):
        plain.accept(constrained("regex", "a", **{name: 1}))


def test_a_model_with_no_tokenizer_refuses_constraints(workshop):
    with pytest.raises(InvalidRequestError, match="no tokenizer"):
        workshop.engine().accept(constrained("regex", "a"))
