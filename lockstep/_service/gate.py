"""Decides which gRPC calls a service takes, and knows which are under way."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2

from lockstep._service import update_codec
from lockstep._service.access import key_matches
from lockstep._service.garbage import Sweeper
from lockstep.errors import (
    AuthenticationError,
    DrainingError,
    LockstepError,
    UnavailableError,
    abort,
)

_HEALTH_METHODS = f"/{health.SERVICE_NAME}/"


class Gate(grpc.aio.ServerInterceptor):
    """Health says SERVING exactly when a call with the right key would be let in."""

    def __init__(self, service: str, api_key: str | None = None) -> None:
        self.health = health.aio.HealthServicer()
        self.draining = asyncio.Event()
        self._service = service
        self._api_key = api_key
        self._refusal: UnavailableError | None = None
        self._calls: set[asyncio.Task[Any]] = set()
        self._sweeper = Sweeper()

    async def refuse_with(self, refusal: UnavailableError | None) -> None:
        """None lets calls in again, unless the service is draining."""
        if isinstance(self._refusal, DrainingError):
            return
        self._refusal = refusal
        statuses = health_pb2.HealthCheckResponse
        for name in ("", self._service):
            await self.health.set(name, statuses.NOT_SERVING if refusal else statuses.SERVING)

    async def drain(self) -> None:
        """Refuse new calls for good, and wait for those under way."""
        await self.refuse_with(DrainingError("The service is shutting down."))
        self.draining.set()
        if self._calls:
            await asyncio.wait(self._calls)

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], details: grpc.HandlerCallDetails
    ) -> Any:
        if details.method.startswith(_HEALTH_METHODS):
            return await continuation(details)
        if self._api_key:
            given = dict(details.invocation_metadata).get("authorization", "")
            if not key_matches(str(given).encode(errors="replace"), self._api_key):
                return _refusing(AuthenticationError("The API key is missing or wrong."))
        if self._refusal:
            return _refusing(self._refusal)
        # gRPC runs a call's interceptors and its handler in one task.
        call = asyncio.current_task()
        assert call is not None
        self._calls.add(call)
        call.add_done_callback(self._calls.discard)
        handler = await continuation(details)
        if handler and details.method == update_codec.UPDATE_METHOD:
            # It receives gigabytes and frees them itself, so sweeping would only slow it down.
            return handler._replace(request_deserializer=update_codec.decode)
        return handler and self._swept(handler)

    def _swept(self, handler: Any) -> Any:
        def deserialize(data: bytes) -> Any:
            self._sweeper.received(data)
            return handler.request_deserializer(data) if handler.request_deserializer else data

        return handler._replace(request_deserializer=deserialize)


def _refusing(error: LockstepError) -> Any:
    """A handler that fits a method of any shape, and reads none of its messages."""

    async def refuse(requests: Any, context: Any) -> None:
        await abort(context, error)

    return grpc.stream_stream_rpc_method_handler(refuse)
