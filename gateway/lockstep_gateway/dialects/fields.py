"""Reads the objects inside a dialect's body, and refuses by name what a chat cannot express."""

import reprlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lockstep.client._requests import checks
from lockstep.errors import InvalidRequestError

Json = dict[str, Any]


@dataclass(frozen=True)
class Unsupported:
    """A field that would change the answer, and that Lockstep does not have."""

    advice: str
    harmless: tuple[object, ...] = ()
    """The values that ask for nothing, which pass."""


def refuse(fields: Mapping[str, Any], table: Mapping[str, Unsupported], within: str = "") -> None:
    """`within` is the path of `fields` in the body."""
    for name, rule in table.items():
        if (value := fields.get(name)) is not None and value not in rule.harmless:
            param = f"{within}.{name}" if within else name
            found = f"{param} is {reprlib.repr(value)}, which is not supported here."
            raise InvalidRequestError(f"{found} {rule.advice}", param)


def one_of(param: str, value: object, allowed: Sequence[str], advice: str = "") -> str:
    if not isinstance(value, str) or value not in allowed:
        *others, last = map(repr, allowed)
        error = checks.refusal(param, f"{', '.join(others)} or {last}" if others else last, value)
        raise InvalidRequestError(f"{error.message} {advice}".rstrip(), param)
    return value


def required_text(param: str, fields: Json, name: str) -> str:
    if name not in fields:
        raise InvalidRequestError(f"{param}.{name} is required.", f"{param}.{name}")
    return checks.text(f"{param}.{name}", fields[name])


def objects(param: str, values: object) -> Iterator[tuple[str, Json]]:
    """Each object of a list, without its nulls, after its path."""
    return ((path, checks.mapping(path, it)) for path, it in checks.items(param, values))


def joined_text(param: str, content: object, kinds: Sequence[str]) -> str:
    """A string, or parts of these types, which are joined with newlines as a chat's are."""
    if isinstance(content, str):
        return checks.text(param, content)
    if not isinstance(content, list):
        raise checks.refusal(param, "a string or a list of text parts", content)
    texts = []
    for path, part in objects(param, content):
        kind = one_of(f"{path}.type", part.get("type"), kinds, "The model reads only text.")
        texts.append(required_text(path, part, "refusal" if kind == "refusal" else "text"))
    return "\n".join(texts)
