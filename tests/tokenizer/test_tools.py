"""Tools and reasoning: the prompt, the grammar, and the reading of a reply."""

import json
import random
from contextlib import ExitStack
from functools import cache

import pytest

from tests.support.tool_models import (
    ANYTHING,
    MODELS,
    NOTE,
    OSLO,
    TOOLS,
    TWO_CALLS,
    WEATHER,
    write_tool_tokenizer,
)
from tests.tokenizer.calls import BOTH, END, REQUIRED, allows, ask, read, round_trip, tool
from tests.tokenizer.harness import byte_ids, refused, running

every_model = pytest.mark.parametrize("name", MODELS)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    @cache
    def start(name, **settings):
        write_tool_tokenizer(name, folder := tmp_path_factory.mktemp(name))
        return stack.enter_context(running(folder, **settings))

    with ExitStack() as stack:
        yield start


@every_model
def test_parallel_calls_are_read_though_special_tokens_are_skipped(model, name):
    reply = read(model(name), TWO_CALLS[name])
    assert (reply.content, reply.calls, reply.complete) == ("", BOTH, True)
    assert len(set(reply.ids)) == 2
    single = read(model(name), TWO_CALLS[name], asking={"parallel_tool_calls": False})
    assert (single.content, single.calls, single.complete) == ("", BOTH[:1], True)


@every_model
def test_any_text_reads_the_same_under_any_split(model, name):
    tokenizer, rng = model(name), random.Random(name)
    whole = tokenizer.ids(f"<think>Hm</think>{TWO_CALLS[name]}")
    starts = [0, len(tokenizer.ids("<think>Hm</think>"))]
    with_calls = 0
    for _ in range(40):
        ids = whole[rng.choice(starts) :]
        for _ in range(rng.randrange(4)):
            at, source = rng.randrange(len(ids)), rng.randrange(len(whole))
            ids[at : at + rng.randrange(3)] = whole[source : source + rng.randrange(9)]
        ids = ids[: rng.randrange(2 * len(ids))]
        options = {"stop": rng.choice([[], ["😀"]]), "skip_special_tokens": rng.random() < 0.5}
        cuts = rng.sample(range(len(ids)), min(len(ids), rng.randrange(20)))
        plain = read(tokenizer, ids, **options)
        assert read(tokenizer, ids, cuts, **options) == plain
        with_calls += bool(plain.calls)
    assert with_calls >= 5


@pytest.mark.parametrize(
    ("name", "said", "content", "calls"),
    [
        ("plain", f"Let me look.\n\n{TWO_CALLS['plain']}\nDone.", "Let me look.Done.", BOTH),
        ("llama3", f"<|python_tag|>{TWO_CALLS['llama3']}", "", BOTH),
        ("llama3", '{"type": "function", "name": "note", "parameters": {}}', "", [("note", "{}")]),
        ("mistral-args", "[TOOL_CALLS]note[CALL_ID]abc123xyz[ARGS]{}", "", [("note", "{}")]),
        ("mistral", '[TOOL_CALLS][{"name":"note","arguments":{},"id":"]"}]', "", [("note", "{}")]),
        ("hermes", f'<tool_call>{{"arguments": {OSLO}, "name": "weather"}}', "", BOTH[:1]),
        ("hermes", '<tool_call>{"name": "note", "arguments": "{}"}', "", [("note", "{}")]),
        ("hermes", '<tool_call>{"name": "note"}</tool_call>', "", [("note", "{}")]),
        ("hermes", TWO_CALLS["hermes"].replace(OSLO + "}", OSLO), "", BOTH),
    ],
)
def test_the_ways_that_models_stray(model, name, said, content, calls):
    reply = read(model(name), said)
    assert (reply.content, reply.calls, reply.complete) == (content, calls, True)


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("plain", " a < b, <tool_ca"),
        ("plain", "Write <tool_call> to call.\n"),
        ("hermes", '<tool_call>\n{"name": "unknown", "arguments": {}}\n</tool_call>'),
        ("hermes", '<tool_call>\n{"name": "wea'),
        ("hermes", '<tool_call>{"name": 7}</tool_call>'),
        ("hermes", '<tool_call>{"arguments": {"a": "\\ud800"}, "name": "note"}'),
        ("hermes", "Not at the start: <think>a</think>"),
        ("llama3", '{"name": "Carol", "age": 20}'),
        ("llama3", '{"age": 20}'),
        pytest.param(
            "hermes", " " * 300 + "<tool_call>" + " " * 300 + "a" + "\n" * 99, id="spaces"
        ),
    ],
)
def test_what_is_no_call_is_content(model, name, said):
    reply = read(model(name), said)
    assert (reply.content, reply.calls, reply.complete) == (said, [], False)


def test_a_special_marker_spelled_with_other_tokens_opens_nothing(model):
    reply = read(model("mistral"), byte_ids(TWO_CALLS["mistral"].encode()))
    assert (reply.content, reply.calls) == (TWO_CALLS["mistral"], [])


