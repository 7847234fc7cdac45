"""A failure inside the engine, or a cancellation, costs no other request a bit."""

import random
from dataclasses import replace

import pytest

from lockstep_generator.data.request import Request
from lockstep_generator.execution.executor import DraftExecutor, TargetExecutor
from lockstep_generator.speculation.adaptive import AdaptiveDepth
from tests.support.engines import random_requests, run, run_one

REQUESTS = random_requests(random.Random(0), 12)


@pytest.fixture(scope="module")
def expected(workshop):
    return [answer.bits for answer in run(workshop.engine(), REQUESTS)]


@pytest.fixture(params=[False, True], ids=["in turn", "launching ahead"])
def asynchronous(request):
    return request.param


def fail_when(monkeypatch, method, is_faulty):
    """Make the target's method raise, before it does anything, for such a plan."""
    launch, plans = TargetExecutor.launch, []

    def faulty(real):
        return lambda *arguments: 1 / 0 if is_faulty(plans[-1]) else real(*arguments)

    if method == "launch":
        launch = faulty(launch)
    else:
        monkeypatch.setattr(TargetExecutor, method, faulty(getattr(TargetExecutor, method)))
    monkeypatch.setattr(TargetExecutor, "launch", lambda it, to: plans.append(to) or launch(it, to))


@pytest.mark.parametrize("method", ["launch", "sample", "collect"])
@pytest.mark.parametrize("after_tokens", [0, 5])
def test_a_request_that_makes_a_step_raise_fails_alone(
    workshop, drafts, expected, monkeypatch, asynchronous, method, after_tokens
):
    engine = workshop.engine(asynchronous, draft=drafts["good"], speculate=3)
    # It shares its prompt with a neighbour, who must not be left waiting for its pages.
    poison = replace(REQUESTS[0], max_tokens=30, min_tokens=30, sample_index=77)

    def is_faulty(plan):
        return any(
            it.request is poison and len(it.ids) - it.prompt_length >= after_tokens
            for it in engine.scheduler.table.sequences[plan.slots]
        )

    fail_when(monkeypatch, method, is_faulty)
    failed, *others = run(engine, [poison, *REQUESTS])
    assert failed.error.message == "The generator failed."
    assert [answer.bits for answer in others] == expected


def test_a_fault_that_only_guesses_meet_fails_no_request_even_alone(
    workshop, drafts, monkeypatch, asynchronous
):
    request = Request((5, 6, 7), max_tokens=6, ignore_eos=True)
    expected = run_one(workshop.engine(), request).bits
    engine = workshop.engine(asynchronous, draft=drafts["self"], speculate=3)
    fail_when(monkeypatch, "launch", lambda plan: len(plan.sampled) > 1)
    assert run_one(engine, request).bits == expected


@pytest.mark.parametrize("speculate", [4, "auto"])
def test_a_draft_that_raises_is_dropped(
    workshop, drafts, expected, monkeypatch, caplog, asynchronous, speculate
):
    """It fails before its upload, so the target must still get what that would have carried."""
    engine = workshop.engine(asynchronous, draft=drafts["self"], speculate=speculate)
    monkeypatch.setattr(AdaptiveDepth, "wants_draft", lambda _self, _runs, which, _lag: which)
    launch, calls = DraftExecutor.launch, []

    def raising(self, plan):
        calls.append(plan)
        return launch(self, plan) if len(calls) < 3 or not plan.edits.size else 1 / 0

    monkeypatch.setattr(DraftExecutor, "launch", raising)
    assert [answer.bits for answer in run(engine, REQUESTS)] == expected
    assert sum(plan.edits.size > 0 for plan in calls[2:]) == 1
    assert "the target carries on" in caplog.text


def test_sequences_cancelled_while_their_step_runs_leave_no_trace(workshop, drafts, expected):
    engine = workshop.engine(True, draft=drafts["good"], speculate=3, kv_cache_tokens=320)
    rng, step, doomed, cancelled = random.Random(0), engine.step, [], set()

    def step_among_others():
        if len(cancelled) + len(doomed) < 40:
            doomed.append(engine.accept(replace(rng.choice(REQUESTS), priority=-1)))
            engine.add(doomed[-1])
        updates = step()
        assert not cancelled & {update.sequence for update in updates}
        theirs = [update for update in updates if update.sequence not in doomed]
        if doomed and rng.random() < 0.7:
            cancelled.add(victim := doomed.pop(rng.randrange(len(doomed))))
            engine.cancel(victim)
        return theirs

    engine.step = step_among_others
    assert [answer.bits for answer in run(engine, REQUESTS)] == expected
    assert len(cancelled) > 20
