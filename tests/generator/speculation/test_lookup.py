import random

from lockstep_generator.data.request import Request, Sampling
from lockstep_generator.speculation.lookup import LONGEST_MATCH, SHORTEST_MATCH, Lookup
from tests.support.engines import run_one


def slowly(ids):
    """(length, follower) of the longest match, the latest among equals."""
    matches = [
        (length, end)
        for end in range(len(ids))
        for length in range(SHORTEST_MATCH, min(end, LONGEST_MATCH) + 1)
        if ids[end - length : end] == ids[-length:]
    ]
    return max(matches, default=None)


def test_it_finds_the_latest_of_the_longest_matches():
    rng = random.Random(0)
    for _ in range(300):
        alphabet = rng.sample([0, 1, 255, 256, 0xD800, 0xDC00, 200_000], rng.randint(1, 4))
        ids = rng.choices(alphabet, k=rng.randint(1, 50)) * rng.randint(1, 2)
        lookup = Lookup()
        lookup.extend([*ids, 9, 9])
        lookup.truncate(len(ids))
        match = lookup.find()
        assert match == slowly(ids)
        assert match is None or lookup.token(match) == ids[match.follower]


def test_with_no_draft_it_guesses_an_answer_that_repeats(workshop):
    request = Request((5, 6, 7), Sampling(logit_bias={7: 100}), max_tokens=40)
    answer = run_one(workshop.engine(speculate=8), request)
    assert answer.ids == [7] * 40
    assert sum(token.drafted for token in answer.tokens) > 30
