"""The errors that users see, and how they cross gRPC."""

from typing import Any, ClassVar, NoReturn

import grpc

_PARAM_TRAILER = "lockstep-param"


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


async def abort(context: grpc.aio.ServicerContext[Any, Any], error: LockstepError) -> NoReturn:
    """End a call with the status that `from_rpc_error` turns back into `error`."""
    trailers = ((_PARAM_TRAILER, error.param),) if error.param else ()
    await context.abort(error.status, error.message, trailers)


def from_rpc_error(error: grpc.aio.AioRpcError) -> LockstepError:
    """The error that a failed call stands for."""
    kinds = (InvalidRequestError, MismatchError, OverloadedError, UnavailableError)
    kind = next((kind for kind in kinds if kind.status == error.code()), LockstepError)
    param = (error.trailing_metadata() or grpc.aio.Metadata()).get(_PARAM_TRAILER)
    return kind(error.details() or error.code().name, None if param is None else str(param))
