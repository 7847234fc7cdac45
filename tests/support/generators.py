"""The real generator service, in this process."""

from contextlib import asynccontextmanager

from lockstep._service.serving import listening
from lockstep_generator.server.service import SERVICE_NAME, GeneratorService
from lockstep_generator.server.worker import Worker
from lockstep_generator.startup.assembly import build_engine


@asynccontextmanager
async def generator_service(models, settings, port=0):
    """Yields its address and its engine."""
    worker = Worker(build_engine(models, settings), settings.max_waiting)
    service = GeneratorService(worker, models, settings)
    try:
        async with listening(SERVICE_NAME, service.register, "127.0.0.1", port) as port:
            yield f"127.0.0.1:{port}", worker.engine
    finally:
        worker.stop()
