"""Reads a model's description. What the decoder does not implement is refused by name."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lockstep.hub import first_line
from lockstep.startup import StartupError
from lockstep_generator.models.rotary import frequencies

_REQUIRED = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "quantization_config": None,
}


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_epsilon: float
    rotary_frequencies: tuple[float, ...]
    tied_embeddings: bool
    context_length: int
    end_token_ids: tuple[int, ...]


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise StartupError(f"{path} cannot be read ({first_line(error)}).") from error
    if not isinstance(content, dict):
        raise StartupError(f"{path} does not hold a JSON object.")
    return content


def read_config(name: str, folder: Path) -> ModelConfig:
    if not (folder / "config.json").is_file():
        raise StartupError(f"The model {name!r} has no config.json.")
    stored = read_json(folder / "config.json")
    architectures = stored.get("architectures") or ["LlamaForCausalLM"]
    if stored.get("model_type") != "llama" or architectures != ["LlamaForCausalLM"]:
        found = (stored.get("architectures") or [stored.get("model_type")])[0]
        raise StartupError(
            f"The model {name!r} has the architecture {found}, and only LlamaForCausalLM is "
            "supported."
        )
    for option, wanted in _REQUIRED.items():
        if stored.get(option, wanted) != wanted:
            raise StartupError(f"The model {name!r} sets {option}, which is not supported.")
    try:
        return _describe(stored, folder)
    except StartupError:
        raise
    except Exception as error:  # transformers raises many kinds for a wrong value.
        problem = " ".join(str(error).split()).rstrip(".")
        raise StartupError(f"The config of {name!r} cannot be used ({problem}).") from error


def _describe(stored: dict[str, Any], folder: Path) -> ModelConfig:
    from transformers import LlamaConfig  # It knows the defaults and the older spellings.

    config: Any = LlamaConfig.from_dict(stored)
    if config.num_attention_heads % config.num_key_value_heads or config.head_dim % 2:
        raise ValueError("its heads do not form equal groups of an even size")
    generation = folder / "generation_config.json"
    ends = read_json(generation).get("eos_token_id") if generation.is_file() else None
    if ends is None:
        ends = config.eos_token_id
    ends = {ends} if isinstance(ends, int) else set(ends or ())
    return ModelConfig(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        layers=config.num_hidden_layers,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=config.head_dim,
        norm_epsilon=config.rms_norm_eps,
        rotary_frequencies=frequencies(config.rope_parameters, config.head_dim),
        tied_embeddings=config.tie_word_embeddings,
        context_length=config.max_position_embeddings,
        end_token_ids=tuple(sorted(end for end in ends if 0 <= end < config.vocab_size)),
    )
