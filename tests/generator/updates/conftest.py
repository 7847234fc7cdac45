import asyncio
import itertools
import threading
from contextlib import asynccontextmanager

import grpc
import pytest

from lockstep._service.gate import Gate
from lockstep._service.serving import listening
from lockstep.settings import Settings
from lockstep_generator.server.service import SERVICE_NAME, GeneratorService
from lockstep_generator.server.worker import Worker
from lockstep_generator.startup.assembly import build_engine
from tests.generator.updates.caller import Caller
from tests.support.models import write_model


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """The target's shape, with other weights."""
    return write_model(tmp_path_factory.mktemp("trained"), seed=5, shards=2)


class Steps:
    """Stops the engine's thread before a chosen step, until it is let go."""

    def __init__(self, engine):
        self._step, engine.step = engine.step, self._held_step
        self._counter, self._stop_at = itertools.count(), None
        self._reached, self._going = threading.Event(), threading.Event()

    def stop_after(self, steps):
        self._going.clear()
        self._reached.clear()
        self._counter, self._stop_at = itertools.count(), steps

    async def stopped(self):
        assert await asyncio.to_thread(self._reached.wait, 240)

    def go(self):
        self._going.set()

    def _held_step(self):
        if next(self._counter) == self._stop_at:
            self._reached.set()
            self._going.wait()
        return self._step()


@pytest.fixture
def serve(workshop, target):
    """Yields a caller of a generator in this process."""

    @asynccontextmanager
    async def start(model=target, **given):
        given = {"speculate": "off", "max_num_seqs": 16, "allow_updates": True} | given
        settings = Settings(model=str(model), **given)
        models = workshop.models(model=str(model), **given)
        engine = build_engine(models, settings)
        steps, gate = Steps(engine), Gate(SERVICE_NAME, settings.api_key)
        worker = Worker(engine, settings.max_waiting)
        service = GeneratorService(worker, models, settings)
        watching = asyncio.create_task(service.watch(gate))
        try:
            async with (
                listening(SERVICE_NAME, service.register, "127.0.0.1", 0, gate=gate) as port,
                grpc.aio.insecure_channel(f"127.0.0.1:{port}") as channel,
            ):
                caller = Caller(channel)
                caller.steps, caller.gate, caller.hold = steps, gate, service._hold
                caller.models, caller.worker = models, worker
                yield caller
        finally:
            watching.cancel()
            steps.go()
            worker.stop()

    return start


@pytest.fixture
def fresh(serve):
    """What a fresh start on a model answers."""

    async def answer(model, request=None, **settings):
        async with serve(model, **settings) as caller:
            return await caller.answer(**request or {})

    return answer
