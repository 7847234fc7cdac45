"""A request's ids and logprobs depend on that request alone, bit for bit."""

import random
from dataclasses import replace

import pytest
import torch

from lockstep_generator.data.request import Request, Sampling
from lockstep_generator.kernels.interface import Matrix
from tests.support.engines import bits_of, random_ids, random_requests, run, run_one


@pytest.fixture(scope="module")
def toy(kernels):
    """Triton's interpreter takes about a second a step, so it gets one small case of each test."""
    return "interpreter" in kernels.name


def some_requests(rng, count, toy, **sizes):
    return random_requests(rng, 2, 211, 18, 5) if toy else random_requests(rng, count, **sizes)


@pytest.fixture(scope="module")
def alone(workshop):
    """Answers a request by itself: in one chunk, on one thread, with no cache and no guesses."""
    engine = workshop.engine(threads=1, no_prefix_cache=True)
    return lambda request: run_one(engine, request)


def random_settings(rng, drafts):
    return {
        "draft": drafts[rng.choice(sorted(drafts))],
        "speculate": rng.choice(["off", "auto", "auto", *range(1, 9)]),
        "max_num_batched_tokens": rng.choice([1, 3, 16, 17, 256, rng.randint(2, 64)]),
        "max_num_seqs": rng.choice([2, 16, 16]),
        "no_prefix_cache": rng.random() < 0.25,
        "kv_cache_tokens": rng.choice([112, 112, 160, 4096]),
        "threads": rng.choice([1, 2]),
        "asynchronous": rng.random() < 0.5,
    }


def check_mix(workshop, drafts, alone, seed, toy, **fixed):
    """Two rounds on one engine, so that the second finds the cache warm."""
    rng = random.Random(seed)
    settings = random_settings(rng, drafts) | fixed
    engine, requests = workshop.engine(**settings), some_requests(rng, 10, toy, longest_output=42)
    expected = [alone(request).bits for request in requests]
    requests = [
        replace(it, priority=rng.choice([0, 0, -1, 5]), request_id=rng.choice("aab"))
        for it in requests
    ]
    answers = []
    for _ in range(2):
        order = rng.sample(range(len(requests)), len(requests))
        arrivals = [rng.choice([0, 0, rng.randrange(30)]) for _ in order]
        answers += run(engine, [requests[index] for index in order], arrivals)
        for index, answer in zip(order, answers[-len(order) :], strict=True):
            assert answer.bits == expected[index], f"the bits differ: seed {seed}, {settings}"
    sequences = [answer.sequence for answer in answers]
    return {
        "preemptions": engine.scheduler.preemptions,
        "cached": sum(sequence.cached_tokens for sequence in sequences),
        "kept": sum(sequence.kept_guesses for sequence in sequences),
        "missed": sum(sequence.guesses - sequence.kept_guesses for sequence in sequences),
    }


@pytest.mark.parametrize("first_seed", range(0, 80, 20))
def test_any_mix_in_any_configuration(workshop, drafts, alone, first_seed, toy):
    if toy and first_seed:
        pytest.skip("too slow on the interpreter")
    seeds = range(first_seed, first_seed + (1 if toy else 20))
    seen = [check_mix(workshop, drafts, alone, seed, toy) for seed in seeds]
    for event in () if toy else seen[0]:
        assert sum(counts[event] for counts in seen) > 10, f"these mixes hardly test {event}"


