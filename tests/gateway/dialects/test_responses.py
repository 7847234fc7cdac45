"""POST /v1/responses, through the openai package where it can send the request."""

import itertools
from typing import Literal

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from openai.types.responses.response_create_params import ResponseCreateParamsBase
from pydantic import BaseModel, TypeAdapter

from lockstep.errors import LockstepError
from lockstep_gateway.dialects.responses.request import ResponsesBody
from tests.support.dialects import (
    RESPONSES,
    RESPONSES_TOOLS,
    THINKS_AND_CALLS,
    events_of,
    without_id,
)
from tests.support.scripted import MODEL
from tests.support.scripted_gateway import CHAT, HI, error_of
from tests.support.scripted_stack import byte_ids
from tests.support.tool_models import ANYTHING, OSLO, TOOLS, TWO_CALLS, WEATHER

EVENT = TypeAdapter(ResponseStreamEvent)
LOGPROBS = ["message.output_text.logprobs"]
NAMED = {"type": "function", "name": "note"}
NAMED_IN_CHAT = {"type": "function", "function": {"name": "note"}}
SCHEMA = {"name": "weather", "schema": WEATHER["parameters"]}
CALL = {"type": "function_call", "call_id": "c", "name": "note", "arguments": "{}"}


class Place(BaseModel):
    city: Literal["Oslo", "Lima"]


@pytest.fixture
def official(gateway):
    url = str(gateway.http.base_url.join("/v1"))
    with openai.OpenAI(base_url=url, api_key="unused", max_retries=0) as client:
        yield client


def ask(official, how, **fields):
    if how == "plain":
        return official.responses.create(model=MODEL, **fields)
    with official.responses.stream(model=MODEL, **fields) as stream:
        return stream.get_final_response()


@pytest.mark.parametrize("how", ["plain", "streamed"])
def test_a_tool_round_trip_has_the_ids_of_chat(official, gateway, say, how):
    extra = {"seed": 7, "return_token_ids": True}
    fields = {"tools": RESPONSES_TOOLS, "instructions": "Be brief.", "extra_body": extra}
    items, messages = [*HI], [{"role": "system", "content": "Be brief."}, *HI]

    def both():
        response = ask(official, how, input=items, **fields)
        chat = gateway.reply(CHAT, messages=messages, tools=TOOLS, **extra)
        assert response.prompt_token_ids == chat["prompt_token_ids"]
        assert response.token_ids == chat["choices"][0]["token_ids"]
        assert (response.seed, response.system_fingerprint) == (7, chat["system_fingerprint"])
        assert response.usage.total_tokens == chat["usage"]["total_tokens"]
        counted = official.responses.input_tokens.count(input=items, **fields)
        assert counted.input_tokens == len(response.prompt_token_ids)
        items.extend(response.output)
        messages.append(chat["choices"][0]["message"])
        return response

    say(THINKS_AND_CALLS)
    response = both()
    reasoning, _, *calls = response.output
    assert (reasoning.content[0].text, response.output_text) == ("Two.", "One moment.")
    assert response.usage.output_tokens_details.reasoning_tokens == 2 + len("\nTwo.\n")
    assert [(it.name, it.arguments) for it in calls] == [("weather", OSLO), ("note", ANYTHING)]
    for call in calls:
        items.append({"type": "function_call_output", "call_id": call.call_id, "output": "Sun"})
        messages.append({"role": "tool", "tool_call_id": call.call_id, "content": "Sun"})
    say("It is sunny.")
    assert both().output_text == "It is sunny."
    ids = [it.id for it in items if not isinstance(it, dict)]
    assert len(set(ids)) == len(ids) == 5


def test_reasoning_can_come_back_as_its_encrypted_content_alone(official, generator, say):
    say("<think>Hm, é.</think>a")
    thought, message = ask(
        official, "streamed", input="Hi", include=["reasoning.encrypted_content"]
    ).output
    bare = {"type": "reasoning", "summary": [], "encrypted_content": thought.encrypted_content}
    for item in (thought, bare, bare | {"encrypted_content": None}):
        ask(official, "plain", input=[*HI, item, message, *HI])
    whole, encoded, without = (it.prompt_ids for it in generator.requests[1:])
    assert whole == encoded != without
    with pytest.raises(openai.BadRequestError, match="not written by Lockstep"):
        ask(official, "plain", input=[bare | {"encrypted_content": "lockstep:é"}])


def test_parse(official, generator, say):
    say(OSLO)
    parsed = official.responses.parse(model=MODEL, input="Hi", text_format=Place)
    streamed = ask(official, "streamed", input="Hi", text_format=Place)
    assert parsed.output_parsed == streamed.output_parsed == Place(city="Oslo")
    assert '"Lima"' in generator.requests[0].constraint.grammar


