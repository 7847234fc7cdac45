"""Walking a JSON schema, and carrying one inside a grammar from the tokenizer to the generator.

A schema is a caller's JSON, so any keyword may hold a value of the wrong kind.
"""

import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple
from urllib.parse import unquote

Json = dict[str, Any]

#: Keywords whose subschemas describe the same value as the schema that holds them.
COMBINATORS = ("allOf", "anyOf", "oneOf")
_NAMED = ("properties", "patternProperties", "dependentSchemas")
_UNNAMED = (
    *COMBINATORS,
    *("not", "if", "then", "else"),
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
)
#: Every keyword that holds subschemas which apply to a value.
APPLICATORS = (*_NAMED, *_UNNAMED)

_MAX_TAGS, _MAX_TAG_VALUES = 8, 32


def children(root: Json, node: Json, path: str = "#") -> Iterator[tuple[str, str, Json]]:
    """The keyword, JSON Pointer and value of each subschema, a `$ref`'s target included."""
    for keyword, value in node.items():
        found: list[tuple[str, Any]] = []
        if keyword == "$ref":
            found = [(value, resolve(root, value))]
        elif keyword in _NAMED and isinstance(value, dict):
            found = [(f"{path}/{keyword}/{_escape(name)}", it) for name, it in value.items()]
        elif keyword in _UNNAMED and isinstance(value, list):
            found = [(f"{path}/{keyword}/{at}", it) for at, it in enumerate(value)]
        elif keyword in _UNNAMED:
            found = [(f"{path}/{keyword}", value)]
        yield from ((keyword, where, it) for where, it in found if isinstance(it, dict))


def subschemas(root: Json) -> list[tuple[str, Json]]:
    """Every subschema in use, once and with its path. Unused definitions are left out."""
    found: dict[int, tuple[str, Json]] = {}
    pending = [("#", root)]
    while pending:
        path, node = pending.pop()
        if id(node) not in found:
            found[id(node)] = path, node
            pending += reversed([(where, it) for _, where, it in children(root, node, path)])
    return list(found.values())


def resolve(root: Json, reference: object) -> Any:
    """The target of a reference that is a JSON Pointer into this document, else None."""
    if not isinstance(reference, str) or not f"{reference}/".startswith("#/"):
        return None
    node: Any = root
    for step in unquote(reference).split("/")[1:]:
        step = step.replace("~1", "/").replace("~0", "~")
        try:
            node = node[int(step) if isinstance(node, list) else step]
        except (LookupError, TypeError, ValueError):
            return None
    return node


class Unions:
    """Finds the discriminated unions of one schema, in time linear in its size."""

    def __init__(self, root: Json) -> None:
        self._root = root
        self._known: dict[int, dict[str, list[str]]] = {}

    def is_discriminated(self, branches: object) -> bool:
        """Whether these are objects that a required property's constant strings tell apart."""
        if not isinstance(branches, list) or not branches:
            return False
        tags = [self._tags(branch) for branch in branches]
        for name in islice(tags[0], _MAX_TAGS):
            if all(name in it for it in tags):
                values = [value for it in tags for value in it[name]]
                if len(values) == len(set(values)):
                    return True
        return False

    def _tags(self, branch: object) -> dict[str, list[str]]:
        """An object's required properties that can only be a few strings, and those strings."""
        node = self._target(branch)
        properties, required = node.get("properties"), node.get("required")
        if node.get("type") != "object" or not (
            isinstance(properties, dict) and isinstance(required, list)
        ):
            return {}
        if id(node) not in self._known:
            names = dict.fromkeys(it for it in required if isinstance(it, str))
            tags = {name: self._strings(properties.get(name)) for name in names}
            self._known[id(node)] = {name: values for name, values in tags.items() if values}
        return self._known[id(node)]

    def _strings(self, schema: object) -> list[str]:
        node = self._target(schema)
        values = [node["const"]] if "const" in node else node.get("enum")
        if not isinstance(values, list) or len(values) > _MAX_TAG_VALUES:
            return []
        return values if all(isinstance(it, str) for it in values) else []

    def _target(self, node: object) -> Json:
        if isinstance(node, dict) and "$ref" in node:
            node = resolve(self._root, node["$ref"])
        return node if isinstance(node, dict) else {}


def _escape(name: str) -> str:
    return name.replace("~", "~0").replace("/", "~1")


class Embedded(NamedTuple):
    """A schema as the body of a Lark rule. A comment tells the generator whose it is."""

    schema: Json
    #: The position in the request's `tools`, or None for the answer's schema.
    tool: int | None = None
    strict: bool = True

    def __str__(self) -> str:
        owner = "answer" if self.tool is None else f"tool {self.tool}"
        return f"%json {json.dumps(self.schema)} // {'strict' if self.strict else 'loose'} {owner}"

    @property
    def param(self) -> str:
        return "constraint" if self.tool is None else f"tools[{self.tool}].function.parameters"

    @classmethod
    def parse(cls, body: str) -> "Embedded | None":
        match = re.fullmatch(r"%json (\{.*\}) // (strict|loose) (?:answer|tool ([0-9]{1,9}))", body)
        if match is None:
            return None
        tool = None if match[3] is None else int(match[3])
        return cls(json.loads(match[1]), tool, match[2] == "strict")
