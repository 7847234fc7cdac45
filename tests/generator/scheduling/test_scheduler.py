"""The scheduler alone, on made-up results."""

import random

import numpy as np
import pytest

from lockstep_generator.data.limits import Limits
from lockstep_generator.data.request import FinishReason, Request, Token
from lockstep_generator.scheduling.sequence import Sequence
from tests.support.scheduling import LIMITS, add, finish, scheduler, spans, step


def token(id, alternatives):
    return Token(id, -1.0, 1, list(range(alternatives)), [-1.0] * alternatives)


def prompt_tokens(update):
    return [token for part in update.scores for token in part.tokens()]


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


def test_a_later_turn_finds_the_pages_that_an_answer_filled():
    s = scheduler()
    first = add(s, 10, max_tokens=39)
    while s.running or s.waiting:
        step(s)
    s.add(second := Sequence(Request((*first.ids, 5)), LIMITS))
    assert spans(s) == {second: (48, 50)}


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
            assert prompt_tokens(update) == [token(id, alternatives) for id in range(11, 50)]
        return span

    spans = [score(count) for count in (None, 2, 2, 0, 5, 2, None)]
    assert spans == [(0, 40), (0, 40), (31, 40), (31, 40), (0, 40), (31, 40), (32, 40)]


def test_choices_scored_in_one_batch_compute_their_shared_prefix_once():
    s = scheduler()
    first, second = (add(s, length, max_tokens=0, prompt_logprobs=1) for length in (50, 53))
    assert spans(s) == {first: (0, 50)}
    span, update = step(s)[second]
    assert (span, len(prompt_tokens(update))) == ((47, 53), 52)


def test_the_newest_sequence_is_preempted_and_later_goes_on():
    s = scheduler(pages=4)
    old, new = add(s, 32, max_tokens=3), add(s, 32, first_id=500, max_tokens=3)
    assert spans(s) == {old: (0, 32), new: (0, 32)}
    assert spans(s) == {old: (32, 33)}
    assert spans(s) == {old: (33, 34)}
    assert spans(s) == {new: (16, 33)}  # One of its pages was evicted, and it was the later one.
    assert (s.preemptions, new.cached_tokens) == (1, 0)


def guessing(s, sequence, guesses=()):
    """A step in which the sequence has as many guesses as fit, starting with these."""
    step(s)
    planned, chunks = s.schedule(), np.array([0])
    assert planned.sequences == [sequence]
    s.add_guesses(planned, chunks, s.room_for_guesses(planned, chunks))
    s.table.tables.tokens[sequence.slot, 11 : 11 + len(guesses)] = guesses
    return planned


@pytest.mark.parametrize(
    ("options", "max_tokens", "guesses"),
    [({}, 6, 4), ({"step_tokens": 10}, 50, 9), ({"pages": 1}, 50, 5)],
)
def test_guesses_stop_at_the_length_the_budget_or_the_pages(options, max_tokens, guesses):
    s = scheduler(**options)
    assert guessing(s, add(s, 10, max_tokens=max_tokens)).guesses.tolist() == [guesses]


@pytest.mark.parametrize(
    ("samples", "guesses", "kept", "reason"),
    [
        ([5, 6, 8], [5, 4, 8], [5, 6], None),
        ([5, 2, 8], [5, 2, 8], [5, 2], FinishReason.END_TOKEN),
        ([9, 2, 8], [9, 2, 8], [9], FinishReason.STOP_TOKEN),
    ],
)
def test_a_run_ends_at_the_first_miss_or_stop(samples, guesses, kept, reason):
    s = scheduler()
    sequence = add(s, 10, max_tokens=40, stop_token_ids=(9,))
    (update,) = finish(s, guessing(s, sequence, guesses), samples)
    assert ([it.id for it in update.tokens], update.finish_reason) == (kept, reason)
    assert s.pool.size - s.pool.available == (0 if reason else 1)


@pytest.mark.parametrize(("last", "guesses"), [(6, 4), (2, 2)])
def test_guesses_after_a_miss_are_counted_and_those_after_the_end_are_not(last, guesses):
    s = scheduler()
    sequence = add(s, 10, max_tokens=6)
    finish(s, guessing(s, sequence, [5, 2, 8, 8]), [5, last, 8, 8, 8])
    assert (sequence.guesses, sequence.kept_guesses) == (guesses, 1 + (last == 2))


def test_cancelling_at_any_moment_frees_every_page_and_slot():
    rng, s, sequences = random.Random(0), scheduler(pages=12, slots=4, step_tokens=24), []
    for _ in range(600):
        if rng.random() < 0.3:
            options = {"max_tokens": rng.randrange(60), "prompt_logprobs": rng.choice([None, 1])}
            options |= {"priority": rng.choice([0, 1]), "request_id": rng.choice("abc")}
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
    limits = Limits(1000, (2,), 2**15, 20, 16)
    s = scheduler(pages=4096, limits=limits)
    for _ in range(8):
        s.add(Sequence(Request((5,) * 30_000), limits))
    while len(s.running) < 2:
        step(s)
    assert len(s.running) <= 4
    step(s)
    step(s)
    assert not s.waiting


def test_cached_scores_are_one_small_array_a_page_which_samples_share():
    s = scheduler()
    samples = [add(s, 100, max_tokens=0, prompt_logprobs=20, sample_index=it) for it in range(3)]
    updates = {it: update for _ in range(3) for it, (_, update) in step(s).items()}
    assert all(len(prompt_tokens(updates[sample])) == 99 for sample in samples)
    pages = [s.pool.find(samples[0].key(index)) for index in range(6)]
    assert all(it.scores.words.base is None for it in pages)
    assert sum(it.scores.words.nbytes for it in pages) == 95 * 4 * (3 + 2 * 20)
    for sample in samples[1:]:
        assert np.shares_memory(updates[sample].scores[1].words, pages[1].scores.words)
