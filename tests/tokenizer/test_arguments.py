"""A constrained call has only the declared arguments, unless its schema invites more."""

import copy
import json

import pytest
from llguidance import LLMatcher, LLTokenizer

from lockstep_tokenizer.tools.arguments import closed

BYTES = LLTokenizer("byte")


def having(*required, **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def ref(name):
    return {"$ref": f"#/$defs/{name}"}


CITY = having("city", city={"type": "string"})
OSLO, MORE = {"city": "Oslo"}, {"city": "Oslo", "days": 1}
DEFINED = {"$defs": {"city": CITY}}
TAGGED = [having("k", k={"const": "a"}, x={}), having("k", k={"const": "b"}, y={})]


def accepts(schema, value):
    matcher = LLMatcher(BYTES, LLMatcher.grammar_from_json_schema(schema), log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher.consume_tokens(list(json.dumps(value).encode())) and matcher.is_accepting()


@pytest.mark.parametrize(
    ("schema", "declared", "invented"),
    [
        (CITY, OSLO, MORE),
        (having(), {}, OSLO),
        (having("days", city={}), MORE, MORE | {"x": 1}),
        (having(to=CITY), {"to": OSLO}, {"to": MORE}),
        (having(to={"items": ref("city")}) | DEFINED, {"to": [OSLO]}, {"to": [MORE]}),
        (
            having(to={"anyOf": [ref("city"), {"type": "null"}]}) | DEFINED,
            {"to": OSLO},
            {"to": MORE},
        ),
        (having(to={"oneOf": TAGGED}), {"to": {"k": "a", "x": 1}}, {"to": {"k": "a", "y": 1}}),
        (having(to={"type": "object"}), {"to": MORE}, MORE),
        (ref("city") | DEFINED, OSLO, MORE),
        ({"allOf": [ref("city"), having(days={})]} | DEFINED, MORE, MORE | {"x": 1}),
        (having(city={}, days={}) | {"anyOf": [{"required": ["city"]}]}, MORE, OSLO | {"x": 1}),
        (having(next={"$ref": "#"}), {"next": {"next": {}}}, {"next": OSLO}),
    ],
)
def test_only_declared_arguments(schema, declared, invented):
    sent = copy.deepcopy(schema)
    assert accepts(schema, invented)
    assert (accepts(closed(schema), declared), accepts(closed(schema), invented)) == (True, False)
    assert schema == sent


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"type": "object"}, MORE),
        (CITY | {"additionalProperties": True}, MORE),
        (CITY | {"additionalProperties": {"type": "integer"}}, MORE),
        (CITY | {"patternProperties": {"^d": {}}}, MORE),
        (CITY | {"minProperties": 2}, MORE),
        (having(to=having()), {"to": MORE}),
        (having(a=ref("city"), b={"allOf": [ref("city"), having(days={})]}) | DEFINED, {"b": MORE}),
    ],
)
def test_unless_the_schema_invites_more(schema, value):
    assert accepts(closed(schema), value)


def test_the_branches_of_an_ambiguous_one_of_stay_as_they_are():
    """Closed, they would let through a value that matches both."""
    schema = having(to={"oneOf": [CITY, having("city", "days", city={}, days={})]})
    assert closed(schema)["properties"] == schema["properties"]


@pytest.mark.parametrize("value", [None, 1, "#", [], [1], [[]], {"a": 1}, {"a": []}])
def test_a_malformed_schema_is_left_for_the_generator_to_judge(value):
    for keyword in ("properties", "required", "$ref", "allOf", "oneOf", "minProperties"):
        assert closed(CITY | {keyword: value}).keys() >= {"properties", keyword}


def test_many_uses_of_one_large_definition_cost_no_more_than_their_size():
    """At a cost of uses × size, this would outlast the test's timeout."""
    names = [f"n{at}" for at in range(20_000)]
    large = having(*names, **{name: {"const": "a"} for name in names})
    schema = {"allOf": [{"oneOf": [ref("large")]} for _ in names], "$defs": {"large": large}}
    schema["properties"] = {"x": {"anyOf": [{"oneOf": [ref("large")]} for _ in names]}}
    assert list(closed(schema)["properties"]) == ["x", *names]
    assert closed(having(x=schema["properties"]["x"]) | {"$defs": schema["$defs"]})["$defs"] == {
        "large": large | {"additionalProperties": False}
    }
