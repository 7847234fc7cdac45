"""The promise's suite on real processes over Gloo. This process is rank 0."""

import random
from contextlib import ExitStack
from dataclasses import replace

import psutil
import pytest
import torch

from lockstep._service.startup import StartupError
from lockstep.settings import Settings
from lockstep_generator.server.process import load
from tests.support.adapters import EVERYTHING, write_adapter
from tests.support.engines import random_requests, run, run_one
from tests.support.families import write_family
from tests.support.models import write_model
from tests.support.schemes import write_quantized_model

HEADS = {"num_attention_heads": 8, "head_dim": 16}
MODELS = {
    "dense": lambda folder: str(write_model(folder, hidden_size=88, **HEADS)),
    "experts": lambda folder: write_family(folder, "gpt_oss", torch.bfloat16, **HEADS),
    "hybrid": lambda folder: write_family(folder, "qwen3_next", torch.bfloat16, **HEADS),
    "quantized": lambda folder: write_quantized_model(folder, "gptq_int4_act_order"),
}


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("kind", MODELS)
def test_ranks_give_the_bits_and_the_fingerprint_of_one(workshop, drafts, tmp_path, kind, size):
    """Alone on one rank against chunked, batched, cached, preempted and drafted on several."""
    rng, shared = random.Random(kind), {"model": MODELS[kind](tmp_path / "model")}
    requests = random_requests(rng, 12)
    if kind == "dense":
        adapter = write_adapter(tmp_path / "adapter", shared["model"], targets=EVERYTHING)
        shared["lora"] = (("tuned", adapter),)
        requests[::2] = [replace(it, adapter="tuned") for it in requests[::2]]
    one = workshop.engine(threads=1, no_prefix_cache=True, **shared)
    expected = [run_one(one, request).bits for request in requests]

    # Two ranks share another model as the draft. Four cannot, so each has the whole of it.
    draft = drafts["good"] if kind == "dense" else shared["model"]
    limits = {"max_num_batched_tokens": 29, "kv_cache_tokens": 160, "threads": 1, "device": "cpu"}
    settings = Settings(tensor_parallel_size=size, draft=draft, speculate=3, **limits, **shared)
    before = set(psutil.Process().children())
    with ExitStack() as resources:
        engine, _ = load(settings, resources)
        others = set(psutil.Process().children()) - before
        answers = run(engine, requests * 2, [rng.randrange(20) for _ in range(24)])
        addresses = {it.laddr.ip for rank in others for it in rank.net_connections()}
    assert engine.fingerprint == one.fingerprint
    assert [answer.bits for answer in answers] == expected * 2
    assert sum(answer.sequence.guesses for answer in answers) > 0
    assert addresses == {"127.0.0.1"}
    assert not any(rank.is_running() for rank in others)


def test_a_size_that_cannot_work_is_refused_with_those_that_can(target):
    with ExitStack() as resources, pytest.raises(StartupError, match=r"4 ranks.* can be 1, 2, 6\."):
        load(Settings(model=target, tensor_parallel_size=4, device="cpu"), resources)