def test_the_mixes_notice_a_sum_whose_order_follows_the_batch(workshop, drafts, monkeypatch, toy):
    """Split-K for small batches, as fast libraries do: as right as before, but in another order."""
    backend = type(workshop.models().target.kernels)
    # A GPU rounds activations to the model's dtype, and 16 bits would hide most such differences.
    wide = {"dtype": "float32", "no_prefix_cache": True}
    request = Request(random_ids(random.Random(0), 3), max_tokens=2 if toy else 5)
    linear, sound = backend.linear, run_one(workshop.engine(**wide), request)

    def split_k(self, x, matrix: Matrix, out, *, add=False):
        if not add or len(x) > 4:
            return linear(self, x, matrix, out, add=add)
        for half in (0, 1):
            masked = self.new_activations(*x.shape, x.dtype).copy_(x)
            masked[:, half::2] = 0
            linear(self, masked, matrix, out, add=True)
        return None

    monkeypatch.setattr(backend, "linear", split_k)
    monkeypatch.setattr(backend, "capture", lambda _self, run: run)
    engine = workshop.engine(threads=1, **wide)
    broken, expected = (
        torch.tensor([t.logprob for t in it.tokens]) for it in (run_one(engine, request), sound)
    )
    torch.testing.assert_close(broken, expected, atol=0.01, rtol=0)
    fixed = wide | ({"max_num_batched_tokens": 4, "speculate": "off"} if toy else {})
    with pytest.raises(AssertionError, match="the bits differ"):
        check_mix(workshop, drafts, lambda request: run_one(engine, request), 1, toy, **fixed)


def test_scoring_generated_ids_gives_the_logprobs_they_were_generated_with(workshop, drafts, toy):
    generator = workshop.engine(draft=drafts["good"], speculate=4)
    scorer = workshop.engine(max_num_batched_tokens=23)
    requests = [
        replace(it, processed_logprobs=False) for it in some_requests(random.Random(0), 30, toy)
    ]
    for request, answer in zip(requests, run(generator, requests), strict=True):
        ids = (*request.prompt_ids, *answer.ids)
        scored = run_one(scorer, Request(ids, max_tokens=0, prompt_logprobs=request.logprobs))
        assert bits_of(scored.prompt_tokens[len(request.prompt_ids) - 1 :]) == bits_of(
            answer.tokens
        )


@pytest.mark.parametrize("depth", range(1, 9))
def test_the_target_as_its_own_draft_has_every_guess_kept(workshop, drafts, alone, depth, toy):
    """Sampled, penalised, warm, preempted and resumed: a fault in its cache shows only here."""
    if toy and depth != 2:
        pytest.skip("too slow on the interpreter")
    rng = random.Random(depth)
    engine = workshop.engine(
        draft=drafts["self"], speculate=depth, kv_cache_tokens=176, asynchronous=depth % 2 == 0
    )
    requests = some_requests(rng, 24, toy, longest_output=60)
    resumed = [replace(it, resumed_ids=tuple(alone(it).ids[:3])) for it in requests]
    for batch in (requests, requests, resumed):
        sequences = [answer.sequence for answer in run(engine, batch)]
        assert [it.kept_guesses for it in sequences] == [it.guesses for it in sequences]
        assert toy or sum(it.guesses for it in sequences) > 50
    assert toy or engine.scheduler.preemptions > 0


def test_a_resumed_request_gives_the_rest_of_its_answer(workshop, drafts, alone, toy):
    rng, engine = random.Random(0), workshop.engine(draft=drafts["good"], speculate=3)
    for request in some_requests(rng, 60, toy):
        scores, tokens, reason = (whole := alone(request)).bits
        cut = rng.randint(0, len(scores) + len(tokens))
        rows, count = min(cut, len(scores)), max(0, cut - len(scores))
        rest = replace(request, resumed_ids=tuple(whole.ids[:count]), resumed_prompt_rows=rows)
        assert run_one(engine, rest).bits == (scores[rows:], tokens[count:], reason)


def test_seed_sample_index_and_prompt_each_give_other_noise(workshop, toy):
    """Seed 1's second sample is not seed 2's first, and one seed does not tie two prompts."""
    engine = workshop.engine()
    requests = [
        Request(
            (prompt,),
            Sampling(seed, temperature=100),
            index,
            max_tokens=3 if toy else 6,
            ignore_eos=True,
        )
        for prompt in (5, 6)
        for seed in (-1, 0, 1, 2)
        for index in (0, 1, 2)
    ]
    assert len({tuple(answer.ids) for answer in run(engine, requests)}) == len(requests)
