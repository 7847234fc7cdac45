"""The five faults that Lockstep exists to end, through HTTP."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

ASK = {"prompt": "Hello world", "max_tokens": 20, "ignore_eos": True, "return_token_ids": True}


def at_once(server, bodies):
    with ThreadPoolExecutor(len(bodies)) as pool:
        return list(pool.map(lambda body: server.complete(**body)["choices"], bodies))


@pytest.mark.parametrize("temperature", [0, 0.8, 1.5])
def test_with_a_draft_the_tokens_logprobs_and_ranks_are_the_targets(plain, guessing, temperature):
    """vLLM: with a draft, garbage text, and every logprob 0.0 with no rank."""
    body = ASK | {"temperature": temperature, "seed": 5, "logprobs": 3}
    choice = guessing.choice(**body, return_speculation=True)
    assert any(choice.pop("drafted")) or not guessing.drafts_for_itself
    assert choice | {"drafted": None} == plain.choice(**body)

    ids = choice["prompt_token_ids"] + choice["token_ids"]
    rows = guessing.choice(prompt=ids, max_tokens=0, prompt_logprobs=0)["prompt_logprobs"][-20:]
    scores = [row[str(token)] for row, token in zip(rows, choice["token_ids"], strict=True)]
    assert [score["logprob"] for score in scores] == choice["logprobs"]["token_logprobs"]
    assert all(score["logprob"] < 0 for score in scores)
    assert (max(score["rank"] for score in scores) == 1) == (temperature == 0)


@pytest.mark.parametrize("counts", [(5, None, 0, None, 20, 1), (2,) * 6])
def test_some_or_all_of_a_batch_can_ask_for_logprobs(plain, guessing, counts):
    """vLLM #7232: asking for logprobs under speculation crashed the server."""
    bodies = [ASK | {"seed": seed, "logprobs": count} for seed, count in enumerate(counts)]
    for body, (choice,) in zip(bodies, at_once(guessing, bodies), strict=True):
        assert choice == plain.choice(**body)
        if (count := body["logprobs"]) is not None:
            assert all(count <= len(row) <= count + 1 for row in choice["logprobs"]["top_logprobs"])


def test_seeds_hold_and_n_works(plain, guessing):
    """vLLM #6034 and #11898: speculation ignored the seed, and n > 1 crashed."""
    body = ASK | {"seed": 1234, "n": 4, "logprobs": 0}
    first, again, other = at_once(guessing, [body, body, body | {"seed": 1235}])
    assert first == again == plain.complete(**body)["choices"]
    assert len({tuple(choice["token_ids"]) for choice in first + other}) == 8
    assert guessing.choice(**body | {"n": 1}) == first[0]


def test_penalised_and_seeded_requests_do_not_touch_each_other(plain, guessing):
    """vLLM #5639: their answers changed with the order of the batch."""
    settings = [{"temperature": 0, "repetition_penalty": 2}, {"seed": 99}]
    bodies = [
        ASK | it | {"prompt": f"Carol has {n}", "logprobs": 1} for it in settings for n in range(10)
    ]
    alone = [[plain.choice(**body)] for body in bodies]
    for order in (range(20), random.Random(0).sample(range(20), 20)):
        assert at_once(guessing, [bodies[i] for i in order]) == [alone[i] for i in order]


def test_echo_with_a_sentencepiece_tokenizer(plain):
    """vLLM #5334: Llama 2's echo gave tokens such as "\\n\\n\\n\\n2", and wrong offsets."""
    choice = plain.choice(prompt="\n1. Carol has 20", echo=True, max_tokens=0, logprobs=2)
    logprobs = choice["logprobs"]
    assert choice["text"] == "\n1. Carol has 20"
    assert logprobs["tokens"] == ["", "", "\n", "1", ".", " Carol", " has", " ", "2", "0"]
    assert logprobs["text_offset"] == [0, 0, 0, 1, 2, 3, 9, 13, 14, 15]
    assert [value is None for value in logprobs["token_logprobs"]] == [True] + [False] * 9
