"""Each family through the whole engine, just past its window, which the interpreter can bear."""

import random

import pytest
import torch

from lockstep_generator.data.request import Request, Sampling
from tests.support.engines import random_ids, run, run_one
from tests.support.families import CONFIGS, HYBRIDS, WINDOW, WRAPPERS, write_family
from tests.support.reference import error_of

PROMPT = random_ids(random.Random(0), WINDOW + 6)


@pytest.mark.parametrize("family", [it for it in CONFIGS if it not in ("llama", *WRAPPERS)])
def test_agrees_with_transformers_and_keeps_the_promise(
    workshop, kernels, monkeypatch, tmp_path, family
):
    monkeypatch.setattr(kernels, "graph_sizes", (1, 4))  # Spares the interpreter most padding.
    model = write_family(tmp_path, family, torch.float16)
    small = {"model": model, "kv_cache_tokens": 64}
    request = Request(
        PROMPT, Sampling(5), max_tokens=4, ignore_eos=True, logprobs=5, prompt_logprobs=2
    )
    alone = run_one(workshop.engine(max_num_batched_tokens=24, **small), request)
    assert error_of(alone, model, PROMPT) < 0.05

    # The second takes its first page from the cache, and then shares its steps with the first.
    engine = workshop.engine(draft=model, speculate=1, max_num_batched_tokens=13, **small)
    answers = run(engine, [request, request], [0, 2])
    assert [answer.bits for answer in answers] == [alone.bits] * 2
    first, second = (answer.sequence for answer in answers)
    assert first.kept_guesses + second.kept_guesses == first.guesses + second.guesses > 0
    assert (second.cached_tokens > 0) == (family not in HYBRIDS)  # Too short for a snapshot.
