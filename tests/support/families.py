"""A tiny random model of each family. transformers names and shapes the weights."""

import json
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.models import END_TOKEN

WINDOW = 11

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
}
# Mixtures of experts.
CONFIGS |= {}
# Hybrids.
CONFIGS |= {}


def write_config(folder, family, **options):
    Path(folder).mkdir(parents=True, exist_ok=True)
    config = {"model_type": family} | CONFIGS[family] | options
    (Path(folder) / "config.json").write_text(json.dumps(config))
    return folder


def write_family(folder, family, dtype=torch.float32, respelled=False, **options):
    """Every norm and bias is perturbed. A `respelled` config is the one transformers writes now."""
    config = AutoConfig.from_pretrained(write_config(folder, family, **options))
    model = AutoModelForCausalLM.from_config(config).requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        noise = torch.randn(weight.shape, generator=generator)
        if weight.ndim == 1:
            weight += 0.3 * noise
        else:
            inputs = weight.shape[0 if ".c_" in name else 1]  # GPT-2's are stored transposed.
            weight.copy_(1.5 * noise / inputs**0.5)
    model.to(dtype).save_pretrained(folder)
    return str(folder if respelled else write_config(folder, family, **options))
