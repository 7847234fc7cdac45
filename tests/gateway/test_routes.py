"""The routes that generate nothing."""

import re

import pytest

from tests.support.scripted_gateway import CHAT, COMPLETIONS, HI, error_of, gateway_over
from tests.support.tokenizers import BOS_TEMPLATE


@pytest.mark.parametrize("served", ["sentencepiece"], indirect=True)
def test_what_lm_evaluation_harness_asks_of_a_remote_tokenizer(gateway):
    def encode(text):
        return gateway.reply("/tokenize", prompt=text, add_special_tokens=False)["tokens"]

    info = gateway.http.get("/tokenizer_info").json()
    assert (info["bos_token"], info["eos_token"], info["pad_token"]) == ("<s>", "</s>", None)
    assert info["chat_template"] == BOS_TEMPLATE
    assert (encode(info["eos_token"]), encode("")) == ([2], [])
    assert gateway.reply("/detokenize", tokens=[2]) == {"prompt": "</s>"}
    assert gateway.reply("/detokenize", tokens=encode("a != b , 'c' .")) == {
        "prompt": "a != b , 'c' ."
    }


@pytest.mark.parametrize("served", ["sentencepiece"], indirect=True)
def test_tokenize(gateway):
    reply = gateway.reply("/tokenize", prompt="the world", return_token_strs=True)
    assert reply.pop("tokens")[0] == 1
    assert reply == {"count": 3, "max_model_len": 8192, "token_strs": ["<s>", "▁the", "▁world"]}
    for body in ({}, {"prompt": "Hi", "messages": HI}):
        assert "either prompt or messages" in error_of(gateway.post("/tokenize", body))["message"]


def test_a_served_name_takes_the_models_place(stack):
    with gateway_over(stack, served_model_name="team/small") as gateway:
        card = gateway.http.get("/v1/models/team/small").json()
        assert (card["id"], card["root"]) == ("team/small", "scripted")
        assert gateway.reply(COMPLETIONS, prompt="Hi", model="team/small")["model"] == "team/small"
        assert error_of(gateway.post("/tokenize", {"prompt": "Hi", "model": "\ud800"}), 404)


def test_unknown_paths_and_methods_have_the_error_shape(gateway):
    assert "/v1/embeddings" in error_of(gateway.post("/v1/embeddings", {}), 404)["message"]
    response = gateway.http.get(CHAT)
    assert "GET" in error_of(response, 405)["message"]
    assert response.headers["allow"] == "POST"


def test_health_fails_when_the_vocabularies_differ(gateway, generator):
    assert gateway.http.get("/health").status_code == 200
    generator.vocabulary_hash = "another"
    assert "vocabularies differ" in error_of(gateway.http.get("/health"), 503)["message"]


def test_the_openapi_document_describes_the_bodies(gateway):
    response = gateway.http.get("/openapi.json")
    document = response.json()
    schemas = document["components"]["schemas"]
    assert set(re.findall(r'"#/components/schemas/(\w+)"', response.text)) <= schemas.keys()
    for path, field in {COMPLETIONS: "prompt", CHAT: "messages", "/detokenize": "tokens"}.items():
        body = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]
        assert schemas[body["schema"]["$ref"].rpartition("/")[2]]["required"] == [field]
    assert len(schemas["CompletionBody"]["properties"]["prompt"]["anyOf"]) == 4
