"""Reads safetensors weights one at a time, so that loading takes little more than the model."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from lockstep._service.hub import adapter_hint, first_line
from lockstep._service.startup import StartupError
from lockstep_generator.models.files import read_json, read_optional_json
from lockstep_generator.models.formats.named import NamedCheckpoint
from lockstep_generator.models.formats.schemes import read_scheme
from lockstep_generator.models.formats.schemes.base import Header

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


def weight_paths(name: str, folder: Path) -> list[Path]:
    """The same, where all of them must be there."""
    files = weight_files(folder)
    for file in files:
        if not (folder / file).is_file():
            raise _missing(name, folder, file)
    return [folder / file for file in files]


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
    elif pickle := min(folder.glob("pytorch_model*.bin"), default=None):
        problem = f"has only the pickle {pickle.name}: weights must be safetensors"
    else:
        problem = f"has no {file}: weights must be safetensors"
    return StartupError(f"The model {name!r} {problem}.{adapter_hint(name, folder)}")


@contextmanager
def opened(path: Path, backend: str = "mmap") -> Iterator[Any]:
    try:
        with safe_open(path, framework="pt", backend=backend) as file:
            yield file
    except (OSError, SafetensorError) as error:
        raise StartupError(f"{path} cannot be read ({first_line(error)}).") from error


class SafetensorsCheckpoint(NamedCheckpoint):
    def __init__(self, name: str, folder: Path, dtype: str = "auto") -> None:
        paths: dict[str, Path] = {}
        headers: dict[str, Header] = {}
        for path in weight_paths(name, folder):
            with opened(path) as file:
                for key in file.keys():  # noqa: SIM118 (it is not a dict)
                    paths[key], stored = path, file.get_slice(key)
                    headers[key] = Header(stored.get_dtype(), tuple(stored.get_shape()))

        def load(key: str) -> Tensor:
            # The file is mapped anew each time: pages stay resident while their mapping lives.
            with opened(paths[key]) as file:
                tensor: Tensor = file.get_tensor(key)
            return tensor

        scheme = read_scheme(name, read_optional_json(folder / "config.json"))
        held = None if dtype == "auto" else getattr(torch, dtype)
        super().__init__(name, headers, load, scheme, held)
