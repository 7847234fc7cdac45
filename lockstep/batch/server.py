"""Sends requests to a gateway, and tells an answer from a fault that will pass."""

import asyncio
import json
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import httpx
import orjson

from lockstep._service.startup import StartupError
from lockstep.batch.routes import Json, choices_of, field
from lockstep.batch.terminal import say
from lockstep.settings import Settings

_FIRST_PAUSE_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 2.0
_SHORTEST_SILENCE_SECONDS = 10


@dataclass(frozen=True)
class Reply:
    """An answer, or a refusal that sending the request again would not change."""

    status: int
    body: Json


@dataclass(frozen=True)
class Served:
    fingerprints: Mapping[str, str]
    """By name: the base model's, then its adapters'."""

    @property
    def base(self) -> str:
        return next(iter(self.fingerprints))


class _PassingError(Exception):
    """The server is full, gone or broken. That says nothing about the request."""


class Server:
    served: Served
    """Known after `discover`. A reply from any other weights stops the run."""

    def __init__(self, connect: Callable[[], httpx.AsyncClient], settings: Settings) -> None:
        self._connect, self._retry_seconds = connect, settings.retry_seconds
        # A client for each connection: httpx's own pool takes time quadratic in its size.
        self._idle: list[httpx.AsyncClient] = []
        self._sent_at: dict[httpx.AsyncClient, float] = {}
        self._answered_at = 0.0
        self._last_fault = ""

    async def aclose(self) -> None:
        while self._idle:
            await self._idle.pop().aclose()

    async def discover(self) -> None:
        """Learn the models' names and fingerprints. Only a generated reply has the latter."""
        listing = await self._patiently("Listing the models", "/v1/models", None)
        cards, fingerprints = listing.body.get("data"), {}
        for card in cards if isinstance(cards, list) else []:
            name = str(field(card, "id"))
            probe = {"model": name, "prompt": [0], "max_tokens": 0}
            reply = await self._patiently("Asking for the fingerprint", "/v1/completions", probe)
            if "seed" in reply.body and (fingerprint := reply.body.get("system_fingerprint")):
                fingerprints[name] = str(fingerprint)
        if not fingerprints:
            raise StartupError("That is not a Lockstep server: check --url.")
        self.served = Served(fingerprints)

    async def ask(self, line: int, url: str, body: Json) -> Reply:
        reply = await self._patiently(f"Line {line}", url, body)
        model = body.get("model") or self.served.base
        fingerprint = self.served.fingerprints.get(model) if isinstance(model, str) else None
        if reply.status == 404 and fingerprint:
            raise StartupError(f"Line {line}: {_described(reply.status, reply.body)}")
        if reply.status == 200 and (
            reply.body.get("system_fingerprint") != fingerprint
            or any(choice.get("fingerprints") for choice in choices_of(reply.body))
        ):
            raise StartupError(
                f"Line {line}: the server's weights or adapters changed during the run, "
                "and one file holds the results of one fingerprint."
            )
        return reply

    async def watch(self) -> None:
        """Raises when the server falls silent. A long answer is silent too, so has no timeout."""
        seconds = max(self._retry_seconds, _SHORTEST_SILENCE_SECONDS)
        async with self._connect() as http:
            while True:
                await asyncio.sleep(_SHORTEST_SILENCE_SECONDS)
                try:
                    await http.get("/health", timeout=seconds)
                except httpx.TimeoutException:
                    raise StartupError(f"The server has been silent for {seconds} s.") from None
                except httpx.HTTPError:
                    pass  # The requests see that for themselves.

    async def _patiently(self, what: str, url: str, body: Json | None) -> Reply:
        # A lone surrogate becomes its JSON escape, so that the gateway can name its field.
        data = body and json.dumps(body, ensure_ascii=False).encode(errors="backslashreplace")
        pause, stuck_since, failed_at = _FIRST_PAUSE_SECONDS, 0.0, 0.0
        while True:
            try:
                return await self._send(url, data or None)
            except _PassingError as error:
                now = time.monotonic()
                # A request that was open through this one's whole pause is being worked on.
                if not failed_at or any(at < failed_at for at in self._sent_at.values()):
                    stuck_since = now
                if now - max(stuck_since, self._answered_at) >= self._retry_seconds:
                    raise StartupError(
                        f"{what}: {error} Gave up after {self._retry_seconds} s (--retry-seconds)."
                    ) from None
                if str(error) != self._last_fault:
                    say(f"{what}: {error} Trying again.")
                failed_at, self._last_fault = now, str(error)
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    async def _send(self, url: str, data: bytes | None) -> Reply:
        http = self._idle.pop() if self._idle else self._connect()
        self._sent_at[http] = time.monotonic()
        try:
            response = await http.request("POST" if data else "GET", url, content=data)
        except httpx.HTTPError as error:
            raise _PassingError(
                f"The connection failed ({str(error) or type(error).__name__})."
            ) from None
        finally:
            del self._sent_at[http]
            self._idle.append(http)
        reply = _reply(response)
        self._answered_at = time.monotonic()
        return reply


def _reply(response: httpx.Response) -> Reply:
    status = response.status_code
    try:
        body = orjson.loads(response.content)
    except orjson.JSONDecodeError:
        body = None
    if status in (401, 403):
        raise StartupError(f"The server answered HTTP {status}: give its key with --api-key.")
    if status in (408, 429) or status >= 500:
        raise _PassingError(_described(status, body))
    if status == 200 and isinstance(body, dict):
        if any(choice.get("finish_reason") == "abort" for choice in choices_of(body)):
            raise _PassingError("A pause aborted the request.")
        return Reply(status, body)
    if status in (400, 404, 413) and isinstance(field(body, "error", "message"), str):
        return Reply(status, body)
    raise StartupError(f"{response.url} answered HTTP {status}, not as Lockstep does: check --url.")


def _described(status: int, body: object) -> str:
    message = field(body, "error", "message")
    return f"HTTP {status}: {message[:300]}" if isinstance(message, str) else f"HTTP {status}."
