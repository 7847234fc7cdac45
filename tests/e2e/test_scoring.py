"""Scores through HTTP, from a real model."""

import math
import random

import pytest

from tests.support.engines import random_ids

SCORE = {"echo": True, "max_tokens": 0, "logprobs": 3}


@pytest.mark.parametrize("add_special_tokens", [True, False])
def test_a_token_is_scored_from_the_position_before_it(plain, add_special_tokens):
    """llama-cpp-python #1983. Greedy output, echoed as a prompt, is the best of every row."""
    ask = {"temperature": 0, "max_tokens": 8, "ignore_eos": True, "return_token_ids": True}
    first = plain.choice(prompt="Hello", add_special_tokens=add_special_tokens, logprobs=0, **ask)
    assert (first["prompt_token_ids"][0] == 1) == add_special_tokens
    echoed = plain.choice(prompt=first["prompt_token_ids"] + first["token_ids"], **SCORE)[
        "logprobs"
    ]
    best = [max(row.values()) for row in echoed["top_logprobs"][-8:]]
    assert echoed["token_logprobs"][-8:] == best == first["logprobs"]["token_logprobs"]


def test_a_prompt_of_one_token(plain):
    """vLLM #6521"""
    reply = plain.complete(prompt=[300], **SCORE)
    assert reply["choices"][0]["logprobs"]["token_logprobs"] == [None]
    assert reply["usage"]["completion_tokens"] == 0


@pytest.mark.parametrize("kv_cache_tokens", [4096, 80])
def test_prompts_around_the_chunk_size(plain, start, kv_cache_tokens):
    """vLLM #41411"""
    rng = random.Random(0)
    body = SCORE | {"prompt": [random_ids(rng, n) for n in (23, 24, 25, 49)], "max_tokens": 20}
    with start(max_num_batched_tokens=24, kv_cache_tokens=kv_cache_tokens) as chunked:
        assert (
            chunked.complete(**body, seed=1)["choices"] == plain.complete(**body, seed=1)["choices"]
        )
        assert (chunked.engine.scheduler.preemptions > 0) == (kv_cache_tokens == 80)


def test_a_cached_prompt_gives_whole_arrays_and_the_same_bits(plain, start):
    """vLLM #3251"""
    prompt, cached = random_ids(random.Random(0), 70), []
    with start() as server:
        server.complete(prompt=prompt, max_tokens=1)
        for count in (1, 1, 20, 5):
            body = SCORE | {"prompt": prompt, "logprobs": count}
            reply = server.complete(**body)
            assert reply["choices"] == plain.complete(**body)["choices"]
            cached.append(reply["usage"]["prompt_tokens_details"]["cached_tokens"])
    assert cached == [0, 63, 0, 63]


def test_the_choices_of_one_question_compute_their_shared_prefix_once(plain, start):
    question = random_ids(random.Random(0), 100)
    body = SCORE | {"prompt": [[*question, 300 + n, 310] for n in range(4)]}
    with start() as server:
        reply = server.complete(**body)
    assert reply["choices"] == plain.complete(**body)["choices"]
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 3 * 95


def test_eight_full_contexts_at_once_with_the_most_alternatives(start, monkeypatch):
    """vLLM #5907, TGI #2075. Logits exist for a fixed few rows, however many are scored."""
    rng, batches = random.Random(0), []
    with start(max_logprobs=100, max_num_batched_tokens=2048) as server:
        kernels = server.engine._executor.kernels
        score = kernels.score

        def counting(logits, *rest):
            batches.append(len(logits))
            score(logits, *rest)

        monkeypatch.setattr(kernels, "score", counting)
        monkeypatch.setattr(kernels, "capture", lambda run: run)  # So that each call is seen.
        prompts = [random_ids(rng, 256) for _ in range(8)]
        choices = server.complete(**SCORE | {"prompt": prompts, "logprobs": 100})["choices"]
    assert (sum(batches), max(batches)) == (8 * 255, kernels.logit_rows)
    assert {len(row) for it in choices for row in it["logprobs"]["top_logprobs"][1:]} == {100, 101}


def test_processed_logprobs_are_of_the_distribution_that_was_sampled(plain):
    body = {"prompt": "Hello", "seed": 1, "top_k": 2, "logprobs": 3, "return_token_ids": True}
    raw, processed = (plain.choice(**body, logprobs_mode=mode) for mode in ("raw", "processed"))
    assert raw["token_ids"] == processed["token_ids"]
    for row in processed["logprobs"]["top_logprobs"]:
        first, second, third = sorted(row.values(), reverse=True)
        assert (math.exp(first) + math.exp(second), third) == (pytest.approx(1), -9999.0)
    assert min(min(row.values()) for row in raw["logprobs"]["top_logprobs"]) > -100
