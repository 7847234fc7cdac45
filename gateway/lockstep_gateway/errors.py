"""Every failure, in OpenAI's error shape or, on Anthropic's routes, in Anthropic's."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from fastapi import Request, Response
from starlette.exceptions import HTTPException

from lockstep.client._replicas.replica import CLOSED
from lockstep.errors import (
    AbortedError,
    AuthenticationError,
    DeadlineError,
    InvalidRequestError,
    LockstepError,
    MismatchError,
    NotFoundError,
    OverloadedError,
    PermissionDeniedError,
    UnavailableError,
)
from lockstep_gateway.sending import json_response


class UnknownModelError(InvalidRequestError):
    """The request names a model that is not the one served."""


class BodyTooLargeError(InvalidRequestError):
    """The body is over its limit."""


class WrongKeyError(LockstepError):
    """The caller's key is wrong. An `AuthenticationError` is a service refusing the gateway's."""


# The first row that matches gives the status, type and code.
_KINDS = (
    (WrongKeyError, 401, "invalid_request_error", "invalid_api_key"),
    (UnknownModelError, 404, "invalid_request_error", "model_not_found"),
    (NotFoundError, 404, "invalid_request_error", "model_not_found"),
    (PermissionDeniedError, 403, "invalid_request_error", "permission_denied"),
    (BodyTooLargeError, 413, "invalid_request_error", "request_too_large"),
    (InvalidRequestError, 400, "invalid_request_error", None),
    (OverloadedError, 429, "rate_limit_error", "overloaded"),
    (UnavailableError, 503, "server_error", "service_unavailable"),
    (MismatchError, 503, "server_error", "service_mismatch"),
    (AuthenticationError, 503, "server_error", "service_unauthenticated"),
    (AbortedError, 503, "server_error", "aborted"),
    (DeadlineError, 504, "server_error", "deadline_exceeded"),
    (LockstepError, 500, "server_error", None),
)

_ANTHROPIC_TYPES = MappingProxyType(
    {
        401: "authentication_error",
        403: "permission_error",
        404: "not_found_error",
        413: "request_too_large",
        429: "rate_limit_error",
        500: "api_error",
        503: "overloaded_error",
        504: "timeout_error",
    }
)


def is_anthropic(path: str) -> bool:
    return f"{path}/".startswith("/v1/messages/")


def in_anthropic_shape(status: int, body: dict[str, Any]) -> dict[str, Any]:
    """Takes what `describe` returns."""
    kind = _ANTHROPIC_TYPES.get(status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": body["error"]["message"]}}


def is_over_context(error: LockstepError) -> bool:
    return error.message.startswith("This model's maximum context length is")


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    """The status and the body that report an error."""
    if not isinstance(error, LockstepError):
        error = LockstepError("The gateway failed; its log has the cause.")
    if error.message == CLOSED:  # The gateway closes its client only at the end of its drain.
        error = UnavailableError(
            "The server is shutting down, and this request outlasted --drain-seconds."
        )
    status, kind, code = next(row[1:] for row in _KINDS if isinstance(error, row[0]))
    if status == 400 and is_over_context(error):
        code = "context_length_exceeded"
    return status, _body(error.message, kind, error.param, code)


async def error_response(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {path}"
        body = _body(message, "invalid_request_error", None, None)
        return _response(path, error.status_code, body, error.headers)
    return response_to(error, path)


def response_to(error: Exception, path: str) -> Response:
    status, body = describe(error)
    if status == 401:
        return _response(path, status, body, {"WWW-Authenticate": "Bearer"})
    return _response(path, status, body, {"Retry-After": "1"} if status in (429, 503) else None)


def _response(
    path: str, status: int, body: dict[str, Any], headers: Mapping[str, str] | None
) -> Response:
    shaped = in_anthropic_shape(status, body) if is_anthropic(path) else body
    return json_response(shaped, status, headers)


def _body(message: str, kind: str, param: str | None, code: str | None) -> dict[str, Any]:
    param = param and _printable(param)
    return {"error": {"message": _printable(message), "type": kind, "param": param, "code": code}}


def _printable(text: str) -> str:
    """A message may quote the user's lone surrogate, which UTF-8 cannot carry."""
    return text.encode(errors="backslashreplace").decode()
