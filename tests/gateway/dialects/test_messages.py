"""POST /v1/messages, through the anthropic package where it can send the request."""

import itertools
import json
from typing import Literal

import anthropic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from anthropic.types.message_create_params import MessageCreateParamsBase
from pydantic import BaseModel, TypeAdapter

from lockstep.errors import LockstepError, OverloadedError
from lockstep_gateway.dialects.messages.request import MessagesBody
from tests.support.dialects import (
    BASES,
    COUNT_TOKENS,
    MESSAGES,
    MESSAGES_TOOLS,
    THINKS_AND_CALLS,
    events_of,
    without_id,
)
from tests.support.scripted import MAX_MODEL_LEN, MODEL
from tests.support.scripted_gateway import CHAT, HI, gateway_over
from tests.support.scripted_stack import byte_ids
from tests.support.tool_models import ANYTHING, OSLO, TOOLS, TWO_CALLS, WEATHER

EVENT = TypeAdapter(RawMessageStreamEvent)
BASE = BASES[MESSAGES]
FORMAT = {"type": "json_schema", "schema": WEATHER["parameters"]}
CACHED = {"cache_control": {"type": "ephemeral"}}
USE = {"type": "tool_use", "id": "c", "name": "note", "input": {}}
RESULT = {"type": "tool_result", "tool_use_id": "c", "content": [{"type": "text", "text": "No"}]}


class Place(BaseModel):
    city: Literal["Oslo", "Lima"]


def client_of(gateway, **key):
    return anthropic.Anthropic(base_url=str(gateway.http.base_url), max_retries=0, **key)


@pytest.fixture
def official(gateway):
    with client_of(gateway, api_key="unused") as client:
        yield client.messages


def ask(official, how="plain", **fields):
    fields = {"model": MODEL, **BASE, **fields}
    if how == "plain":
        return official.create(**fields)
    with official.stream(**fields) as stream:
        return stream.get_final_message()


def turn(role, *blocks):
    return {"role": role, "content": list(blocks)}


def error_of(response, status=400, kind="invalid_request_error"):
    assert response.status_code == status, response.text
    message = response.json()["error"]["message"]
    assert response.json() == {"type": "error", "error": {"type": kind, "message": message}}
    return message


@pytest.mark.parametrize("how", ["plain", "streamed"])
def test_a_tool_round_trip_has_the_ids_of_chat(official, gateway, generator, say, how):
    turns, messages = [*HI], [{"role": "system", "content": "Be brief."}, *HI]
    prompt = {"messages": turns, "tools": MESSAGES_TOOLS, "system": "Be brief."}

    def both():
        reply = ask(official, how, **prompt, extra_body={"seed": 7})
        chat = gateway.reply(CHAT, messages=messages, tools=TOOLS, seed=7, max_tokens=2000)
        ours, chats = generator.requests[-2:]
        assert (ours.prompt_ids, ours.sampling) == (chats.prompt_ids, chats.sampling)
        assert (reply.seed, reply.system_fingerprint) == (7, chat["system_fingerprint"])
        counted = official.count_tokens(model=MODEL, **prompt)
        assert counted.input_tokens == reply.usage.input_tokens == len(ours.prompt_ids)
        assert reply.usage.output_tokens == chat["usage"]["completion_tokens"]
        turns.append({"role": "assistant", "content": reply.content})
        messages.append(chat["choices"][0]["message"])
        return reply

    say(THINKS_AND_CALLS)
    reply = both()
    thought, text, *calls = reply.content
    assert (thought.thinking, text.text, reply.stop_reason) == ("Two.", "One moment.", "tool_use")
    inputs = [("weather", json.loads(OSLO)), ("note", json.loads(ANYTHING))]
    assert [(it.name, it.input) for it in calls] == inputs
    turns.append(turn("user", *(RESULT | {"tool_use_id": it.id} for it in calls)))
    messages += [{"role": "tool", "tool_call_id": it.id, "content": "No"} for it in calls]
    say("It is sunny.")
    reply = both()
    assert (reply.content[0].text, reply.stop_reason) == ("It is sunny.", "end_turn")


def test_parse(official, generator, say):
    say(OSLO)
    parsed = official.parse(model=MODEL, **BASE, output_format=Place)
    streamed = ask(official, "streamed", output_format=Place)
    assert parsed.parsed_output == streamed.parsed_output == Place(city="Oslo")
    assert '"Lima"' in generator.requests[0].constraint.grammar


