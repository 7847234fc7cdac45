"""A tiny model and its drafts through the whole engine, at a size that the interpreter can bear."""

import asyncio
import random
import warnings
from dataclasses import replace

import pytest
import torch

from lockstep.errors import OverloadedError
from lockstep_generator.data.request import Request
from lockstep_generator.kernels import load_kernels
from lockstep_generator.server.worker import Worker
from tests.support.engines import Workshop, random_requests, run, run_one
from tests.support.schemes import write_quantized_model

SMALL = {"max_num_batched_tokens": 24, "kv_cache_tokens": 1024}
REQUESTS = [
    replace(request, max_tokens=7, min_tokens=0, speculate=True)
    for request in random_requests(random.Random(5), 5, longest_prompt=20)
]


@pytest.fixture(scope="module")
def plain(workshop):
    return workshop.engine(no_prefix_cache=True, **SMALL)


@pytest.fixture(scope="module")
def alone(plain):
    return [run_one(plain, request) for request in REQUESTS]


def test_guesses_chunks_the_cache_and_preemption_change_no_bit(workshop, drafts, alone):
    engine = workshop.engine(
        draft=drafts["good"], speculate=3, max_num_batched_tokens=13, kv_cache_tokens=64
    )
    answers = run(engine, REQUESTS * 2, [0, 0, 0, 1, 2] * 2)
    assert [answer.bits for answer in answers] == [answer.bits for answer in alone] * 2
    sequences = [answer.sequence for answer in answers]
    assert 0 < sum(it.kept_guesses for it in sequences) < sum(it.guesses for it in sequences)
    assert sum(it.cached_tokens for it in sequences) > 0
    assert engine.scheduler.preemptions > 0


def test_the_target_as_its_own_draft_has_every_guess_kept(workshop, drafts, alone):
    answers = run(workshop.engine(draft=drafts["self"], speculate=4, **SMALL), REQUESTS)
    assert [answer.bits for answer in answers] == [answer.bits for answer in alone]
    assert all(it.sequence.kept_guesses == it.sequence.guesses for it in answers)
    # An end token is not worth checking, so an answer of two tokens may have had no guess.
    assert all(it.sequence.guesses > 0 for it in answers if len(it.tokens) > 2)


def test_a_quantized_model_keeps_its_bits_with_a_quantized_draft(workshop, tmp_path):
    """Both are one model, in two schemes."""
    model, draft = (
        write_quantized_model(tmp_path / it, it)
        for it in ("gptq_int4_act_order", "ct_int4_tensor_unpacked")
    )
    plain = workshop.engine(model=model, no_prefix_cache=True, **SMALL)
    expected = [run_one(plain, request).bits for request in REQUESTS]
    engine = workshop.engine(
        model=model, draft=draft, speculate=3, max_num_batched_tokens=13, kv_cache_tokens=64
    )
    answers = run(engine, REQUESTS, [0, 0, 0, 1, 2])
    assert [answer.bits for answer in answers] == expected
    sequences = [answer.sequence for answer in answers]
    assert 0 < sum(it.kept_guesses for it in sequences) < sum(it.guesses for it in sequences)


def test_a_batch_too_large_for_a_graph_gives_the_same_bits(workshop, kernels, alone, monkeypatch):
    monkeypatch.setattr(kernels, "graph_sizes", (1, 4))
    answers = run(workshop.engine(max_num_batched_tokens=100, kv_cache_tokens=1024), REQUESTS)
    assert [answer.bits for answer in answers] == [answer.bits for answer in alone]


def test_scores_agree_with_the_cpu_backend(workshop, target):
    request = Request(tuple(range(3, 40)), max_tokens=0, prompt_logprobs=0)
    cpu = load_kernels("cpu", 1)
    ours, theirs = (
        [token.logprob for token in run_one(engine, request).prompt_tokens]
        for engine in (
            shop.engine(dtype="float16", **SMALL) for shop in (workshop, Workshop({2: cpu}, target))
        )
    )
    cpu.close()
    assert len(ours) == 36
    assert ours == pytest.approx(theirs, abs=0.03)


def test_running_out_of_memory_fails_the_request_and_not_the_service(plain, alone, monkeypatch):
    def exhausted(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    async def ids(worker):
        with worker.running(plain.accept(REQUESTS[0])) as updates:
            return [token.id async for update in updates for token in update.tokens]

    async def twice():
        worker = Worker(plain, 4)
        try:
            with pytest.raises(OverloadedError, match="out of device memory"):
                await ids(worker)
            monkeypatch.undo()
            return await ids(worker)
        finally:
            worker.stop()

    monkeypatch.setattr("lockstep_generator.execution.executor.TargetExecutor.collect", exhausted)
    assert asyncio.run(twice()) == alone[0].ids
    assert plain.scheduler.pool.available == plain.scheduler.pool.size


@pytest.mark.skipif(not torch.cuda.is_available(), reason="only a GPU can be waited for")
def test_torch_sees_one_wait_a_step(workshop, drafts):
    engine = workshop.engine(draft=drafts["good"], speculate=4, **SMALL)
    for request in REQUESTS:
        engine.add(engine.accept(request))
    torch.cuda.set_sync_debug_mode("warn")
    try:
        while engine.busy:
            with warnings.catch_warnings(record=True, action="always") as caught:
                engine.step()
            assert sum("synchronizing" in str(warning.message) for warning in caught) <= 1
    finally:
        torch.cuda.set_sync_debug_mode("default")
