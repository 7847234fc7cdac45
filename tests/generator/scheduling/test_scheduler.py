"""The scheduler alone, on made-up results."""

import random

import pytest

from lockstep_generator.data.limits import Limits
from lockstep_generator.data.request import FinishReason, Request, Token
from lockstep_generator.scheduling.scheduler import Scheduler
from lockstep_generator.scheduling.sequence import Sequence

LIMITS = Limits(1000, (2,), 128, 20, 16)


def token(id, alternatives=0, drafted=False, logprob=-1.0):
    return Token(id, logprob, 1, list(range(alternatives)), [-1.0] * alternatives, drafted)


def scheduler(pages=64, slots=8, step_tokens=256, prefix_cache=True):
    return Scheduler(pages, slots, step_tokens, prefix_cache)


def add(scheduler, prompt_length, first_id=10, **options):
    prompt = tuple(range(first_id, first_id + prompt_length))
    sequence = Sequence(Request(prompt, **options), LIMITS)
    scheduler.add(sequence)
    return sequence


def step(scheduler):
    """Runs a step in which every sample is token 7. Returns each sequence's span and update."""
    done = {}
    for chunk in scheduler.plan():
        sequence = chunk.sequence
        count = sequence.request.prompt_logprobs
        scores = [token(sequence.ids[at + 1], count) for at in chunk.scoring_rows]
        update = scheduler.commit(chunk, scores, [token(7) for _ in chunk.sampling_rows])
        done[sequence] = (chunk.start, chunk.end), update
    return done


def spans(scheduler):
    return {sequence: span for sequence, (span, _) in step(scheduler).items()}


def test_a_long_prompt_is_chunked_behind_those_that_decode():
    s = scheduler(step_tokens=10)
    short, long = add(s, 3), add(s, 20, first_id=500)
    assert spans(s) == {short: (0, 3), long: (0, 7)}
    assert spans(s) == {short: (3, 4), long: (7, 16)}
    assert spans(s) == {short: (4, 5), long: (16, 20)}
    assert spans(s) == {short: (5, 6), long: (20, 21)}


def test_samples_that_arrive_together_compute_their_prompt_once():
    s = scheduler()
    first, second, third = (add(s, 40, sample_index=index) for index in range(3))
    other = add(s, 5, first_id=500)
    assert spans(s) == {first: (0, 40), other: (0, 5)}
    assert spans(s) == {first: (40, 41), other: (5, 6), second: (32, 40), third: (32, 40)}
    assert first.pages[:2] == second.pages[:2] == third.pages[:2]
    assert (first.cached_tokens, second.cached_tokens) == (0, 32)


def test_a_prompt_that_is_all_cached_computes_its_last_position_only():
    s = scheduler()
    add(s, 32, max_tokens=1)
    step(s)
    again = add(s, 32, max_tokens=1)
    assert spans(s) == {again: (31, 32)}


@pytest.mark.parametrize(("options", "salt"), [({"prefix_cache": False}, ""), ({}, "another")])
def test_nothing_is_shared_with_the_cache_off_or_under_another_salt(options, salt):
    s = scheduler(**options)
    first, second = add(s, 40), add(s, 40, cache_salt=salt)
    assert spans(s) == {first: (0, 40), second: (0, 40)}


def test_scores_are_cached_with_their_pages_unless_more_alternatives_are_wanted():
    s = scheduler()

    def score(alternatives):
        sequence = add(s, 40, max_tokens=0, prompt_logprobs=alternatives)
        span, update = step(s)[sequence]
        if alternatives is not None:
            assert update.prompt_tokens == [token(id, alternatives) for id in range(11, 50)]
        return span

    spans = [score(count) for count in (None, 2, 2, 0, 5, 2, None)]
    assert spans == [(0, 40), (0, 40), (31, 40), (31, 40), (0, 40), (31, 40), (32, 40)]


def test_choices_scored_in_one_batch_compute_their_shared_prefix_once():
    s = scheduler()
    first, second = (add(s, length, max_tokens=0, prompt_logprobs=1) for length in (50, 53))
    assert spans(s) == {first: (0, 50)}
    span, update = step(s)[second]
    assert (span, len(update.prompt_tokens)) == ((47, 53), 52)