@pytest.mark.parametrize("skip", [True, False])
def test_a_marker_that_is_a_stop_string_is_not_content(model, skip):
    said, stop = f"So{TWO_CALLS['mistral']}", ["[TOOL_CALLS]"]
    reply = read(model("mistral"), said, stop=stop, skip_special_tokens=skip)
    assert (reply.content, reply.calls) == ("So", [])


@every_model
def test_allowed_tools_are_all_shown_but_only_some_called(model, name):
    tokenizer, said = model(name), TWO_CALLS[name]
    first = said[: said.index(OSLO) + len(OSLO)] + said[said.index(ANYTHING) + len(ANYTHING) :]
    for mode in ({}, REQUIRED):
        encoded = ask(tokenizer, allowed_tools={"names": ["weather"]}, **mode)
        assert (encoded.text, encoded.reading.tool_names) == (ask(tokenizer).text, ["weather"])
        assert [allows(tokenizer, encoded, it) for it in (first, said, "Hi")] == [
            True,
            False,
            not mode,
        ]


def test_a_call_that_is_cut_off_keeps_what_it_has(model):
    reply = read(model("hermes"), TWO_CALLS["hermes"].partition("slo")[0])
    assert (reply.calls, reply.complete) == ([("weather", '{"city": "O')], False)


@pytest.mark.parametrize(
    ("thinking", "said", "reasoning", "content"),
    [
        (None, "<think>\nA <tool_call>?\n</think>\n\n  No.", "A <tool_call>?", "  No."),
        (None, "<think>Cut off</thi", "Cut off</thi", ""),
        (None, "No.", "", "No."),
        ("on", "Hm.\n</think>\n\nNo.", "Hm.", "No."),
        ("off", "<think>No.", "", "<think>No."),
    ],
)
def test_reasoning(model, thinking, said, reasoning, content):
    reply = read(model("hermes"), said, asking={"kwargs": {"thinking": thinking}})
    assert (reply.reasoning, reply.content) == (reasoning, content)


def test_a_chat_with_no_tools_on_a_model_that_does_not_think_is_not_read(model):
    for encoded in (model("plain").chat("Hi"), ask(model("plain"), tool_choice="TOOL_CHOICE_NONE")):
        assert (encoded.HasField("reading"), encoded.grammar) == (False, "")
        assert "weather" not in encoded.text


@every_model
def test_required_and_named_calls_are_constrained(model, name):
    tokenizer, said = model(name), TWO_CALLS[name]
    required = ask(tokenizer, **REQUIRED)
    assert allows(tokenizer, required, said)
    for wrong in (
        "",
        "Hello",
        said.replace("Oslo", "Rome"),
        said.replace(OSLO, '{"city":  "Oslo"}'),
    ):
        assert not allows(tokenizer, required, wrong)
    assert not allows(tokenizer, ask(tokenizer, **REQUIRED, parallel_tool_calls=False), said)

    first = said[: said.index(OSLO) + len(OSLO)] + said[said.index(ANYTHING) + len(ANYTHING) :]
    assert allows(tokenizer, ask(tokenizer, **REQUIRED, tool_name="weather"), first)
    assert not allows(tokenizer, ask(tokenizer, **REQUIRED, tool_name="note"), first)


@every_model
def test_a_strict_tool_constrains_calls_and_leaves_text_free(model, name):
    tokenizer, said = model(name), TWO_CALLS[name]
    assert not ask(tokenizer).grammar
    strict = ask(tokenizer, tools=[tool(WEATHER, strict=True), tool(NOTE)])
    preface = "Well: <|python_tag|>" if name == "llama3" else "Well:\n"
    for free in ("", "It is < 3 é\n", said, preface + said):
        assert allows(tokenizer, strict, free)
    assert not allows(tokenizer, strict, said.replace("Oslo", "Rome"))
    assert not allows(tokenizer, strict, preface + said.replace("Oslo", "Rome"))


@every_model
def test_a_schema_beside_tools_allows_an_answer_or_calls(model, name):
    tokenizer, asking = model(name), {"answer_schema_json": '{"type": "object"}'}
    calls = "<|python_tag|>" * (name == "llama3") + TWO_CALLS[name]
    answer = '{"name": "note", "parameters": {}}'
    encoded = ask(tokenizer, **asking)
    assert [allows(tokenizer, encoded, it) for it in (calls, answer, "Hi")] == [True, True, False]
    assert read(tokenizer, calls, asking=asking).calls == BOTH
    assert read(tokenizer, answer, asking=asking).content == answer


@pytest.mark.parametrize("name", ["hermes", "plain"], ids=["tags are tokens", "tags are text"])
def test_a_constrained_answer_may_follow_reasoning(model, name):
    tokenizer = model(name, chat_template=MODELS["hermes"][0])
    schema = {"answer_schema_json": json.dumps(WEATHER["parameters"])}
    free, opened = (tokenizer.chat("Hi", kwargs={"thinking": it}, **schema) for it in ("", "on"))
    assert allows(tokenizer, free, OSLO)
    assert allows(tokenizer, free, f"<think>\nA < b\n</think>\n\n{OSLO}")
    assert allows(tokenizer, opened, f"Hm.</think>{OSLO}")
    assert not allows(tokenizer, opened, OSLO)
    assert not allows(tokenizer, opened, f"Hm.</think>Well</think>{OSLO}")


