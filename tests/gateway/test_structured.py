"""Structured output, tool calls and reasoning, from HTTP down to a scripted generator."""

import json
import random
from functools import partial

import openai
import pytest

from lockstep import Chat, Client
from lockstep.errors import InvalidRequestError
from lockstep.v1.generator_pb2 import Choices, Constraint
from tests.support.scripted import END_TOKEN, MODEL
from tests.support.scripted_gateway import CHAT, COMPLETIONS, HI, error_of, gateway_over
from tests.support.scripted_stack import scripted_stack
from tests.support.tool_models import (
    ANYTHING,
    OSLO,
    TOOLS,
    TWO_CALLS,
    WEATHER,
    write_tool_tokenizer,
)

SCHEMA = WEATHER["parameters"]
AS_SCHEMA = {"type": "json_schema", "json_schema": {"name": "weather", "schema": SCHEMA}}
SAID = f"<think>\nTwo.\n</think>\n\nOne moment.\n{TWO_CALLS['hermes']}"
BOTH = [{"name": "weather", "arguments": OSLO}, {"name": "note", "arguments": ANYTHING}]


@pytest.fixture(scope="module")
def byte_level(tmp_path_factory):
    folder, write = tmp_path_factory.mktemp("hermes"), partial(write_tool_tokenizer, "hermes")
    with scripted_stack(folder, write) as stack, gateway_over(stack) as gateway:
        yield stack, gateway


@pytest.fixture
def say(gateway, generator):
    def script(text):
        generator.says = [*gateway.reply("/tokenize", prompt=text)["tokens"], END_TOKEN]

    return script


@pytest.fixture
def official(gateway):
    url = str(gateway.http.base_url.join("/v1"))
    with openai.OpenAI(base_url=url, api_key="unused", max_retries=0) as client:
        yield client.chat.completions


def answer(gateway, **body):
    return gateway.reply(CHAT, **{"messages": HI, "tools": TOOLS, "seed": 1, **body})["choices"]


@pytest.mark.parametrize(
    ("fields", "constraint"),
    [
        ({"response_format": {"type": "text"}, "structured_outputs": {"regex": None}}, {}),
        ({"response_format": {"type": "json_object"}}, {"json_schema": '{"type": "object"}'}),
        ({"response_format": AS_SCHEMA}, {"json_schema": json.dumps(SCHEMA)}),
        ({"structured_outputs": {"json": SCHEMA}}, {"json_schema": json.dumps(SCHEMA)}),
        ({"structured_outputs": {"json": "{}"}}, {"json_schema": "{}"}),
        ({"structured_outputs": {"regex": ""}}, {"regex": ""}),
        ({"structured_outputs": {"choice": ["a", "b"]}}, {"choice": Choices(texts=["a", "b"])}),
        ({"structured_outputs": {"grammar": 'start: "a"'}}, {"grammar": 'start: "a"'}),
    ],
)
def test_the_constraint_reaches_the_generator(gateway, generator, fields, constraint):
    gateway.reply(COMPLETIONS, prompt="Hi", max_tokens=1, **fields)
    (request,) = generator.requests
    assert request.constraint == Constraint(**constraint)
    assert request.HasField("constraint") == bool(constraint)


def test_only_json_leaves_room_for_reasoning(gateway, generator, say):
    say("<think>a</think>{}")
    (choice,) = answer(gateway, tools=[], response_format={"type": "json_object"})
    assert (choice["message"]["reasoning_content"], choice["message"]["content"]) == ("a", "{}")
    assert "%json" in generator.requests[-1].constraint.grammar
    (choice,) = answer(gateway, tools=[], structured_outputs={"regex": ".*"})
    assert choice["message"]["content"] == "<think>a</think>{}"
    assert generator.requests[-1].constraint.regex == ".*"


