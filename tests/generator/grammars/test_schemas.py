"""Schemas as libraries write them are enforced whole, or refused with a path, or loosened.

zod_schemas.json holds `z.object({x: ...})` for each of zod's types, as written by `z.toJSONSchema`
of zod 4.6.7, and by zod-to-json-schema 3.25.2 for zod 3.
"""

import copy
import datetime
import enum
import ipaddress
import json
import random
import re
import uuid
from pathlib import Path
from typing import Annotated, Any, Literal

import jsonschema
import pydantic
import pytest
from llguidance import LLMatcher, LLTokenizer

from lockstep._service.json_layout import ARGUMENTS_LAYOUT
from lockstep._service.json_schema import Embedded, subschemas
from lockstep_generator.grammars.trial_child import Trial
from tests.support.grammars import allowed

BYTES = LLTokenizer("byte")
TRIAL = Trial(0, [])


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Leaf(pydantic.BaseModel):
    op: Literal["leaf"]


class Node(pydantic.BaseModel):
    op: Literal["node"]
    left: Annotated["Node | Leaf", pydantic.Field(discriminator="op")]


class Chain(pydantic.BaseModel):
    next: "Chain" = pydantic.Field(None, deprecated=True)


TYPES = {
    "path": Path,
    "new path": pydantic.NewPath,
    "file path": pydantic.FilePath,
    "secret": pydantic.SecretStr,
    "bytes": bytes,
    "base64": pydantic.Base64Bytes,
    "base64url": pydantic.Base64UrlBytes,
    "uuid": uuid.UUID,
    "uuid4": pydantic.UUID4,
    "url": pydantic.AnyUrl,
    "ipv4": ipaddress.IPv4Address,
    "network": ipaddress.IPv4Network,
    "regex": re.Pattern,
    "datetime": datetime.datetime,
    "timedelta": datetime.timedelta,
    "set": set[int],
    "tuple": tuple[int, str],
    "dict": dict[str, int],
    "enum keys": dict[Colour, int],
    "literal keys": dict[Literal["a", "b"], int],
    "short keys": dict[pydantic.constr(min_length=1, max_length=2), int],
    "pattern keys": dict[pydantic.constr(pattern="^a+$"), int],
    "path keys": dict[Path, int],
    "any": Any,
    "optional": Leaf | None,
    "recursive union": Node,
    "deprecated recursion": Chain,
}
SCHEMAS = {
    f"pydantic {name}": pydantic.create_model("Model", x=(it, ...)).model_json_schema()
    for name, it in TYPES.items()
} | json.loads(Path(__file__).with_name("zod_schemas.json").read_text("utf-8"))
UNENFORCEABLE = {
    "pydantic network": "format",
    "pydantic regex": "format",
    "pydantic set": "uniqueItems",
    "zod4 emoji": "pattern",
    "zod4 jwt": "format",
    "zod4 duration": "pattern",
    "zod4 hostname": "pattern",
    "zod3 set": "uniqueItems",
}


def verdict(schema):
    return TRIAL.verdict("json_schema", json.dumps(schema))


def as_tools(*tools):
    """Each is a schema, and whether it is strict."""
    options = {"type": "object", "x-guidance": dict(ARGUMENTS_LAYOUT)}
    rules = [
        f"t{at}: {Embedded(it | options, at, strict)}" for at, (it, strict) in enumerate(tools)
    ]
    start = " | ".join(f'"{at}" t{at}' for at in range(len(tools)))
    return TRIAL.verdict("grammar", "\n".join([f"start: {start}", *rules]))


def accepts(verdict, text):
    matcher = LLMatcher(BYTES, verdict["definition"], log_level=0)
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


def sample(definition, rng):
    matcher, text = LLMatcher(BYTES, definition, log_level=0), bytearray()
    while not matcher.is_stopped():
        options = allowed(matcher.compute_bitmask())
        closing = [it for it in options if it in (*b'"]},@', BYTES.eos_token)]
        token = rng.choice(closing if closing and rng.random() < 0.3 else options)
        matcher.consume_token(token)
        text += bytes([token]) if token < 256 else b""
    assert not matcher.is_error()
    return json.loads(text)


def holding(schema):
    return {"type": "object", "properties": {"x": schema}, "required": ["x"]}


@pytest.mark.parametrize("name", [it for it in SCHEMAS if it not in UNENFORCEABLE])
def test_outputs_are_valid_under_the_schema_as_it_was_sent(name):
    schema, rng = SCHEMAS[name], random.Random(name)
    definition = verdict(schema)["definition"]
    if name.endswith(("multiple", "emoji")):
        return  # jsonschema divides in binary floating point, and its regexes lack \p.
    validator = jsonschema.validators.validator_for(schema)(schema)
    for _ in range(4):
        validator.validate(value := sample(definition, rng))
        if (kind := name.removeprefix("pydantic ")) in ("uuid4", "base64", "base64url"):
            pydantic.TypeAdapter(TYPES[kind]).validate_python(value["x"])


