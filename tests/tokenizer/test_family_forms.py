"""Each family's own form of calls and reasoning, on its real chat template.

TRL ships Qwen's, GLM's and gpt-oss's templates, and the other two come from the hub.
"""

import json
import random
from contextlib import ExitStack
from functools import cache
from importlib.metadata import distribution
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from lockstep.v1 import tokenizer_pb2 as pb
from tests.support.tokenizers import write_byte_level_tokenizer
from tests.tokenizer.calls import REQUIRED, allows, ask, read, tool
from tests.tokenizer.harness import refused, running

THINKING = ["<think>", "</think>"]
QWEN = [], ["<tool_call>", "</tool_call>", *THINKING]
GLM = [], [*QWEN[1], "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"]
HARMONY = [
    f"<|{it}|>" for it in ("start", "end", "channel", "message", "constrain", "call", "return")
]
# By template: its special tokens and its other added tokens.
TOKENS = {
    "qwen3_5_nothink": QWEN,
    "qwen3_coder": QWEN,
    "glm4moe": GLM,
    "glm4_7": GLM,
    "gptoss": (HARMONY, []),
    "granite": (["<|tool_call|>"], []),
    "smollm3": QWEN,
}
TAGGED = list(TOKENS)[:4]

SEARCH = {
    "name": "search",
    "description": "Searches.",
    "parameters": {
        "type": "object",
        "properties": {
            "query": {"type": "string", "maxLength": 40},
            "zip": {"anyOf": [{"type": "string"}, {"type": "null"}]},
            "unit": {"$ref": "#/$defs/Unit"},
            "exact": {"type": "boolean"},
            "pages": {"type": "array", "items": {"type": "integer"}},
        },
        "required": ["query"],
        "$defs": {"Unit": {"enum": ["km", "mi"]}},
    },
}
ARGUMENTS = {
    "query": ' a < "b"\n\n😀\n',
    "zip": "0150",
    "unit": "km",
    "exact": True,
    "pages": [1, 2],
}
ASKING = {"tools": [tool(SEARCH)]}


def source(name):
    if name == "granite":
        path = hf_hub_download("ibm-granite/granite-3.1-1b-a400m-instruct", "tokenizer_config.json")
        return json.loads(Path(path).read_bytes())["chat_template"]
    if name == "smollm3":
        path = hf_hub_download("HuggingFaceTB/SmolLM3-3B", "chat_template.jinja")
    else:
        path = distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja")
    return Path(path).read_text("utf-8")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    @cache
    def start(name):
        write_byte_level_tokenizer(folder := tmp_path_factory.mktemp(name))
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        tokenizer.add_special_tokens(TOKENS[name][0])
        tokenizer.add_tokens(TOKENS[name][1])
        tokenizer.save(str(folder / "tokenizer.json"))
        (folder / "chat_template.jinja").write_text(source(name), "utf-8")
        return stack.enter_context(running(folder))

    with ExitStack() as stack:
        yield start


def history(*arguments):
    calls = [
        pb.ToolCall(id=f"call_{at}", name="search", arguments=json.dumps(it, ensure_ascii=False))
        for at, it in enumerate(arguments)
    ]
    results = [{"role": "tool", "content": "Found.", "tool_call_id": it.id} for it in calls]
    return ["Hi", {"role": "assistant", "tool_calls": calls}, *results]


def as_written(tokenizer, name, *arguments):
    """The calls as the model sees them in an earlier turn, after the end of any open thought."""
    text = ask(tokenizer, *history(*arguments), **ASKING).text.partition("Hi")[2]
    if name == "gptoss":
        return text[text.index(" to=functions") : text.index("<|call|>")]
    if name == "granite":
        return text[
            text.index("<|tool_call|>") : text.index("<|end_of_text|>\n<|start_of_role|>tool")
        ]
    calls = text[text.index("<tool_call>") : text.rindex("</tool_call>")] + "</tool_call>"
    return "</think>" * (name == "glm4_7") + calls


