"""Reads safetensors weights one at a time, so that loading takes little more than the model."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from lockstep._service.hub import first_line
from lockstep._service.startup import StartupError
from lockstep_generator.kernels.sources import WeightSource
from lockstep_generator.models.files import read_json, read_optional_json
from lockstep_generator.models.formats.schemes import read_scheme
from lockstep_generator.models.formats.schemes.base import Header
from lockstep_generator.models.formats.schemes.modules import quantized_modules
from lockstep_generator.models.formats.stored import StoredCheckpoint

_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


def preferred_file(folder: Path) -> str:
    """The file that transformers looks for first."""
    return _named_file(folder) or _SINGLE


def weight_files(folder: Path) -> list[str]:
    """Those that transformers reads. Saving a model twice can leave older ones beside them."""
    sharded = (folder / _INDEX).is_file() and not (folder / _SINGLE).is_file()
    file = _named_file(folder) or (_INDEX if sharded else _SINGLE)
    if not (file.endswith(".json") and (folder / file).is_file()):
        return [file]
    shards = read_json(folder / file).get("weight_map")
    if not (isinstance(shards, dict) and shards):
        raise StartupError(f"{folder / file} has no weight_map.")
    return sorted({_inside(folder, str(shard), file) for shard in shards.values()})


def _named_file(folder: Path) -> str | None:
    named = read_optional_json(folder / "config.json").get("transformers_weights")
    if named is None:
        return None
    if not str(named).endswith((".safetensors", ".safetensors.index.json")):
        raise StartupError(
            f"The transformers_weights in {folder / 'config.json'} is {named!r}, and weights must "
            "be safetensors."
        )
    return _inside(folder, str(named), "config.json")


def _inside(folder: Path, file: str, named_in: str) -> str:
    if Path(file).is_absolute() or ".." in Path(file).parts:
        raise StartupError(f"{folder / named_in} names {file}, which is outside its folder.")
    return file


def _missing(name: str, folder: Path, file: str) -> StartupError:
    if file == _named_file(folder):
        problem = f"is missing {file}, which its config names as transformers_weights"
    elif file != _SINGLE:
        problem = f"is missing the shard {file}, which its index lists"
    elif shard := min(folder.glob("model-*.safetensors"), default=None):
        problem = f"has the shard {shard.name}, but is missing {_INDEX}"
    else:
        problem = f"has no {file}: weights must be safetensors"
    return StartupError(f"The model {name!r} {problem}.")


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except (OSError, SafetensorError) as error:
        raise StartupError(f"{path} cannot be read ({first_line(error)}).") from error


class SafetensorsCheckpoint(StoredCheckpoint):
    def __init__(self, name: str, folder: Path, dtype: str = "auto") -> None:
        self._paths: dict[str, Path] = {}
        headers: dict[str, Header] = {}
        for listed in weight_files(folder):
            if not (path := folder / listed).is_file():
                raise _missing(name, folder, listed)
            with _opened(path) as file:
                for key in file.keys():  # noqa: SIM118 (it is not a dict)
                    self._paths[key], stored = path, file.get_slice(key)
                    headers[key] = Header(stored.get_dtype(), tuple(stored.get_shape()))
        scheme = read_scheme(name, read_optional_json(folder / "config.json"))
        self._quantized = quantized_modules(name, scheme, headers, self._stored)

        floats: Counter[torch.dtype] = Counter()
        for key, header in headers.items():
            is_table = f"{key.rpartition('.')[0]}.weight" in self._quantized
            if header.dtype in _DTYPES and not is_table:
                floats[_DTYPES[header.dtype]] += math.prod(header.shape)
        commonest = max(floats, key=floats.__getitem__, default=torch.float32)
        held: torch.dtype = commonest if dtype == "auto" else getattr(torch, dtype)
        sizes = [scheme.size(module) for scheme, module in self._quantized.values()]
        super().__init__(
            name,
            held,
            parameters=floats.total() + sum(parameters for parameters, _ in sizes),
            weight_bytes=floats.total() * held.itemsize + sum(size for _, size in sizes),
            quantization=scheme.name if scheme and sizes else None,
        )

    def __contains__(self, key: str) -> bool:
        return key in self._paths or key in self._quantized

    def differ(self, key: str, other: str) -> bool:
        if key not in self or other not in self:
            return False
        if key in self._quantized or other in self._quantized:
            return True  # At worst, equal tables are held twice.
        first = self._stored(key)
        return not torch.equal(first, self._stored(other).to(first.dtype))

    def read(self, key: str, *shape: int) -> Tensor:
        if key in self._quantized:
            raise StartupError(f"In {self.name!r}, {key} is quantized, and only matrices may be.")
        if key not in self._paths:
            raise StartupError(f"The weights of {self.name!r} lack {key}.")
        tensor = self._stored(key)
        if tensor.shape != shape or tensor.dtype not in _DTYPES.values():
            raise StartupError(
                f"In {self.name!r}, {key} is {tensor.dtype} {list(tensor.shape)}, where the "
                f"config calls for bfloat16, float16 or float32 {list(shape)}."
            )
        tensor = tensor.to(self.dtype) if len(shape) > 1 else tensor.to(torch.float32, copy=True)
        return self._hashed(tensor)

    def matrix(self, key: str, outputs: int, inputs: int, transposed: bool = False) -> WeightSource:
        if key not in self._quantized:
            return super().matrix(key, outputs, inputs, transposed)
        scheme, module = self._quantized[key]
        if transposed and not scheme.takes_transposed:
            raise module.error(
                "weight", f"is stored transposed, which {scheme.name} does not support"
            )
        return self._hashed(scheme.matrix(module, outputs, inputs))

    def _stored(self, key: str) -> Tensor:
        # The file is mapped anew each time: the pages read stay resident while a mapping lives.
        with _opened(self._paths[key]) as file:
            tensor: Tensor = file.get_tensor(key)
        return tensor
