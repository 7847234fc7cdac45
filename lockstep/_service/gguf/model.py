"""A GGUF model: the metadata of its first file, and the tensors of all its splits."""

from pathlib import Path
from typing import Any, TypeVar

from lockstep._service.gguf.header import StoredTensor, read_header
from lockstep._service.gguf.naming import splits_of
from lockstep._service.startup import StartupError

_Value = TypeVar("_Value", bool, int, float, str)


class GgufModel:
    """`path` is any of its files. It reads only headers, and keeps no file open."""

    def __init__(self, path: Path) -> None:
        paths = [path.with_name(name) for name in splits_of(path.name)]
        self.path = paths[0]
        if missing := [it.name for it in paths if not it.is_file()]:
            raise StartupError(f"{path} is a part of a model whose split {missing[0]} is missing.")
        headers = [read_header(it) for it in paths]
        self.metadata: dict[str, Any] = headers[0].metadata
        self.tensors: dict[str, StoredTensor] = {}
        for index, (split, header) in enumerate(zip(paths, headers, strict=True)):
            stated = header.metadata.get("split.no", 0), header.metadata.get("split.count") or 1
            if stated != (index, len(paths)):
                raise StartupError(
                    f"{split} has split.no {stated[0]} and split.count {stated[1]}, which its name "
                    "does not say. Splits must keep their names, such as NAME-00001-of-00003.gguf."
                )
            for tensor in header.tensors:
                if self.tensors.setdefault(tensor.name, tensor) is not tensor:
                    raise self.refusal(f"has the tensor {tensor.name!r} twice")
        expected = self.get("split.tensors.count", len(self.tensors))
        if expected != len(self.tensors):
            raise self.refusal(f"should have {expected} tensors, but has {len(self.tensors)}")
        self.architecture = self.require("general.architecture", str)

    def refusal(self, problem: str) -> StartupError:
        return StartupError(f"{self.path} {problem}.")

    def require(self, key: str, kind: type[_Value]) -> _Value:
        value = self._stored(key)
        if not _is_a(type(value), kind):
            raise self.refusal(f"has a {key} that is not a single {kind.__name__}")
        return kind(value)

    def get(self, key: str, default: _Value) -> _Value:
        return self.require(key, type(default)) if key in self.metadata else default

    def array(self, key: str, kind: type[_Value]) -> list[_Value]:
        values = self._stored(key)  # Its items are all of one type.
        if not isinstance(values, list) or not all(_is_a(type(it), kind) for it in values[:1]):
            raise self.refusal(f"has a {key} that is not an array of {kind.__name__}")
        return values

    def _stored(self, key: str) -> Any:
        if key not in self.metadata:
            raise self.refusal(f"lacks the key {key}")
        return self.metadata[key]


def _is_a(found: type, wanted: type) -> bool:
    return found is wanted or (found, wanted) == (int, float)
