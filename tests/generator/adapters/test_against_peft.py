"""Adapters that PEFT itself made and saved give PEFT's logprobs."""

import random

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict

from lockstep._service.startup import StartupError
from lockstep_generator.data.request import Request
from lockstep_generator.models.adapters.peft import adapter_from_tensors, read_adapter
from tests.support.engines import random_ids, run
from tests.support.families import write_family
from tests.support.reference import reference

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's, about tied weights.

PROMPT = random_ids(random.Random(0), 20)
PATTERNS = {
    "rank_pattern": {"q_proj": 19, r"layers\.1\..*_proj": 2},
    "alpha_pattern": {"^model.layers.0.mlp.up_proj": 3, "v_proj": 40},
}
TABLES = ["embed_tokens", "lm_head"]
CASES = {
    "all-linear": ("llama", {"target_modules": "all-linear"}),
    "patterns": ("llama", {"target_modules": "all-linear", **PATTERNS}),
    "rslora": ("llama", {"target_modules": "all-linear", "use_rslora": True, **PATTERNS}),
    "regex": ("llama", {"target_modules": r".*\.1\..*(k|gate)_proj"}),
    "excluded": ("llama", {"target_modules": "all-linear", "exclude_modules": ["up_proj"]}),
    "one layer": ("llama", {"target_modules": ["v_proj", "up_proj"], "layers_to_transform": 0}),
    "tables": ("llama", {"target_modules": TABLES}),
    "tied tables": ("qwen2", {"target_modules": [*TABLES, "o_proj"]}),
    "tied adapters": ("qwen2", {"target_modules": TABLES, "ensure_weight_tying": True}),
    "defaults": ("qwen2", {}),
    "fused": ("phi3", {"target_modules": "all-linear"}),
    "scaled embedding": ("gemma3_text", {"target_modules": [*TABLES, "k_proj", "down_proj"]}),
    "with vision": ("gemma3", {"target_modules": ["q_proj", "gate_proj"]}),
    "conv1d": ("gpt2", {"target_modules": ["c_attn", "c_proj", "c_fc", "wte", "wpe", "lm_head"]}),
    "by head": ("gpt_neox", {"target_modules": "all-linear"}),
    "multipliers": ("granite", {"target_modules": [*TABLES, "o_proj", "up_proj", "down_proj"]}),
    "beside experts": ("qwen3_moe", {"target_modules": ["q_proj", "v_proj", "o_proj"]}),
    "hybrid": ("qwen3_5_text", {"target_modules": "all-linear"}),
    "by key head": ("qwen3_next", {"target_modules": ["in_proj_qkvz", "in_proj_ba", "q_proj"]}),
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    root = tmp_path_factory.mktemp("families")

    def folder_of(family):
        if not (root / family).exists():
            write_family(root / family, family, torch.bfloat16)
        return str(root / family)

    return folder_of


def trained(model, **options):
    config = LoraConfig(**{"r": 4, "lora_alpha": 6, "task_type": "CAUSAL_LM"} | options)
    adapted, generator = get_peft_model(reference(model), config), torch.Generator().manual_seed(1)
    for name, weight in adapted.requires_grad_(False).named_parameters():
        if "lora_" in name:
            weight.copy_(torch.randn(weight.shape, generator=generator) / 12)
    return adapted


@pytest.mark.parametrize("case", CASES)
def test_logprobs_are_pefts(workshop, base, tmp_path, case):
    family, options = CASES[case]
    trained(base(family), **options).save_pretrained(tmp_path)
    engine = workshop.engine(model=base(family), lora=(("tuned", str(tmp_path)),))
    requests = [
        Request(PROMPT, max_tokens=6, ignore_eos=True, prompt_logprobs=0, adapter=name)
        for name in ("tuned", "")
    ]
    tuned, plain = run(engine, requests)

    ids = torch.tensor([*PROMPT, *tuned.ids])
    logits = PeftModel.from_pretrained(reference(base(family)), tmp_path)(ids[None]).logits[0]
    expected = logits[:-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
    ours, without = (
        torch.tensor([token.logprob for token in tokens])
        for tokens in (tuned.prompt_tokens + tuned.tokens, plain.prompt_tokens)
    )
    assert (ours - expected).abs().max() < 0.01
    assert (without - expected[: len(without)]).abs().max() > 0.05


def test_a_live_models_tensors_are_the_adapter_that_it_saves(base, tmp_path):
    model = trained(base("llama"), target_modules=["q_proj", "embed_tokens"], **PATTERNS)
    model.save_pretrained(tmp_path)
    config, saved = model.peft_config["default"].to_dict(), read_adapter(str(tmp_path))
    live = {name: it for name, it in model.named_parameters() if "lora_" in name}
    for tensors in (get_peft_model_state_dict(model), live):
        assert adapter_from_tensors("live", config, tensors).digest == saved.digest


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"use_dora": True}, "DoRA"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"bias": "lora_only"}, "'bias'"),
        ({"lora_bias": True}, "lora_bias"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"init_lora_weights": "olora"}, "olora"),
        ({"trainable_token_indices": [0]}, "trainable_token_indices"),
        ({"alora_invocation_tokens": [0]}, "alora_invocation_tokens"),
    ],
    ids=lambda it: it if isinstance(it, str) else "",
)
def test_what_is_not_implemented_is_refused_by_name(base, tmp_path, options, named):
    trained(base("llama"), **options).save_pretrained(tmp_path)
    with pytest.raises(StartupError, match=f"sets .*{named}.*not supported"):
        read_adapter(str(tmp_path))


def test_an_embedding_that_was_trained_too_is_refused(workshop, base, tmp_path):
    model = trained(base("llama"), target_modules=TABLES)
    model.get_input_embeddings().base_layer.weight[7, 7] += 0.1
    model.save_pretrained(tmp_path)
    with pytest.raises(StartupError, match=r"embed_tokens\.base_layer\.weight' with other values"):
        workshop.models(model=base("llama"), lora=(("tuned", str(tmp_path)),))


@pytest.mark.parametrize("parameter", ["mlp.experts.down_proj", "mlp.gate.weight"])
def test_an_adapter_on_routed_experts_is_refused_by_name(workshop, base, tmp_path, parameter):
    options = {"target_modules": ["q_proj"], "target_parameters": [parameter]}
    trained(base("qwen3_moe"), **options).save_pretrained(tmp_path)
    with pytest.raises(StartupError, match=r"routed experts|target_parameters"):
        workshop.models(model=base("qwen3_moe"), lora=(("tuned", str(tmp_path)),))