@pytest.mark.parametrize(
    ("fields", "in_chat"),
    [
        ({"max_output_tokens": 3, "top_p": 0.5}, {"max_tokens": 3, "top_p": 0.5}),
        ({"top_logprobs": 2}, {"logprobs": True, "top_logprobs": 2}),
        ({"reasoning": {"effort": "none"}}, {"reasoning_effort": "none"}),
        ({"reasoning": {"effort": "medium", "summary": "auto"}}, {}),
        (
            {"text": {"format": {"type": "json_object"}}},
            {"response_format": {"type": "json_object"}},
        ),
        (
            {"text": {"format": {"type": "json_schema", **SCHEMA}}},
            {"response_format": {"type": "json_schema", "json_schema": SCHEMA}},
        ),
        ({"tool_choice": "required", "parallel_tool_calls": False},) * 2,
        ({"tool_choice": NAMED}, {"tool_choice": NAMED_IN_CHAT}),
        (
            {"tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [NAMED]}},
            {
                "tool_choice": {
                    "type": "allowed_tools",
                    "allowed_tools": {"mode": "auto", "tools": [NAMED_IN_CHAT]},
                }
            },
        ),
        (
            {
                "input": [
                    {"role": "developer", "content": [{"type": "input_text", "text": "a"}] * 2}
                ]
            },
            {"messages": [{"role": "developer", "content": "a\na"}]},
        ),
        (
            {"input": [*HI, *HI, *[{"role": "assistant", "content": "a"}] * 2]},
            {"messages": [*HI, *HI, *[{"role": "assistant", "content": "a"}] * 2]},
        ),
        (
            {
                "store": True,
                "include": ["reasoning.encrypted_content"],
                "truncation": "disabled",
                "background": False,
                "previous_response_id": None,
                "text": {"format": {"type": "text"}, "verbosity": "medium"},
                "metadata": {"a": "b"},
                "stream_options": {"include_obfuscation": False},
            },
            {},
        ),
    ],
)
def test_the_generator_is_asked_what_chat_asks(gateway, generator, say, fields, in_chat):
    say("a")
    gateway.reply(RESPONSES, **{"input": "Hi", "tools": RESPONSES_TOOLS, "seed": 1} | fields)
    gateway.reply(CHAT, **{"messages": HI, "tools": TOOLS, "seed": 1} | in_chat)
    ours, chats = map(without_id, generator.requests)
    assert ours == chats


@pytest.mark.parametrize(
    "said", ["", "é😀 b", "<think>a</think>", THINKS_AND_CALLS, TWO_CALLS["hermes"] + "After."]
)
@pytest.mark.parametrize("fields", [{}, {"top_logprobs": 1}, {"max_output_tokens": 60}])
def test_events_come_in_order_and_add_up_to_the_plain_reply(gateway, generator, say, said, fields):
    say(said)
    body = {"input": "Hi", "tools": RESPONSES_TOOLS, "seed": 1, **fields}
    plain = gateway.reply(RESPONSES, **body)
    Response.model_validate(plain)
    for size in (1, 1000):
        generator.message_sizes = lambda size=size: itertools.repeat(size)
        events = events_of(gateway, RESPONSES, **body)
        assert [EVENT.validate_python(it).sequence_number for it in events] == [*range(len(events))]
        final = events[-1]["response"]
        assert final | {"id": plain["id"], "created_at": plain["created_at"]} == plain
        expected = ["created", "in_progress"]
        for index, item in enumerate(plain["output"]):
            own = [it for it in events if it.get("output_index") == index]
            expected += check_item(item, own)
        kinds = [it["type"].removeprefix("response.") for it in events if "delta" not in it]
        assert kinds == [*expected, plain["status"]]


def check_item(item, events):
    """Returns the types that its events must have, without the deltas."""
    deltas = [it for it in events if "delta" in it]
    text = "".join(it["delta"] for it in deltas)
    assert (events[0]["item"]["status"], events[-1]["item"]) == ("in_progress", item)
    assert {it["item_id"] for it in events[1:-1]} == {item["id"]}
    if item["type"] == "function_call":
        assert text == events[-2]["arguments"] == item["arguments"]
        return ["output_item.added", "function_call_arguments.done", "output_item.done"]
    (part,) = item["content"]
    assert (text, events[-3]["text"], events[-2]["part"]) == (part["text"], part["text"], part)
    assert [entry for it in deltas for entry in it.get("logprobs", [])] == part.get("logprobs", [])
    inner = ["content_part.added", f"{part['type']}.done", "content_part.done"]
    return ["output_item.added", *inner, "output_item.done"]


@pytest.mark.parametrize("said", ["Hello", TWO_CALLS["hermes"]])
def test_logprobs_are_those_of_chat(gateway, say, said):
    say(said)
    reply = gateway.reply(RESPONSES, input="Hi", tools=RESPONSES_TOOLS, include=LOGPROBS)
    (choice,) = gateway.reply(CHAT, messages=HI, tools=TOOLS, logprobs=True)["choices"]
    assert reply["output"][0]["content"][0]["logprobs"] == choice["logprobs"]["content"]


def test_an_answer_that_is_cut_off_is_incomplete(official, say):
    say(TWO_CALLS["hermes"])
    response = ask(official, "plain", input="Hi", tools=RESPONSES_TOOLS, max_output_tokens=100)
    assert (response.status, response.incomplete_details.reason) == (
        "incomplete",
        "max_output_tokens",
    )
    assert [it.status for it in response.output] == ["completed", "incomplete"]
    assert ask(official, "plain", input=[*HI, *response.output]).status == "completed"


def test_a_failure_mid_stream(official, gateway, generator):
    def fail_after_a_token():
        generator.reset()
        generator.says, generator.pause_after = byte_ids("a"), 1
        generator.failure = LockstepError("Broken.")

    fail_after_a_token()
    stream = official.responses.create(model=MODEL, input="Hi", stream=True)
    generator.resume()
    with pytest.raises(openai.APIError, match="Broken"):
        list(stream)

    fail_after_a_token()
    with gateway.http.stream("POST", RESPONSES, json={"input": "Hi", "stream": True}) as response:
        generator.resume()
        lines = [it for it in response.iter_lines() if it.startswith("data: ")]
    error, failed = (EVENT.validate_json(it.removeprefix("data: ")) for it in lines[-2:])
    assert (error.type, error.message) == ("error", failed.response.error.message)
    assert (failed.response.status, failed.response.error.code) == ("failed", "server_error")


def test_the_reply_repeats_numbers_of_any_size(gateway, say):
    say("a")
    tool = NAMED | {"parameters": {"type": "object", "x-limit": 10**30}}
    assert gateway.reply(RESPONSES, input="Hi", tools=[tool])["tools"] == [tool]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"conversation": {"id": "c"}}, "conversation"),
        ({"background": True}, "background"),
        ({"truncation": "auto"}, "truncation"),
        ({"reasoning": {"effort": "high"}}, "reasoning.effort"),
        ({"text": {"verbosity": "low"}}, "text.verbosity"),
        ({"text": {"format": {"type": "grammar"}}}, "text.format.type"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ({"tools": TOOLS}, "tools[0].function"),
        ({"tools": [NAMED | {"name": "a b"}]}, "tools[0].name"),
        ({"tools": [NAMED | {"parameters": {"type": "string"}}]}, "tools[0].parameters"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice.type"),
        ({"tool_choice": NAMED}, "tool_choice"),
        ({"input": None}, "input"),
        ({"input": []}, "input"),
        ({"input": "a" * 9000}, "input"),
        ({"input": "\ud800"}, "input"),
        ({"input": ["Hi"]}, "input[0]"),
        ({"input": [{"id": "msg_1"}]}, "input[0].type"),
        ({"input": [{"role": "tool", "content": "a"}]}, "input[0].role"),
        ({"input": [HI[0] | {"content": [{"type": "input_image"}]}]}, "input[0].content[0].type"),
        (
            {"input": [{"type": "reasoning", "encrypted_content": "a"}]},
            "input[0].encrypted_content",
        ),
        (
            {"input": [{"role": "assistant", "content": "", "tool_calls": [CALL]}]},
            "input[0].tool_calls",
        ),
        ({"input": [*HI, CALL, CALL | {"name": "a b"}]}, "input[2].name"),
        ({"input": [*HI, CALL | {"call_id": None}]}, "input[1].call_id"),
        ({"max_output_tokens": -1}, "max_output_tokens"),
        ({"max_output_tokens": 9000}, "max_output_tokens"),
        ({"max_output_tokens": 1, "max_tokens": 2}, "max_tokens"),
        ({"top_logprobs": 21}, "top_logprobs"),
        ({"metadata": {"a": float("nan")}}, "metadata"),
        ({"messages": HI}, "messages"),
    ],
)
def test_a_refusal_names_the_field_as_it_was_sent(gateway, fields, param):
    error = error_of(gateway.post(RESPONSES, {"input": "Hi"} | fields))
    assert error["param"] == param
    assert param in error["message"] or "maximum context length" in error["message"]


def test_each_field_of_the_package_is_taken_refused_or_without_effect(gateway):
    without_effect = {
        *("access_programs", "background_options", "image", "max_tool_calls", "prompt_cache_key"),
        *("prompt_cache_retention", "safety_identifier", "service_tier", "storage_routing"),
        *("store", "user"),
    }
    others = ResponseCreateParamsBase.__annotations__.keys() - ResponsesBody.model_fields.keys()
    for name in others - without_effect:
        assert error_of(gateway.post(RESPONSES, {"input": "Hi", name: "a"}))["param"] == name
