"""A prediction finds its place after an edit, and its runs grow while it is right."""

import random
from dataclasses import replace

import pytest

from lockstep.errors import InvalidRequestError
from lockstep_generator.data import prediction as aligning
from lockstep_generator.data.prediction import Prediction
from lockstep_generator.data.request import Constraint, Request, Sampling
from lockstep_generator.speculation.predictor import Predictor
from tests.support import scheduling
from tests.support.engines import edited, random_ids, run, run_one
from tests.support.models import write_model
from tests.support.simulation import Script, Simulation, target_seconds
from tests.support.tokenizers import write_byte_level_tokenizer

TEXT = list(range(1000, 1200))
NEW = list(range(5000, 5040))
REQUEST = Request((5, 6, 7), Sampling(seed=3), max_tokens=240, ignore_eos=True, logprobs=1)


def marks(predicted, output):
    prediction = Prediction(tuple(predicted))
    prediction.follow(output)
    return prediction.predicted


@pytest.mark.parametrize(
    ("output", "missed"),
    [
        (TEXT, 0),
        ([*TEXT[:50], 7, *TEXT[51:]], 1),
        (TEXT[:50] + NEW + TEXT[50:], len(NEW) + 1),
        (TEXT[:50] + TEXT[55:], 1),
        (TEXT[:50] + TEXT[150:], 2),
        (TEXT[:50] + NEW + TEXT[120:], len(NEW) + 2),
        (NEW + TEXT, len(NEW) + 1),
        (TEXT[100:] + TEXT[:100], 4),
        (TEXT + TEXT, len(TEXT)),
    ],
    ids=[
        *("none", "one token", "insertion", "short deletion", "long deletion", "replacement"),
        *("preface", "moved", "twice"),
    ],
)
def test_an_edit_costs_its_own_tokens_and_at_most_two_more(output, missed):
    assert marks(TEXT, output).count(False) == missed


def test_among_lines_that_are_alike_it_keeps_to_the_right_one():
    def lines(name):
        return [token for number in range(100) for token in (1, 2, 3, name, 4, 5, 100 + number, 6)]

    assert marks(lines(8), lines(9)) == [token != 9 for token in lines(9)]


def test_an_edit_that_repeats_is_expected_to_change_the_length_alike():
    output = [*TEXT[:20], 7, *TEXT[22:40], 7, *TEXT[42:60], 7, *TEXT[62:]]
    assert marks(TEXT, output).count(False) == 3 + 1


def test_marks_depend_on_the_output_so_far_and_count_a_position_once():
    rng = random.Random(0)
    for _ in range(200):
        vocab_size = rng.choice([1, 2, 5, 211])
        predicted = random_ids(rng, rng.randint(1, 60), vocab_size)
        output = edited(rng, predicted * 2, rng.randrange(6), vocab_size)
        whole, cut = marks(predicted, output), rng.randint(0, len(output))
        assert marks(predicted, output[:cut]) == whole[:cut]
        accepted = [token for token, mark in zip(output, whole, strict=True) if mark]
        assert all(accepted.count(token) <= predicted.count(token) for token in accepted)


def test_a_repetitive_prediction_costs_a_few_reads_a_token(monkeypatch):
    """Nearly every token misses, and every suffix occurs thousands of times."""

    class Counted(tuple):
        reads = 0

        def __getitem__(self, index):
            Counted.reads += len(range(len(self))[index]) if isinstance(index, slice) else 1
            return super().__getitem__(index)

    built, index = [], aligning._ngram_index
    monkeypatch.setattr(aligning, "_ngram_index", lambda *it: built.append(it[1]) or index(*it))
    output = random_ids(random.Random(0), 2000, 2)
    Prediction(Counted(random_ids(random.Random(1), 100_000, 2) + (0,) * 30_000)).follow(output)
    assert Counted.reads < 32 * len(output)
    assert built == [1, 2, 4, 8]


@pytest.fixture(scope="module")
def engine(workshop):
    return workshop.engine()


@pytest.fixture(scope="module")
def plain(engine):
    return run_one(engine, REQUEST)


