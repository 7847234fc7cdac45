"""How replies reach the socket: as JSON, or as events, for as long as someone listens."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable, Mapping
from typing import Any

import orjson
from fastapi import Response
from starlette.types import Receive, Scope, Send

_BYTES_A_WRITE = 2**18


def json_response(
    body: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    # orjson writes the shortest digits that read back as the same double, so float32 survives.
    return Response(orjson.dumps(body), status, headers, "application/json")


async def send_json(send: Send, pieces: list[bytes]) -> None:
    """A 200 whose body is the pieces, which are never joined whole."""
    length = b"%d" % sum(map(len, pieces))
    headers = [(b"content-length", length), (b"content-type", b"application/json")]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await _send_pieces(send, pieces, more=False)


async def _send_pieces(send: Send, pieces: Iterable[bytes], more: bool) -> None:
    batch: list[bytes] = []
    size = 0
    for piece in pieces:
        if size >= _BYTES_A_WRITE:
            await send({"type": "http.response.body", "body": b"".join(batch), "more_body": True})
            await asyncio.sleep(0)  # `send` waits only while the socket is full.
            batch, size = [], 0
        batch.append(piece)
        size += len(piece)
    await send({"type": "http.response.body", "body": b"".join(batch), "more_body": more})


class EventWriter:
    """Server-sent events. The status waits for the first, so that an early failure has its own."""

    def __init__(self, send: Send) -> None:
        self.started = False
        self._send = send

    async def write(self, event: object) -> None:
        await self._write(b"data: %b\n\n" % orjson.dumps(event), more=True)

    async def write_pieces(self, pieces: list[bytes]) -> None:
        """An event that is JSON already, and may be large."""
        if not self.started:
            await self._start()
        await _send_pieces(self._send, [b"data: ", *pieces, b"\n\n"], more=True)

    async def write_named(self, name: str, event: object) -> None:
        await self._write(b"event: %b\ndata: %b\n\n" % (name.encode(), orjson.dumps(event)), True)

    async def keep_alive(self) -> None:
        """A comment, which readers skip."""
        await self._write(b": keep-alive\n\n", more=True)

    async def end(self, last: bytes = b"") -> None:
        await self._write(last, more=False)

    async def _write(self, data: bytes, more: bool) -> None:
        if not self.started:
            await self._start()
        await self._send({"type": "http.response.body", "body": data, "more_body": more})

    async def _start(self) -> None:
        self.started = True
        headers = [
            (b"content-type", b"text/event-stream; charset=utf-8"),
            (b"cache-control", b"no-cache"),
            (b"x-accel-buffering", b"no"),  # Else nginx holds events back.
        ]
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})


class WhileConnected(Response):
    """Lets `answer` write the response, and cancels it when the socket closes.

    The request's body must have been read, so that all there is left to receive is the disconnect.
    """

    def __init__(self, answer: Callable[[Send], Coroutine[Any, Any, None]]) -> None:
        super().__init__()
        self._answer = answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answering = asyncio.create_task(self._answer(send))
        leaving = asyncio.ensure_future(receive())
        leaving.add_done_callback(lambda _: answering.cancel())
        try:
            await asyncio.wait([answering])
        finally:
            leaving.cancel()
        if not answering.cancelled():
            answering.result()
