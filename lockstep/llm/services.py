"""Serves both services on the caller's event loop, at a Unix socket that only its user can reach.

The program around them is not ours, so nothing here touches its signals, logging or collector.
"""

import asyncio
import re
import tempfile
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager

import grpc

from lockstep._service.garbage import release_memory
from lockstep._service.gate import Gate
from lockstep._service.serving import SERVER_OPTIONS
from lockstep.client import AsyncClient
from lockstep.llm.loading import Service, loaded_services
from lockstep.settings import Settings

# A socket's path has room for about 100 bytes, and gRPC reads it as a URI.
_FITS_AN_ADDRESS = re.compile(r"[\w./-]{1,64}", re.ASCII)
# The services are silent only while the client is held up too, as by a debugger.
_HANG_SECONDS = 10**6
# For the client's cancellations to arrive. A server that cuts it off makes gRPC log an error.
_GRACE_SECONDS = 2
_OPEN_SEQUENCES_A_SLOT, _LEAST_OPEN_SEQUENCES = 4, 1024


@asynccontextmanager
async def local_client(settings: Settings) -> AsyncIterator[AsyncClient]:
    """Load the model, and give a client of it. Leaving frees it; cancelling stops the loading."""
    try:
        async with running(settings) as client:
            yield client
    finally:
        release_memory()


@asynccontextmanager
async def running(settings: Settings) -> AsyncIterator[AsyncClient]:
    """The same, but it leaves the model's memory for the caller to release."""
    async with (
        loaded_services(settings) as services,
        _listening(services) as address,
        AsyncClient([address], [address], hang_seconds=_HANG_SECONDS) as client,
    ):
        enough = max(_OPEN_SEQUENCES_A_SLOT * settings.max_num_seqs, _LEAST_OPEN_SEQUENCES)
        client._max_open_sequences = min(enough, settings.max_waiting)
        yield client


@asynccontextmanager
async def _listening(services: Sequence[Service]) -> AsyncIterator[str]:
    with _private_address() as address:
        server = grpc.aio.server(options=SERVER_OPTIONS)
        for service in services:
            service.register(server)
        server.add_insecure_port(address)
        # They fail the calls of a thread that is stuck or dead. No call passes through these gates.
        watches = [asyncio.create_task(service.watch(Gate(""))) for service in services]
        try:
            await server.start()
            yield address
        finally:
            for watch in watches:
                watch.cancel()
            await server.stop(_GRACE_SECONDS)


@contextmanager
def _private_address() -> Iterator[str]:
    parent = None if _FITS_AN_ADDRESS.fullmatch(tempfile.gettempdir()) else "/tmp"
    with tempfile.TemporaryDirectory(prefix="lockstep-", dir=parent) as folder:  # Its mode is 700.
        yield f"unix:{folder}/grpc"
