"""Reaches a gateway: over HTTP, or its app in this process, so that both give the same replies."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager
from functools import partial
from importlib import import_module

import httpx

from lockstep.batch.server import Server
from lockstep.settings import Settings

_CONNECT_SECONDS = 10


async def with_server(settings: Settings, job: Callable[[Server], Awaitable[None]]) -> None:
    """Run the job once the server's models are known, for as long as the server is not silent."""
    clients = _over_http(settings) if settings.url else _in_process(settings)
    async with clients as connect, aclosing(Server(connect, settings)) as server:

        async def work() -> None:
            await server.discover()
            await job(server)

        tasks = [asyncio.create_task(it) for it in (work(), server.watch())]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)


@asynccontextmanager
async def _over_http(settings: Settings) -> AsyncIterator[Callable[[], httpx.AsyncClient]]:
    headers = {"Content-Type": "application/json"}
    if settings.api_key:
        headers["Authorization"] = f"Bearer {settings.api_key}"
    yield partial(
        httpx.AsyncClient,
        base_url=settings.url.rstrip("/").removesuffix("/v1"),
        headers=headers,
        timeout=httpx.Timeout(None, connect=_CONNECT_SECONDS),
        verify=httpx.create_ssl_context(),  # Once: it takes longer than many requests.
    )


@asynccontextmanager
async def _in_process(settings: Settings) -> AsyncIterator[Callable[[], httpx.AsyncClient]]:
    from lockstep.llm import local_client

    async with local_client(settings) as client:
        # By name, as the services are loaded: `lockstep` imports none of them.
        app = import_module("lockstep_gateway.app").create_app(client, settings)
        transport = httpx.ASGITransport(app)
        yield partial(httpx.AsyncClient, base_url="http://lockstep", transport=transport)
