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
from lockstep_generator.models.files import read_json, read_optional_json
from lockstep_generator.models.formats.checkpoint import Checkpoint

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


class SafetensorsCheckpoint(Checkpoint):
    def __init__(self, name: str, folder: Path, dtype: str = "auto") -> None:
        self.name = name
        self.on_read: Callable[[int], object] = lambda _parameters: None
        self._digest = xxhash.xxh3_128()
        self._paths: dict[str, Path] = {}
        sizes: dict[torch.dtype, int] = {}
        for listed in weight_files(folder):
            if not (path := folder / listed).is_file():
                raise _missing(name, folder, listed)
            with _opened(path) as file:
                for key in file.keys():  # noqa: SIM118 (it is not a dict)
                    self._paths[key] = path
                    header = file.get_slice(key)
                    if stored := _DTYPES.get(header.get_dtype()):
                        sizes[stored] = sizes.get(stored, 0) + math.prod(header.get_shape())
        self.parameters = sum(sizes.values())
        commonest = max(sizes, key=sizes.__getitem__, default=torch.float32)
        self.dtype = commonest if dtype == "auto" else getattr(torch, dtype)

    def __contains__(self, key: str) -> bool:
        return key in self._paths

    @property
    def digest(self) -> str:
        """Of the values read so far, in that order, however they were stored or sharded."""
        return self._digest.hexdigest()

    def differ(self, key: str, other: str) -> bool:
        if key not in self or other not in self:
            return False
        first = self._stored(key)
        return not torch.equal(first, self._stored(other).to(first.dtype))

    def read(self, key: str, *shape: int) -> Tensor:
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
