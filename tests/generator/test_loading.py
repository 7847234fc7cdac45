"""What cannot start says why in one sentence, and the fingerprint follows the bits alone."""

import json
from contextlib import ExitStack
from unittest.mock import Mock

import pytest
import torch

from lockstep._service.startup import StartupError
from lockstep.settings import Settings
from lockstep_generator.server import process as server
from lockstep_generator.startup import joining
from tests.support.families import write_config, write_family
from tests.support.models import edit_weights, write_model
from tests.support.tokenizers import write_byte_level_tokenizer, write_sentencepiece_tokenizer


def refusal(workshop, **settings):
    with pytest.raises(StartupError) as caught:
        workshop.models(**settings)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"model_type": "mamba", "architectures": ["MambaForCausalLM"]}, "MambaForCausalLM"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "ForSequenceClassification"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
        ({"lm_head_bias": True}, "lm_head_bias"),
        ({"hidden_act": "relu"}, "hidden_act"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "dynamic rope scaling"),
        ({"rope_scaling": {"type": "proportional"}}, "proportional rope scaling"),
        ({"num_key_value_heads": 4}, "equal groups"),
        ({"rms_norm_eps": "small"}, "rms_norm_eps"),
    ],
    ids=str,
)
def test_a_config_that_is_not_implemented(workshop, tmp_path, options, cause):
    assert cause in refusal(workshop, model=str(write_model(tmp_path, **options)))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda it: (it / "config.json").unlink(), "has no config.json"),
        (lambda it: (it / "config.json").write_text("{"), "config.json cannot be read"),
        (lambda it: (it / "model.safetensors").unlink(), "must be safetensors"),
        (lambda it: (it / "model.safetensors").write_text("?"), "safetensors cannot be read"),
        (lambda it: edit_weights(it, lambda w: w.pop("lm_head.weight")), "lack lm_head.weight"),
        (
            lambda it: edit_weights(it, lambda w: w.update({"model.norm.weight": torch.ones(3)})),
            "model.norm.weight is torch.float32 [3]",
        ),
    ],
)
def test_a_damaged_folder(workshop, tmp_path, damage, cause):
    damage(write_model(tmp_path))
    assert cause in refusal(workshop, model=str(tmp_path))


def test_a_draft_with_another_tokenizer(workshop, tmp_path):
    """vLLM #10913"""
    model, draft = write_model(tmp_path / "model"), write_model(tmp_path / "draft")
    write_byte_level_tokenizer(model)
    write_sentencepiece_tokenizer(draft)
    assert "another tokenizer" in refusal(workshop, model=str(model), draft=str(draft), speculate=2)


@pytest.mark.parametrize(
    ("error", "sentence"),
    [
        (torch.OutOfMemoryError("CUDA out of memory."), "The device ran out of memory"),
        (torch.AcceleratorError("CUDA error: out of memory"), "The device ran out of memory"),
        (RuntimeError("Triton Error [CUDA]: out of memory"), "The device ran out of memory"),
        (torch.AcceleratorError("CUDA error: busy\nSearch"), "The GPU cannot be used .*busy..$"),
    ],
)
def test_a_gpu_that_is_full_or_taken(monkeypatch, error, sentence):
    monkeypatch.setattr(joining, "load_kernels", Mock(side_effect=error))
    with pytest.raises(StartupError, match=sentence):
        server.load(Settings(), ExitStack())


def test_buffers_that_the_machine_cannot_hold(kernels, target, monkeypatch):
    monkeypatch.setattr(joining, "load_kernels", Mock(return_value=kernels))
    with pytest.raises(StartupError, match=r"lower .* --max-num-batched-tokens"):
        server.load(Settings(model=target, max_num_batched_tokens=2**50), ExitStack())


def test_a_small_cache_shortens_the_context(workshop):
    capacity = workshop.models(kv_cache_tokens=100).capacity
    assert (capacity.max_model_len, capacity.pages) == (100, 7)


def test_all_end_tokens_of_the_generation_config_count(workshop, tmp_path):
    (write_model(tmp_path) / "generation_config.json").write_text(
        json.dumps({"eos_token_id": [9, 4]})
    )
    assert workshop.engine(model=str(tmp_path)).limits.end_token_ids == (4, 9)


def test_the_fingerprint_follows_what_changes_bits_and_nothing_else(workshop, drafts, tmp_path):
    def fingerprint(**settings):
        return workshop.models(**settings).fingerprint

    def variant(name, **options):
        return fingerprint(model=str(write_model(tmp_path / name, **options)))

    same = {
        fingerprint(),
        fingerprint(draft=drafts["good"], speculate=3, threads=1, max_model_len=50),
        variant("sharded", shards=2),
    }
    others = {
        fingerprint(dtype="float16"),
        variant("weights", seed=1),
        variant("rope", rope_theta=2000.0),
        variant("epsilon", rms_norm_eps=1e-6),
        variant("end", eos_token_id=3),
    }
    assert (len(same), len(same | others)) == (1, 6)


def test_the_fingerprint_follows_a_familys_own_options(workshop, tmp_path):
    model = write_family(tmp_path, "gemma3_text")
    changes = [
        {},
        {"sliding_window": 12},
        {"sliding_window_pattern": 3},
        {"rope_local_base_freq": 60.0},
        {"query_pre_attn_scalar": 32},
        {"hidden_activation": "silu"},
    ]
    folders = (write_config(model, "gemma3_text", **change) for change in changes)
    assert len({workshop.models(model=folder).fingerprint for folder in folders}) == len(changes)