def parsed(reply):
    assert reply.complete
    return [(name, json.loads(arguments)) for name, arguments in reply.calls]


@pytest.mark.parametrize("name", TOKENS)
def test_what_the_template_writes_is_read_back(model, name):
    calls = [ARGUMENTS, {"query": "7", "zip": None}][: 1 if name == "gptoss" else 2]
    reply = read(model(name), as_written(model(name), name, *calls), asking=ASKING)
    assert (reply.content, parsed(reply)) == ("", [("search", it) for it in calls])


@pytest.mark.parametrize("name", TOKENS)
def test_the_prompt_is_the_templates_own(model, name):
    text = ask(model(name), *history(ARGUMENTS), **ASKING).text
    assert "You can use these tools" not in text
    assert ("<tool_response>" in text) == (name in TAGGED)
    assert "Found." in text


@pytest.mark.parametrize("name", TOKENS)
def test_any_text_reads_the_same_under_any_split(model, name):
    tokenizer, rng, with_calls = model(name), random.Random(name), 0
    whole = tokenizer.ids(as_written(tokenizer, name, ARGUMENTS))
    for _ in range(25):
        ids = list(whole)
        for _ in range(rng.randrange(3)):
            at, start = rng.randrange(len(ids)), rng.randrange(len(whole))
            ids[at : at + rng.randrange(3)] = whole[start : start + rng.randrange(9)]
        ids = ids[: rng.randrange(2 * len(ids))]
        plain = read(tokenizer, ids, asking=ASKING)
        assert read(tokenizer, ids, range(0, len(ids), rng.randint(1, 9)), ASKING) == plain
        with_calls += bool(plain.calls)
        if plain.complete and name in TAGGED:
            assert all(isinstance(arguments, dict) for _, arguments in parsed(plain))
    assert with_calls >= 5


@pytest.mark.parametrize("name", [it for it in TOKENS if it != "gptoss"])
def test_a_required_call_fits_the_parameters(model, name):
    tokenizer = model(name)
    encoded = ask(tokenizer, **ASKING, **REQUIRED)

    def is_allowed(*arguments):
        return allows(tokenizer, encoded, as_written(tokenizer, name, *arguments))

    assert is_allowed(ARGUMENTS, {"query": "", "zip": None})
    for wrong in ({"unit": "au"}, {"pages": ["x"]}, {"other": 1}, {"query": "long " * 9}):
        assert not is_allowed(ARGUMENTS | wrong), wrong
    assert not is_allowed({"unit": "km"})


@pytest.mark.parametrize("name", TAGGED)
def test_tags_hold_any_arguments_where_none_are_declared(model, name):
    asking = {"tools": [tool(SEARCH, parameters={"type": "object"})]}
    for arguments in ({}, {"a": 1.5, "b": "NaN", "c": {"d": None}, "e": "x y"}):
        said = as_written(model(name), name, arguments)
        assert parsed(read(model(name), said, asking=asking)) == [("search", arguments)]
        assert allows(model(name), ask(model(name), **asking, **REQUIRED), said)


def with_parameters(parameters, **options):
    return {"tools": [tool(SEARCH, parameters=parameters, **options)]}


TEXT, TO_TEXT = {"type": "string"}, {"$ref": "#/$defs/Text"}


@pytest.mark.parametrize(
    "parameters",
    [
        {"properties": {"id": {"allOf": [TO_TEXT]}}},
        {"properties": {"id": {"oneOf": [TEXT, {"type": "null"}]}}},
        {"properties": {"id": TO_TEXT | {"maxLength": 9}}},
        {"properties": {"other": TEXT, "id": {"$ref": "#/properties/other"}}},
        {"$ref": "#/$defs/Root"},
    ],
    ids=str,
)
def test_a_text_of_digits_stays_a_text_however_its_schema_says_so(model, parameters):
    definitions = {"Text": TEXT, "Root": {"properties": {"id": TEXT}}}
    tokenizer, asking = model("qwen3_coder"), with_parameters(parameters | {"$defs": definitions})
    said = as_written(tokenizer, "qwen3_coder", {"id": "12345"})
    assert parsed(read(tokenizer, said, asking=asking)) == [("search", {"id": "12345"})]
    assert allows(tokenizer, ask(tokenizer, **asking, **REQUIRED), said)


