"""`LLM` gives the server's bits."""

import pytest

from lockstep import LLM

ASK = {"seed": 5, "n": 2, "max_tokens": 24, "temperature": 0.9, "top_p": 0.95}


@pytest.fixture(scope="module")
def llm(folders):
    """It differs from the `plain` server in all that must not matter."""
    with LLM(folders["self"], device="cpu", draft=folders["other"], speculate=2, threads=1) as llm:
        yield llm


def test_completions(plain, llm):
    prompts = ["Hello", "Carol has the world", "é"]
    served = plain.complete(prompt=prompts, logprobs=0, return_token_ids=True, **ASK)
    made = llm.generate(prompts, **ASK)
    assert made.system_fingerprint == served["system_fingerprint"]
    assert made.usage.completion_tokens == served["usage"]["completion_tokens"]
    for ours, theirs in zip(made.choices, served["choices"], strict=True):
        assert (ours.text, [it.id for it in ours.tokens]) == (theirs["text"], theirs["token_ids"])
        assert [it.logprob for it in ours.tokens] == theirs["logprobs"]["token_logprobs"]


def test_a_constrained_chat(plain, llm):
    ask = ASK | {"structured_outputs": {"regex": "[a-f]{12}"}}
    messages = [{"role": "user", "content": "Hello"}]
    body = {"messages": messages, "logprobs": True, **ask}
    served = plain.http.post("/v1/chat/completions", json=body).raise_for_status().json()
    for ours, theirs in zip(llm.chat(messages, **ask).choices, served["choices"], strict=True):
        assert ours.content == theirs["message"]["content"]
        expected = [it["logprob"] for it in theirs["logprobs"]["content"]]
        assert [it.logprob for it in ours.tokens] == expected


def test_scores(plain, llm):
    served = plain.choice(prompt="Carol has the world", echo=True, max_tokens=0, logprobs=0)
    scored = llm.score("", "Carol has the world")
    assert [it.logprob for it in scored.tokens] == served["logprobs"]["token_logprobs"][1:]
