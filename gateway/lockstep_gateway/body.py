"""Reads a request's body into its schema, or says what is wrong with it."""

import asyncio
import json
import re
import reprlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from types import MappingProxyType
from typing import Any, TypeVar

from fastapi import Request
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails
from starlette.requests import ClientDisconnect

from lockstep._service.limits import check_count, is_deeper, over_limit
from lockstep.errors import InvalidRequestError
from lockstep.settings import Settings
from lockstep_gateway.dialects.body import DialectBody
from lockstep_gateway.dialects.fields import refuse
from lockstep_gateway.errors import BodyTooLargeError
from lockstep_gateway.large_json import ListLimits, parse_large
from lockstep_gateway.schemas import CompletionBody, DetokenizeBody
from lockstep_gateway.unsupported import refuse_unsupported

Schema = TypeVar("Schema", bound=BaseModel)
T = TypeVar("T")

_LARGE_BYTES = 2**16
_HUGE_BYTES = 2**21
_COUNTED_LISTS = MappingProxyType(
    {"messages": "max_messages", "input": "max_messages", "tools": "max_tools"}
)
# What Java's and PowerShell's HTTP clients send unless told otherwise.
_LEGACY_CHARSET = re.compile(r'charset="?(iso-8859-1|latin-?1|windows-1252|cp1252)\b')


@dataclass(frozen=True)
class RawBody:
    data: bytes
    content_type: str
    """It need not be JSON's: `curl -d` sends a form's."""

    @property
    def is_large(self) -> bool:
        return len(self.data) > _LARGE_BYTES


class BodyReader:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        # More at once would add memory and no speed, since they would share the GIL.
        self._large_threads = ThreadPoolExecutor(2, "large-body")
        self._huge_thread = ThreadPoolExecutor(1, "huge-body")

    async def receive(self, request: Request) -> RawBody:
        data = await _read_bytes(request, self._settings.max_body_bytes)
        return RawBody(data, request.headers.get("content-type", ""))

    async def read(
        self,
        raw: RawBody,
        schema: type[Schema],
        translate: Callable[[Schema, Settings], T],
        max_model_len: int | None = None,
    ) -> tuple[Schema, T]:
        """The body, and what `translate` makes of it. A large one is read in a thread."""

        def read() -> tuple[Schema, T]:
            # A prompt that will be cut may be longer than the context.
            may_be_cut = b'"truncate_prompt_tokens"' in raw.data
            limits = _list_limits(schema, None if may_be_cut else max_model_len)
            document = _parse(raw, self._settings, limits)
            for name, setting in _counted_lists(schema).items():
                if isinstance(items := document.get(name), list):
                    check_count(name, len(items), setting, self._settings)
            body = _validated(document, schema)
            return body, translate(body, self._settings)

        if not raw.is_large:
            return read()
        threads = self._huge_thread if len(raw.data) > _HUGE_BYTES else self._large_threads
        return await asyncio.get_running_loop().run_in_executor(threads, read)


def _list_limits(schema: type[BaseModel], max_model_len: int | None) -> ListLimits:
    if schema is CompletionBody:
        return ListLimits({"prompt": "max_request_sequences"}, "prompt", max_model_len)
    if schema is DetokenizeBody:
        return ListLimits(ids="tokens")
    return ListLimits(_counted_lists(schema))


def _counted_lists(schema: type[BaseModel]) -> dict[str, str]:
    return {name: it for name, it in _COUNTED_LISTS.items() if name in schema.model_fields}


def _validated(document: dict[str, Any], schema: type[Schema]) -> Schema:
    if issubclass(schema, DialectBody):
        refuse(document, schema.unsupported)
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


def _parse(raw: RawBody, settings: Settings, limits: ListLimits) -> dict[str, Any]:
    data, max_depth = raw.data, settings.max_json_depth
    too_deep = over_limit("The body's JSON is nested too deeply", "max_json_depth", max_depth)
    loads: Callable[[str | bytes], object] = json.loads
    if counted := raw.is_large or len(data) > settings.max_json_values:
        loads = partial(parse_large, settings=settings, limits=limits)
    try:
        document = _decoded(raw, loads)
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
    may_be_deep = not counted and data.count(b"[") + data.count(b"{") > max_depth
    if may_be_deep and is_deeper(document, max_depth):
        raise InvalidRequestError(too_deep)
    return document


def _decoded(raw: RawBody, loads: Callable[[str | bytes], object]) -> object:
    # Not orjson, which rounds a 25-digit seed and cannot say which field holds a NaN or a lone
    # surrogate. The standard parser keeps them for the field's own check, and reads a BOM.
    try:
        return loads(raw.data)
    except UnicodeDecodeError:
        if not (charset := _LEGACY_CHARSET.search(raw.content_type.lower())):
            raise
        return loads(raw.data.decode(charset[1]))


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
