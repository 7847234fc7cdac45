"""Reads safetensors weights one at a time, so that loading takes little more than the model."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

from lockstep._service.hub import first_line
from lockstep._service.startup import StartupError
from lockstep_generator.models.config import read_json

_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


def weight_files(folder: Path) -> list[str]:
    index = folder / "model.safetensors.index.json"
    if not index.is_file():
        return ["model.safetensors"]
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict):
        raise StartupError(f"{index} has no weight_map.")
    return sorted(set(map(str, shards.values())))


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except (OSError, SafetensorError) as error:
        raise StartupError(f"{path} cannot be read ({first_line(error)}).") from error


class Checkpoint:
    def __init__(self, name: str, folder: Path, dtype: str = "auto") -> None:
        self.name = name
        self.on_read: Callable[[int], object] = lambda _parameters: None
        self._digest = xxhash.xxh3_128()
        self._paths: dict[str, Path] = {}
        sizes: dict[torch.dtype, int] = {}
        for path in (folder / file for file in weight_files(folder)):
            if not path.is_file():
                raise StartupError(
                    f"The model {name!r} has no {path.name}: weights must be safetensors."
                )
            with _opened(path) as file:
                for key in file.keys():  # noqa: SIM118 (it is not a dict)
                    self._paths[key] = path
                    header = file.get_slice(key)
                    if stored := _DTYPES.get(header.get_dtype()):
                        sizes[stored] = sizes.get(stored, 0) + math.prod(header.get_shape())
        self.parameters = sum(sizes.values())
        commonest = max(sizes, key=sizes.__getitem__, default=torch.float32)
        self.dtype: torch.dtype = commonest if dtype == "auto" else getattr(torch, dtype)

    def __contains__(self, key: str) -> bool:
        return key in self._paths

    @property
    def digest(self) -> str:
        """Of the values read so far, however they were stored or sharded."""
        return self._digest.hexdigest()

    def differ(self, key: str, other: str) -> bool:
        """Whether the checkpoint has both, with other values. It does not count as reading."""
        if key not in self or other not in self:
            return False
        first = self._stored(key)
        return not torch.equal(first, self._stored(other).to(first.dtype))

    def read(self, key: str, *shape: int) -> Tensor:
        """A matrix comes as `dtype`, a vector as float32."""
        if key not in self._paths:
            raise StartupError(f"The weights of {self.name!r} lack {key}.")
        tensor = self._stored(key)
        if tensor.shape != shape or tensor.dtype not in _DTYPES.values():
            raise StartupError(
                f"In {self.name!r}, {key} is {tensor.dtype} {list(tensor.shape)}, where the "
                f"config calls for bfloat16, float16 or float32 {list(shape)}."
            )
        tensor = tensor.to(self.dtype) if len(shape) > 1 else tensor.to(torch.float32, copy=True)
        self._digest.update(tensor.view(torch.uint8).numpy().data)
        self.on_read(tensor.numel())
        return tensor

    def _stored(self, key: str) -> Tensor:
        # The file is mapped anew each time: the pages read stay resident while a mapping lives.
        with _opened(self._paths[key]) as file:
            tensor: Tensor = file.get_tensor(key)
        return tensor