@pytest.mark.parametrize(
    ("fields", "in_chat"),
    [
        ({"temperature": 0.5, "top_k": 3, "top_p": 0.9},) * 2,
        ({"thinking": {"type": "disabled"}}, {"reasoning_effort": "none"}),
        (
            {"thinking": {"type": "enabled", "budget_tokens": 1024}},
            {"chat_template_kwargs": {"enable_thinking": True}},
        ),
        (
            {"output_config": {"format": FORMAT}},
            {"response_format": {"type": "json_schema", "json_schema": FORMAT}},
        ),
        ({"tool_choice": {"type": "none"}}, {"tool_choice": "none"}),
        (
            {"tool_choice": {"type": "any", "disable_parallel_tool_use": True}},
            {"tool_choice": "required", "parallel_tool_calls": False},
        ),
        (
            {"tool_choice": {"type": "tool", "name": "note"}},
            {"tool_choice": {"type": "function", "function": {"name": "note"}}},
        ),
        (
            {"messages": [*HI, *HI, {"role": "assistant", "content": "Well,"}]},
            {
                "messages": [
                    {"role": "user", "content": "Hi\nHi"},
                    {"role": "assistant", "content": "Well,"},
                ],
                "continue_final_message": True,
            },
        ),
        (
            {
                "messages": [
                    turn("user", RESULT | {"is_error": True}, {"type": "text", "text": "Hi"})
                ]
            },
            {"messages": [{"role": "tool", "tool_call_id": "c", "content": "Error: No"}, *HI]},
        ),
        (
            {
                "tools": [it | CACHED | {"type": "custom"} for it in MESSAGES_TOOLS],
                "metadata": {"user_id": "a"},
                "output_config": {"effort": "high"},
                "thinking": {"type": "adaptive"},
                "system": [],
            },
            {},
        ),
    ],
)
def test_the_generator_is_asked_what_chat_asks(gateway, generator, say, fields, in_chat):
    say("a")
    gateway.reply(MESSAGES, **BASE | {"tools": MESSAGES_TOOLS, "seed": 1} | fields)
    gateway.reply(CHAT, **BASE | {"tools": TOOLS, "seed": 1} | in_chat)
    ours, chats = map(without_id, generator.requests)
    assert ours == chats


@pytest.mark.parametrize(
    "said", ["", "é😀 b", "<think>a</think>", THINKS_AND_CALLS, TWO_CALLS["hermes"] + "After."]
)
@pytest.mark.parametrize("max_tokens", [60, 500])
def test_a_stream_adds_up_to_the_plain_reply(official, gateway, generator, say, said, max_tokens):
    say(said)
    fields = {"tools": MESSAGES_TOOLS, "max_tokens": max_tokens}
    plain = Message.model_validate(gateway.reply(MESSAGES, **BASE | fields, seed=1))
    for size in (1, 1000):
        generator.message_sizes = lambda size=size: itertools.repeat(size)
        streamed = ask(official, "streamed", **fields, extra_body={"seed": 1})
        for name in ("content", "stop_reason", "stop_sequence", "usage"):
            assert streamed.model_dump(include={name}, exclude_none=True) == plain.model_dump(
                include={name}, exclude_none=True
            )
        events = map(EVENT.validate_python, events_of(gateway, MESSAGES, **BASE | fields))
        order = [
            it for it, _ in itertools.groupby((e.type, getattr(e, "index", None)) for e in events)
        ]
        steps = itertools.product(range(len(plain.content)), ("start", "delta", "stop"))
        blocks = [(f"content_block_{step}", index) for index, step in steps]
        assert order == [
            ("message_start", None),
            *blocks,
            ("message_delta", None),
            ("message_stop", None),
        ]


@pytest.mark.parametrize("how", ["plain", "streamed"])
def test_stop_reasons(official, say, how):
    say("ab, cd")
    reply = ask(official, how, stop_sequences=[","])
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == (
        "ab",
        "stop_sequence",
        ",",
    )
    assert ask(official, how, max_tokens=1).stop_reason == "max_tokens"


@pytest.mark.parametrize("how", ["plain", "streamed"])
def test_arguments_that_are_not_json_are_kept_and_can_be_sent_back(official, gateway, say, how):
    say('<tool_call>\n{"name": "note", "arguments": {"a": oops}}\n</tool_call>')
    (call,) = ask(official, how, tools=MESSAGES_TOOLS).content
    assert call.input == {"INVALID_JSON": '{"a": oops}'}
    back = [*HI, turn("assistant", call.to_dict()), turn("user", RESULT)]
    ids = gateway.reply(MESSAGES, **BASE | {"messages": back}, return_token_ids=True)[
        "prompt_token_ids"
    ]
    assert "INVALID_JSON" not in (prompt := gateway.reply("/detokenize", tokens=ids)["prompt"])
    assert "oops" in prompt


def test_max_tokens_may_pass_the_context_but_the_prompt_may_not(gateway, generator):
    generator.says = byte_ids("a")
    body = {"messages": [{"role": "user", "content": "a" * 8100}], "max_tokens": 1000}
    reply = gateway.reply(MESSAGES, **body)
    assert reply["stop_reason"] == "model_context_window_exceeded"
    assert reply["usage"]["input_tokens"] + reply["usage"]["output_tokens"] == MAX_MODEL_LEN
    too_long = gateway.post(MESSAGES, body | {"system": "a" * 100})
    assert "maximum context length" in error_of(too_long)


def test_an_input_keeps_its_digits(official, say):
    say(f'<tool_call>\n{{"name": "note", "arguments": {{"a":\n{10**30 + 1}}}}}\n</tool_call>')
    assert ask(official, tools=MESSAGES_TOOLS).content[0].input == {"a": 10**30 + 1}