def test_calls_and_their_ids_follow_from_the_request(gateway, say):
    say(SAID)
    first, second = answer(gateway, n=2)
    message = first["message"]
    assert (message["reasoning_content"], message["content"]) == ("Two.", "One moment.")
    assert [call["function"] for call in message["tool_calls"]] == BOTH
    assert first["finish_reason"] == "tool_calls"
    assert answer(gateway) == [first]
    choices = [first, second, *answer(gateway, seed=2), *answer(gateway, messages=HI * 2)]
    assert len({call["id"] for it in choices for call in it["message"]["tool_calls"]}) == 8


@pytest.mark.parametrize("seed", range(6))
def test_the_official_stream_helper_rebuilds_the_plain_reply(official, generator, say, seed):
    """transformers #45419: in runs of any length, as speculation makes them."""
    say(SAID if seed % 2 else TWO_CALLS["hermes"])
    rng = random.Random(seed)
    generator.message_sizes = lambda: iter(lambda: rng.randint(1, 9), None)
    ask = {"model": MODEL, "messages": HI, "tools": TOOLS, "seed": seed, "n": 2}
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in official.create(**ask, stream=True):
        state.handle_chunk(chunk)
    streamed = state.get_final_completion().choices
    for plain, joined in zip(official.create(**ask).choices, streamed, strict=True):
        fields = joined.message.model_dump(exclude_none=True)
        for call in fields["tool_calls"]:
            del call["index"]
        assert fields == plain.message.model_dump(exclude_none=True)
        assert (plain.message.content is None) == (seed % 2 == 0)
        assert joined.finish_reason == plain.finish_reason == "tool_calls"


def test_calls_sent_back_with_null_content_are_encoded_once(gateway, generator, say):
    """vLLM #32152."""
    say(TWO_CALLS["hermes"])
    message = answer(gateway)[0]["message"]
    assert message["content"] is None
    call_id = message["tool_calls"][0]["id"]
    messages = [*HI, message, {"role": "tool", "tool_call_id": call_id, "content": "Cold."}]
    answer(gateway, messages=messages)
    ids = list(generator.requests[-1].prompt_ids)
    assert gateway.reply("/tokenize", messages=messages, tools=TOOLS)["tokens"] == ids
    prompt = gateway.reply("/detokenize", tokens=ids)["prompt"]
    assert f"assistant :{TWO_CALLS['hermes']}<|im_end|><|im_start|>tool {call_id}:Cold." in prompt


def test_a_reply_cut_off_anywhere_can_be_sent_back(gateway, generator, say):
    """vLLM #47761."""
    say(SAID)
    calls_cut = 0
    for max_tokens in range(0, len(generator.says), 4):
        (choice,) = answer(gateway, max_tokens=max_tokens)
        assert choice["finish_reason"] == "length"
        answer(gateway, messages=[*HI, choice["message"], *HI], max_tokens=1)
        for call in choice["message"].get("tool_calls", ()):
            calls_cut += call["function"] not in BOTH
    assert calls_cut > 3


def test_reasoning_has_both_its_names(official, stack, say):
    """vLLM #38488."""
    say("<think>Two.</think>No.")
    ask = {"model": MODEL, "messages": HI}
    message = official.create(**ask).choices[0].message
    assert (message.reasoning, message.reasoning_content) == ("Two.", "Two.")
    deltas = [chunk.choices[0].delta for chunk in official.create(**ask, stream=True)]
    assert all(it.reasoning == it.reasoning_content for it in deltas)
    assert "".join(it.reasoning or "" for it in deltas) == "Two."
    hidden = official.create(**ask, extra_body={"include_reasoning": False}).choices[0].message
    assert (hidden.reasoning, hidden.reasoning_content, hidden.content) == (None, None, "No.")
    with Client(**stack.addresses) as client:
        turn = client.generate(Chat(HI)).choices[0].message
    assert (turn["reasoning"], turn["reasoning_content"]) == ("Two.", "Two.")


