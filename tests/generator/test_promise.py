"""A request's ids and logprobs depend on that request alone, bit for bit."""

import random
from dataclasses import replace

import pytest
import torch

from lockstep_generator.data.request import Constraint, Request, Sampling
from lockstep_generator.kernels.matrix import Matrix
from lockstep_generator.models.formats.safetensors import SafetensorsCheckpoint
from tests.support.adapters import write_adapter
from tests.support.engines import bits_of, edited, random_ids, random_requests, run, run_one
from tests.support.models import write_model
from tests.support.tokenizers import write_byte_level_tokenizer


@pytest.fixture(scope="module")
def toy(kernels):
    """Triton's interpreter takes about a second a step, so it gets one small case of each test."""
    return "interpreter" in kernels.name


def some_requests(rng, count, toy, **sizes):
    return random_requests(rng, 2, 211, 18, 5) if toy else random_requests(rng, count, **sizes)


@pytest.fixture(scope="module")
def lora(tmp_path_factory, target):
    return tuple(
        (name, write_adapter(tmp_path_factory.mktemp(name), target, seed))
        for seed, name in enumerate("ab")
    )


@pytest.fixture(scope="module")
def alone(workshop, lora):
    """Answers a request by itself: in one chunk, on one thread, with no cache and no guesses."""
    engine = workshop.engine(threads=1, no_prefix_cache=True, lora=lora)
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


def with_prediction(rng, request, answer):
    """None, or its answer with any number of edits."""
    if rng.random() < 0.6:
        return request
    return replace(request, prediction_ids=edited(rng, answer.ids, rng.choice([0, 1, 3, 30])))


def disturb(rng, engine):
    """Between steps, now and then drops the prefix cache, or every sequence's KV cache too."""
    recompute_at = rng.sample(range(60), 2)

    def before_step(step):
        if rng.random() < 0.02:
            engine.reset_prefix_cache()
        if step in recompute_at:
            engine.pause()
            engine.weights_changed(str(rng.random()))
            engine.resume()

    return before_step


def check_mix(workshop, drafts, alone, seed, toy, **fixed):
    """Two rounds on one engine, so that the second finds the cache warm."""
    rng = random.Random(seed)
    settings = random_settings(rng, drafts) | fixed
    engine, requests = workshop.engine(**settings), some_requests(rng, 10, toy, longest_output=42)
    requests = [
        replace(
            request,
            prompt_logprobs_temperature=rng.choice([1.0, 1.0, 0.6]),
            adapter=rng.choice(["", *dict(settings.get("lora", ()))]),
        )
        for request in requests
    ]
    expected, disturbed = list(map(alone, requests)), seed % 3 == 0
    requests = [
        replace(
            with_prediction(rng, request, answer),
            priority=rng.choice([0, 0, -1, 5]),
            request_id=rng.choice("aab"),
            follow_updates=disturbed,
        )
        for request, answer in zip(requests, expected, strict=True)
    ]
    answers, marks = [], {}
    for _ in range(2):
        order = rng.sample(range(len(requests)), len(requests))
        arrivals = [rng.choice([0, 0, rng.randrange(30)]) for _ in order]
        before_step = disturb(rng, engine) if disturbed else lambda _step: None
        answers += run(engine, [requests[index] for index in order], arrivals, before_step)
        for index, answer in zip(order, answers[-len(order) :], strict=True):
            assert answer.bits == expected[index].bits, f"the bits differ: seed {seed}, {settings}"
            assert marks.setdefault(index, answer.predicted) == answer.predicted
    sequences = [answer.sequence for answer in answers]
    return {
        "predicted": sum(t.predicted and t.drafted for it in answers for t in it.tokens),
        "recomputed": sum(len(answer.changes) for answer in answers),
        "preemptions": engine.scheduler.preemptions,
        "cached": sum(sequence.cached_tokens for sequence in sequences),
        "kept": sum(sequence.kept_guesses for sequence in sequences),
        "missed": sum(sequence.guesses - sequence.kept_guesses for sequence in sequences),
    }


@pytest.mark.parametrize("first_seed", range(0, 80, 20))
def test_any_mix_in_any_configuration(workshop, drafts, alone, lora, first_seed, toy):
    if toy and first_seed:
        pytest.skip("too slow on the interpreter")
    seeds = range(first_seed, first_seed + (1 if toy else 20))
    seen = [
        check_mix(workshop, drafts, alone, seed, toy, lora=lora if seed % 4 == 0 else ())
        for seed in seeds
    ]
    for event in () if toy else seen[0]:
        assert sum(counts[event] for counts in seen) > 10, f"these mixes hardly test {event}"


def test_the_mixes_notice_a_sum_whose_order_follows_the_batch(workshop, drafts, monkeypatch, toy):
    """Split-K for small batches, as fast libraries do: as right as before, but in another order."""
    backend = type(workshop.models().target.kernels)
    # A GPU rounds activations to the model's dtype, and 16 bits would hide most such differences.
    wide = {"dtype": "float32", "no_prefix_cache": True}
    request = Request(random_ids(random.Random(0), 3), max_tokens=2 if toy else 5)
    linear, sound = backend.linear, run_one(workshop.engine(**wide), request)

    def split_k(self, x, matrix: Matrix, out, *, add=False, lora=None):
        if not add or len(x) > 4:
            return linear(self, x, matrix, out, add=add, lora=lora)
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


