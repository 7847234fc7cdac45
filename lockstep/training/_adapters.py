"""Reads the LoRA adapter that a PEFT model's forward pass would use right now."""

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from lockstep.errors import InvalidRequestError
from lockstep.training._models import unwrapped

# These wrap a module of the base model in a trainable copy, which the server cannot swap in.
_COPIED_MODULES = ("modules_to_save", "trainable_token_indices")


class Adapter(NamedTuple):
    name: str
    config: dict[str, Any]  # As in adapter_config.json.
    tensors: dict[str, Tensor]  # As in adapter_model.safetensors.


def active_adapter(model: nn.Module) -> Adapter | None:
    """None for a model with no adapter, and within `disable_adapter()`."""
    configs = next((it.peft_config for it in model.modules() if hasattr(it, "peft_config")), None)
    if not isinstance(configs, Mapping) or not configs:
        return None
    import peft  # Only a model that came from PEFT needs it.

    for name, config in configs.items():
        if config.peft_type != peft.PeftType.LORA:
            raise _refusal(f"The adapter {name!r} is {type(config).__name__}, not LoRA.")
        for option in _COPIED_MODULES:
            if getattr(config, option):
                raise _refusal(f"The adapter {name!r} has {option}, which is not supported.")

    inner = unwrapped(model)
    status = peft.get_model_status(inner)
    if status.merged_adapters:
        raise _refusal("The adapter is merged, so it gets no gradient: call unmerge_adapter().")
    if "irregular" in (status.enabled, status.active_adapters):
        raise _refusal("The model's layers disagree on which adapter is active.")
    if not (status.enabled and status.active_adapters):
        return None
    if len(status.active_adapters) > 1:
        raise _refusal(f"A request takes one adapter, but {status.active_adapters} are active.")

    (name,) = status.active_adapters
    _check_scaling(inner, name, configs[name].use_rslora)
    tensors = peft.get_peft_model_state_dict(inner, adapter_name=name, save_embedding_layers=False)
    saved = {f"base_model.model.{key}": tensor for key, tensor in tensors.items()}
    return Adapter(name, _as_saved(configs[name].to_dict()), saved)


def base_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The weights without any adapter, under the names that they had before PEFT wrapped them."""
    inner = unwrapped(model)
    # GLM's routers keep their bias in a buffer, as no gradient trains it.
    biases = [it for it in inner.named_buffers() if it[0].endswith(".e_score_correction_bias")]
    return {
        name.replace(".base_layer.", "."): tensor
        for name, tensor in [*inner.named_parameters(), *biases]
        if not re.search(r"\.lora_\w+\.", name)
    }


def _as_saved(config: dict[str, Any]) -> dict[str, Any]:
    config = {key: sorted(it) if isinstance(it, set) else it for key, it in config.items()}
    # Initializations such as PiSSA change the base weights, but those are sent as they are now.
    return config | {"init_lora_weights": True}


def _check_scaling(model: nn.Module, adapter: str, rank_stabilized: bool) -> None:
    """The server takes the scale from the config, which PEFT's `set_scale` leaves as it was."""
    for name, layer in model.named_modules():
        scaling = getattr(layer, "scaling", None)
        if isinstance(scaling, dict) and adapter in scaling:
            lora: Any = layer
            rank = math.sqrt(lora.r[adapter]) if rank_stabilized else lora.r[adapter]
            if not math.isclose(scaling[adapter], lora.lora_alpha[adapter] / rank):
                raise _refusal(f"The scaling of {name} is no longer the one in its LoraConfig.")


def _refusal(message: str) -> InvalidRequestError:
    return InvalidRequestError(message, "model")
