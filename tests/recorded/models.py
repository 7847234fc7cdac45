"""The models whose answers are recorded. Tiny ones have weights that a formula gives."""

import zlib

import numpy as np
import torch

from tests.support.families import CONFIGS, write_family
from tests.support.models import edit_weights
from tests.support.tokenizers import write_byte_level_tokenizer, write_sentencepiece_tokenizer

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Between them they have each dtype and each kind of tokenizer.
TINY = {
    "llama": (torch.bfloat16, write_sentencepiece_tokenizer),
    "mistral": (torch.float16, write_sentencepiece_tokenizer),
    "qwen2": (torch.bfloat16, write_byte_level_tokenizer),
    "qwen3": (torch.bfloat16, write_byte_level_tokenizer),
    "phi3": (torch.float16, write_sentencepiece_tokenizer),
    "gemma3_text": (torch.bfloat16, write_sentencepiece_tokenizer),
    "gemma3": (torch.bfloat16, write_sentencepiece_tokenizer),
    "gpt2": (torch.float32, write_byte_level_tokenizer),
}
TINY |= {it: (torch.bfloat16, write_byte_level_tokenizer) for it in CONFIGS if it not in TINY}
# After a comma comes the value of --quantize.
NAMES = [*TINY, SMOLLM2, "llama, int8", "llama, int4"]


def find(name, folder):
    """The settings that serve one of NAMES. A tiny model is written into the folder."""
    name, _, quantize = name.partition(", ")
    if name == SMOLLM2:
        return {"model": name}
    dtype, write_tokenizer = TINY[name]
    size = {"vocab_size": write_tokenizer(folder)}
    if text := CONFIGS[name].get("text_config"):
        size = {"text_config": text | size}
    write_family(folder, name, dtype, **size)
    edit_weights(folder, lambda weights: weights.update(map(_by_formula, weights.items())))
    return {"model": str(folder), "quantize": quantize or None}


def _by_formula(item):
    """Multiples of 1/512 that every dtype holds exactly, from a hash of the name and the index."""
    name, stored = item
    name_in_model = name.rpartition("model.")[2]  # transformers has moved the prefixes before.
    x = np.arange(stored.numel(), dtype=np.uint32) + np.uint32(zlib.crc32(name_in_model.encode()))
    for multiplier in (0x9E3779B1, 0x85EBCA77, 0xC2B2AE3D):
        x = (x ^ x >> 15) * np.uint32(multiplier)
    steps = torch.from_numpy((x >> 24).astype(np.float32) - 128).view(stored.shape)
    is_gain = stored.ndim == 1 and name.endswith("weight")
    return name, (1 + steps // 4 / 128 if is_gain else steps / 512).to(stored.dtype)
