"""A failure inside the engine costs no other request a bit."""

import random
from dataclasses import replace

import pytest

from lockstep_generator.data.request import Request
from lockstep_generator.execution.executor import Executor
from lockstep_generator.execution.seating import Seating
from lockstep_generator.speculation.drafter import Drafter
from tests.support.engines import random_requests, run, run_one

REQUESTS = random_requests(random.Random(0), 12)


@pytest.fixture(scope="module")
def expected(workshop):
    return [answer.bits for answer in run(workshop.engine(), REQUESTS)]


@pytest.mark.parametrize(("owner", "method"), [(Executor, "run"), (Seating, "stage_chunk")])
@pytest.mark.parametrize("after_tokens", [0, 5])
def test_a_request_that_makes_a_step_raise_fails_alone(
    workshop, drafts, expected, monkeypatch, owner, method, after_tokens
):
    engine, real = workshop.engine(draft=drafts["good"], speculate=3), getattr(owner, method)
    # It shares its prompt with a neighbour, who must not be left waiting for its pages.
    poison = replace(REQUESTS[0], max_tokens=30, min_tokens=30, sample_index=77)

    def raising(self, given):
        real_result = real(self, given)
        for chunk in given if isinstance(given, list) else [given]:
            done = len(chunk.sequence.ids) - chunk.sequence.prompt_length
            if chunk.sequence.request is poison and done >= after_tokens:
                raise RuntimeError("on purpose")
        return real_result

    monkeypatch.setattr(owner, method, raising)
    failed, *others = run(engine, [poison, *REQUESTS])
    assert failed.error.message == "The generator failed."
    assert [answer.bits for answer in others] == expected


def test_a_fault_that_only_guesses_meet_fails_no_request_even_alone(workshop, drafts, monkeypatch):
    request, real = Request((5, 6, 7), max_tokens=6, ignore_eos=True), Executor.run
    engine, expected = workshop.engine(draft=drafts["self"], speculate=3), workshop.engine()
    monkeypatch.setattr(
        Executor, "run", lambda self, it: 1 / 0 if it[0].guesses else real(self, it)
    )
    assert run_one(engine, request).bits == run_one(expected, request).bits


@pytest.mark.parametrize("speculate", [4, "auto"])
def test_a_draft_that_raises_is_dropped(workshop, drafts, expected, monkeypatch, caplog, speculate):
    engine, guess, calls = (
        workshop.engine(draft=drafts["self"], speculate=speculate),
        Drafter.guess,
        [],
    )
    monkeypatch.setattr(
        type(engine._speculator._policy), "wants_draft", lambda _, runs, __: list(runs)
    )

    def raising(self, runs):
        calls.append(runs)
        return guess(self, runs) if len(calls) < 3 else 1 / 0

    monkeypatch.setattr(Drafter, "guess", raising)
    assert [answer.bits for answer in run(engine, REQUESTS)] == expected
    assert len(calls) == 3
    assert "the target carries on" in caplog.text
