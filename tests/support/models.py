"""Tiny random Llama models, written as a hub would hold them."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

END_TOKEN = 2


def write_model(folder, vocab_size=211, seed=0, dtype=torch.bfloat16, shards=1, **options):
    """No size is a multiple of a vector's width, and attention is sharp enough to matter."""
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": vocab_size,
        "hidden_size": 78,
        "intermediate_size": 150,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "head_dim": 22,
        "max_position_embeddings": 256,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1000.0,
        "tie_word_embeddings": False,
        "bos_token_id": 1,
        "eos_token_id": END_TOKEN,
    } | options
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    weights = {name: it.to(dtype) for name, it in _random_weights(config, seed).items()}
    if shards == 1:
        save_file(weights, folder / "model.safetensors")
        return folder
    files = {name: f"model-{i % shards}.safetensors" for i, name in enumerate(weights)}
    for file in set(files.values()):
        save_file({name: weights[name] for name in weights if files[name] == file}, folder / file)
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


def edit_weights(folder, edit):
    """`edit(weights)` changes the dict of a model's weights in place."""
    path = Path(folder) / "model.safetensors"
    weights = {name: it.clone() for name, it in load_file(path).items()}
    edit(weights)
    path.unlink()
    save_file(weights, path)
    return folder


def _random_weights(config, seed):
    generator = torch.Generator().manual_seed(seed)
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    queries = config["num_attention_heads"] * config["head_dim"]
    keys = config["num_key_value_heads"] * config["head_dim"]

    def matrix(outputs, inputs, gain=1.0):
        return torch.randn(outputs, inputs, generator=generator) * gain / inputs**0.5

    def norm():
        return 1 + 0.2 * torch.randn(hidden, generator=generator)

    weights = {}
    for index in range(config["num_hidden_layers"]):
        layer = {
            "input_layernorm": norm(),
            "self_attn.q_proj": matrix(queries, hidden, 1.5),
            "self_attn.k_proj": matrix(keys, hidden),
            "self_attn.v_proj": matrix(keys, hidden),
            "self_attn.o_proj": matrix(hidden, queries),
            "post_attention_layernorm": norm(),
            "mlp.gate_proj": matrix(inner, hidden),
            "mlp.up_proj": matrix(inner, hidden),
            "mlp.down_proj": matrix(hidden, inner),
        }
        weights |= {f"model.layers.{index}.{name}.weight": it for name, it in layer.items()}
    weights["model.norm.weight"] = norm()
    # Drawn at one size and then cut, so that models of one seed differ only in their padding.
    rows = max(config["vocab_size"], 1024)
    weights["model.embed_tokens.weight"] = matrix(rows, hidden, 3)[: config["vocab_size"]].clone()
    if not config["tie_word_embeddings"]:
        weights["lm_head.weight"] = matrix(rows, hidden, 3)[: config["vocab_size"]].clone()
    return weights
