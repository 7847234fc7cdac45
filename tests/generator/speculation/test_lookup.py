"""N-gram lookup, against a plain search."""

import random

import numpy as np
import pytest

from lockstep_generator.data.request import Request, Sampling
from lockstep_generator.speculation.lookup import LONGEST_MATCH, continuations, find_matches
from tests.support.engines import run_one


def searched(ids):
    for length in range(min(LONGEST_MATCH, len(ids) - 1), 1, -1):
        for follower in range(len(ids) - 1, length - 1, -1):
            if ids[follower - length : follower] == ids[-length:]:
                return length, follower
    return 0, 0


@pytest.mark.parametrize("alphabet", [1, 2, 5, 30])
def test_it_finds_the_latest_of_the_longest_matches(alphabet):
    rng = random.Random(alphabet)
    ids = rng.choices([0, 0xD800, 2**21, *range(1, 30)][:alphabet], k=400)
    ends = np.arange(1, 401)
    found = find_matches(np.array([ids], np.int32), ends * 0, ends)
    assert list(zip(*found, strict=True)) == [searched(ids[:end]) for end in ends]


def test_a_continuation_that_reaches_the_end_goes_round_again():
    tokens, slots, ends = np.array([[9, 1, 2, 3, 1, 2, 0]], np.int32), np.array([0]), np.array([6])
    _, followers = find_matches(tokens, slots, ends)
    assert continuations(tokens, slots, ends, followers, 5).tolist() == [[3, 1, 2, 3, 1]]


def test_with_no_draft_it_guesses_an_answer_that_repeats(workshop):
    request = Request((5, 6, 7), Sampling(logit_bias={7: 100}), max_tokens=40)
    answer = run_one(workshop.engine(speculate=8), request)
    assert answer.ids == [7] * 40
    assert sum(token.drafted for token in answer.tokens) > 30
