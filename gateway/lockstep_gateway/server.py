"""Listens for HTTP, and stops when told."""

import asyncio
import logging
import socket
import sys
from collections.abc import AsyncIterator
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext

import uvicorn
import uvloop

from lockstep._service.access import server_identity
from lockstep._service.garbage import calm_collector, unmap_large_blocks
from lockstep._service.serving import join_address
from lockstep._service.signals import StopSignals
from lockstep._service.startup import StartupError
from lockstep.client import AsyncClient
from lockstep.settings import Settings
from lockstep_gateway.admission import Admission
from lockstep_gateway.app import create_app
from lockstep_gateway.request_log import with_request_log

logger = logging.getLogger(__name__)

_GRACE_SECONDS = 1
# Longer than clients and load balancers keep an idle connection, so that they close it first.
_KEEP_ALIVE_SECONDS = 75


class _Server(uvicorn.Server):
    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        """Leaves signals to `run`: uvicorn would raise them again and end with their status."""
        return nullcontext()


@asynccontextmanager
async def listening(settings: Settings) -> AsyncIterator[int]:
    """Serve HTTP, whether or not the services are up yet. Yields the port bound."""
    async with _listening(settings) as (port, _):
        yield port


@asynccontextmanager
async def _listening(settings: Settings) -> AsyncIterator[tuple[int, Admission]]:
    has_tls, client = server_identity(settings) is not None, _client(settings)
    admission = Admission(create_app(client, settings), settings.api_key)
    with _bind(settings.host, settings.port) as listener:
        if hasattr(socket, "TCP_USER_TIMEOUT"):  # Linux; each connection inherits it.
            # The kernel closes a connection whose reader has stopped, which cancels its request.
            milliseconds = 1000 * settings.max_unread_seconds
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
        config = uvicorn.Config(
            with_request_log(admission),
            ssl_certfile=settings.tls_cert if has_tls else None,
            ssl_keyfile=settings.tls_key if has_tls else None,
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=2 * _GRACE_SECONDS,
        )
        server = _Server(config)
        serving = asyncio.create_task(server.serve([listener]))
        try:
            yield listener.getsockname()[1], admission
        finally:
            server.should_exit = True
            await asyncio.wait([serving], timeout=_GRACE_SECONDS)
            # Requests that outlast the grace end with an error of their own, not a cut socket.
            await client.close()
            await serving


def run(settings: Settings) -> None:
    """Serve until SIGINT or SIGTERM, then drain."""
    # While a thread reads a large body, the event loop waits this long each time it wants the GIL.
    sys.setswitchinterval(0.0005)
    unmap_large_blocks()
    uvloop.run(_serve_until_signalled(settings))


async def _serve_until_signalled(settings: Settings) -> None:
    signals = StopSignals()
    async with _listening(settings) as (port, admission):
        calm_collector()
        scheme = "https" if settings.tls_cert else "http"
        logger.info("listening on %s://%s", scheme, join_address(settings.host, port))
        await signals.then_drain(admission.drain, settings.drain_seconds)


def _client(settings: Settings) -> AsyncClient:
    try:
        return AsyncClient(
            settings.tokenizer,
            settings.generator,
            api_key=settings.api_key,
            tls_ca=settings.tls_ca,
            hang_seconds=settings.hang_seconds,
            resume_seconds=settings.resume_seconds,
            max_resumes=settings.max_resumes,
        )
    except OSError as error:
        raise StartupError(f"--tls-ca is not a file of PEM certificates ({error}).") from error


def _bind(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:  # TypeError: a host name that cannot be encoded.
        raise StartupError(
            f"Cannot listen on {join_address(host, port)}: the port is taken, "
            "or the address is not this machine's."
        ) from error