@pytest.mark.parametrize("name", TAGGED)
def test_a_closing_tag_within_json_is_text(model, name):
    arguments = {"pages": ["a</parameter>b</arg_value>"], "query": '["x'}
    reply = read(model(name), as_written(model(name), name, arguments), asking=ASKING)
    assert (reply.content, parsed(reply)) == ("", [("search", arguments)])


@pytest.mark.parametrize(
    ("properties", "cause"),
    [({"id": TEXT | {"pattern": "^a+$"}}, "pattern"), ({"a>b": TEXT}, "a>b")],
)
def test_a_strict_tool_that_tags_cannot_enforce_is_refused(model, properties, cause):
    parameters = {"type": "object", "properties": properties}
    with refused("tools[0].function.parameters", repr(cause)):
        ask(model("qwen3_coder"), **with_parameters(parameters, strict=True))
    assert ask(model("qwen3_coder"), **with_parameters(parameters), **REQUIRED).grammar


def test_a_grammar_repeats_only_the_definitions_in_use_and_has_a_limit(model):
    definitions = {"$defs": {"Many": {"enum": list(range(10**4, 2 * 10**4))}}}

    def asked(schema):
        properties = {f"p{at}": schema for at in range(100)}
        asking = with_parameters({"properties": properties} | definitions)
        return ask(model("glm4moe"), **asking, **REQUIRED)

    assert "10000" not in asked({"type": "integer"}).grammar
    with refused("tools[0].function.parameters", "repeats the definitions"):
        asked({"$ref": "#/$defs/Many"})


THOUGHT = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
CALL = '<|channel|>commentary to=functions.search <|constrain|>json<|message|>{"query": "x"}'


@pytest.mark.parametrize(
    ("said", "reasoning", "content", "calls"),
    [
        (f"{THOUGHT}<|channel|>final<|message|>A <|b.<|return|>", "Hm.", "A <|b.", 0),
        (f"{THOUGHT}{CALL}<|call|>", "Hm.", "", 1),
        (f"<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant{CALL}", "", "Wait.", 1),
        (CALL.replace("search", "other"), "", '{"query": "x"}', 0),
        (f"{THOUGHT}<|channel|>fin", "Hm.", "", 0),
        ("No header.", "", "No header.", 0),
    ],
)
def test_harmonys_channels(model, said, reasoning, content, calls):
    reply = read(model("gptoss"), said, asking=ASKING)
    expected = [("search", '{"query": "x"}')] * calls
    assert (reply.reasoning, reply.content, reply.calls) == (reasoning, content, expected)


def test_harmony_is_constrained_after_its_reasoning(model):
    tokenizer, final = model("gptoss"), f"{THOUGHT}<|channel|>final<|message|>"
    required = ask(tokenizer, **ASKING, **REQUIRED)
    strict = ask(tokenizer, tools=[tool(SEARCH, strict=True)])
    answer = ask(tokenizer, tools=[], answer_schema_json='{"type": "integer"}')
    replies = THOUGHT + CALL, CALL.replace("query", "other"), f"{final}Hello", f"{final}7"
    assert [
        [allows(tokenizer, it, said) for said in replies] for it in (required, strict, answer)
    ] == [
        [True, False, False, False],
        [True, False, True, True],
        [False, False, False, True],
    ]


def test_harmony_is_shown_the_reasoning_before_a_call(model):
    question, turn, result = history(ARGUMENTS)
    text = ask(
        model("gptoss"), question, turn | {"reasoning_content": "Hm."}, result, **ASKING
    ).text
    assert THOUGHT in text
