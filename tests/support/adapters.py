"""Random LoRA adapters, written as PEFT saves them, with no need for PEFT."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

PREFIX = "base_model.model."
LINEAR = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
EVERYTHING = (*LINEAR, "embed_tokens", "lm_head")


def random_adapter(model, seed=0, rank=4, targets=LINEAR, **options):
    """The config and the tensors, for the folder of a model whose modules have Llama's names."""
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank}
    generator, tensors = torch.Generator().manual_seed(seed), {}
    for key, weight in sorted(load_file(Path(model) / "model.safetensors").items()):
        module = key.removesuffix(".weight")
        if module.rpartition(".")[2] not in targets:
            continue
        is_embedding = module.endswith("embed_tokens")
        outputs, inputs = weight.T.shape if is_embedding else weight.shape
        name = "lora_embedding_{}" if is_embedding else "lora_{}.weight"
        a = torch.randn(rank, inputs, generator=generator) / (2 if is_embedding else inputs**0.5)
        b = torch.randn(outputs, rank, generator=generator) / (6 * rank**0.5)
        tensors[f"{PREFIX}{module}.{name.format('A')}"] = a
        tensors[f"{PREFIX}{module}.{name.format('B')}"] = b
    return config | {"target_modules": list(targets)} | options, tensors


def save_adapter(folder, config, tensors):
    Path(folder).mkdir(parents=True, exist_ok=True)
    (Path(folder) / "adapter_config.json").write_text(json.dumps(config))
    save_file(tensors, Path(folder) / "adapter_model.safetensors")
    return str(folder)


def write_adapter(folder, model, seed=0, rank=4, targets=LINEAR, **options):
    return save_adapter(folder, *random_adapter(model, seed, rank, targets, **options))
