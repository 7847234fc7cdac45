"""Every family agrees with transformers, keeps the promise, and drafts for the others."""

import random
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

from lockstep_generator.data.request import Request, Sampling
from lockstep_generator.models.config import read_config
from lockstep_generator.models.families import FAMILIES
from lockstep_generator.startup.self_test import self_test
from tests.support.engines import random_ids, random_requests, run, run_one
from tests.support.families import WINDOW, YARN, write_config, write_family
from tests.support.models import edit_weights
from tests.support.reference import largest_error

PROMPT = random_ids(random.Random(0), 9 * WINDOW)
PYTHIA = "EleutherAI/pythia-160m"
GPT2, DISTILGPT2 = "openai-community/gpt2", "distilbert/distilgpt2"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """In bfloat16, by family."""
    return {it: write_family(tmp_path_factory.mktemp(it), it, torch.bfloat16) for it in FAMILIES}


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-4), ("auto", 0.03)])
@pytest.mark.parametrize("family", FAMILIES)
def test_agrees_with_transformers(workshop, models, family, dtype, tolerance):
    engine = workshop.engine(model=models[family], dtype=dtype)
    assert largest_error(engine, models[family], PROMPT, 20) < tolerance


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"hidden_act": "gelu_pytorch_tanh", "num_key_value_heads": None}),
        ("mistral", {"sliding_window": None}),
        ("mistral", {"layer_types": ["sliding_attention", "full_attention"]}),
        ("qwen2", {"use_sliding_window": False, "tie_word_embeddings": False}),
        ("qwen2", {"rope_scaling": YARN}),
        ("qwen3", {"rope_scaling": YARN | {"beta_fast": 4, "beta_slow": 2, "truncate": False}}),
        ("qwen3", {"rope_scaling": YARN | {"attention_factor": 0.8}, "attention_bias": True}),
        ("qwen3", {"rope_scaling": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}}),
        ("qwen3", {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 0}),
        ("gemma3_text", {"attention_bias": True, "tie_word_embeddings": False}),
        ("gemma3", {"tie_word_embeddings": False}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "reorder_and_upcast_attn": True}),
        ("gpt2", {"scale_attn_weights": False, "n_inner": 50, "tie_word_embeddings": False}),
        ("gpt2", {"activation_function": "silu"}),
        ("llama", {"mlp_bias": True, "hidden_act": "gelu"}),
        ("gpt_neox", {"use_parallel_residual": False, "attention_bias": False}),
        ("gpt_neox", {"rope_scaling": YARN}),
        ("smollm3", {"use_sliding_window": True, "sliding_window": WINDOW, "rope_scaling": YARN}),
        ("gemma2", {"attn_logit_softcapping": None, "final_logit_softcapping": None}),
        ("qwen2_moe", {"mlp_only_layers": [1], "norm_topk_prob": True, "qkv_bias": False}),
        ("qwen3_moe", {"decoder_sparse_step": 2, "norm_topk_prob": False}),
        ("mixtral", {"sliding_window": WINDOW}),
        (
            "glm4_moe",
            {"n_group": 1, "topk_group": 1, "norm_topk_prob": False, "n_shared_experts": 2},
        ),
        ("qwen3_5_text", {"layer_types": ["full_attention", "linear_attention"]}),
        ("qwen3_next", {"linear_conv_kernel_dim": 2, "attention_bias": True}),
        ("gpt2", {"activation_function": "gelu_fast"}),
    ],
    ids=str,
)
def test_options(workshop, tmp_path, family, options):
    model = write_family(tmp_path, family, **options)
    assert largest_error(workshop.engine(model=model), model, PROMPT, 3) < 1e-3


@pytest.mark.parametrize("kind", ["longrope", "su"])
def test_longrope_is_chosen_by_the_longest_sequence(workshop, tmp_path, kind):
    """On part of each head, as in Phi-4-mini. transformers chooses by each sequence's length."""
    factors = {"short_factor": [1, 1.1, 1.2, 1.3, 1.4], "long_factor": [1, 2, 4, 8, 16]}
    options = {"original_max_position_embeddings": 64, "partial_rotary_factor": 0.75}
    model = write_family(tmp_path, "phi3", rope_scaling={"type": kind} | factors, **options)
    fingerprints = []
    for length, prompt in ((64, PROMPT[:60]), (120, PROMPT), (None, PROMPT)):
        engine = workshop.engine(model=model, max_model_len=length)
        assert largest_error(engine, model, prompt, 3) < 1e-3
        fingerprints.append(engine.fingerprint)
    assert fingerprints[0] != fingerprints[1] == fingerprints[2]


@pytest.mark.parametrize("family", FAMILIES)
def test_older_and_newer_config_keys_mean_the_same(models, tmp_path, family):
    newer = write_family(tmp_path, family, respelled=True)
    assert read_config("newer", Path(newer)) == read_config("older", Path(models[family]))


