"""Finds what the server needs in a transformers model, however it is wrapped."""

from torch import nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from lockstep.errors import InvalidRequestError


def unwrapped(model: nn.Module) -> PreTrainedModel:
    """The transformers model within PEFT's wrappers, or torch's."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    inner = next((it for it in modules if isinstance(it, PreTrainedModel)), None)
    if inner is None or not inner.can_generate():
        raise InvalidRequestError(
            "model must be a causal language model of transformers, with or without PEFT, not "
            f"{type(model).__name__}.",
            "model",
        )
    return inner


def decoder_layers(model: nn.Module) -> list[GradientCheckpointingLayer]:
    """In order, and without those of a vision tower."""
    modules = unwrapped(model).get_decoder().modules()
    return [it for it in modules if isinstance(it, GradientCheckpointingLayer)]
