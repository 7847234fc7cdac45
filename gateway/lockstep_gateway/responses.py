"""How replies reach the socket: as JSON, or as events, for as long as someone listens."""

import asyncio
from collections.abc import Callable, Coroutine, Mapping
from typing import Any

import orjson
from fastapi import Response
from starlette.types import Receive, Scope, Send


def json_response(
    body: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    # orjson writes the shortest digits that read back as the same double, so float32 survives.
    return Response(orjson.dumps(body), status, headers, "application/json")


class EventWriter:
    """Server-sent events. The status waits for the first, so that an early failure has its own."""

    def __init__(self, send: Send) -> None:
        self.started = False
        self._send = send

    async def write(self, event: object) -> None:
        await self._write(b"data: %b\n\n" % orjson.dumps(event), more=True)

    async def end(self) -> None:
        await self._write(b"data: [DONE]\n\n", more=False)

    async def _write(self, data: bytes, more: bool) -> None:
        if not self.started:
            self.started = True
            headers = [
                (b"content-type", b"text/event-stream; charset=utf-8"),
                (b"cache-control", b"no-cache"),
                (b"x-accel-buffering", b"no"),  # Else nginx holds events back.
            ]
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        await self._send({"type": "http.response.body", "body": data, "more_body": more})


class WhileConnected(Response):
    """Lets `answer` write the response, and cancels it when the socket closes.

    The request's body must have been read, so that all there is left to receive is the disconnect.
    """

    def __init__(self, answer: Callable[[Scope, Receive, Send], Coroutine[Any, Any, None]]) -> None:
        super().__init__()
        self._answer = answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answering = asyncio.create_task(self._answer(scope, receive, send))
        leaving = asyncio.ensure_future(receive())
        leaving.add_done_callback(lambda _: answering.cancel())
        try:
            await asyncio.wait([answering])
        finally:
            leaving.cancel()
        if not answering.cancelled():
            answering.result()
