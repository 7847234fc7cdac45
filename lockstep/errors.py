"""The errors that users see, and how they cross gRPC."""

from typing import Any, ClassVar, NoReturn

import grpc

__all__ = [
    "AbortedError",
    "AuthenticationError",
    "DeadlineError",
    "InvalidRequestError",
    "LockstepError",
    "MismatchError",
    "NotFoundError",
    "OverloadedError",
    "PermissionDeniedError",
    "UnavailableError",
]

_PARAM_TRAILER = "lockstep-param"
_DRAINING_TRAILER = "lockstep-draining"
# Only a call that the generator accepts has it: gRPC gives a refusal empty headers.
ACCEPTED_HEADER = "lockstep-accepted"


class LockstepError(Exception):
    """A request failed. `param` names the field at fault, where there is one."""

    status: ClassVar[grpc.StatusCode] = grpc.StatusCode.INTERNAL

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.param = param


class InvalidRequestError(LockstepError):
    """The request is wrong; sending it again will not help."""

    status = grpc.StatusCode.INVALID_ARGUMENT


class MismatchError(LockstepError):
    """The services do not run the model that the caller, or each other, expects."""

    status = grpc.StatusCode.FAILED_PRECONDITION


class OverloadedError(LockstepError):
    """Too many sequences are waiting; try again shortly."""

    status = grpc.StatusCode.RESOURCE_EXHAUSTED


class UnavailableError(LockstepError):
    """A service cannot be reached, or is shutting down."""

    status = grpc.StatusCode.UNAVAILABLE


class DrainingError(UnavailableError):
    """A service is stopping because it was told to, so no request is to blame."""


class AuthenticationError(LockstepError):
    """A service refused the API key."""

    status = grpc.StatusCode.UNAUTHENTICATED


class PermissionDeniedError(LockstepError):
    """The service was started without the flag that allows this call."""

    status = grpc.StatusCode.PERMISSION_DENIED


class NotFoundError(InvalidRequestError):
    """No adapter has that name."""

    status = grpc.StatusCode.NOT_FOUND


class AbortedError(LockstepError):
    """A pause in the mode `abort` ended the request."""

    status = grpc.StatusCode.ABORTED


class DeadlineError(LockstepError):
    """The request's time ran out."""

    status = grpc.StatusCode.DEADLINE_EXCEEDED


async def abort(context: grpc.aio.ServicerContext[Any, Any], error: LockstepError) -> NoReturn:
    """End a call with the status that `from_rpc_error` turns back into `error`."""
    trailers = [(_PARAM_TRAILER, error.param)] if error.param else []
    if isinstance(error, DrainingError):
        trailers.append((_DRAINING_TRAILER, "1"))
    await context.abort(error.status, error.message, tuple(trailers))


def from_rpc_error(error: grpc.aio.AioRpcError) -> LockstepError:
    """The error that a failed call stands for."""
    kinds = (
        InvalidRequestError,
        MismatchError,
        OverloadedError,
        UnavailableError,
        AuthenticationError,
        PermissionDeniedError,
        NotFoundError,
        AbortedError,
        DeadlineError,
    )
    kind = next((kind for kind in kinds if kind.status == error.code()), LockstepError)
    trailers = error.trailing_metadata() or grpc.aio.Metadata()
    if trailers.get(_DRAINING_TRAILER):
        kind = DrainingError
    param = trailers.get(_PARAM_TRAILER)
    return kind(error.details() or error.code().name, None if param is None else str(param))
