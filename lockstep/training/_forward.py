"""Makes a trainer's forward pass go through Lockstep's activations, and keep its own backward."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from lockstep.training._models import decoder_layers
from lockstep.training._routing import Choice, choices, choosing


class _StraightThrough(torch.autograd.Function):
    """The usual `own + (values - own).detach()` rounds twice, so it would not give `values`."""

    @staticmethod
    def forward(ctx: Any, own: Tensor, values: Tensor) -> Tensor:
        return values.to(own.device, own.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def with_values(own: Tensor, values: Tensor) -> Tensor:
    """`values`, in the dtype of `own` and with its gradient."""
    assert own.shape == values.shape, (own.shape, values.shape)
    replaced: Tensor = _StraightThrough.apply(own, values)  # type: ignore[no-untyped-call]
    return replaced


@contextmanager
def replacing_layer_outputs(
    model: nn.Module, outputs: Tensor, routing: Tensor | None
) -> Iterator[None]:
    """Within it, layer i returns `outputs[i]`, routers choose by `routing`, and dropout is off."""
    layers = decoder_layers(model)
    with ExitStack() as stack:
        for layer, output, choice in zip(layers, outputs, choices(layers, routing), strict=True):
            stack.enter_context(_returning(layer, output, choice))
        stack.enter_context(_eval_mode(model))
        yield


@contextmanager
def _returning(
    layer: GradientCheckpointingLayer, output: Tensor, choice: Choice | None
) -> Iterator[None]:
    """Eval mode also turns off transformers' gradient checkpointing, so that is done here."""
    own_forward, patched = layer.forward, "forward" in vars(layer)
    checkpointed = layer.gradient_checkpointing and layer.training

    def as_served(*args: Any, **kwargs: Any) -> Any:
        # The backward pass may compute it again, once the model trains again.
        with _eval_mode(layer), choosing(choice):
            return own_forward(*args, **kwargs)

    def forward(*args: Any, **kwargs: Any) -> Tensor:
        if checkpointed:
            own = checkpoint(as_served, *args, use_reentrant=False, **kwargs)
        else:
            own = as_served(*args, **kwargs)
        return with_values(own, output)

    vars(layer)["forward"] = forward
    try:
        yield
    finally:
        del layer.forward
        if patched:  # As accelerate does to a model that spans devices.
            vars(layer)["forward"] = own_forward


@contextmanager
def _eval_mode(model: nn.Module) -> Iterator[None]:
    """Unlike `eval()` then `train()`, it leaves each module in the mode that it had."""
    training = [module for module in model.modules() if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True
