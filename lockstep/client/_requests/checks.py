"""Refuses values that a protobuf field cannot hold. The services check all the others."""

import json
import math
import re
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from numbers import Integral, Real
from typing import Any

from lockstep.errors import InvalidRequestError

UINT32_MAX = 2**32 - 1


def refusal(param: str, wanted: str, value: object) -> InvalidRequestError:
    return InvalidRequestError(f"{param} must be {wanted}, not {reprlib.repr(value)}.", param)


def integer(param: str, value: object, low: int = 0, high: int = UINT32_MAX) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise refusal(param, f"an integer from {low} to {high}", value)
    return int(value)


def number(param: str, value: object) -> float:
    try:
        if isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value):
            return float(value)
    except OverflowError:  # An integer too large for a float.
        pass
    raise refusal(param, "a finite number", value)


def switch(param: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise refusal(param, "true or false", value)
    return value


def text(param: str, value: object) -> str:
    if not isinstance(value, str):
        raise refusal(param, "a string", value)
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequestError(
            f"{param} is not valid Unicode: it has the lone surrogate "
            f"U+{ord(value[error.start]):04X} at character {error.start}.",
            param,
        ) from None
    return value


def mapping(param: str, value: object) -> dict[str, Any]:
    """Without the keys whose value is None."""
    if not isinstance(value, Mapping):
        raise refusal(param, "an object", value)
    return {key: it for key, it in value.items() if it is not None}


def items(param: str, values: object) -> Iterator[tuple[str, object]]:
    """Each item of a list, after its own name."""
    if not isinstance(values, list | tuple):
        raise refusal(param, "a list", values)
    return ((f"{param}[{at}]", it) for at, it in enumerate(values))


def json_object(param: str, value: object) -> str:
    if not isinstance(value, Mapping):
        raise refusal(param, "an object", value)
    try:
        encoded = json.dumps(dict(value), ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequestError(f"{param} must hold only JSON values: {error}.", param) from None
    return text(param, encoded)


def token_ids(param: str, values: object) -> list[int]:
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise refusal(param, "a list of token ids", values)
    ids = list(values)
    # Three passes in C are far quicker than one in Python, which only odd lists need.
    if set(map(type, ids)) == {int} and min(ids) >= 0 and max(ids) <= UINT32_MAX:
        return ids
    for each in ids:
        whole = isinstance(each, Integral) and not isinstance(each, bool)
        if not whole or not 0 <= each <= UINT32_MAX:
            raise InvalidRequestError(
                f"{param} holds {reprlib.repr(each)}, which is not a token id.", param
            )
    return list(map(int, ids))


@contextmanager
def renaming(names: Mapping[str, str]) -> Iterator[None]:
    """Makes a refusal name the field that its reader sent: `names` maps the callee's to those."""
    try:
        yield
    except InvalidRequestError as error:
        if error.param is None or error.param not in names:
            raise
        name = names[error.param]
        # Not inside a longer name, nor a flag such as --max-logprobs.
        mention = rf"(?<![\w-]){re.escape(error.param)}(?![\w-])"
        raise InvalidRequestError(re.sub(mention, name, error.message, count=1), name) from None
