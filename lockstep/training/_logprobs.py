"""The server's logprobs, with the trainer's gradient."""

from collections.abc import Sequence
from typing import Any, overload

import torch
from torch import Tensor, nn

from lockstep.client import Client
from lockstep.client._requests import checks
from lockstep.errors import InvalidRequestError
from lockstep.training._forward import replacing_layer_outputs, with_values
from lockstep.training._models import unwrapped
from lockstep.training._traces import fetch_trace

_GREEDY_BELOW = 1e-5  # At such a temperature, the server gives raw logprobs.


@overload
def exact_logprobs(
    llm: Client, model: nn.Module, ids: Sequence[int] | Tensor, temperature: float = 1.0
) -> Tensor: ...


@overload
def exact_logprobs(
    llm: Client,
    model: nn.Module,
    ids: Sequence[Sequence[int] | Tensor],
    temperature: float = 1.0,
) -> list[Tensor]: ...


def exact_logprobs(
    llm: Client, model: nn.Module, ids: Any, temperature: float = 1.0
) -> Tensor | list[Tensor]:
    """The logprob of each of `ids[1:]`: float32, with the server's bits and a gradient.

    `llm` is an `LLM` or a `Client`, and is first given the weights of `model` if it has others.
    A list of sequences, of any lengths and with no padding, gives a list from one forward pass.
    """
    temperature = checks.number("temperature", temperature)
    listed = isinstance(ids, list | tuple) and len(ids) > 0
    if listed and (isinstance(ids[0], list | tuple) or getattr(ids[0], "ndim", 0) > 0):
        sequences = [_checked(f"ids[{index}]", each) for index, each in enumerate(ids)]
        return _batch_logprobs(llm, model, sequences, temperature)
    return _batch_logprobs(llm, model, [_checked("ids", ids)], temperature)[0]


def right_padded(sequences: Sequence[Sequence[int]], device: torch.device) -> Tensor:
    """Attention is causal, so no token sees this padding, and positions count from 0."""
    rows = [torch.tensor(ids, device=device) for ids in sequences]
    return nn.utils.rnn.pad_sequence(rows, batch_first=True)


def _checked(param: str, ids: Any) -> list[int]:
    if getattr(ids, "ndim", 1) != 1:
        raise InvalidRequestError(
            f"{param} must have one dimension, but its shape is {tuple(ids.shape)}. For a batch, "
            "pass a list of sequences with no padding.",
            param,
        )
    checked = checks.token_ids(param, ids.tolist() if isinstance(ids, Tensor) else ids)
    if len(checked) < 2:
        raise InvalidRequestError(
            f"{param} must have at least 2 tokens, since nothing predicts the first.", param
        )
    return checked


def _batch_logprobs(
    llm: Client, model: nn.Module, sequences: list[list[int]], temperature: float
) -> list[Tensor]:
    trace = fetch_trace(llm, model, sequences, temperature, not torch.is_grad_enabled())
    device = unwrapped(model).device
    logprobs = trace.logprobs[:, :-1].to(device)
    if trace.layer_outputs is not None:
        ids = right_padded(sequences, device)
        routing = trace.routing(ids.shape[1] - 1)
        with replacing_layer_outputs(model, trace.layer_outputs[:, :, :-1], routing):
            logits = model(input_ids=ids[:, :-1], use_cache=False).logits
        divisor = temperature if temperature >= _GREEDY_BELOW else 1
        own = (logits.float() / divisor).log_softmax(-1)
        logprobs = with_values(own.gather(-1, ids[:, 1:, None].to(own.device))[..., 0], logprobs)
    return [row[: len(ids) - 1].clone() for row, ids in zip(logprobs, sequences, strict=True)]
