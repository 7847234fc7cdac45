"""Turns `response_format` and `structured_outputs` into the generator's constraint."""

import reprlib

from lockstep.client._requests import checks
from lockstep.errors import InvalidRequestError
from lockstep.v1.generator_pb2 import Choices, Constraint

_ANY_OBJECT = '{"type": "object"}'
_KINDS = ("json", "json_object", "regex", "choice", "grammar")


def response_format(param: str, value: object) -> Constraint | None:
    fields = checks.mapping(param, value)
    kind = fields.get("type")
    if kind == "text":
        return None
    if kind == "json_object":
        if "schema" in fields:  # As llama.cpp takes it.
            return Constraint(json_schema=checks.json_object(f"{param}.schema", fields["schema"]))
        return Constraint(json_schema=_ANY_OBJECT)
    if kind != "json_schema":
        raise checks.refusal(f"{param}.type", "'text', 'json_object' or 'json_schema'", kind)
    schema = checks.mapping(f"{param}.json_schema", fields.get("json_schema")).get("schema")
    return Constraint(json_schema=checks.json_object(f"{param}.json_schema.schema", schema))


def structured_outputs(param: str, value: object) -> Constraint | None:
    fields = {name: it for name, it in checks.mapping(param, value).items() if it is not False}
    if others := [name for name in fields if name not in _KINDS]:
        raise InvalidRequestError(
            f"{param} has {reprlib.repr(others[0])}, which is not supported here.", param
        )
    if len(fields) > 1:
        raise InvalidRequestError(f"{param} can have only one of {', '.join(_KINDS)}.", param)
    if not fields:
        return None
    ((kind, given),) = fields.items()
    param = f"{param}.{kind}"
    if kind == "json_object":
        checks.switch(param, given)
        return Constraint(json_schema=_ANY_OBJECT)
    if kind == "json":
        as_text = checks.text if isinstance(given, str) else checks.json_object
        return Constraint(json_schema=as_text(param, given))
    if kind == "choice":
        texts = [checks.text(*each) for each in checks.items(param, given)]
        return Constraint(choice=Choices(texts=texts))
    text = checks.text(param, given)
    return Constraint(regex=text) if kind == "regex" else Constraint(grammar=text)
