"""A tiny random model of each family. transformers names and shapes the weights."""

import json
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.support.models import END_TOKEN

WINDOW = 11
_PUBLISHED = Path(__file__).parents[1] / "generator" / "models" / "published"
PUBLISHED = {path.stem: path for path in sorted(_PUBLISHED.glob("*.json"))}

_COMMON = {"vocab_size": 211, "bos_token_id": 1, "eos_token_id": END_TOKEN, "pad_token_id": None}
# No size is a multiple of a vector's width.
_ROTARY = _COMMON | {
    "hidden_size": 84,
    "intermediate_size": 150,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-3,
    "rope_theta": 1000.0,
}
_GEMMA = _ROTARY | {
    "head_dim": 22,
    "query_pre_attn_scalar": 31,
    "sliding_window": WINDOW,
    "sliding_window_pattern": 2,
    "rope_local_base_freq": 50.0,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
_VISION = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "image_size": 28,
    "patch_size": 14,
}
_SLIDING = {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1}
_ALTERNATING = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_MULTIPLIERS = {
    "attention_multiplier": 0.2,
    "embedding_multiplier": 5.0,
    "residual_multiplier": 0.4,
    "logits_scaling": 1.5,
}
_NOT_NEOX = ("num_key_value_heads", "rms_norm_eps", "rope_theta")
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}

# By model_type, in the older spellings that the published checkpoints use.
CONFIGS = {
    "llama": _ROTARY | {"attention_bias": True, "pretraining_tp": 2},
    "mistral": _ROTARY | {"head_dim": 22, "sliding_window": WINDOW},
    "qwen2": _ROTARY | _SLIDING | {"tie_word_embeddings": True},
    "qwen3": _ROTARY | {"head_dim": 22, "sliding_window": None},
    "phi3": _ROTARY | {"sliding_window": WINDOW, "original_max_position_embeddings": 256},
    "gemma3_text": _GEMMA,
    "gemma3": {
        "text_config": _GEMMA | {"model_type": "gemma3_text"},
        "vision_config": _VISION,
        "mm_tokens_per_image": 4,
        "eos_token_id": [END_TOKEN],
    },
    "gpt2": _COMMON | {"n_embd": 66, "n_head": 3, "n_layer": 2, "n_positions": 256, "n_ctx": 256},
    "gpt_neox": {key: it for key, it in _ROTARY.items() if key not in _NOT_NEOX}
    | {"rotary_pct": 0.45, "rotary_emb_base": 1000},
    "olmo2": _ROTARY,
    "olmo3": _ROTARY | _ALTERNATING | {"rope_scaling": YARN},
    "smollm3": _ROTARY | {"no_rope_layer_interval": 2, "mlp_bias": True},
    "granite": _ROTARY | _MULTIPLIERS,
    "gemma2": _ROTARY
    | {"head_dim": 22, "query_pre_attn_scalar": 31, "sliding_window": WINDOW}
    | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0},
}
DENSE = list(CONFIGS)

_EXPERTS = _ROTARY | {"num_experts_per_tok": 3}
_WIDE_EXPERTS = _EXPERTS | {"intermediate_size": 70, "num_local_experts": 7}
_QWEN_EXPERTS = {"num_experts_per_tok": 3, "num_experts": 7, "moe_intermediate_size": 38}
_SHARED = _QWEN_EXPERTS | {"shared_expert_intermediate_size": 50}
CONFIGS |= {
    "qwen2_moe": _ROTARY | _SHARED,
    "qwen3_moe": _ROTARY | _QWEN_EXPERTS | {"head_dim": 22, "norm_topk_prob": True},
    "mixtral": _WIDE_EXPERTS,
    "olmoe": _EXPERTS | {"intermediate_size": 70, "num_experts": 7},
    "granitemoe": _WIDE_EXPERTS | _MULTIPLIERS,
    "glm4_moe": _EXPERTS
    | {"head_dim": 20, "attention_bias": True, "use_qk_norm": True, "moe_intermediate_size": 38}
    | {"n_routed_experts": 12, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 1.5},
    "gpt_oss": _WIDE_EXPERTS | _ALTERNATING | {"head_dim": 22, "rope_scaling": YARN},
}
EXPERTS = [it for it in CONFIGS if it not in DENSE]

_HYBRID = _ROTARY | {
    "head_dim": 24,
    "full_attention_interval": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 18,
    "linear_value_head_dim": 22,
}
_EYES = {
    "depth": 1,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_heads": 1,
    "out_hidden_size": 84,
}
CONFIGS |= {
    "qwen3_5_text": _HYBRID,
    "qwen3_5": {"text_config": _HYBRID | {"model_type": "qwen3_5_text"}, "vision_config": _EYES},
    "qwen3_5_moe_text": _HYBRID | _SHARED,
    "qwen3_5_moe": {
        "text_config": _HYBRID | _SHARED | {"model_type": "qwen3_5_moe_text"},
        "vision_config": _EYES,
    },
    "qwen3_next": _HYBRID | _SHARED | {"num_hidden_layers": 3},
}
HYBRIDS = [it for it in CONFIGS if it not in DENSE + EXPERTS]
# Each of these is another family's text model inside one that also sees images.
WRAPPERS = [it for it in CONFIGS if "text_config" in CONFIGS[it]]


def write_config(folder, family, **options):
    Path(folder).mkdir(parents=True, exist_ok=True)
    config = {"model_type": family} | CONFIGS[family] | options
    (Path(folder) / "config.json").write_text(json.dumps(config))
    return folder


def write_family(folder, family, dtype=torch.float32, respelled=False, **options):
    """Every norm and bias is perturbed. A `respelled` config is the one transformers writes now."""
    config = AutoConfig.from_pretrained(write_config(folder, family, **options))
    torch.manual_seed(0)
    kind = AutoModelForImageTextToText if family in WRAPPERS else AutoModelForCausalLM
    model = kind.from_config(config).requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        noise = torch.randn(weight.shape, generator=generator)
        if name.endswith("A_log"):
            weight.copy_(noise - 2)  # So that a state lasts for tens of tokens.
        elif weight.ndim == 1 or name.endswith("_bias"):
            weight += 0.3 * noise
        else:
            is_transposed = ".c_" in name or (family == "gpt_oss" and ".experts." in name)
            weight.copy_(1.5 * noise / weight.shape[-2 if is_transposed else -1] ** 0.5)
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer += 0.1 * torch.randn(buffer.shape, generator=generator)
    model.to(dtype).save_pretrained(folder)
    return str(folder if respelled else write_config(folder, family, **options))
