"""Reads a model's description. What the decoder does not implement is refused by name."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from lockstep._service.hub import adapter_hint, gguf_hint
from lockstep._service.startup import StartupError
from lockstep_generator.models.description import ModelConfig
from lockstep_generator.models.end_tokens import end_token_ids
from lockstep_generator.models.families import FAMILIES
from lockstep_generator.models.families.base import Family
from lockstep_generator.models.files import read_json
from lockstep_generator.models.formats.schemes import read_scheme
from lockstep_generator.models.rotary import fixed_longrope

# Unless a family reads them, these must be absent, null or false.
_REFUSED = (
    "quantization",
    "compression_config",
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


def read_config(name: str, folder: Path, max_model_len: int | None = None) -> ModelConfig:
    """`max_model_len` is the flag's value, which chooses the factors of `longrope`."""
    if not (folder / "config.json").is_file():
        hint = adapter_hint(name, folder) or gguf_hint(name, folder)
        raise StartupError(f"The model {name!r} has no config.json.{hint}")
    stored = read_json(folder / "config.json")
    try:
        family = _family(name, stored)
        for part in (stored, stored.get("text_config") or {}):
            _refuse_options(name, part, family)
        read_scheme(name, stored)  # To refuse it before its weights are downloaded.
        return _describe(stored, family, folder, max_model_len)
    except StartupError:
        raise
    except Exception as error:  # transformers raises many kinds for a wrong value.
        problem = " ".join(str(error).split()).rstrip(".")
        raise StartupError(f"The config of {name!r} cannot be used ({problem}).") from error


def _family(name: str, stored: dict[str, Any]) -> Family:
    family, named = FAMILIES.get(stored.get("model_type", "")), stored.get("architectures") or []
    # FSDP wraps a model in a subclass, and some Trainers saved that one's name.
    classes = {each.removeprefix("FSDP") for each in named}
    if family is None or not classes <= set(family.architectures):
        known = ", ".join(each.architectures[0] for each in FAMILIES.values())
        raise StartupError(
            f"The model {name!r} has the architecture {', '.join(named) or 'of no name'} with the "
            f"model_type {stored.get('model_type')}, and only these are supported: {known}."
        )
    return family


def _refuse_options(name: str, stored: dict[str, Any], family: Family) -> None:
    refused = (option for option in (*_REFUSED, *family.refused) if option not in family.reads)
    options = [option for option in refused if stored.get(option)]
    if stored.get("is_causal") is False:
        options.append("is_causal")
    if options:
        raise StartupError(f"The model {name!r} sets {options[0]}, which is not supported.")


def _describe(
    stored: dict[str, Any], family: Family, folder: Path, length: int | None
) -> ModelConfig:
    from transformers import CONFIG_MAPPING  # Slow to import, and a refusal does not need it.

    config: Any = CONFIG_MAPPING[stored["model_type"]].from_dict(stored)
    if (rope := getattr(config, "rope_parameters", None)) and rope.get("rope_type") == "longrope":
        config.rope_parameters = fixed_longrope(rope, config.max_position_embeddings, length)
    model = family.describe(config)
    stated = stored.get("eos_token_id", config.get_text_config().eos_token_id)
    return replace(model, end_token_ids=end_token_ids(folder, stated, model.vocab_size))