def test_thinking_can_be_omitted_and_fails_past_its_budget(official, say):
    say("<think>abc</think>d")
    reply = ask(official, thinking={"type": "enabled", "budget_tokens": 5, "display": "omitted"})
    assert [it.type for it in reply.content] == ["text"]
    assert reply.usage.output_tokens_details.thinking_tokens == 5
    for how in ("plain", "streamed"):
        with pytest.raises(anthropic.APIStatusError, match=r"thinking\.budget_tokens"):
            ask(official, how, thinking={"type": "enabled", "budget_tokens": 4})


def test_cache_reads_are_told_apart_when_the_request_asks_for_caching(official, generator, say):
    say("a")
    generator.cached_tokens = lambda request: 16
    block = {"type": "text", "text": "Hi"}
    whole = ask(official, messages=[turn("user", block)]).usage
    split = ask(official, messages=[turn("user", block | CACHED)]).usage
    assert (whole.cache_read_input_tokens, split.cache_read_input_tokens) == (0, 16)
    assert split.input_tokens == whole.input_tokens - 16


def test_errors_have_anthropics_shape(official, gateway, generator):
    with pytest.raises(anthropic.NotFoundError) as caught:
        ask(official, model="claude")
    assert caught.value.request_id.startswith("req_")
    assert "claude" in error_of(caught.value.response, 404, "not_found_error")
    assert "batches" in error_of(gateway.post(f"{MESSAGES}/batches", {}), 404, "not_found_error")
    assert "valid JSON" in error_of(gateway.http.post(f"{MESSAGES}/", content="{"))
    generator.refusal = lambda request: OverloadedError("Busy.")
    assert error_of(gateway.post(MESSAGES, BASE | {"stream": True}), 429, "rate_limit_error")


def test_a_failure_mid_stream(official, generator):
    generator.says, generator.pause_after = byte_ids("a"), 1
    generator.failure = LockstepError("Broken.")
    stream = official.create(model=MODEL, **BASE, stream=True)
    generator.resume()
    with pytest.raises(anthropic.APIStatusError) as caught:
        list(stream)
    error = caught.value.body["error"]
    assert (caught.value.status_code, error["type"]) == (200, "api_error")
    assert "Broken." in error["message"]


def test_the_key_may_come_in_either_header(stack, say):
    say("a")
    with gateway_over(stack, api_key="secret") as gateway:
        for key in ({"api_key": "secret"}, {"auth_token": "secret"}):
            with client_of(gateway, **key) as client:
                assert ask(client.messages).content[0].text == "a"
        for headers in ({}, {"x-api-key": "wrong"}, {"x-api-key": ""}):
            response = gateway.http.post(MESSAGES, json=BASE, headers=headers)
            assert "API key" in error_of(response, 401, "authentication_error")


@pytest.mark.parametrize("path", [MESSAGES, COUNT_TOKENS])
@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": [turn("user", {"type": "image"})]}, "messages[0].content[0].type"),
        ({"messages": [turn("user", USE)]}, "messages[0].content[0].type"),
        ({"messages": [turn("assistant", USE | {"name": "a b"})]}, "messages[0].content[0].name"),
        ({"messages": [turn("assistant", USE | {"input": "a"})]}, "messages[0].content[0].input"),
        (
            {"messages": [turn("user", RESULT | {"content": [{"type": "image"}]})]},
            "messages[0].content[0].content[0].type",
        ),
        ({"system": 5}, "system"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools[0].type"),
        ({"tools": [{"name": "a"}]}, "tools[0].input_schema"),
        ({"tools": [{"name": "a", "input_schema": {"type": "string"}}]}, "tools[0].input_schema"),
        ({"tool_choice": "auto"}, "tool_choice"),
        ({"thinking": {"type": "between_tools"}}, "thinking.type"),
        ({"output_config": {"effort": "low"}}, "output_config.effort"),
        ({"mcp_servers": [{"name": "a"}]}, "mcp_servers"),
    ],
)
def test_a_refusal_names_the_field_as_it_was_sent(gateway, path, fields, param):
    assert error_of(gateway.post(path, BASE | fields)).startswith(f"{param} ")


def test_refusals_of_the_answers_limits(gateway):
    assert error_of(gateway.post(MESSAGES, {"messages": HI})) == "max_tokens is required."
    assert error_of(gateway.post(MESSAGES, BASE | {"max_tokens": -1})).startswith("max_tokens ")
    many = BASE | {"stop_sequences": ["a"] * 33}
    assert error_of(gateway.post(MESSAGES, many)).startswith("stop_sequences has 33")


def test_each_field_of_the_package_is_taken_refused_or_without_effect(gateway):
    without_effect = {
        *("diagnostics", "inference_geo", "metadata", "service_tier", "speed"),
        *("user_profile_id", "workspace_id"),
    }
    others = MessageCreateParamsBase.__annotations__.keys() - MessagesBody.model_fields.keys()
    for name in others - without_effect:
        assert error_of(gateway.post(MESSAGES, BASE | {name: "a"})).startswith(name)
