"""Reads a model's description. What the decoder does not implement is refused by name."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from lockstep._service.hub import first_line
from lockstep._service.startup import StartupError
from lockstep_generator.models.description import ModelConfig
from lockstep_generator.models.families import FAMILIES, Family

# In any family, these must be absent, null or false.
_REFUSED = (
    "quantization_config",
    "quantization",
    "num_experts",
    "num_local_experts",
    "mlp_bias",
    "lm_head_bias",
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "use_bidirectional_attention",
    "add_cross_attention",
    "attention_chunk_size",
    "dual_chunk_attention_config",
    "rope_interleaved",
    "use_mrope",
    "per_layer_config",
    "pruned_heads",
)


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
    try:
        family = _family(name, stored)
        for part in (stored, stored.get("text_config") or {}):
            _refuse_options(name, part, family)
        return _describe(stored, family, folder)
    except StartupError:
        raise
    except Exception as error:  # transformers raises many kinds for a wrong value.
        problem = " ".join(str(error).split()).rstrip(".")
        raise StartupError(f"The config of {name!r} cannot be used ({problem}).") from error


def _family(name: str, stored: dict[str, Any]) -> Family:
    family, named = FAMILIES.get(stored.get("model_type", "")), stored.get("architectures") or []
    if family is None or not set(named) <= set(family.architectures):
        known = ", ".join(each.architectures[0] for each in FAMILIES.values())
        raise StartupError(
            f"The model {name!r} has the architecture {', '.join(named) or 'of no name'} with the "
            f"model_type {stored.get('model_type')}, and only these are supported: {known}."
        )
    return family


def _refuse_options(name: str, stored: dict[str, Any], family: Family) -> None:
    options = [option for option in (*_REFUSED, *family.refused) if stored.get(option)]
    if stored.get("is_causal") is False:
        options.append("is_causal")
    if options:
        raise StartupError(f"The model {name!r} sets {options[0]}, which is not supported.")


def _describe(stored: dict[str, Any], family: Family, folder: Path) -> ModelConfig:
    from transformers import CONFIG_MAPPING  # Slow to import, and a refusal does not need it.

    config: Any = CONFIG_MAPPING[stored["model_type"]].from_dict(stored)
    model = family.describe(config)
    if model.heads % model.kv_heads or model.head_dim % 2:
        raise ValueError("its heads do not form equal groups of an even size")
    generation = folder / "generation_config.json"
    ends = read_json(generation).get("eos_token_id") if generation.is_file() else None
    if ends is None:
        ends = stored.get("eos_token_id", config.get_text_config().eos_token_id)
    ends = {ends} if isinstance(ends, int) else set(ends or ())
    known = sorted(end for end in ends if 0 <= end < model.vocab_size)
    return replace(model, end_token_ids=tuple(known))
