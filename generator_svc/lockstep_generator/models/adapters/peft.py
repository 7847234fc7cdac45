"""Reads a LoRA adapter as PEFT saves it, and refuses all that is wrong with it on any model."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
import xxhash
from safetensors import SafetensorError
from torch import Tensor

from lockstep._service.hub import fetch, first_line
from lockstep._service.startup import StartupError
from lockstep_generator.models.adapters.options import LoraOptions
from lockstep_generator.models.files import read_json

# Raise it with any change that moves a bit of an adapter's answers, and of no base model's.
LORA_NUMERICS_VERSION = 1

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_FLOATS = torch.float32, torch.bfloat16, torch.float16
# In a live model, the adapter's own name follows the factor's: "q_proj.lora_A.default.weight".
_FACTOR = re.compile(
    r"(?P<module>.+)\.lora_(?:(?P<linear>[AB])(?:\.[^.]+)?\.weight"
    r"|embedding_(?P<embedding>[AB])(?:\.[^.]+)?)"
)
_COPY = re.compile(r"(?P<module>.+?)(?:\.base_layer)?\.weight")
_PREFIX = "base_model.model."
_LONGEST_KEY = 512


class LowRank(NamedTuple):
    """The change to one module's weight is b @ a."""

    a: Tensor  # float32 [rank, inputs]
    b: Tensor  # float32 [outputs, rank], times the scale
    is_embedding: bool


class BaseCopy(NamedTuple):
    """A whole weight. PEFT saves those of the embedding and the head when it adapts them."""

    key: str
    values: Tensor


@dataclass(frozen=True)
class AdapterWeights:
    """On the host. Modules are named as in transformers."""

    options: LoraOptions
    modules: Mapping[str, LowRank]
    copies: Mapping[str, BaseCopy]
    digest: str  # Of all that changes its answers, however that was stored.
    folder: Path | None = None

    @property
    def rank(self) -> int:
        """The highest of any module."""
        return max(len(module.a) for module in self.modules.values())


def read_adapter(name: str) -> AdapterWeights:
    """From a folder, or from Hugging Face."""
    if name.endswith((_CONFIG, _WEIGHTS)):
        raise StartupError(f"The adapter {name!r} names a file: name its folder.")
    try:
        folder = fetch(name, None, (_CONFIG, _WEIGHTS))
    except StartupError as error:
        raise StartupError(str(error).replace("The model", "The adapter", 1)) from error
    if not (folder / _CONFIG).is_file():
        inner = min(folder.glob(f"*/{_CONFIG}"), default=None)
        hint = f" Its subfolder {inner.parent.name!r} has one." if inner else ""
        raise StartupError(f"The adapter {name!r} has no {_CONFIG}.{hint}")
    options = LoraOptions(name, read_json(folder / _CONFIG))
    if not (path := folder / _WEIGHTS).is_file():
        raise options.refusal(f"has no {_WEIGHTS}: weights must be safetensors")
    try:
        # Not mapped, since a trainer may overwrite the file, and that would end the process.
        tensors = safetensors.torch.load(path.read_bytes())
    except (OSError, SafetensorError, KeyError, ValueError) as error:
        raise StartupError(f"{path} cannot be read ({first_line(error)}).") from error
    return replace(_assemble(options, tensors), folder=folder.resolve())


def adapter_from_tensors(
    label: str, config: Mapping[str, Any], tensors: Mapping[str, Tensor]
) -> AdapterWeights:
    """From the contents of PEFT's two files. `label` names the adapter in errors."""
    return _assemble(LoraOptions(label, config), tensors)


def _assemble(options: LoraOptions, tensors: Mapping[str, Tensor]) -> AdapterWeights:
    factors: dict[tuple[str, bool], dict[str, str]] = {}  # The keys of each module's A and B.
    copies = {}
    for key, tensor in tensors.items():
        name = key.removeprefix(_PREFIX) if len(key) <= _LONGEST_KEY else ""
        if found := _FACTOR.fullmatch(name):
            keys = factors.setdefault((found["module"], bool(found["embedding"])), {})
            if (other := keys.setdefault(found["linear"] or found["embedding"], key)) != key:
                raise options.refusal(f"has both {other!r} and {key!r}")
        elif found := _COPY.fullmatch(name):
            copies[found["module"]] = BaseCopy(key, tensor)
        else:
            raise options.refusal(f"has the tensor {key!r:.200}, which plain LoRA does not use")
    if not factors:
        raise options.refusal("has no lora_A and lora_B tensors")

    modules, digest = {}, xxhash.xxh3_128(str(LORA_NUMERICS_VERSION).encode())
    for (module, is_embedding), keys in sorted(factors.items()):
        if module in modules:
            raise options.refusal(f"adapts {module!r} both as a matrix and as an embedding")
        modules[module] = LowRank(*_factors(options, module, keys, tensors), is_embedding)
        for factor in modules[module][:2]:
            digest.update(repr((module, *factor.shape)).encode())
            digest.update(factor.numpy().data)
    return AdapterWeights(options, modules, copies, digest.hexdigest())


def _factors(
    options: LoraOptions, module: str, keys: Mapping[str, str], tensors: Mapping[str, Tensor]
) -> tuple[Tensor, Tensor]:
    if len(keys) == 1:
        ((side, key),) = keys.items()
        raise options.refusal(f"has {key!r}, but not the {'B' if side == 'A' else 'A'} beside it")
    rank, factors = options.rank(module), []
    for key, axis in ((keys["A"], 0), (keys["B"], 1)):
        tensor = tensors[key]
        is_a_matrix = tensor.ndim == 2 and tensor.numel() > 0 and tensor.dtype in _FLOATS
        if not is_a_matrix or tensor.shape[axis] != rank:
            raise options.refusal(
                f"has {key!r} as {tensor.dtype} {list(tensor.shape)}, where its config calls for "
                f"a bfloat16, float16 or float32 matrix of rank {rank:g}"
            )
        values = torch.empty(tensor.shape, dtype=torch.float32).copy_(tensor.detach())
        factors.append(values.mul_(options.scale(module)) if axis else values)
        if not values.isfinite().all():
            raise options.refusal(f"has a value in {key!r} that is not finite")
    return factors[0], factors[1]
