"""What the dialects get from going the way that a chat goes: extensions, limits and accounts."""

import pytest

from lockstep_gateway.dialects import writer
from tests.support.dialects import (
    BASES,
    MESSAGES,
    MESSAGES_TOOLS,
    RESPONSES,
    events_of,
    without_id,
)
from tests.support.scripted import MODEL
from tests.support.scripted_gateway import CHAT, HI, gateway_over
from tests.support.tool_models import TWO_CALLS

each_dialect = pytest.mark.parametrize("path", [RESPONSES, MESSAGES])


def refusal(gateway, path, **fields):
    response = gateway.post(path, BASES[path] | fields)
    assert response.status_code == 400
    return response.json()["error"]["message"]


@each_dialect
def test_extensions_work_as_in_chat(gateway, generator, say, path):
    say("More than nine tokens.")
    fields = {
        "max_tokens": 9,
        "min_p": 0.1,
        "logit_bias": {"5": 1},
        "priority": -2,
        "cache_salt": "a",
        "prediction": {"type": "content", "content": [5, 6]},
        "truncate_prompt_tokens": 20,
        "return_token_ids": True,
        "return_speculation": True,
        "logprobs": True,
        "top_logprobs": 1,
    }
    reply = gateway.reply(path, **BASES[path] | fields)
    chat = gateway.reply(CHAT, messages=HI, seed=reply["seed"], **fields)
    ours, chats = map(without_id, generator.requests)
    assert ours == chats
    assert generator.requests[0].request_id == reply["id"]
    (choice,) = chat["choices"]
    for name in ("token_ids", "drafted", "finish_reason", "fingerprints"):
        assert reply[name] == choice[name]
    for name in ("prompt_token_ids", "system_fingerprint", "model"):
        assert reply[name] == chat[name]
    holder = reply if path == MESSAGES else reply["output"][0]["content"][0]
    assert holder["logprobs"] == choice["logprobs"]["content"]
    counts = reply["usage"] if path == MESSAGES else reply["usage"]["output_tokens_details"]
    assert counts.items() >= chat["usage"]["completion_tokens_details"].items()


@each_dialect
@pytest.mark.parametrize("fields", [{"n": 2}, {"prompt_logprobs": 0}, {"guided_json": {"a": 1}}])
def test_what_a_reply_has_no_place_for_is_refused(gateway, path, fields):
    assert refusal(gateway, path, **fields).startswith(*fields)


@each_dialect
def test_the_models_name_picks_an_adapter(gateway, generator, say, path):
    say("a")
    generator.adapters = {"poet": "adapter-1"}
    base, poet = (gateway.reply(path, **BASES[path], model=it) for it in (MODEL, "poet"))
    assert [it.adapter for it in generator.requests] == ["", "poet"]
    assert poet["model"] == "poet"
    assert poet["system_fingerprint"] != base["system_fingerprint"]
    cards = gateway.http.get("/v1/models").json()["data"]
    assert [(it["id"], it["parent"]) for it in cards] == [(MODEL, None), ("poet", MODEL)]
    assert gateway.http.get("/v1/models/poet").json() == cards[1]


@pytest.mark.parametrize("tokens", [0, 2])
def test_an_aborted_answer_does_not_pass_for_a_whole_one(gateway, generator, tokens):
    generator.says, generator.aborts_after = [100], tokens
    last = events_of(gateway, RESPONSES, **BASES[RESPONSES])[-1]
    assert (last["type"], last["response"]["finish_reason"]) == ("response.incomplete", "abort")
    message = gateway.reply(MESSAGES, **BASES[MESSAGES])
    assert (message["stop_reason"], message["content"][0]["text"]) == ("pause_turn", "a" * tokens)


@each_dialect
def test_a_change_of_weights_is_reported(gateway, generator, say, path):
    say("abcd")
    generator.updates_after = {2: "weights-2"}
    reply = gateway.reply(path, **BASES[path])
    generator.updates_after = {}
    after = gateway.reply(path, **BASES[path])["system_fingerprint"]
    assert reply["fingerprints"] == [{"first_token": 2, "system_fingerprint": after}]
    assert reply["system_fingerprint"] != after


@each_dialect
def test_no_tokens_at_all(gateway, path):
    reply = gateway.reply(path, **BASES[path] | {"max_tokens": 0}, logprobs=True)
    assert (reply["finish_reason"], reply["usage"]["output_tokens"]) == ("length", 0)


@each_dialect
def test_limits_and_metrics(stack, generator, path):
    with gateway_over(
        stack, max_messages=2, max_reply_logprobs=20, max_request_seconds=500
    ) as gateway:
        name = "input" if path == RESPONSES else "messages"
        assert f"{name} has 3 items" in refusal(gateway, path, **{name: HI * 3})
        many = {"max_tokens": 21, "ignore_eos": True, "stream": True}
        assert "--max-reply-logprobs" in refusal(gateway, path, **many, logprobs=True)
        events_of(gateway, path, **BASES[path] | many)
        assert generator.seconds_left[0] < 600
        page = gateway.http.get("/metrics").text
    assert 'lockstep:requests_total{status="400"} 2' in page
    assert 'lockstep:requests_total{status="200"} 1' in page


@each_dialect
@pytest.mark.parametrize("stream", [False, True])
def test_closing_the_connection_cancels_the_sequence(gateway, generator, path, stream):
    generator.pause_after, generator.says = 1, [100]
    with gateway.socket_with(path, BASES[path] | {"stream": stream}):
        generator.wait_until(running=1)
    generator.wait_until(running=0, cancelled=1)


def test_a_stream_is_kept_alive_while_it_holds_calls(gateway, say, monkeypatch):
    monkeypatch.setattr(writer, "_KEEP_ALIVE_SECONDS", 0)
    say(TWO_CALLS["hermes"])
    body = BASES[MESSAGES] | {"tools": MESSAGES_TOOLS, "stream": True}
    assert "\n\n: keep-alive\n\n" in gateway.post(MESSAGES, body).text