@pytest.mark.parametrize(("name", "keyword"), UNENFORCEABLE.items())
def test_what_cannot_be_enforced_is_refused_unless_the_tool_is_loose(name, keyword):
    schema, path = SCHEMAS[name], f"#/properties/x/{keyword}"
    assert verdict(schema)["path"] == path
    refused = as_tools((schema, False), (schema, True))
    assert (refused["param"], refused["path"]) == ("tools[1].function.parameters", path)
    beside = as_tools((holding({"enum": [1]}), True), (schema, False))
    value = "[1]" if name == "pydantic set" else '["a"]' if name == "zod3 set" else '"P1D"'
    said = ('0{"x": 1}', '0{"x": 2}', f'1{{"x": {value}}}', '1{"x": 2}', "1{}")
    assert [accepts(beside, it) for it in said] == [True, False, True, False, False]


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"type": "array", "uniqueItems": False}, [1, 1], 1),
        ({"type": "array", "uniqueItems": True, "maxItems": 1}, [1], [1, 2]),
        ({"type": "string", "uniqueItems": True, "format": "made-up"}, "a", 1),
        ({"type": "integer", "if": {"minimum": 3}, "not": False, "minContains": 1}, 1, "a"),
        ({"type": "object", "propertyNames": True, "dependentRequired": {}}, {"a": 1}, 1),
        ({"propertyNames": {"enum": ["a"]}, "properties": {"b": {}}}, {"a": 1}, {"b": 1}),
        ({"propertyNames": {"pattern": "^a"}, "properties": {"b": {}}}, {"ab": 1}, {"b": 1}),
        (
            {"propertyNames": {"maxLength": 1}, "additionalProperties": {"const": 1}},
            {"a": 1},
            {"a": 2},
        ),
        ({"properties": {"a": {}}, "unevaluatedProperties": False}, {"a": 1}, {"b": 1}),
        ({"anyOf": [{"not": {}}, {"type": "null"}]}, None, 1),
    ],
)
def test_a_rewritten_schema_means_the_same(schema, valid, invalid):
    found = verdict(holding(schema))
    assert [accepts(found, json.dumps({"x": it})) for it in (valid, invalid)] == [True, False]


@pytest.mark.parametrize(
    ("schema", "path"),
    [
        ({"items": [{}, {"not": {"type": "null"}}]}, "/items/1/not"),
        (
            {"properties": {"a/b": {"contains": {}}, "c": {"contains": {}}}},
            "/properties/a~1b/contains",
        ),
        ({"if": {"minimum": 1}, "then": {"maximum": 3}}, "/if"),
        ({"oneOf": [{"type": "number"}, {"type": "integer"}]}, "/oneOf"),
        (
            {"oneOf": [{"type": "null"}, {"type": "string", "pattern": r"(a)\1"}]},
            "/oneOf/1/pattern",
        ),
        ({"type": "string", "format": "iri", "pattern": "a"}, "/format"),
        ({"type": "float"}, "/type"),
        ({"type": "object", "required": True}, "/required"),
        ({"properties": {"a": {}, "b": {}}, "maxProperties": 1}, "/maxProperties"),
        ({"propertyNames": {"pattern": "(?=a)"}}, ""),
        ({"$ref": "#/$defs/missing"}, "/$ref"),
        ({"$ref": "other.json"}, "/$ref"),
    ],
)
def test_the_path_of_each_kind_of_fault(schema, path):
    assert verdict(holding(schema))["path"] == f"#/properties/x{path}"
    loose = as_tools((holding(schema) | {"additionalProperties": False}, False))
    assert any(accepts(loose, f'0{{"x": {it}}}') for it in ("{}", '"a"', "1"))
    assert not accepts(loose, '0{"y": 1}')


def test_a_fault_in_a_definition_counts_only_if_it_is_used():
    definitions = {"$defs": {"tags": {"type": "array", "uniqueItems": True}}}
    assert "definition" in verdict(holding({"format": "path"}) | definitions)
    used = holding({"$ref": "#/$defs/tags"}) | definitions
    assert verdict(used)["path"] == "#/$defs/tags/uniqueItems"


def test_a_schema_that_llguidance_takes_is_left_as_it_is():
    schema = holding({"type": "integer", "format": "int32", "deprecated": True})
    (grammar,) = json.loads(verdict(schema)["definition"])["grammars"]
    assert {it: grammar["json_schema"][it] for it in schema} == schema


def test_a_loose_tool_passes_however_malformed():
    rng = random.Random(0)
    keywords = ["type", "properties", "required", "$ref", "oneOf", "allOf", "propertyNames", "not"]
    keywords += ["format", "pattern", "items", "enum", "minLength", "$id", "$defs", "maxItems"]
    values = [None, True, -1, "#", "(", "object", [], [1], [{}], {}, {"a": 1}, {"enum": [[]]}]
    for schema in rng.choices(list(SCHEMAS.values()), k=150):
        schema = copy.deepcopy(schema)
        for _, node in rng.choices(subschemas(schema), k=3):
            node[rng.choice(keywords)] = copy.deepcopy(rng.choice(values))
        assert "definition" in as_tools((schema, False)), schema
        strict = as_tools((schema, True))
        assert "definition" in strict or strict["param"] == "tools[0].function.parameters"