@pytest.mark.parametrize(
    ("family", "old", "new"),
    [
        ("gpt2", "transformer.", ""),
        ("qwen2", "model.embed_tokens.", "lm_head."),
        ("gemma3", "language_model.model.", "model.language_model."),
    ],
)
def test_other_names_for_the_same_weights(workshop, tmp_path, family, old, new):
    def rename(weights):
        keys = [key for key in weights if key.startswith(old)]
        assert keys
        weights.update({new + key.removeprefix(old): weights.pop(key) for key in keys})

    model = write_family(tmp_path, family)
    before = workshop.models(model=model).fingerprint
    assert workshop.models(model=edit_weights(model, rename)).fingerprint == before


def test_a_tied_head_that_is_also_stored(workshop, tmp_path):
    """A copy of the embedding changes nothing. One with other values is used, tied or not."""
    model = write_family(tmp_path / "copied", "qwen2")
    before = workshop.models(model=model).fingerprint
    edit_weights(model, lambda w: w.update({"lm_head.weight": w["model.embed_tokens.weight"] * 1}))
    assert workshop.models(model=model).fingerprint == before

    model = write_family(tmp_path / "trained", "qwen2", tie_word_embeddings=False)
    write_config(model, "qwen2", tie_word_embeddings=True)
    assert largest_error(workshop.engine(model=model), model, PROMPT, 3) < 1e-3


@pytest.mark.parametrize("family", FAMILIES)
def test_passes_the_self_test(kernels, models, family):
    assert self_test(kernels, read_config(family, Path(models[family])), torch.bfloat16) is None


@pytest.mark.parametrize("family", FAMILIES)
def test_keeps_the_promise(workshop, models, family):
    """Alone against chunked, batched, cached, preempted, and drafted by itself and two others."""
    rng, model = random.Random(family), models[family]
    requests = random_requests(rng, 12, longest_output=40)
    plain = workshop.engine(model=model, threads=1, no_prefix_cache=True)
    expected = [run_one(plain, request).bits for request in requests] * 2
    cached = preemptions = 0
    others = rng.sample([it for it in FAMILIES if it != family], 2)
    for draft in (None, model, *(models[it] for it in others)):
        engine = workshop.engine(
            model=model,
            draft=draft,
            speculate=rng.randint(2, 5) if draft else "off",
            max_num_batched_tokens=rng.choice([13, 17, 64]),
            kv_cache_tokens=rng.choice([112, 160]),
        )
        answers = run(engine, requests * 2, [rng.randrange(20) for _ in expected])
        assert [answer.bits for answer in answers] == expected, draft
        guesses = sum(answer.sequence.guesses for answer in answers)
        kept = sum(answer.sequence.kept_guesses for answer in answers)
        assert (guesses > 0) == bool(draft)
        assert (kept == guesses) == (draft in (None, model))
        cached += sum(answer.sequence.cached_tokens for answer in answers)
        preemptions += engine.scheduler.preemptions
    assert cached > 0
    assert preemptions > 0


def test_a_draft_stops_guessing_where_its_learned_positions_end(workshop, models, tmp_path):
    draft = write_family(tmp_path, "gpt2", n_positions=20)
    request = Request(PROMPT[:10], max_tokens=60, ignore_eos=True, logprobs=1)
    answer = run_one(workshop.engine(model=models["qwen3"], draft=draft, speculate=4), request)
    assert answer.bits == run_one(workshop.engine(model=models["qwen3"]), request).bits
    assert answer.sequence.guesses > 0


def test_pythias_large_scores_survive_the_cache(workshop):
    text = "The lighthouse keeper wrote in his log that the winter of 1854 was the worst. " * 2
    prompt = tuple(AutoTokenizer.from_pretrained(PYTHIA)(text)["input_ids"])
    assert (
        largest_error(workshop.engine(model=PYTHIA, kv_cache_tokens=64), PYTHIA, prompt, 4) < 0.03
    )


def test_gpt2_with_distilgpt2_as_its_draft(workshop):
    text = "The lighthouse keeper wrote in his log that the winter of 1854 was the worst. " * 3
    prompt = tuple(AutoTokenizer.from_pretrained(GPT2)(text)["input_ids"])
    small = {"kv_cache_tokens": 512, "max_num_batched_tokens": 40}
    assert largest_error(workshop.engine(model=DISTILGPT2, **small), DISTILGPT2, prompt, 8) < 2e-3
    plain = workshop.engine(model=GPT2, no_prefix_cache=True, **small)
    assert largest_error(plain, GPT2, prompt, 8) < 2e-3

    requests = [
        Request(prompt[:length], Sampling(7, temperature), max_tokens=24, logprobs=3)
        for length, temperature in ((5, 0.0), (20, 0.8), (37, 1.0))
    ]
    answers = run(workshop.engine(model=GPT2, draft=DISTILGPT2, speculate=3, **small), requests)
    assert [answer.bits for answer in answers] == [run_one(plain, it).bits for it in requests]
    guesses = sum(answer.sequence.guesses for answer in answers)
    assert guesses / 4 < sum(answer.sequence.kept_guesses for answer in answers) < guesses