def test_the_newest_sequence_is_preempted_and_later_goes_on():
    s = scheduler(pages=4)
    old, new = add(s, 32, max_tokens=3), add(s, 32, first_id=500, max_tokens=3)
    assert spans(s) == {old: (0, 32), new: (0, 32)}
    assert spans(s) == {old: (32, 33)}
    assert spans(s) == {old: (33, 34)}
    assert spans(s) == {new: (16, 33)}  # One of its pages was evicted, and it was the later one.
    assert (s.preemptions, new.cached_tokens) == (1, 0)


def guessing(s, sequence):
    step(s)
    (chunk,) = s.plan()
    assert chunk.sequence is sequence
    while s.has_room_for_guess(chunk):
        s.add_guess(chunk)
    return chunk


@pytest.mark.parametrize(
    ("options", "max_tokens", "guesses"),
    [({}, 6, 4), ({"step_tokens": 10}, 50, 9), ({"pages": 1}, 50, 5)],
)
def test_guesses_stop_at_the_length_the_budget_or_the_pages(options, max_tokens, guesses):
    s = scheduler(**options)
    assert guessing(s, add(s, 10, max_tokens=max_tokens)).guesses == guesses


@pytest.mark.parametrize(
    ("samples", "kept", "reason"),
    [
        ([(5, True), (6, False), (8, True)], [5, 6], None),
        ([(5, True), (2, True), (8, True)], [5, 2], FinishReason.END_TOKEN),
        ([(9, True), (2, True), (8, True)], [9], FinishReason.STOP_TOKEN),
    ],
)
def test_a_run_ends_at_the_first_miss_or_stop(samples, kept, reason):
    s = scheduler()
    sequence = add(s, 10, max_tokens=40, stop_token_ids=(9,))
    update = s.commit(guessing(s, sequence), [], [token(id, 0, drafted) for id, drafted in samples])
    assert ([it.id for it in update.tokens], update.finish_reason) == (kept, reason)
    assert s.pool.size - s.pool.available == (0 if reason else 1)


@pytest.mark.parametrize(("last", "guesses"), [(token(6), 4), (token(2, drafted=True), 2)])
def test_guesses_after_a_miss_are_counted_and_those_after_the_end_are_not(last, guesses):
    s = scheduler()
    sequence = add(s, 10, max_tokens=6)
    s.commit(guessing(s, sequence), [], [token(5, drafted=True), last, *[token(8)] * 3])
    assert (sequence.guesses, sequence.kept_guesses) == (guesses, 1 + last.drafted)


def test_cancelling_at_any_moment_frees_every_page_and_slot():
    rng, s, sequences = random.Random(0), scheduler(pages=12, slots=4, step_tokens=24), []
    for _ in range(600):
        if rng.random() < 0.3:
            options = {"max_tokens": rng.randrange(60), "prompt_logprobs": rng.choice([None, 1])}
            sequences.append(add(s, rng.randint(1, 60), rng.choice([10, 500]), **options))
        if sequences and rng.random() < 0.2:
            s.remove(sequences.pop(rng.randrange(len(sequences))))
        assert bool(s.running or s.waiting) == bool(step(s)), "work was left undone"
        held = {page for sequence in s.running for page in sequence.pages}
        assert len({page.index for page in held}) == len(held) == s.pool.size - s.pool.available
        assert len({sequence.slot for sequence in s.running}) == len(s.running)
    for sequence in sequences:
        s.remove(sequence)
    assert s.preemptions > 0
    assert s.pool.available == s.pool.size


def test_only_so_many_cached_tokens_are_admitted_in_one_step():
    s, limits = scheduler(pages=4096), Limits(1000, (2,), 2**15, 20, 16)
    for _ in range(8):
        s.add(Sequence(Request((5,) * 30_000), limits))
    while len(s.running) < 2:
        step(s)
    assert len(s.running) <= 4
    step(s)
    step(s)
    assert not s.waiting
