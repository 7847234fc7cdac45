"""Decides which requests reach the routes, and knows how many are under way."""

import asyncio

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lockstep._service.access import key_matches
from lockstep._service.garbage import Sweeper
from lockstep.errors import UnavailableError
from lockstep_gateway import playground
from lockstep_gateway.errors import WrongKeyError, response_to

_KEYLESS = frozenset(path.rstrip("/") for path in ("/health", *playground.PATHS))


class Admission:
    def __init__(self, app: ASGIApp, api_key: str | None) -> None:
        self._app = app
        self._api_key = api_key
        self._draining = False
        self._open = 0
        self._idle = asyncio.Event()
        self._sweeper = Sweeper()

    async def drain(self) -> None:
        """Answer 503 from now on, to health checks too, and wait for the requests under way."""
        self._draining = True
        if self._open:
            self._idle.clear()
            await self._idle.wait()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not self._has_key(scope):
            error = WrongKeyError("The API key is missing or wrong.")
            return await response_to(error, scope["path"])(scope, receive, send)
        if self._draining:
            response = response_to(UnavailableError("The gateway is shutting down."), scope["path"])
            response.headers["connection"] = "close"
            return await response(scope, receive, send)

        async def receive_swept() -> Message:
            message = await receive()
            self._sweeper.received(message.get("body", b""))
            return message

        self._open += 1
        try:
            return await self._app(scope, receive_swept, send)
        finally:
            self._open -= 1
            if not self._open:
                self._idle.set()

    def _has_key(self, scope: Scope) -> bool:
        if not self._api_key or scope["path"].rstrip("/") in _KEYLESS:
            return True
        headers = dict(scope["headers"])
        # Anthropic's clients send the key by itself, in a header of its own.
        offered = headers.get(b"authorization", b""), b"Bearer " + headers.get(b"x-api-key", b"")
        return any(key_matches(it, self._api_key) for it in offered)
