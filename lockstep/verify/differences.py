"""Names the first place where a stored result differs from the one that the model gives."""

from itertools import zip_longest
from typing import Any

from lockstep.batch.requests import quoted
from lockstep.batch.routes import Tokens

_CHARACTERS_SHOWN = 40


def token_difference(stored: list[Tokens], true: list[Tokens]) -> str | None:
    if len(stored) != len(true):
        return f"It has {len(stored)} choices, and the model gives {len(true)}."
    for index, (ours, theirs) in enumerate(zip(stored, true, strict=True)):
        if found := _in_choice(ours, theirs):
            return f"In choice {index}, {found}."
    return None


def field_difference(stored: Any, true: Any, path: str = "") -> str | None:
    """An absent field equals null, which is what a later release's new fields are unless asked."""
    if isinstance(stored, dict) and isinstance(true, dict):
        steps = ((f"{path}.{key}", stored.get(key), true.get(key)) for key in true | stored)
    elif isinstance(stored, list) and isinstance(true, list):
        if len(stored) != len(true):
            return f"{path[1:]} has {len(stored)} items, and should have {len(true)}."
        steps = ((f"{path}[{at}]", stored[at], true[at]) for at in range(len(true)))
    elif _same(stored, true):
        return None
    elif isinstance(stored, str) and isinstance(true, str):
        at = next(at for at, (a, b) in enumerate(zip_longest(stored, true)) if a != b)
        has, wanted = (repr(text[at : at + _CHARACTERS_SHOWN]) for text in (stored, true))
        return f"{path[1:200]} has {has} at character {at}, and should have {wanted}."
    else:
        return f"{path[1:200]} is {quoted(stored)}, and should be {quoted(true)}."
    return next(filter(None, (field_difference(a, b, step) for step, a, b in steps)), None)


def _in_choice(stored: Tokens, true: Tokens) -> str | None:
    # Logprobs that are too few or too many cannot be placed. `field_difference` reports those.
    scored = len(stored.logprobs) == len(stored.ids) and len(true.logprobs) == len(true.ids)
    for at, (has, wanted) in enumerate(zip(stored.ids, true.ids, strict=False)):
        if not _same(has, wanted):
            return f"token {at} is {quoted(has)}, and the model gives {wanted}"
        if scored and not _same(logprob := stored.logprobs[at], true.logprobs[at]):
            return (
                f"token {at} has the logprob {quoted(logprob)}, "
                f"and the model gives {true.logprobs[at]}"
            )
    if len(stored.ids) < len(true.ids):
        at = len(stored.ids)
        return f"token {at} is missing, and the model goes on with {true.ids[at]}"
    if len(stored.ids) > len(true.ids):
        at = len(true.ids)
        return f"token {at} is {quoted(stored.ids[at])}, and the model has stopped before it"
    return None


def _same(stored: object, true: object) -> bool:
    """JSON's 1.0 is its 1, but Python's True would be too."""
    return stored == true and isinstance(stored, bool) == isinstance(true, bool)
