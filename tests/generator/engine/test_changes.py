"""Pausing, dropping the prefix cache, and changing weights or adapters under running sequences.

Only the fingerprints change here. tests/generator/test_promise.py changes the weights too.
"""

from dataclasses import replace

import pytest

from lockstep.errors import InvalidRequestError, MismatchError
from lockstep_generator.data.adapter import Adapter
from lockstep_generator.data.request import Request
from lockstep_generator.server.messages import write_update
from tests.support.engines import Answer, run, run_one

REQUEST = Request(tuple(range(5, 55)), max_tokens=8, ignore_eos=True, follow_updates=True)


@pytest.fixture(params=[False, True], ids=["in turn", "launching ahead"])
def engine(request, workshop):
    return workshop.engine(request.param, max_num_batched_tokens=20)


def change_at(engine, when, fingerprint="new"):
    def before_step(step):
        if step == when:
            engine.pause()
            engine.weights_changed(fingerprint)
            engine.resume()

    return before_step


def finish(engine, sequence):
    answer = Answer(sequence)
    while engine.busy:
        for update in engine.step():
            answer.add(update)
    return answer


def test_a_paused_engine_gives_what_it_has_computed_and_then_rests(engine):
    expected = run_one(engine, REQUEST).ids
    engine.add(sequence := engine.accept(REQUEST))
    ids = [token.id for _ in range(3) for update in engine.step() for token in update.tokens]
    engine.pause()
    ids += finish(engine, sequence).ids
    assert ids == sequence.ids[50:] == expected[: len(ids)] != expected
    assert engine.step() == []
    engine.resume()
    assert ids + finish(engine, sequence).ids == expected


@pytest.mark.parametrize("when", [2, 5])
def test_a_reset_forgets_even_the_pages_that_a_sequence_holds(engine, when):
    def reset(step):
        if step == when:
            engine.reset_prefix_cache()

    first, second = run(engine, [REQUEST, REQUEST], [0, 6], reset)
    assert first.bits == second.bits
    assert second.sequence.cached_tokens == 0
    assert run_one(engine, REQUEST).sequence.cached_tokens == 48
    engine.reset_prefix_cache()
    assert run_one(engine, REQUEST).sequence.cached_tokens == 0


def test_only_a_sequence_that_follows_updates_goes_on(engine):
    requests = [REQUEST, replace(REQUEST, follow_updates=False)]
    following, released = run(engine, requests, before_step=change_at(engine, 5))
    ((_, first_new, fingerprint),) = following.changes
    assert (fingerprint, len(following.ids)) == ("new", 8)
    assert 0 < first_new < 8
    assert isinstance(released.error, MismatchError)
    assert released.changes == []


@pytest.mark.parametrize("follows", [True, False])
def test_weights_may_change_between_accepting_and_adding(engine, follows):
    request = replace(REQUEST, follow_updates=follows)
    (answer,) = run(engine, [request], [1], change_at(engine, 0))
    assert answer.changes == ([(0, 0, "new")] if follows else [])
    assert isinstance(answer.error, MismatchError) != follows


def test_a_prompt_resumed_in_the_middle_of_its_scores_cannot_change_weights(engine):
    request = replace(REQUEST, prompt_logprobs=0, resumed_prompt_rows=3)
    (answer,) = run(engine, [request], before_step=change_at(engine, 0))
    assert isinstance(answer.error, MismatchError)


def test_the_first_message_under_new_weights_names_them(engine):
    engine.add(engine.accept(replace(REQUEST, max_tokens=2)))
    change_at(engine, 0)(0)
    updates = [update for _ in range(5) for update in engine.step() if update.tokens]
    assert [it.fingerprint for update in updates for it in write_update(update)] == ["new", ""]


def adapter(digest, index, released):
    return Adapter("style", digest, index, lambda: released.append(digest))


def test_an_unknown_adapter_is_refused_with_those_that_are_loaded(engine):
    engine.adapters.load(adapter("a", 1, []))
    with pytest.raises(InvalidRequestError, match=r"'stile'.*'style'") as caught:
        engine.accept(replace(REQUEST, adapter="stile"))
    assert caught.value.param == "adapter"


def test_the_prefix_cache_is_shared_only_under_one_fingerprint(engine):
    def cached(name):
        return run_one(engine, replace(REQUEST, adapter=name)).sequence.cached_tokens

    engine.adapters.load(adapter("a", 1, []))
    assert [cached(""), cached("style"), cached("style"), cached("")] == [0, 0, 48, 48]
    names = {engine.fingerprint_of(""), engine.fingerprint_of("style")}
    engine.adapters.load(adapter("b", 1, []))
    assert cached("style") == 0
    names.add(engine.fingerprint_of("style"))
    change_at(engine, 0)(0)
    assert [cached(""), cached("style")] == [0, 0]
    assert len(names | {engine.fingerprint_of("style")}) == 4


def test_an_adapter_is_released_only_after_its_last_sequence(engine):
    released, request = [], replace(REQUEST, adapter="style")
    engine.adapters.load(adapter("a", 1, released))
    engine.accept(request)  # Refused later, so the engine never sees it.
    sequence, fingerprint = engine.accept(request), engine.fingerprint_of("style")
    engine.adapters.load(adapter("b", 2, released))
    engine.add(sequence)
    engine.step()
    engine.adapters.unload("style")
    assert released == ["b"]
    assert engine.scheduler.table.tables.adapter[sequence.slot] == 1
    assert len(finish(engine, sequence).ids) == 8
    assert (released, sequence.fingerprint) == (["b", "a"], fingerprint)
