"""Events that must land the same wherever they fall in a run of guesses."""

import math
import random
from dataclasses import replace

import pytest

from lockstep_generator.data.request import FinishReason, Request, Sampling
from tests.support.engines import random_ids, run, run_one
from tests.support.models import END_TOKEN, edit_weights, write_model

REQUEST = Request((5, 6, 7), Sampling(seed=3), max_tokens=24, ignore_eos=True, logprobs=2)


@pytest.fixture(scope="module")
def plain(workshop):
    return workshop.engine()


@pytest.fixture(scope="module", params=[*(("self", n) for n in range(1, 9)), ("good", 4)], ids=str)
def guessing(request, workshop, drafts):
    draft, depth = request.param
    return workshop.engine(draft=drafts[draft], speculate=depth)


def same_answer(plain, guessing, request):
    answer = run_one(guessing, request)
    assert answer.bits == run_one(plain, request).bits
    return answer


def test_eos_comes_only_once_allowed_and_nothing_follows_it(plain, guessing):
    """transformers #47912, vLLM #32642"""
    for least in range(11):
        eager = Sampling(logit_bias={END_TOKEN: 100})
        answer = same_answer(plain, guessing, Request((5, 6), eager, min_tokens=least))
        assert answer.ids.index(END_TOKEN) == least == len(answer.ids) - 1
        assert answer.finish_reason == FinishReason.END_TOKEN


def test_a_stop_token_wins_over_the_length(plain, guessing):
    ids = run_one(plain, REQUEST).ids
    for stop in ids[:10]:
        count = ids.index(stop) + 1
        for max_tokens in (count, 24):
            request = replace(REQUEST, stop_token_ids=(stop,), max_tokens=max_tokens)
            answer = same_answer(plain, guessing, request)
            assert (answer.ids, answer.finish_reason) == (ids[:count], FinishReason.STOP_TOKEN)


def test_penalties_and_bias_apply_at_every_guessed_position(plain, guessing):
    """SGLang #33643, vLLM #42744. Five favoured tokens, each penalised as soon as it is used."""
    bias = dict.fromkeys(range(10, 15), 100.0)
    sampling = Sampling(min_p=0.5, repetition_penalty=100, logit_bias=bias)
    answer = same_answer(plain, guessing, replace(REQUEST, sampling=sampling, max_tokens=5))
    assert sorted(answer.ids) == list(bias)


def test_exactly_the_tokens_asked_up_to_the_last_position(plain, guessing):
    """vLLM #42533"""
    prompt = random_ids(random.Random(0), 255)
    for room in range(1, 11):
        request = replace(REQUEST, prompt_ids=prompt[: 256 - room], max_tokens=None)
        answer = same_answer(plain, guessing, request)
        assert (len(answer.ids), answer.finish_reason) == (room, FinishReason.LENGTH)


def test_a_request_can_turn_speculation_off(guessing):
    on, off = run(guessing, [REQUEST, replace(REQUEST, speculate=False)])
    assert on.bits == off.bits
    assert on.sequence.guesses > 0 == off.sequence.guesses


@pytest.mark.parametrize("depth", range(1, 9))
def test_past_the_drafts_context_the_target_carries_on(workshop, plain, tmp_path, depth):
    """vLLM #57941"""
    engine = workshop.engine(
        draft=str(write_model(tmp_path, max_position_embeddings=20)), speculate=depth
    )
    answer = same_answer(plain, engine, replace(REQUEST, max_tokens=40))
    assert len(answer.ids) == 40
    assert any(token.drafted for token in answer.tokens[:17])


@pytest.mark.parametrize("vocab_size", [180, 256])
def test_a_draft_padded_to_another_vocabulary_size(workshop, plain, tmp_path, vocab_size):
    """vLLM #10913"""
    engine = workshop.engine(draft=str(write_model(tmp_path, vocab_size)), speculate=3)
    sampling = Sampling(repetition_penalty=1.2, frequency_penalty=0.5, logit_bias={210: 2.0})
    request = Request((5, 210, 7), sampling, max_tokens=60, min_tokens=60, stop_token_ids=(209,))
    assert same_answer(plain, engine, request).sequence.kept_guesses > 10


@pytest.mark.parametrize("speculate", [3, "auto"])
def test_a_draft_that_gives_nan_changes_nothing(workshop, plain, tmp_path, speculate):
    edit_weights(write_model(tmp_path), lambda it: it["model.norm.weight"].fill_(math.nan))
    engine = workshop.engine(draft=str(tmp_path), speculate=speculate)
    assert len(same_answer(plain, engine, REQUEST).ids) == 24
