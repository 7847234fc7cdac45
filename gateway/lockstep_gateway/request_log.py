"""Gives every reply an `x-request-id`, and the log a line that has it."""

import logging
import re
import time
import uuid
from collections.abc import Awaitable
from dataclasses import dataclass

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lockstep_gateway.errors import is_anthropic

logger = logging.getLogger(__name__)

CALLER_LEFT = 499  # As nginx logs it.
_HEADER = b"x-request-id"
_USABLE_ID = re.compile(rb"[ -~]{1,200}")


@dataclass
class LogEntry:
    """A route finds its request's in the scope, under this class's name, and may add to it."""

    status: int = CALLER_LEFT
    reply_id: str = ""
    """The name that the services know the request by."""


def entry_of(scope: Scope) -> LogEntry:
    entry: LogEntry = scope.setdefault(LogEntry.__name__, LogEntry())
    return entry


def with_request_log(app: ASGIApp) -> ASGIApp:
    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        request_id = dict(scope["headers"]).get(_HEADER, b"")
        if not _USABLE_ID.fullmatch(request_id):
            request_id = f"req_{uuid.uuid4().hex}".encode()
        id_headers = [(_HEADER, request_id)]
        if is_anthropic(scope["path"]):  # Its package reads the id under this name.
            id_headers.append((b"request-id", request_id))
        entry, began = entry_of(scope), time.monotonic()

        def send_with_id(message: Message) -> Awaitable[None]:
            if "status" in message:
                entry.status = message["status"]
                message["headers"] = [*message.get("headers", ()), *id_headers]
            return send(message)

        try:
            await app(scope, receive, send_with_id)
        finally:
            # The caller's text is quoted. An error's message is left out: it may quote the prompt.
            logger.log(
                _level(scope, entry.status),
                "request %r: %s %.200r %d in %.2f s%s",
                request_id.decode(),
                scope["method"],
                scope["path"],
                entry.status,
                time.monotonic() - began,
                entry.reply_id and f", {entry.reply_id}",
            )

    return serve


def _level(scope: Scope, status: int) -> int:
    if scope["path"].rstrip("/") in ("/health", "/metrics"):  # Machines poll these.
        return logging.DEBUG
    return logging.WARNING if status >= 500 else logging.INFO