def allowing(mode, *names):
    tools = [{"type": "function", "function": {"name": name}} for name in names]
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_allowed_tools(gateway, generator, say, mode):
    say(TWO_CALLS["hermes"].partition("\n<tool_call>")[0])
    (choice,) = answer(gateway, tool_choice=allowing(mode, "weather"))
    assert [call["function"] for call in choice["message"]["tool_calls"]] == BOTH[:1]
    (request,) = generator.requests
    assert request.prompt_ids == gateway.reply("/tokenize", messages=HI, tools=TOOLS)["tokens"]
    assert ["weather" in request.constraint.grammar, "note" in request.constraint.grammar] == [
        True,
        False,
    ]


@pytest.mark.parametrize("tokens_before", [3, 35, 68])
def test_a_reply_survives_the_loss_of_its_tokenizer(stack, generator, say, tokens_before):
    """In the reasoning, in a call's name, and in its arguments."""
    say(SAID)
    chat = Chat(HI, tools=TOOLS)
    with Client(**stack.addresses) as client:
        (whole,) = client.generate(chat, seed=1).choices
        generator.pause_after = tokens_before
        with client.stream(chat, seed=1) as stream:
            choice = next(stream)
            while len(choice.tokens) < tokens_before:
                choice.extend(next(stream))
            stack.stop("tokenizer")
            stack.start_tokenizer()
            generator.resume()
            for part in stream:
                choice.extend(part)
        assert client.status().resumes["tokenizer"] == 1
        assert choice == whole
        assert TWO_CALLS["hermes"] in client.encode(Chat([*HI, choice.message])).text


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"response_format": AS_SCHEMA}, "response_format"),
        ({"structured_outputs": {"regex": "("}}, "structured_outputs"),
        ({"tools": TOOLS, "tool_choice": "required", "response_format": AS_SCHEMA}, "tools"),
    ],
)
def test_a_refused_constraint_names_the_field_that_was_sent(gateway, generator, fields, param):
    generator.refusal = lambda request: InvalidRequestError("The constraint is bad.", "constraint")
    error = error_of(gateway.post(CHAT, {"messages": HI, **fields}))
    assert (error["param"], error["message"]) == (param, f"The {param} is bad.")


WRONG = {
    "response_format.type": [{"response_format": {"type": "xml"}}],
    "response_format.json_schema": [{"response_format": {"type": "json_schema"}}],
    "response_format.json_schema.schema": [
        {"response_format": AS_SCHEMA | {"json_schema": {"schema": it}}}
        for it in ([], {"const": float("nan")}, {"const": "\ud800"})
    ],
    "structured_outputs": [
        {"structured_outputs": {"regex": "a", "choice": ["a"]}},
        {"structured_outputs": {"structural_tag": "a"}},
        {"structured_outputs": {"json": "{"}},
        {"structured_outputs": {"regex": "a"}, "response_format": AS_SCHEMA},
        {"structured_outputs": {"regex": "a"}, "tools": TOOLS},
    ],
    "structured_outputs.choice[1]": [{"structured_outputs": {"choice": ["a", 1]}}],
    "tools[0]": [{"tools": [1]}],
    "tools[0].type": [{"tools": [{"type": "custom"}]}],
    "tools[0].function.name": [{"tools": [{"function": it}]} for it in ({}, {"name": "a b"})],
    "tool_choice": [{"tool_choice": it} for it in ("any", 7, "required")],
    "tool_choice.allowed_tools": [{"tool_choice": {"type": "allowed_tools"}}],
    "tool_choice.allowed_tools.mode": [{"tool_choice": allowing("none")}],
    "tool_choice.allowed_tools.tools[0].function.name": [{"tool_choice": allowing("auto", 1)}],
    "tool_choice.function.name": [{"tools": TOOLS, "tool_choice": {"function": {"name": ""}}}],
    "messages[0].tool_calls": [{"messages": [HI[0] | {"tool_calls": TOOLS}]}],
}


@pytest.mark.parametrize(
    ("param", "fields"),
    [(param, it) for param, cases in WRONG.items() for it in cases],
)
def test_wrong_fields(gateway, param, fields):
    error = error_of(gateway.post(CHAT, {"messages": HI, **fields}))
    assert error["param"] == param
    assert param in error["message"]