def with_steps(engine, request):
    steps = []
    return run(engine, [request], before_step=steps.append)[0], len(steps)


@pytest.mark.parametrize(("length", "most_steps"), [(240, 3), (239, 6)], ids=["whole", "part"])
def test_a_right_answer_takes_a_few_passes_with_speculation_off(engine, plain, length, most_steps):
    answer, steps = with_steps(engine, replace(REQUEST, prediction_ids=tuple(plain.ids[:length])))
    assert answer.bits == plain.bits
    assert answer.predicted == [at < length for at in range(240)]
    assert answer.sequence.guesses == answer.sequence.kept_guesses
    assert steps <= most_steps


def test_a_wrong_one_is_hardly_tried(engine, plain):
    wrong = random_ids(random.Random(0), 240)
    answer = run_one(engine, replace(REQUEST, prediction_ids=wrong))
    assert answer.bits == plain.bits
    assert answer.sequence.guesses < 10


def test_a_request_that_does_not_speculate_still_has_its_marks(engine, plain):
    request = replace(REQUEST, prediction_ids=edited(random.Random(0), plain.ids, 5))
    on, off = run(engine, [request, replace(request, speculate=False)])
    assert on.bits == off.bits == plain.bits
    assert on.predicted == off.predicted
    assert on.sequence.kept_guesses > 180
    assert off.sequence.guesses == 0


@pytest.mark.parametrize("asynchronous", [False, True])
def test_under_a_grammar_a_forbidden_token_only_ends_a_run(workshop, tmp_path, asynchronous):
    model = str(write_model(tmp_path, write_byte_level_tokenizer(tmp_path)))
    engine, rng = workshop.engine(asynchronous, model=model, speculate=2), random.Random(0)
    constraint = Constraint("regex", "([a-z]{5}, ){12}")
    requests = [Request((5, 6), Sampling(seed), constraint=constraint) for seed in range(12)]
    expected = run(engine, requests)
    requests = [
        replace(request, prediction_ids=edited(rng, answer.ids, seed % 3))
        for seed, (request, answer) in enumerate(zip(requests, expected, strict=True))
    ]
    answers = run(engine, requests)
    assert [it.bits for it in answers] == [it.bits for it in expected]
    assert all(it.sequence.kept_guesses > len(it.ids) / 2 for it in answers)


def test_requests_share_the_tokens_that_a_step_has_left():
    scheduler = scheduling.scheduler(step_tokens=64)
    options = {"resumed_ids": (7,) * 10, "prediction_ids": (7,) * 100, "max_tokens": 100}
    for name in "aaab":
        scheduling.add(scheduler, 1, request_id=name, **options)
    scheduling.step(scheduler)
    scheduling.add(scheduler, 20, request_id="prefill")
    Predictor(scheduler, on_gpu=False).propose(step := scheduler.schedule())
    guesses = dict.fromkeys(("a", "b", "prefill"), 0)
    for sequence, count in zip(step.sequences, step.guesses, strict=True):
        guesses[sequence.request.request_id] += count
    assert (guesses, step.rows) == ({"a": 20, "b": 20, "prefill": 0}, 64)


@pytest.mark.parametrize(
    ("edits", "most_prefills"), [(0, 1.1), (4, 1.7), (16, 2.2)], ids=["right", "few", "many"]
)
def test_on_a_made_up_clock_an_answer_costs_little_more_than_a_prefill(edits, most_prefills):
    answer = random_ids(rng := random.Random(0), 512, 10**6)
    script = Script([1], list(answer), [], edited(rng, answer, edits, 10**6))
    assert Simulation(None).seconds_for([script]) < most_prefills * target_seconds(512)


@pytest.mark.parametrize(
    ("ids", "words"), [((5, 211), "211 is outside the vocabulary"), ((5,) * 257, "has 257")]
)
def test_a_bad_prediction_is_refused(engine, ids, words):
    with pytest.raises(InvalidRequestError, match=words) as caught:
        engine.accept(replace(REQUEST, prediction_ids=ids))
    assert caught.value.param == "prediction_ids"
