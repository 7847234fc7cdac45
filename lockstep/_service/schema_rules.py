"""What becomes of a schema that llguidance does not take as it is.

First it is rewritten without changing its meaning. Whatever still cannot be enforced is refused
with its path if the schema is strict, and dropped if it is not. docs/structured.md lists the cases.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from lockstep._service.json_schema import (
    APPLICATORS,
    COMBINATORS,
    Json,
    Unions,
    resolve,
    subschemas,
)

#: Compiles a schema, and returns the error or nothing.
Check = Callable[[Json], str]

_MAX_DROPPED = 32

#: The keywords that only one type of value has to satisfy, and that llguidance may lack.
_ONLY_FOR = MappingProxyType(
    dict.fromkeys(
        ("uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems"), "array"
    )
    | dict.fromkeys(("propertyNames", "unevaluatedProperties"), "object")
    | dict.fromkeys(("dependencies", "dependentRequired", "dependentSchemas"), "object")
)
#: Those that constrain a value. Any other is an annotation or a place for definitions.
_CONSTRAINING = frozenset(
    {
        *APPLICATORS,
        *_ONLY_FOR,
        *("$ref", "$dynamicRef", "$recursiveRef", "type", "const", "enum", "required"),
        *("minLength", "maxLength", "pattern", "format", "multipleOf"),
        *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
        *("minItems", "maxItems", "minProperties", "maxProperties"),
    }
)
_STRUCTURAL = ("$id", "id", "$anchor", "$schema", "$defs", "definitions")

_HEX, _BASE64 = "[0-9a-fA-F]", "[A-Za-z0-9+/]"
#: Formats that llguidance lacks and a pattern can say.
_FORMAT_PATTERNS = MappingProxyType(
    {
        f"uuid{version}": (
            f"^{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}$"
        )
        for version in range(1, 9)
    }
    | {
        name: f"^({digit}{{4}})*({digit}{{2}}==|{digit}{{3}}=)?$"
        for name, digit in (("base64", _BASE64), ("base64url", "[A-Za-z0-9_-]"))
    }
)
#: Formats that restrict a string, as JSON Schema, pydantic or zod defines them. Any other name
#: (`path`, `password`, `binary`) is an annotation.
_RESTRICTING_FORMATS = frozenset(
    {
        # llguidance enforces these,
        *("date-time", "date", "time", "duration", "email", "hostname"),
        *("ipv4", "ipv6", "uri", "uuid"),
        # and not these.
        *("idn-email", "idn-hostname", "iri", "iri-reference", "uri-reference", "uri-template"),
        *("json-pointer", "relative-json-pointer", "regex", "json-string", "jwt", "fraction"),
        *("name-email", "multi-host-uri", "ipvanyaddress"),
        *(f"ipv{it}{kind}" for it in ("4", "6", "any") for kind in ("network", "interface")),
    }
)


class UnenforceableError(ValueError):
    """`path` is a JSON Pointer to what is at fault, or empty if no one keyword is."""

    def __init__(self, path: str, cause: str) -> None:
        super().__init__(cause)
        self.path = path


def enforceable(schema: Json, strict: bool, check: Check) -> Json:
    """A schema that passes `check`: this one unchanged, if it does. It may be modified in place."""
    if not check(schema):
        return schema
    nodes = subschemas(schema)  # Before any rewriting, so that the paths are the caller's.
    written = {f"{path}/{keyword}" for path, node in nodes for keyword in node}
    unions = Unions(schema)
    for _, node in nodes:
        _rewrite(schema, node, unions)
    if not strict:  # llguidance then skips the keywords and formats that it lacks.
        options = schema.get("x-guidance")
        schema["x-guidance"] = (options if isinstance(options, dict) else {}) | {"lenient": True}
    for _ in range(_MAX_DROPPED):
        if not (problem := check(schema)):
            return schema
        fault, problem = _find_fault(schema, nodes, check, problem)
        if fault is None:
            if strict:
                raise UnenforceableError("", problem)
            break
        if strict:
            path = f"{fault.path}/{fault.keyword}"
            raise UnenforceableError(path if path in written else fault.path, problem)
        fault.relax(fault.node)
    return {key: schema[key] for key in ("type", "x-guidance") if key in schema}


def _rewrite(root: Json, node: Json, unions: Unions) -> None:
    """Drop what constrains nothing, and say the rest in keywords that llguidance has."""
    for keyword in [it for it in node if _is_idle(node, it)]:
        del node[keyword]
    if node is not root and any(it in node for it in ("$ref", *COMBINATORS)):
        # Beside a recursive reference llguidance takes no other keyword, not even `deprecated`.
        for keyword in [it for it in node if it not in _CONSTRAINING and it not in _STRUCTURAL]:
            del node[keyword]
    _rewrite_format(node)
    if "anyOf" not in node and unions.is_discriminated(node.get("oneOf")):
        node["anyOf"] = node.pop("oneOf")
    if _allows_all(node.get("not")):
        _replace(node, "not", False)
    if "propertyNames" in node and (keys := _keys_schema(root, node["propertyNames"])) is not None:
        _replace(node, "propertyNames", keys)
    in_place = ("$ref", "if", "dependentSchemas", *COMBINATORS)
    if "unevaluatedProperties" in node and not any(it in node for it in in_place):
        node.setdefault("additionalProperties", node.pop("unevaluatedProperties"))


def _rewrite_format(node: Json) -> None:
    if isinstance(name := node.get("format"), str) and name not in _RESTRICTING_FORMATS:
        del node["format"]
        if name in _FORMAT_PATTERNS:  # zod writes a format's definition beside it.
            node.setdefault("pattern", _FORMAT_PATTERNS[name])


def _is_idle(node: Json, keyword: str) -> bool:
    """Whether this keyword rules out no value."""
    value, types = node[keyword], node.get("type")
    if keyword in _ONLY_FOR and isinstance(types, str) and types != _ONLY_FOR[keyword]:
        return True
    match keyword:
        case "uniqueItems":
            return value is False or node.get("maxItems") in (0, 1)
        case "unevaluatedProperties" | "unevaluatedItems":
            return _allows_all(value)
        case "dependencies" | "dependentRequired" | "dependentSchemas":
            return bool(value == {})
        case "minContains" | "maxContains":
            return "contains" not in node
        case "if" | "then" | "else":
            return "if" not in node or not ("then" in node or "else" in node)
        case "not":
            return value is False
    return keyword in ("contentSchema", "$vocabulary")


def _allows_all(schema: object) -> bool:
    return schema is True or (isinstance(schema, dict) and _CONSTRAINING.isdisjoint(schema))


def _keys_schema(root: Json, names: Any) -> Json | None:
    """An object schema that says what `propertyNames: names` does, if there is one."""
    if isinstance(names, dict) and _CONSTRAINING.intersection(names) == {"$ref"}:
        names = resolve(root, names["$ref"])
    if not isinstance(names, dict):
        return {} if names is True else None
    rules = {key: value for key, value in names.items() if key in _CONSTRAINING}
    if rules.pop("type", "string") != "string":
        return None
    _rewrite_format(rules)
    if not rules:
        return {}
    closed = {"additionalProperties": False}
    if set(rules) in ({"enum"}, {"const"}):
        values = rules.get("enum", [rules.get("const")])
        if isinstance(values, list):
            return {"properties": {it: True for it in values if isinstance(it, str)}} | closed
    if set(rules) <= {"minLength", "maxLength"}:
        rules = {
            "pattern": rf"^[\s\S]{{{rules.get('minLength', 0)},{rules.get('maxLength', '')}}}$"
        }
    if set(rules) == {"pattern"} and isinstance(rules["pattern"], str):
        return {"patternProperties": {rules["pattern"]: True}} | closed
    return None


def _replace(node: Json, keyword: str, equivalent: Json | bool) -> None:
    if isinstance(others := node.get("allOf", []), list):
        del node[keyword]
        if equivalent != {}:
            node["allOf"] = [*others, equivalent]


class _Relaxation(NamedTuple):
    """An edit of one keyword, after which a schema allows more."""

    path: str
    node: Json
    keyword: str
    to_any_of: bool = False

    def relax(self, node: Json) -> None:
        value = node.pop(self.keyword, None)
        if self.to_any_of:
            node["anyOf"] = value
        elif self.keyword == "oneOf":
            node.pop("anyOf", None)
        elif self.keyword in ("properties", "patternProperties"):
            node.pop("additionalProperties", None)  # It would now cover their names too.

    @property
    def order(self) -> int:
        """Relaxed in this order, a schema that compiles keeps compiling."""
        if self.to_any_of or self.keyword in ("minProperties", "maxProperties"):
            return 0  # These compile only while the keywords around them are there.
        if self.keyword in APPLICATORS:
            return 4
        return {"$ref": 3, "type": 2}.get(self.keyword, 1)


def _find_fault(
    schema: Json, nodes: Sequence[tuple[str, Json]], check: Check, problem: str
) -> tuple[_Relaxation | None, str]:
    """Relaxes ever more keywords, and bisects for the one after which the schema compiles."""
    edits = [_Relaxation(path, node, "oneOf", True) for path, node in nodes if "oneOf" in node]
    edits += [
        _Relaxation(path, node, keyword)
        for path, node in nodes
        for keyword in node
        if keyword in _CONSTRAINING
    ]
    # Reversed, so that the first of several faults is relaxed last, and is the one found.
    edits.reverse()
    edits.sort(key=lambda edit: edit.order)
    problems = {0: problem}

    def compiles(count: int) -> bool:
        by_node: dict[int, list[_Relaxation]] = {}
        for edit in edits[:count]:
            by_node.setdefault(id(edit.node), []).append(edit)
        problems[count] = check(_relaxed(schema, by_node))
        return not problems[count]

    count = bisect_left(range(len(edits) + 1), True, lo=1, key=compiles)
    return (edits[count - 1], problems[count - 1]) if count <= len(edits) else (None, problem)


def _relaxed(value: Any, edits: dict[int, list[_Relaxation]]) -> Any:
    if isinstance(value, list):
        return [_relaxed(it, edits) for it in value]
    if not isinstance(value, dict):
        return value
    copy = {key: _relaxed(it, edits) for key, it in value.items()}
    for edit in edits.get(id(value), ()):
        edit.relax(copy)
    return copy
