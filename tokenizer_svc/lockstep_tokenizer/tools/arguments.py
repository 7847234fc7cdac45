"""Closes a tool's `parameters`, so that a constrained call has only the declared arguments.

In JSON Schema an object may have any other property unless it says otherwise, and a model that is
allowed to will invent some.
"""

import copy
from collections.abc import Iterable

from lockstep._service.json_schema import COMBINATORS, Json, Unions, children

IN_PLACE = ("$ref", *COMBINATORS)
#: With one of these, a schema has its own say on which properties there may be.
_DECIDES_NAMES = (
    *("additionalProperties", "unevaluatedProperties", "patternProperties", "propertyNames"),
    *("dependencies", "dependentRequired", "dependentSchemas", "if", "const", "enum"),
)
#: The keywords under which a subschema may be all that describes a value.
_DESCRIBING = (
    *IN_PLACE,
    *("properties", "patternProperties", "additionalProperties"),
    *("items", "prefixItems", "additionalItems"),
)


def closed(parameters: Json) -> Json:
    """A copy in which objects that list their properties have no others.

    An object that several subschemas describe together (`allOf`) cannot be closed in any one of
    them. The arguments themselves are then closed over the properties of all; nested objects of
    that kind stay open.
    """
    root = copy.deepcopy(parameters)
    alone, shared = _by_use(root)
    if id(root) not in shared:
        _close(root, parts_of(root))
    for key, node in alone.items():
        if key not in shared and node.get("properties") and not any(it in node for it in IN_PLACE):
            _close(node, [node])
    return root


def _by_use(root: Json) -> tuple[dict[int, Json], dict[int, Json]]:
    """By id, the subschemas that describe a value alone, and those that do so with others."""
    alone: dict[int, Json] = {}
    shared: dict[int, Json] = {}
    pending, unions = [(root, True)], Unions(root)
    while pending:
        node, is_alone = pending.pop()
        seen = alone if is_alone else shared
        if id(node) not in seen:
            seen[id(node)] = node
            is_alone = is_alone and not _is_composite(node, unions)
            pending += [
                (it, is_alone and key in _DESCRIBING) for key, _, it in children(root, node)
            ]
    return alone, shared


def _is_composite(node: Json, unions: Unions) -> bool:
    parts = sum(it in node for it in ("$ref", "anyOf", "oneOf"))
    parts += len(node["allOf"]) if isinstance(node.get("allOf"), list) else 0
    parts += any(it in node for it in ("properties", "required", "items", *_DECIDES_NAMES))
    # Closing the branches of any other `oneOf` would let through a value that matches two.
    return parts > 1 or ("oneOf" in node and not unions.is_discriminated(node["oneOf"]))


def parts_of(root: Json) -> list[Json]:
    """The root, and every subschema that describes the same value."""
    found, parts = {id(root)}, [root]
    for node in parts:
        for keyword, _, child in children(root, node):
            if keyword in IN_PLACE and id(child) not in found:
                found.add(id(child))
                parts.append(child)
    return parts


def _close(node: Json, parts: list[Json]) -> None:
    declared = [it["properties"] for it in parts if isinstance(it.get("properties"), dict)]
    names = {name: True for it in declared for name in it}
    names |= {name: True for it in parts for name in strings_in(it.get("required"))}
    if declared and not any(_invites_more(it, len(names)) for it in parts):
        own = node.get("properties", {})
        if isinstance(own, dict):
            node["properties"] = names | own
            node["additionalProperties"] = False


def _invites_more(node: Json, declared: int) -> bool:
    least = node.get("minProperties")
    elsewhere = isinstance(node.get("$ref"), str) and not f"{node['$ref']}/".startswith("#/")
    wants_more = isinstance(least, int) and least > declared
    return elsewhere or wants_more or any(it in node for it in _DECIDES_NAMES)


def strings_in(value: object) -> Iterable[str]:
    return [it for it in value if isinstance(it, str)] if isinstance(value, list) else ()
