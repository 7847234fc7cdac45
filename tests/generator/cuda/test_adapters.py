"""Adapters through the whole engine, under graphs with padding rows and with guesses."""

from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import load_file

from lockstep_generator.data.request import Request, Sampling
from tests.support.adapters import EVERYTHING, PREFIX, write_adapter
from tests.support.engines import run, run_one
from tests.support.models import edit_weights, write_model
from tests.support.reference import error_of

PROMPT = (5, 90, 17, 3, 200)


def merge(weights, adapter):
    """Its alpha is twice its rank."""
    tensors = load_file(Path(adapter) / "adapter_model.safetensors")
    for key, a in tensors.items():
        module, _, factor = key.removeprefix(PREFIX).partition(".lora_")
        if factor in ("A.weight", "embedding_A"):
            delta = 2 * tensors[key.replace("_A", "_B")] @ a
            weight = weights[f"{module}.weight"].float()
            weights[f"{module}.weight"] = weight + (delta.T if "embedding" in factor else delta)


def test_agrees_with_merged_weights_and_keeps_the_promise(workshop, kernels, monkeypatch, tmp_path):
    monkeypatch.setattr(kernels, "graph_sizes", (4, 16))  # Spares the interpreter most captures.
    model, merged = (str(write_model(tmp_path / it, dtype=torch.float16)) for it in "mn")
    first = "first", write_adapter(tmp_path / "first", model, 1, 18, EVERYTHING)
    second = "second", write_adapter(tmp_path / "second", model, 2, 3, ("v_proj", "up_proj"))
    edit_weights(merged, lambda weights: merge(weights, first[1]))
    small = {"model": model, "kv_cache_tokens": 64, "max_num_batched_tokens": 16}
    plain = Request(PROMPT, Sampling(5), max_tokens=3, ignore_eos=True, prompt_logprobs=2)
    requests = [replace(plain, adapter=name) for name in ("second", "", "first")]

    adapted = run_one(workshop.engine(lora=(first,), **small), requests[2])
    assert error_of(adapted, merged, PROMPT) < 0.05
    engine = workshop.engine(lora=(second, first), draft=model, speculate=1, **small)
    answers = run(engine, requests)
    assert answers[2].bits == adapted.bits
    assert answers[1].bits == run_one(workshop.engine(**small), plain).bits != answers[0].bits
