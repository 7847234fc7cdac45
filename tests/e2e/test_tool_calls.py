"""Tool calls from a real model, at every depth of speculation."""

import json

import pytest

from tests.support.models import write_model
from tests.support.tokenizers import write_sentencepiece_tokenizer

PARAMETERS = {
    "type": "object",
    "properties": {"city": {"enum": ['"Oslo"', "Zürich"]}, "days": {"enum": [1, 2, 30]}},
    "required": ["city", "days"],
}
ASK = {
    "messages": [{"role": "user", "content": "Rain?"}],
    "tools": [{"type": "function", "function": {"name": "forecast", "parameters": PARAMETERS}}],
    "tool_choice": "required",
    "parallel_tool_calls": False,
    "seed": 3,
    "logprobs": True,
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """With room for a tool's description, at a token a letter."""
    made = [tmp_path_factory.mktemp("roomy") for _ in range(2)]
    for seed, folder in enumerate(made):
        size = write_sentencepiece_tokenizer(folder)
        write_model(folder, size, seed, max_position_embeddings=2048)
    return list(map(str, made))


@pytest.fixture(scope="module")
def expected(start, models):
    with start(model=models[0], speculate="off") as server:
        return server.http.post("/v1/chat/completions", json=ASK).json()["choices"][0]


@pytest.mark.parametrize(("draft", "depth"), [*((0, depth) for depth in range(1, 9)), (1, 3)])
def test_streamed_arguments_equal_the_plain_reply_and_parse(start, models, expected, draft, depth):
    """transformers #45419"""
    with start(model=models[0], draft=models[draft], speculate=depth) as server:
        assert server.http.post("/v1/chat/completions", json=ASK).json()["choices"] == [expected]
        stream = server.http.post("/v1/chat/completions", json=ASK | {"stream": True}).text
    events = [json.loads(line[6:]) for line in stream.splitlines() if line.startswith("data: {")]
    deltas = [call for it in events for call in it["choices"][0]["delta"].get("tool_calls") or ()]
    arguments = "".join(delta["function"].get("arguments", "") for delta in deltas)
    (call,) = expected["message"]["tool_calls"]
    assert (deltas[0]["id"], arguments) == (call["id"], call["function"]["arguments"])
    assert json.loads(arguments)["city"] in PARAMETERS["properties"]["city"]["enum"]
