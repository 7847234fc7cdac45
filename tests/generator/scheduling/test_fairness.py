"""Slots, pages and a step's tokens are shared between requests, by priority, and nobody starves."""

import random
from collections import Counter

import pytest

from lockstep_generator.data.limits import Limits
from lockstep_generator.data.request import Request
from lockstep_generator.scheduling.sequence import Sequence, State
from tests.support.scheduling import add, scheduler, spans, step


def request(s, name, sequences, prompt=1, first_id=10, **options):
    """Its prompts share nothing."""
    return [
        add(s, prompt, first_id + 200 * index, request_id=name, **options)
        for index in range(sequences)
    ]


def tokens_by_request(s):
    counts = Counter()
    for sequence, (start, end) in spans(s).items():
        counts[sequence.request.request_id] += end - start
    return counts


def running(s):
    return Counter(sequence.request.request_id for sequence in s.running)


def test_a_small_request_takes_a_slot_from_one_that_holds_them_all():
    s = scheduler(pages=4096, slots=256)
    request(s, "heavy", 400)
    assert tokens_by_request(s) == {"heavy": 256}
    (small,) = request(s, "small", 1, prompt=9, first_id=5, max_tokens=1)
    assert tokens_by_request(s) == {"heavy": 247, "small": 9}
    assert (small.state, s.preemptions) == (State.FINISHED, 1)


def test_two_large_requests_end_up_with_half_of_the_slots_each_and_stay_so():
    s = scheduler(slots=8)
    request(s, "first", 20)
    step(s)
    request(s, "second", 20)
    for _ in range(5):
        step(s)
        assert (running(s), s.preemptions) == ({"first": 4, "second": 4}, 4)


def test_the_few_samples_of_each_request_run_together_and_are_never_split_up():
    s = scheduler(pages=4096, slots=256, step_tokens=2048)
    for name in range(100):
        request(s, str(name), 8)
    step(s)
    step(s)
    assert (running(s), s.preemptions) == ({str(name): 8 for name in range(32)}, 0)


def test_prefill_tokens_are_shared_by_request_and_not_by_sequence():
    s = scheduler(step_tokens=60)
    request(s, "many", 6, prompt=100)
    request(s, "long", 1, prompt=100, first_id=5000)
    request(s, "short", 1, prompt=9, first_id=6000)
    assert tokens_by_request(s) == {"many": 26, "long": 25, "short": 9}
    assert tokens_by_request(s) == {"many": 30, "long": 29, "short": 1}


def test_a_request_that_holds_the_cache_makes_room_for_a_new_one():
    s = scheduler(pages=12)
    request(s, "heavy", 8, prompt=50)
    step(s)
    assert (running(s), s.pool.available) == ({"heavy": 3}, 0)
    request(s, "small", 1, prompt=9, first_id=5000)
    assert tokens_by_request(s) == {"heavy": 2, "small": 9}


def test_requests_that_wait_for_a_shared_prefix_do_not_hold_up_another():
    s = scheduler(step_tokens=32)
    for name in range(30):
        add(s, 120, request_id=str(name))
    add(s, 5, first_id=5000, request_id="other")
    assert tokens_by_request(s) == {"0": 27, "other": 5}


LONG = Limits(10**5, (2,), 2**15, 20, 16)


def long_sequence(s, name, first_id, length=17_000):
    s.add(Sequence(Request((first_id, *[5] * length), request_id=name), LONG))


def test_nor_do_those_that_wait_for_a_long_one():
    s = scheduler(pages=8192, slots=16, limits=LONG)
    for name in range(8):
        long_sequence(s, str(name), 7)
    for _ in range(5):
        step(s)
    long_sequence(s, "other", 8, length=1000)
    assert tokens_by_request(s) == {"0": 128, "other": 128}


def test_nor_do_long_sequences_that_wait_for_pages():
    s = scheduler(pages=5500, slots=256, step_tokens=2**15, limits=LONG)
    for index in range(10):
        long_sequence(s, str(index % 5), 10 + index)
    for _ in range(6):
        step(s)
    assert (len(s.running), len(s.waiting)) == (5, 5)
    long_sequence(s, "other", 8, length=1000)
    assert tokens_by_request(s)["other"] == 1001


def test_a_request_never_takes_a_slot_from_itself():
    s = scheduler(slots=8)
    request(s, "large", 20, priority=5)
    step(s)
    for name in range(60):
        request(s, str(name), 1, max_tokens=1)
        before = s.preemptions
        others = len(tokens_by_request(s).keys() - {"large"})
        assert s.preemptions - before <= others


def test_a_lower_priority_starts_sooner():
    s = scheduler(slots=1)
    priorities = [3, 0, -(2**63), 2**63 - 1, 0]
    sequences = [add(s, 3, max_tokens=1, priority=it) for it in priorities]
    assert [sequences.index(*step(s)) for _ in sequences] == [2, 1, 4, 0, 3]


def test_a_lower_priority_gets_the_tokens_of_seven_steps_in_eight():
    s = scheduler(step_tokens=10)
    request(s, "later", 1, prompt=120, priority=1)
    request(s, "sooner", 1, prompt=120, first_id=500)
    shares = [tokens_by_request(s) for _ in range(8)]
    assert shares == [{"sooner": 10}] * 7 + [{"sooner": 5, "later": 5}]


def test_an_urgent_request_does_not_wait_for_a_prefix_that_a_less_urgent_one_computes():
    s = scheduler(step_tokens=10)
    add(s, 100, priority=1)
    step(s)
    urgent = add(s, 100)
    assert spans(s) == {urgent: (0, 10)}


@pytest.mark.parametrize("seed", range(6))
def test_nobody_starves_under_an_endless_stream_of_urgent_requests(seed):
    rng = random.Random(seed)
    slots, pages = rng.choice([1, 4, 16]), rng.choice([8, 12, 64])
    s = scheduler(pages, slots, step_tokens=32, prefix_cache=seed % 2)
    patient = request(s, "patient", 2, prompt=90, first_id=50_000, max_tokens=20, priority=9)
    for name in range(3000):
        if all(sequence.state is State.FINISHED for sequence in patient):
            break
        if len(s.waiting) < 30:
            size = rng.choice([1, 1, 12]), rng.randint(1, 60), rng.randrange(10, 9000)
            request(s, str(name), *size, max_tokens=rng.randint(1, 9))
        assert step(s)
    assert [len(sequence.ids) for sequence in patient] == [110, 110]
