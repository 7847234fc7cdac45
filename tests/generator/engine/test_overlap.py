"""What the host does while a GPU works, and what it keeps out of the time when a GPU waits."""

from dataclasses import replace

import pytest

from lockstep.errors import InvalidRequestError
from lockstep_generator.data.request import Constraint, Request, Sampling
from lockstep_generator.engine import loop
from lockstep_generator.execution import executor, runner
from lockstep_generator.execution.executor import TargetExecutor
from lockstep_generator.grammars.grammar import Grammar
from tests.support.engines import run
from tests.support.models import write_model
from tests.support.tokenizers import write_byte_level_tokenizer

FREE = Request((5, 6, 7), max_tokens=12, ignore_eos=True)
CONSTRAINED = Request((5, 6, 7), max_tokens=12, constraint=Constraint("regex", "[a-z]{40}"))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return str(write_model(folder, write_byte_level_tokenizer(folder)))


@pytest.fixture
def events(monkeypatch):
    """The names of the engine's actions, in order."""
    seen = []

    def note(owner, name, event):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given: seen.append(event) or real(*given))

    note(runner, "upload", "upload")
    note(executor, "download", "wait")
    note(TargetExecutor, "sample", "sample")
    note(Grammar, "advance", "mask")
    note(loop, "updates_of", "updates")
    return seen


def many(request, count):
    return [replace(request, sampling=Sampling(seed)) for seed in range(count)]


def second_step(engine, events, requests):
    for request in requests:
        engine.add(engine.accept(request))
    engine.step()
    events.clear()
    engine.step()
    return " ".join(events)


def test_on_a_cpu_a_step_gives_its_updates_before_the_next_begins(workshop, events):
    assert second_step(workshop.engine(), events, [FREE]) == "upload sample wait updates"


def test_on_a_gpu_the_next_step_is_launched_first_with_one_upload_a_pass(workshop, target, events):
    engine = workshop.engine(True, draft=target, speculate=3)
    order = second_step(engine, events, many(FREE, 10))
    assert order == "wait upload upload upload upload sample updates"


@pytest.mark.parametrize(("speculate", "count"), [("off", 2), (3, 9)])
def test_masks_are_made_during_the_forward_pass(workshop, model, events, speculate, count):
    engine = workshop.engine(True, model=model, draft=model, speculate=speculate)
    order = second_step(engine, events, many(CONSTRAINED, count))
    assert order == f"wait upload {'mask ' * count}sample updates"


@pytest.mark.parametrize("count", [3, 12])
def test_launching_ahead_changes_no_constrained_answer(workshop, model, count):
    requests = many(CONSTRAINED, count) + many(FREE, 2)
    ahead = run(workshop.engine(True, model=model, draft=model, speculate=3), requests)
    in_turn = run(workshop.engine(model=model), requests)
    assert [it.bits for it in ahead] == [it.bits for it in in_turn]
    assert all(it.sequence.kept_guesses == it.sequence.guesses for it in ahead)
    assert (ahead[0].sequence.guesses > 0) == (count == 3)


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize("speculate", ["off", 2])
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (InvalidRequestError("Too complex."), "Too complex."),
        (MemoryError(), "The generator failed."),
    ],
)
def test_a_grammar_that_fails_ends_its_sequence_alone(
    workshop, model, monkeypatch, asynchronous, speculate, fault, message
):
    engine = workshop.engine(asynchronous, model=model, draft=model, speculate=speculate)
    requests = many(CONSTRAINED, 2)
    expected, accept = run(engine, requests), engine.accept

    def too_complex(_tokens):
        raise fault

    def doomed(request):
        sequence = accept(request)
        if request is requests[0]:
            sequence.grammar.advance = too_complex
        return sequence

    monkeypatch.setattr(engine, "accept", doomed)
    failed, other = run(engine, requests)
    assert (failed.error.message, failed.ids) == (message, expected[0].ids[:1])
    assert other.bits == expected[1].bits
