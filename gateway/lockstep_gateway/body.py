"""Reads a request's body into its schema, or says what is wrong with it."""

import json
import re
import reprlib
from collections.abc import Callable
from typing import Any, TypeVar

from fastapi import Request
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails
from starlette.requests import ClientDisconnect

from lockstep._service.limits import is_deeper, over_limit
from lockstep.client._tasks import off_loop_if
from lockstep.errors import InvalidRequestError
from lockstep.settings import Settings
from lockstep_gateway.errors import BodyTooLargeError
from lockstep_gateway.unsupported import refuse_unsupported

Schema = TypeVar("Schema", bound=BaseModel)
T = TypeVar("T")

_HEAVY_BYTES = 2**16
# What Java's and PowerShell's HTTP clients send unless told otherwise.
_LEGACY_CHARSET = re.compile(r'charset="?(iso-8859-1|latin-?1|windows-1252|cp1252)\b')


async def read_body(
    request: Request,
    schema: type[Schema],
    translate: Callable[[Schema, Settings], T],
    settings: Settings,
) -> tuple[Schema, T]:
    """The body, and what `translate` makes of it.

    The content type need not be JSON's: `curl -d` sends a form's.
    """
    data = await _read_bytes(request, settings.max_body_bytes)
    content_type = request.headers.get("content-type", "")

    def read() -> tuple[Schema, T]:
        body = _validated(_parse(data, content_type, settings.max_json_depth), schema)
        return body, translate(body, settings)

    return await off_loop_if(len(data) > _HEAVY_BYTES, read)


def _validated(document: dict[str, Any], schema: type[Schema]) -> Schema:
    refuse_unsupported(document, schema.model_fields)
    try:
        return schema.model_validate(document)
    except ValidationError as error:
        raise _refusal(error.errors(include_url=False)[0]) from None


async def _read_bytes(request: Request, limit: int) -> bytes:
    declared = int(request.headers.get("content-length", 0))
    if declared > limit:
        raise BodyTooLargeError(
            over_limit(f"The body has {declared} bytes", "max_body_bytes", limit)
        )
    data = bytearray()
    try:
        async for chunk in request.stream():
            data += chunk
            if len(data) > limit:
                found = f"The body has at least {len(data)} bytes"
                raise BodyTooLargeError(over_limit(found, "max_body_bytes", limit))
    except ClientDisconnect:
        raise InvalidRequestError("The connection closed before the body was whole.") from None
    return bytes(data)


def _parse(data: bytes, content_type: str, max_depth: int) -> dict[str, Any]:
    too_deep = over_limit("The body's JSON is nested too deeply", "max_json_depth", max_depth)
    try:
        document = _loads(data, content_type)
    except UnicodeDecodeError as error:
        problem = f"byte {error.start} is 0x{error.object[error.start]:02x}"
        raise InvalidRequestError(f"The body is not valid UTF-8: {problem}.") from None
    except json.JSONDecodeError as error:
        raise InvalidRequestError(f"The body is not valid JSON: {error}.") from None
    except ValueError:
        raise InvalidRequestError("The body has a number with too many digits.") from None
    except RecursionError:
        raise InvalidRequestError(too_deep) from None
    if not isinstance(document, dict):
        raise InvalidRequestError(f"The body must be a JSON object, not {reprlib.repr(document)}.")
    if data.count(b"[") + data.count(b"{") > max_depth and is_deeper(document, max_depth):
        raise InvalidRequestError(too_deep)
    return document


def _loads(data: bytes, content_type: str) -> object:
    # Not orjson, which rounds a 25-digit seed and cannot say which field holds a NaN or a lone
    # surrogate. The standard parser keeps them for the field's own check, and reads a BOM.
    try:
        return json.loads(data)
    except UnicodeDecodeError:
        if not (charset := _LEGACY_CHARSET.search(content_type.lower())):
            raise
        return json.loads(data.decode(charset[1]))


def _refusal(error: ErrorDetails) -> InvalidRequestError:
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in error["loc"])
    param = "".join(steps).removeprefix(".")
    if error["type"] == "missing":
        return InvalidRequestError(f"{param} is required.", param)
    if error["type"] == "value_error":
        return InvalidRequestError(f"{param} {error['ctx']['error']}.", param)
    found = reprlib.repr(error["input"])
    if error["type"] == "string_unicode":
        return InvalidRequestError(f"{param} is not valid Unicode: it has a lone surrogate.", param)
    if error["type"] in ("model_type", "dict_type"):
        return InvalidRequestError(f"{param} must be an object, not {found}.", param)
    if error["msg"].startswith("Input should be "):
        wanted = (
            error["msg"].removeprefix("Input should be ").replace("a valid integer", "an integer")
        )
        wanted = wanted.replace("a valid ", "a ")
        return InvalidRequestError(f"{param} must be {wanted}, not {found}.", param)
    return InvalidRequestError(f"{param} is not valid. {error['msg']}.", param)
