"""Constraints through HTTP, on a model whose tags are added tokens, as Qwen3's are."""

import json
import re

import pytest

from tests.support.models import write_model
from tests.support.tool_models import write_tool_tokenizer

CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
TAGS = {"type": "object", "properties": {"tags": {"type": "array", "uniqueItems": True}}}


@pytest.fixture(scope="module")
def ask(start, tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen-like")
    write_model(folder, write_tool_tokenizer("hermes", folder), 0, max_position_embeddings=2048)
    with start(own_tokenizer=True, model=str(folder)) as server:
        body = {"messages": [{"role": "user", "content": "Hi"}], "seed": 1, "max_tokens": 100}
        body["chat_template_kwargs"] = {"thinking": "off"}
        yield lambda **fields: server.http.post("/v1/chat/completions", json=body | fields)


def tool(name, parameters, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


def test_the_usual_rl_format(ask):
    regex = r"<think>[a-z ]{1,10}</think>(yes|no)"
    for choice in ask(structured_outputs={"regex": regex}, n=4).json()["choices"]:
        assert re.fullmatch(regex, choice["message"]["content"])


def test_a_strict_tool_beside_a_loose_one(ask):
    assert ask(tools=[tool("weather", CITY, strict=True), tool("tag", TAGS)]).status_code == 200
    refused = ask(tools=[tool("weather", CITY), tool("tag", TAGS, strict=True)])
    error = refused.json()["error"]
    assert (refused.status_code, error["param"]) == (400, "tools[1].function.parameters")
    assert error["message"] == (
        "tools[1].function.parameters cannot be enforced at #/properties/tags/uniqueItems: "
        'Unimplemented keys: ["uniqueItems"].'
    )


@pytest.mark.parametrize("thinking", ["off", "on"])
def test_an_answers_schema_is_refused_with_its_path(ask, thinking):
    response_format = {"type": "json_object", "schema": TAGS}
    reply = ask(response_format=response_format, chat_template_kwargs={"thinking": thinking})
    error = reply.json()["error"]
    assert (reply.status_code, error["param"]) == (400, "response_format")
    assert "at #/properties/tags/uniqueItems" in error["message"]


def test_a_call_has_no_invented_arguments(ask):
    options = {"tool_choice": "required", "parallel_tool_calls": False, "n": 8}
    reply = ask(tools=[tool("weather", CITY)], logit_bias={3 + ord(","): 50}, **options)
    for choice in reply.json()["choices"]:
        (call,) = choice["message"]["tool_calls"]
        assert json.loads(call["function"]["arguments"]) == {"city": "Oslo"}
