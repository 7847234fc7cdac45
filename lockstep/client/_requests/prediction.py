"""Reads the `prediction` option: a text, token ids, or OpenAI's object around either."""

from collections.abc import Iterable, Mapping

from lockstep.client._requests import checks


def prediction(param: str, value: object) -> str | list[list[int]]:
    """A text, or lists of ids: one for all the choices, or one for each."""
    if isinstance(value, Mapping):
        if value.get("type", "content") != "content":
            raise checks.refusal(f"{param}.type", "'content'", value["type"])
        param, value = f"{param}.content", value.get("content")
    if isinstance(value, str):
        return checks.text(param, value)
    if isinstance(value, bytes | Mapping) or not isinstance(value, Iterable):
        raise checks.refusal(param, "a string, a list of text parts or a list of token ids", value)
    items = list(value)
    if items and isinstance(items[0], Mapping):
        return "".join(_part_text(name, part) for name, part in checks.items(param, items))
    several = items and isinstance(items[0], Iterable) and not isinstance(items[0], str)
    return [checks.token_ids(param, ids) for ids in (items if several else [items])]


def _part_text(param: str, part: object) -> str:
    return checks.text(f"{param}.text", checks.mapping(param, part).get("text"))
