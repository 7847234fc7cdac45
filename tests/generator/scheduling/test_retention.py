"""Sliding layers give their pages back, and recurrent layers go on from snapshots."""

import random
from dataclasses import replace

import pytest

from lockstep_generator.data.request import Request, Sampling
from lockstep_generator.execution.executor import TargetExecutor
from tests.support.engines import edited, random_ids, random_requests, run, run_one
from tests.support.families import write_family

LONG = {"max_position_embeddings": 1024}
STEM = random_ids(random.Random(0), 600)


@pytest.fixture(scope="module")
def sliding(tmp_path_factory):
    return write_family(tmp_path_factory.mktemp("sliding"), "gemma2", sliding_window=37, **LONG)


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return write_family(tmp_path_factory.mktemp("hybrid"), "qwen3_5_text", **LONG)


def ask(ids, **options):
    return Request(tuple(ids), Sampling(1), **{"max_tokens": 3, "ignore_eos": True} | options)


def cached(answers):
    return [answer.sequence.cached_tokens for answer in answers]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("kind", ["sliding", "hybrid"])
def test_long_sequences_keep_the_promise(workshop, request, kind, seed):
    """Cached, preempted, drafted and predicted, while places and snapshots are evicted."""
    rng, model = random.Random(seed), request.getfixturevalue(kind)
    requests = [
        replace(it, prompt_ids=STEM[: rng.choice([0, 90, 250, 470])] + it.prompt_ids)
        for it in random_requests(rng, 14, longest_output=120)
    ]
    plain = workshop.engine(model=model, no_prefix_cache=True, kv_cache_tokens=672)
    assert plain.scheduler.table.tables.window_pages.shape[1] == 1
    alone = [run_one(plain, it) for it in requests]
    predicted = [
        replace(it, prediction_ids=edited(rng, own.ids, 2))
        for it, own in zip(requests, alone, strict=True)
    ]
    engine = workshop.engine(
        asynchronous=seed % 2 == 1,
        model=model,
        draft=model,
        speculate=rng.choice([3, 20]),
        max_num_seqs=3,
        max_num_batched_tokens=rng.choice([29, 64]),
        kv_cache_tokens=rng.choice([720, 2000]),
    )
    answers = run(engine, requests + predicted, [rng.randrange(200) for _ in range(28)])
    assert [it.bits for it in answers] == [it.bits for it in alone] * 2
    assert sum(cached(answers)) > 0
    if kind == "sliding":
        assert engine.scheduler.retention.available < 45  # Fewer than one long sequence has pages.


def test_a_sequence_holds_only_its_window(workshop, sliding):
    settings = {"model": sliding, "max_num_seqs": 1, "max_num_batched_tokens": 32}
    models = workshop.models(**settings)
    engine, places = workshop.engine(models=models, **settings), models.capacity.window_pages
    windows, held = engine.scheduler.retention, []
    run(
        engine,
        [ask(STEM, max_tokens=50)],
        before_step=lambda _: held.append(places - windows.available),
    )
    assert (places, models.capacity.pages, max(held), windows.available) == (14, 64, 4, 14)
    # The window at its end is still there, and those near its start have gone.
    assert cached(run(engine, [ask(STEM), ask(STEM[:100])])) == [592, 0]


def test_samples_and_later_turns_go_on_from_the_prompts_last_page(workshop, hybrid):
    engine = workshop.engine(model=hybrid)
    samples = run(engine, [ask(STEM[:100], sample_index=index) for index in range(4)])
    assert cached(samples) == [0, 96, 96, 96]
    assert cached(run(engine, [ask(STEM[:150])])) == [96]


def test_a_prompt_that_is_scored_again_goes_on_from_before_its_last_scores(workshop, hybrid):
    engine, request = workshop.engine(model=hybrid), ask(STEM[:100], prompt_logprobs=0)
    first, second = run_one(engine, request), run_one(engine, request)
    assert (cached([first, second]), second.bits) == ([0, 80], first.bits)


def test_a_prefix_is_computed_at_most_twice(workshop, hybrid):
    requests = [ask(STEM[:70] + (token,) * 30) for token in range(5)]
    assert cached(run(workshop.engine(model=hybrid), requests)) == [0, 0, 64, 64, 64]


def test_a_long_answer_leaves_snapshots(workshop, hybrid):
    engine = workshop.engine(model=hybrid, draft=hybrid, speculate=9, kv_cache_tokens=2048)
    answer = run_one(engine, ask(STEM[:5], max_tokens=900, logprobs=1))
    rest = run_one(engine, replace(answer.sequence.request, resumed_ids=tuple(answer.ids[:890])))
    assert rest.bits[1] == answer.bits[1][890:]
    assert rest.sequence.cached_tokens == 5


@pytest.mark.parametrize("method", ["launch", "collect"])
@pytest.mark.parametrize("kind", ["sliding", "hybrid"])
def test_a_step_that_fails_costs_no_bit(workshop, request, monkeypatch, kind, method):
    """By `collect`, the recurrent states are ahead of their sequences."""
    model, requests = request.getfixturevalue(kind), random_requests(random.Random(1), 10)
    expected = [it.bits for it in run(workshop.engine(model=model), requests)]
    engine = workshop.engine(model=model, draft=model, speculate=2, max_num_seqs=4)
    real, due = getattr(TargetExecutor, method), []
    monkeypatch.setattr(TargetExecutor, method, lambda *it: due.pop() / 0 if due else real(*it))
    answers = run(engine, requests, before_step=lambda step: step % 5 == 1 and due.append(1))
    assert [it.bits for it in answers] == expected
