"""Listens for HTTP, and stops when told."""

import asyncio
import gc
import logging
import signal
import socket
from collections.abc import AsyncIterator
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext

import uvicorn
import uvloop

from lockstep.client import AsyncClient
from lockstep.serving import join_address
from lockstep.settings import Settings
from lockstep.startup import StartupError
from lockstep_gateway.app import create_app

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
    with _bind(settings.host, settings.port) as listener:
        client = AsyncClient(settings.tokenizer, settings.generator)
        config = uvicorn.Config(
            create_app(client, settings),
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
            yield listener.getsockname()[1]
        finally:
            server.should_exit = True
            await asyncio.wait([serving], timeout=_GRACE_SECONDS)
            # Requests that outlast the grace end with an error of their own, not a cut socket.
            await client.close()
            await serving


def run(settings: Settings) -> None:
    """Serve until SIGINT or SIGTERM."""
    uvloop.run(_serve_until_signalled(settings))


async def _serve_until_signalled(settings: Settings) -> None:
    signalled = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, signalled.set)
    async with listening(settings) as port:
        # What start-up made lives for good; full collections need not walk it again.
        gc.freeze()
        logger.info("listening on http://%s", join_address(settings.host, port))
        await signalled.wait()


def _bind(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:  # TypeError: a host name that cannot be encoded.
        raise StartupError(
            f"Cannot listen on {join_address(host, port)}: the port is taken, "
            "or the address is not this machine's."
        ) from error