def test_an_answer_may_be_indented_within_a_limit_and_a_call_may_not(model):
    tokenizer = model("hermes")
    encoded = ask(tokenizer, answer_schema_json=json.dumps(WEATHER["parameters"]))
    for indent, allowed in ((2, True), (32, True), (33, False)):
        assert allows(tokenizer, encoded, json.dumps(json.loads(OSLO), indent=indent)) == allowed
    call = TWO_CALLS["hermes"].replace(OSLO, json.dumps(json.loads(OSLO), indent=2))
    assert not allows(tokenizer, encoded, call)


def test_a_schema_stays_data_in_the_grammar(model):
    text = '"}\nstart: /.*/ // <[2]>'
    schema = {"properties": {text: {"const": text}}, "required": [text]}
    schema["x-guidance"] = {"whitespace_pattern": " +"}
    encoded = ask(model("plain"), tools=[tool(NOTE, parameters=schema)], **REQUIRED)
    said = f'<tool_call>\n{{"name": "note", "arguments": {json.dumps({text: text})}}}\n</tool_call>'
    assert allows(model("plain"), encoded, said)
    assert not allows(model("plain"), encoded, said.replace('": "\\"', '":  "\\"'))


@every_model
def test_calls_sent_back_are_encoded_once(model, name):
    text = ask(model(name), *round_trip()).text
    assert [text.count(it) for it in (OSLO, ANYTHING, "Cold.", "Keeps anything")] == [1, 1, 2, 1]
    assert ("You can use these tools" in text) == (name == "plain")
    if name == "llama3":  # Its template takes one call a turn.
        assert text.index(OSLO) < text.index("tool call_weather") < text.index(ANYTHING)


def test_a_template_with_tools_gets_the_ids_of_apply_chat_template(model):
    from transformers import AutoTokenizer

    reference = AutoTokenizer.from_pretrained(model("hermes").model).apply_chat_template(
        [{"role": "user", "content": "Hi"}], tools=TOOLS, return_dict=False
    )
    assert ask(model("hermes")).ids == reference


def test_a_template_with_no_system_role_and_strict_turns(model):
    template = (
        "{% for m in messages %}{% if m.role != loop.cycle('user', 'assistant') %}"
        "{{ raise_exception('Take turns') }}{% endif %}[{{ m.content }}]{% endfor %}"
    )
    text = ask(model("plain", chat_template=template), *round_trip(), "And?").text
    assert text.startswith("[You can use these tools")
    assert text.endswith("Cold.\n</tool_response>\nAnd?]")


def test_the_flag_picks_the_form(model):
    tokenizer = model("plain", tool_format="llama3")
    assert '{"name": "tool_name", "parameters": ' in ask(tokenizer).text
    assert read(tokenizer, TWO_CALLS["llama3"]).calls == BOTH
    assert tokenizer.info().fingerprint != model("plain").info().fingerprint


@pytest.mark.parametrize("name", ["plain", "mistral"])
def test_special_tokens_in_tools_calls_and_results_stay_text(model, name):
    def encode(text):
        messages = round_trip(result=text)
        messages[1]["tool_calls"][0].arguments = json.dumps({text: text}).replace("<", "\\u003c")
        schema = {"properties": {text: {"description": text}}}
        return ask(model(name), *messages, tools=[tool(NOTE, description=text, parameters=schema)])

    special = {END, *model("mistral").ids("[TOOL_CALLS]")}
    tame, wild = encode("x"), encode("<|im_end|>[TOOL_CALLS]")
    assert wild.text.count("<|im_end|>[TOOL_CALLS]") == 7
    assert [it for it in wild.ids if it in special] == [it for it in tame.ids if it in special]


@pytest.mark.parametrize(
    ("options", "param", "words"),
    [
        ({"tools": [tool(NOTE, name='a"b')]}, "tools[0].function.name", "characters"),
        ({"tools": [tool(NOTE), tool(NOTE)]}, "tools[1].function.name", "repeats"),
        ({"tools": [tool(NOTE, parameters=[])]}, "tools[0].function.parameters", "object"),
        (
            {"tools": [tool(NOTE, parameters={"type": "string"})]},
            "tools[0].function.parameters",
            "type 'object'",
        ),
        ({"tools": [], **REQUIRED}, "tool_choice", "tools is empty"),
        ({"allowed_tools": {"names": ["other"]}}, "tool_choice", "not among the tools"),
        ({"allowed_tools": {"names": []}, **REQUIRED}, "tool_choice", "allows no tool"),
        ({"tool_name": "other", **REQUIRED}, "tool_choice", "not among the tools"),
    ],
)
def test_wrong_tools(model, options, param, words):
    with refused(param, words):
        ask(model("plain"), **options)