def test_scoring_at_a_temperature_gives_a_rollouts_processed_logprobs(workshop, drafts, toy):
    """The scorer's own sampling settings do not count, nor scores cached at other temperatures."""
    generator = workshop.engine(draft=drafts["good"], speculate=2)
    scorer, prompt = workshop.engine(max_num_batched_tokens=23), random_ids(random.Random(0), 14)
    other = Sampling(temperature=0.2, top_k=2, repetition_penalty=2, logit_bias={5: 9.0})
    for temperature in (0.7,) if toy else (0.7, 0.0, 1e-3, 1.3, 100.0):
        request = Request(prompt, Sampling(1, temperature), max_tokens=4 if toy else 40, logprobs=3)
        processed, raw = run(generator, [replace(request, processed_logprobs=True), request])
        scoring = Request((*prompt, *raw.ids), other, max_tokens=1, prompt_logprobs=3)
        heated = replace(scoring, prompt_logprobs_temperature=temperature)
        answers = run(scorer, [heated, scoring, heated]) + run(scorer, [scoring, heated])
        for answer in answers:
            rollout = raw if answer.sequence.request is scoring else processed
            assert bits_of(answer.prompt_tokens[len(prompt) - 1 :]) == bits_of(rollout.tokens)
            assert bits_of(answer.tokens) == bits_of(answers[0].tokens)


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
    for plain in some_requests(rng, 60, toy):
        request = plain if toy else with_prediction(rng, plain, alone(plain))
        scores, tokens, reason = (whole := alone(request)).bits
        cut = rng.randint(0, len(scores) + len(tokens))
        rows, count = min(cut, len(scores)), max(0, cut - len(scores))
        rest = replace(request, resumed_ids=tuple(whole.ids[:count]), resumed_prompt_rows=rows)
        assert (answer := run_one(engine, rest)).bits == (scores[rows:], tokens[count:], reason)
        assert answer.predicted == whole.predicted[count:]


@pytest.mark.parametrize("asynchronous", [False, True])
def test_each_part_of_an_answer_is_what_its_fingerprint_gives(
    workshop, tmp_path, asynchronous, toy
):
    """The weights change under grammars, penalties, predictions, an adapter and scored prompts."""
    if toy:
        pytest.skip("too slow on the interpreter")
    folders = [tmp_path / "old", tmp_path / "new"]
    for seed, folder in enumerate(folders):
        folder.mkdir()
        write_model(folder, write_byte_level_tokenizer(folder), seed)
    lora = (("a", write_adapter(tmp_path / "a", folders[0])),)
    old, new = (workshop.engine(model=str(it), lora=lora, no_prefix_cache=True) for it in folders)
    settings = {"model": str(folders[0]), "draft": str(folders[0]), "speculate": 2, "lora": lora}
    models = workshop.models(**settings)
    engine = workshop.engine(asynchronous, models, max_num_batched_tokens=48, **settings)

    rng, words = random.Random(0), Constraint("regex", "([a-z]{4}, ){9}")
    requests = [
        replace(it, follow_updates=True, adapter=rng.choice(["", "a"]), request_id=str(number))
        for number, it in enumerate(random_requests(rng, 14, longest_output=60))
    ]
    requests[:2] = [
        Request((5, 6), Sampling(1, presence_penalty=1.5), constraint=words, follow_updates=True),
        Request(random_ids(rng, 250), max_tokens=3, prompt_logprobs=2, follow_updates=True),
    ]
    requests = [with_prediction(rng, it, run_one(old, it)) for it in requests]

    def update(_step):
        """Once, when the long prompt is half scored."""
        running = engine.scheduler.running
        if engine.fingerprint == old.fingerprint and any(
            100 < it.next_to_score < it.prompt_length == 250 for it in running
        ):
            engine.pause()
            models.target.reload(SafetensorsCheckpoint("new", folders[1]))
            engine.weights_changed(new.fingerprint)
            engine.resume()

    answers = run(engine, requests, before_step=update)
    for request, answer in zip(requests, answers, strict=True):
        scores, tokens, reason = (before := run_one(old, request)).bits
        for rows, count, fingerprint in answer.changes:
            assert fingerprint == new.fingerprint_of(request.adapter)
            assert rows in (0, len(scores))
            rest = replace(request, resumed_ids=tuple(before.ids[:count]), resumed_prompt_rows=rows)
            new_scores, new_tokens, reason = run_one(new, rest).bits
            scores, tokens = scores[:rows] + new_scores, tokens[:count] + new_tokens
        assert answer.bits == (scores, tokens, reason)
    assert answers[0].changes[0][1] > 0
    assert answers[1].changes[0][:2] == (0, 0)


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
