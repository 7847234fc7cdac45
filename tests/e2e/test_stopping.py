"""Stops inside a run of guesses, and bad requests beside good ones, through HTTP."""

import string
from concurrent.futures import ThreadPoolExecutor

import pytest


@pytest.fixture(scope="module")
def letters(plain):
    """A request whose answer is twelve different letters, one a token."""
    replies = [plain.http.post("/tokenize", json={"prompt": f"-{c}"}) for c in string.ascii_letters]
    bias = {reply.json()["tokens"][-1]: 100 for reply in replies}
    ask = {"prompt": "Hello", "logit_bias": bias, "repetition_penalty": 50, "seed": 1}
    return ask | {"max_tokens": 12, "logprobs": 1, "return_token_ids": True}


def test_two_endings_in_one_run(plain, guessing, letters):
    """vLLM #49391, SGLang #31599, #28802: two stops; a stop and the length; a stop and an end."""
    whole = plain.choice(**letters)
    text, ids = whole["text"], whole["token_ids"]
    assert len(set(text)) == 12
    for at in range(9):
        stop = text[at : at + 2]
        for rival in (
            {"stop": [text[at + 2], stop]},
            {"max_tokens": at + 3},
            {"stop_token_ids": [ids[at + 2]]},
        ):
            body = letters | {"stop": stop} | rival
            reply = guessing.complete(**body)
            (choice,) = reply["choices"]
            assert choice == plain.choice(**body)
            assert (choice["text"], choice["finish_reason"]) == (text[:at], "stop")
            assert (choice["stop_reason"], reply["usage"]["completion_tokens"]) == (stop, at + 2)


def test_a_tiny_temperature_is_greedy(plain):
    """vLLM #1623"""
    body = {"prompt": "Hello", "logprobs": 1}
    assert plain.choice(**body, temperature=1e-40) == plain.choice(**body, temperature=0)


def test_ids_out_of_range_in_any_field_harm_no_neighbour(plain):
    """vLLM #51795, #16529, #7746"""
    good = {"prompt": "Hello", "seed": 1, "max_tokens": 200, "ignore_eos": True, "logprobs": 1}
    bad = [{"prompt": []}] + [
        body
        for id in (-1, plain.engine.limits.vocab_size, 2**32 + 5)
        for body in ({"prompt": [id]}, {"stop_token_ids": [id]}, {"logit_bias": {id: 1}})
    ]
    with ThreadPoolExecutor(4) as pool:
        beside, *refused = pool.map(lambda body: plain.post(**good | body), [{}, *bad])
    assert beside.json()["choices"] == [plain.choice(**good)]
    for body, reply in zip(bad, refused, strict=True):
        assert (reply.status_code, reply.json()["error"]["param"]) == (400, *body)


def test_a_prompt_that_is_too_long_says_what_clients_look_for(plain):
    reply = plain.post(prompt=[5] * 250, max_tokens=7, stream=True)
    assert reply.status_code == 400
    assert "This model's maximum context length is 256" in reply.json()["error"]["message"]
