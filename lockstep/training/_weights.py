"""Keeps the server on the trainer's weights."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
import xxhash
from torch import Tensor, nn

from lockstep.client import Client, Info
from lockstep.errors import InvalidRequestError, MismatchError
from lockstep.training._adapters import active_adapter, base_tensors
from lockstep.training._models import unwrapped

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class ServedWeights:
    """How to ask the server for a model's weights."""

    adapter: str | None
    """The `adapter` option for its requests; None for the base model."""
    info: Info
    """With the fingerprints of these weights, adapter included."""


class _Sent(NamedTuple):
    """An update that was made. It stays true, since both of these hash the weights' contents."""

    digest: str  # Of the trainer's tensors.
    fingerprint: str  # The server's, when it holds them.


def sync_weights(llm: Client, model: nn.Module) -> ServedWeights:
    """Give the server the weights that `model` has now, unless it has them already.

    A PEFT model's active adapter, say "default", is served as "peft-default".
    """
    # Kept on the model, to last as long as it does. By adapter, with None for the base weights.
    sent: dict[str | None, _Sent] = vars(unwrapped(model)).setdefault("_lockstep_sent", {})

    adapter, tensors = active_adapter(model), base_tensors(model)
    digest, info = _digest(tensors), llm.info()
    if sent.get(None) != (digest, info.system_fingerprint):
        sent[None] = _Sent(digest, llm.update_weights(tensors))
        info = _confirmed(llm.info(), sent[None])
    if adapter is None:
        return ServedWeights(None, info)

    name = f"peft-{adapter.name}"
    digest = _digest(adapter.tensors, digest + json.dumps(adapter.config, sort_keys=True))
    loaded = info.with_adapter(name).system_fingerprint if name in info.adapters else None
    if sent.get(name) != (digest, loaded):
        fingerprint = llm.load_adapter(name, adapter.tensors, config=adapter.config, in_place=True)
        sent[name] = _Sent(digest, fingerprint)
        info = _confirmed(llm.info(), sent[None])
    return ServedWeights(name, _confirmed(info.with_adapter(name), sent[name]))


def _confirmed(info: Info, sent: _Sent) -> Info:
    if info.system_fingerprint != sent.fingerprint:
        raise MismatchError(
            f"The model's weights are {sent.fingerprint}, but the server has since been given "
            f"{info.system_fingerprint}. Is another trainer updating it?"
        )
    return info


def _digest(tensors: Mapping[str, Tensor], context: str = "") -> str:
    """It reads every byte: a tensor's version counter misses whatever is written to `.data`."""
    digest = xxhash.xxh3_128(context.encode())
    for name, tensor in tensors.items():
        _check_plain(name, tensor)
        digest.update(f"{name} {tensor.dtype} {tensor.shape}".encode())
        digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _check_plain(name: str, tensor: Tensor) -> None:
    if type(tensor) not in (Tensor, nn.Parameter):
        found = f"a {type(tensor).__name__}"
    elif tensor.is_meta:
        found = "on the meta device"
    elif tensor.dtype not in _DTYPES:
        found = str(tensor.dtype)
    else:
        return
    raise InvalidRequestError(
        f"{name} is {found}. The model's weights must be float32, bfloat16 or float16, and not "
        "quantized, sharded or offloaded.",
        "model",
    )
