"""`return_routed_experts` over HTTP."""

import json

import httpx
import numpy as np
import pytest

from tests.support.families import write_family
from tests.support.stack import serve
from tests.support.tokenizers import write_byte_level_tokenizer

ASKED = {"seed": 1, "max_tokens": 9, "ignore_eos": True, "return_routed_experts": True}
HI = [{"role": "user", "content": "Hi"}]
BODIES = {"/v1/completions": {"prompt": "Hello"}, "/v1/chat/completions": {"messages": HI}}


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    folder = tmp_path_factory.mktemp("experts")
    write_family(folder, "mixtral", vocab_size=write_byte_level_tokenizer(folder))
    with (
        serve(folder, "--max-reply-logprobs=5000") as stack,
        httpx.Client(base_url=stack.url, timeout=120, trust_env=False) as client,
    ):
        yield client


@pytest.mark.parametrize("path", BODIES)
def test_each_choice_has_every_position_but_the_last_plain_and_streamed(http, path):
    body = ASKED | BODIES[path] | {"n": 2}
    reply = http.post(path, json=body).raise_for_status().json()
    plain = [choice["routed_experts"] for choice in reply["choices"]]
    assert np.shape(plain) == (2, reply["usage"]["prompt_tokens"] + 8, 2, 3)
    assert reply.get("prompt_logprobs") is reply["choices"][0].get("prompt_logprobs") is None

    streamed = [[], []]
    for line in http.post(path, json=body | {"stream": True}).text.splitlines():
        for part in json.loads(line[6:])["choices"] if line.startswith("data: {") else ():
            streamed[part["index"]] += part.get("routed_experts", [])
    assert streamed == plain


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("/v1/completions", {"prompt": [5] * 200}, "--max-reply-logprobs"),
        ("/v1/completions", {"prompt": "Hi", "return_routed_experts": []}, "return_routed_experts"),
        ("/v1/messages", {"messages": HI}, "return_routed_experts"),
    ],
)
def test_refusals(http, path, body, words):
    reply = http.post(path, json=ASKED | body)
    assert (reply.status_code, words in reply.text) == (400, True)
