"""A tool's parameters one by one, for the forms that write each between tags."""

import json
import re
from typing import Any, NamedTuple

from lockstep._service.json_schema import Json, children
from lockstep_tokenizer.tools.arguments import IN_PLACE, parts_of, strings_in

KEY = r"[^<>\n\ud800-\udfff]{1,128}"  # What can stand between a key's tags.
_DEFINITIONS = ("$defs", "definitions")
_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$schema", "$comment"}
_OF_A_PLAIN_OBJECT = {"type", "properties", "required", "additionalProperties", *_DEFINITIONS}
_OF_A_TEXT = {"type", "enum", "const", "minLength", "maxLength"}
_REFERENCE = re.compile(r'"\$ref": "(?:#/(\$defs|definitions)/([^"/~%\\]+))?')
_MOST_BRANCHES = _DEEPEST = 32


class Branch(NamedTuple):
    """One of a schema's alternatives, as far as a text is concerned."""

    types: frozenset[str] | None  # None allows any.
    keywords: Json
    unenforced: str | None  # A keyword that those leave out.

    def within(self, other: "Branch") -> "Branch":
        known = [it for it in (self.types, other.types) if it is not None]
        twice = min((self.keywords.keys() & other.keywords.keys()) - {"type"}, default=None)
        return Branch(
            frozenset.intersection(*known) if known else None,
            self.keywords | other.keywords,
            self.unenforced or other.unenforced or twice,
        )


_ANYTHING = [Branch(None, {}, None)]


class Parameter(NamedTuple):
    name: str
    required: bool
    schema: Json
    texts: list[Branch] | None  # If it is a string or null: those of which a string must match one.
    nullable: bool


class Parameters:
    """Each subschema is read once, however many parameters refer to it."""

    def __init__(self, root: Json) -> None:
        self._root = root
        self._branches: dict[int, list[Branch]] = {}
        declared: Json = {}
        for part in parts_of(root):
            if isinstance(properties := part.get("properties"), dict):
                declared.update(
                    {name: it for name, it in properties.items() if name not in declared}
                )
        required = dict.fromkeys(strings_in(root.get("required")))
        declared.update({name: True for name in required if declared and name not in declared})
        self.all = [
            self._parameter(name, name in required, schema if isinstance(schema, dict) else {})
            for name, schema in declared.items()
            if schema is not False
        ]

    def beyond_tags(self) -> str | None:
        """A keyword or a name that a grammar of tags cannot enforce, if there is one."""
        if not all(reference[1] for reference in _REFERENCE.finditer(json.dumps(self._root))):
            return "$ref"
        others = self._root.keys() - _OF_A_PLAIN_OBJECT - _ANNOTATIONS
        if isinstance(self._root.get("additionalProperties"), dict):
            others.add("additionalProperties")
        others |= {it.name for it in self.all if not re.fullmatch(KEY, it.name)}
        others |= {text.unenforced for it in self.all for text in it.texts or () if text.unenforced}
        return min(others, default=None)

    def document(self, parameter: Parameter) -> Json:
        """Its schema, with the definitions that it reaches."""
        tables: dict[str, Json] = {}
        pending = [parameter.schema]
        while pending:
            for table, name in _REFERENCE.findall(json.dumps(pending.pop())):
                stored = self._root.get(table)
                if (
                    isinstance(stored, dict)
                    and name in stored
                    and name not in tables.get(table, ())
                ):
                    tables.setdefault(table, {})[name] = stored[name]
                    pending.append(stored[name])
        return parameter.schema | tables

    def _parameter(self, name: str, required: bool, schema: Json) -> Parameter:
        branches = self._alternatives(schema, 0)
        types = {kind for it in branches for kind in ([""] if it.types is None else it.types)}
        texts = [it for it in branches if "string" in (it.types or ())]
        is_text = bool(texts) and types <= {"string", "null"}
        return Parameter(name, required, schema, texts if is_text else None, "null" in types)

    def _alternatives(self, node: Json, depth: int) -> list[Branch]:
        """What is too deep, too wide or circular allows any value."""
        if id(node) not in self._branches and depth < _DEEPEST:
            self._branches[id(node)] = _ANYTHING
            choices: dict[object, list[Branch]] = {}  # One of each must hold.
            for keyword, _, child in children(self._root, node):
                if keyword in IN_PLACE:
                    choice = keyword if keyword in ("anyOf", "oneOf") else id(child)
                    choices.setdefault(choice, []).extend(self._alternatives(child, depth + 1))
            branches = [_own(node)]
            for options in choices.values():
                if len(branches) * len(options) > _MOST_BRANCHES:
                    return _ANYTHING
                branches = [it.within(option) for it in branches for option in options]
            self._branches[id(node)] = branches
        return self._branches.get(id(node), _ANYTHING)


def listed_values(schema: Json) -> list[Any] | None:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else None


def _own(node: Json) -> Branch:
    types, stated = None, node.get("type")
    if (values := listed_values(node)) is not None:
        types = {"string" if isinstance(it, str) else "null" if it is None else "" for it in values}
    elif stated is not None:
        names = stated if isinstance(stated, list) else [stated]
        types = {it if it in ("string", "null") else "" for it in names}
    keywords = {key: node[key] for key in _OF_A_TEXT if key in node}
    unenforced = min(node.keys() - _OF_A_TEXT - {*IN_PLACE} - _ANNOTATIONS, default=None)
    return Branch(None if types is None else frozenset(types), keywords, unenforced)
