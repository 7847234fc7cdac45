"""Reads a `quantization_config`, and names whatever in it cannot be served."""

import json
from collections.abc import Mapping
from typing import Any, TypeVar

from lockstep._service.startup import StartupError
from lockstep_generator.kernels.sources import CHUNK

WHOLE = 2**30  # As a number of inputs or outputs that share a scale: all of them.

T = TypeVar("T")


class Options:
    """One JSON object of the config, at `path`. An option that is null counts as absent."""

    def __init__(self, model: str, path: str, stored: object) -> None:
        self._model, self._path = model, path
        if not isinstance(stored, Mapping):
            raise StartupError(f"In the config of {model!r}, {path} is not a JSON object.")
        self.stored: dict[str, Any] = {key: it for key, it in stored.items() if it is not None}

    def part(self, option: str) -> "Options":
        return Options(self._model, f"{self._path}.{option}", self.stored.get(option, {}))

    def choice(self, option: str, *allowed: T, default: T | None = None) -> T:
        value = self.stored.get(option, default)
        value = value.lower() if isinstance(value, str) else value
        if value not in allowed:
            raise self.unsupported(option, " or ".join(map(str, allowed)).lower())
        return allowed[allowed.index(value)]

    def group_size(self, default: int | None = None) -> int:
        """How many inputs share a scale."""
        size: Any = self.stored.get("group_size", default)
        if size != -1 and not _is_multiple(size, CHUNK):
            raise self.unsupported("group_size", f"a multiple of {CHUNK}, or -1")
        return WHOLE if size == -1 else int(size)

    def tile(self, option: str) -> tuple[int, int]:
        """How many outputs, and how many inputs, share a scale."""
        match self.stored.get(option):
            case [outputs, inputs] if _is_multiple(outputs, 1) and _is_multiple(inputs, CHUNK):
                return outputs, inputs
        raise self.unsupported(option, f"two sizes, the second a multiple of {CHUNK}")

    def refuse(self, *options: str) -> None:
        """These must be absent, empty or false."""
        for option in options:
            if self.stored.get(option):
                raise StartupError(
                    f"The model {self._model!r} sets {self._path}.{option}, which is not supported."
                )

    def unsupported(self, option: str, supported: str) -> StartupError:
        value = json.dumps(self.stored.get(option))
        return StartupError(
            f"The model {self._model!r} has {value:.80} as {self._path}.{option}, and Lockstep "
            f"supports {supported}."
        )


def _is_multiple(value: object, of: int) -> bool:
    return type(value) is int and value > 0 and value % of == 0
