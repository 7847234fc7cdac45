"""A tool's parameters one by one, for the forms that write each between tags."""

import json
import re
from typing import Any, NamedTuple

from lockstep._service.json_schema import Json
from lockstep_tokenizer.tools.arguments import closed

_DEFINITIONS = ("$defs", "definitions")
_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$schema", "$comment"}
_OF_A_PLAIN_OBJECT = {"type", "properties", "required", "additionalProperties", *_DEFINITIONS}
_OF_A_TEXT = {"type", "enum", "const", "minLength", "maxLength"}
_OTHER_REFERENCE = re.compile(r'"\$ref": "(?!#/(?:\$defs|definitions)/)')
_MOST_BRANCHES = 64


class Parameter(NamedTuple):
    name: str
    required: bool
    schema: Json  # A document of its own.
    texts: list[Json] | None  # If it is a string or null: the schemas of which it must match one.
    nullable: bool


def parameters_of(schema: Json) -> list[Parameter]:
    root = closed(schema)
    properties, required = root.get("properties"), root.get("required")
    definitions = {key: root[key] for key in _DEFINITIONS if key in root}
    found = []
    for name, own in properties.items() if isinstance(properties, dict) else ():
        if own is not False:
            branches = _branches(root, own)
            kinds = {kind for branch in branches for kind in _types(branch)}
            is_text = "string" in kinds and kinds <= {"string", "null"}
            texts = [it for it in branches if "string" in _types(it)] if is_text else None
            is_required = isinstance(required, list) and name in required
            document = definitions | (own if isinstance(own, dict) else {})
            found.append(Parameter(name, is_required, document, texts, "null" in kinds))
    return found


def beyond_tags(schema: Json) -> str | None:
    """A keyword of the schema that a grammar of tags cannot enforce, if it has one."""
    if _OTHER_REFERENCE.search(json.dumps(schema)):
        return "$ref"
    others = schema.keys() - _OF_A_PLAIN_OBJECT
    if isinstance(schema.get("additionalProperties"), dict):
        others.add("additionalProperties")
    for parameter in parameters_of(schema):
        others |= {key for text in parameter.texts or () for key in text} - _OF_A_TEXT
    return min(others - _ANNOTATIONS, default=None)


def _branches(root: Json, schema: Any) -> list[Json]:
    """Its alternatives, with references followed. What is not understood stays as it is."""
    branches: list[Json] = []
    pending = [schema]
    for _ in range(_MOST_BRANCHES):
        if not pending:
            return branches
        node = pending.pop(0)
        node = node if isinstance(node, dict) else {}
        keywords = node.keys() - _ANNOTATIONS
        if keywords == {"anyOf"} and isinstance(node["anyOf"], list):
            pending += node["anyOf"]
        elif keywords == {"$ref"}:
            pending.append(_definition(root, node["$ref"]))
        else:
            branches.append(node)
    return [{}]


def _definition(root: Json, reference: object) -> Any:
    match str(reference).split("/"):
        case ["#", table, name] if table in _DEFINITIONS and isinstance(root.get(table), dict):
            return root[table].get(name)
    return None


def listed_values(schema: Json) -> list[Any] | None:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else None


def _types(schema: Json) -> set[str]:
    if (values := listed_values(schema)) is not None:
        return {"string" if isinstance(it, str) else "null" if it is None else "" for it in values}
    stated = schema.get("type", "")
    return set(map(str, stated)) if isinstance(stated, list) else {str(stated)}
