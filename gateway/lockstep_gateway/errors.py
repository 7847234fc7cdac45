"""Every failure, in OpenAI's error shape."""

from typing import Any

from fastapi import Request, Response
from starlette.exceptions import HTTPException

from lockstep.client._replicas.replica import CLOSED
from lockstep.errors import (
    AuthenticationError,
    DeadlineError,
    InvalidRequestError,
    LockstepError,
    MismatchError,
    OverloadedError,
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
    (BodyTooLargeError, 413, "invalid_request_error", "request_too_large"),
    (InvalidRequestError, 400, "invalid_request_error", None),
    (OverloadedError, 429, "rate_limit_error", "overloaded"),
    (UnavailableError, 503, "server_error", "service_unavailable"),
    (MismatchError, 503, "server_error", "service_mismatch"),
    (AuthenticationError, 503, "server_error", "service_unauthenticated"),
    (DeadlineError, 504, "server_error", "deadline_exceeded"),
    (LockstepError, 500, "server_error", None),
)


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    """The status and the body that report an error."""
    if not isinstance(error, LockstepError):
        error = LockstepError("The gateway failed; its log has the cause.")
    if error.message == CLOSED:  # The gateway closes its client only at the end of its drain.
        error = UnavailableError(
            "The server is shutting down, and this request outlasted --drain-seconds."
        )
    status, kind, code = next(row[1:] for row in _KINDS if isinstance(error, row[0]))
    if status == 400 and error.message.startswith("This model's maximum context length is"):
        code = "context_length_exceeded"
    return status, _body(error.message, kind, error.param, code)


async def error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {request.scope['path']}"
        body = _body(message, "invalid_request_error", None, None)
        return json_response(body, error.status_code, error.headers)
    return response_to(error)


def response_to(error: Exception) -> Response:
    status, body = describe(error)
    if status == 401:
        return json_response(body, status, {"WWW-Authenticate": "Bearer"})
    return json_response(body, status, {"Retry-After": "1"} if status in (429, 503) else None)


def _body(message: str, kind: str, param: str | None, code: str | None) -> dict[str, Any]:
    param = param and _printable(param)
    return {"error": {"message": _printable(message), "type": kind, "param": param, "code": code}}


def _printable(text: str) -> str:
    """A message may quote the user's lone surrogate, which UTF-8 cannot carry."""
    return text.encode(errors="backslashreplace").decode()
