"""What an operator relies on: health, totals, deadlines, slow readers and shared machines."""

import asyncio
import os
import subprocess
import sys
import threading
from contextlib import asynccontextmanager
from types import SimpleNamespace

import grpc
import pytest
import torch
from grpc_health.v1 import health_pb2, health_pb2_grpc

from lockstep._service.gate import Gate
from lockstep._service.serving import CHANNEL_OPTIONS, listening, loading
from lockstep.errors import DrainingError, UnavailableError, from_rpc_error
from lockstep.settings import Settings
from lockstep.v1 import generator_pb2 as pb
from lockstep.v1.generator_pb2_grpc import GeneratorServiceStub
from lockstep_generator.models.sizes import CacheSizes
from lockstep_generator.server import process as server
from lockstep_generator.server import service as service_module
from lockstep_generator.server.service import SERVICE_NAME, GeneratorService
from lockstep_generator.server.worker import Worker
from lockstep_generator.startup.assembly import build_engine
from lockstep_generator.startup.capacity import plan_capacity
from tests.support.stack import free_port
from tests.support.waiting import eventually, wait_until

pytestmark = pytest.mark.anyio

GOOD = {"prompt_ids": range(40), "sampling": {"seed": 1}, "max_tokens": 9, "ignore_eos": True}


@pytest.fixture
def anyio_backend():
    return "asyncio"


class Caller:
    def __init__(self, channel):
        self.stub = GeneratorServiceStub(channel)
        self._health = health_pb2_grpc.HealthStub(channel)

    def start(self, timeout=None, **fields):
        return self.stub.Generate(pb.GenerateRequest(**GOOD | fields), timeout=timeout)

    async def info(self):
        return await self.stub.GetInfo(pb.GeneratorServiceGetInfoRequest())

    async def is_idle(self):
        load = (await self.info()).load
        return load == pb.Load(total_pages=load.total_pages)

    async def is_serving(self):
        answer = await self._health.Check(health_pb2.HealthCheckRequest())
        return answer.status == health_pb2.HealthCheckResponse.SERVING


async def ids(call):
    return [token.id async for response in call for token in response.tokens]


async def failure(call):
    with pytest.raises(grpc.aio.AioRpcError) as caught:
        await ids(call)
    return from_rpc_error(caught.value)


@pytest.fixture
def running(workshop, target):
    """Yields a caller, the gate, and `steps`: an event without which the engine takes none."""

    @asynccontextmanager
    async def start(draft=None, options=(), **given):
        settings = Settings(model=target, **{"speculate": "off"} | given)
        models = workshop.models(model=target, draft=draft, speculate=settings.speculate)
        engine, steps = build_engine(models, settings), threading.Event()
        steps.set()
        engine.step = lambda step=engine.step: steps.wait() and step()
        worker, gate = Worker(engine, settings.max_waiting), Gate(SERVICE_NAME)
        service = GeneratorService(worker, models, settings)
        watching = asyncio.create_task(service.watch(gate))
        try:
            async with (
                listening(SERVICE_NAME, service.register, "127.0.0.1", 0, gate=gate) as port,
                grpc.aio.insecure_channel(f"127.0.0.1:{port}", options) as channel,
            ):
                yield Caller(channel), SimpleNamespace(gate=gate, steps=steps, worker=worker)
        finally:
            watching.cancel()
            steps.set()
            worker.stop()

    return start


async def test_while_loading_it_is_not_serving():
    port = free_port()
    with loading(SERVICE_NAME, Settings(port=port)):
        async with grpc.aio.insecure_channel(f"127.0.0.1:{port}") as channel:
            assert not await Caller(channel).is_serving()
            assert isinstance(await failure(Caller(channel).start()), UnavailableError)


async def test_a_drain_refuses_new_calls_and_waits_for_the_open_one(running):
    async with running() as (caller, inside):
        expected = await ids(caller.start())
        inside.steps.clear()
        await (call := caller.start()).initial_metadata()
        draining = asyncio.create_task(inside.gate.drain())
        assert isinstance(await failure(caller.start()), DrainingError)
        assert (await caller.is_serving(), draining.done()) == (False, False)
        inside.steps.set()
        assert await ids(call) == expected
        await draining


async def test_a_stuck_engine_sends_its_callers_away_until_it_moves(running):
    async with running(max_step_seconds=1) as (caller, inside):
        inside.steps.clear()
        error = await failure(caller.start())
        assert (type(error), "--max-step-seconds" in error.message) == (UnavailableError, True)
        assert not await caller.is_serving()
        inside.steps.set()
        await eventually(caller.is_serving)
        await eventually(caller.is_idle)


async def test_a_gpu_that_has_failed_ends_the_process_and_blames_no_request(
    running, monkeypatch, caplog
):
    def failed(*_):
        raise torch.AcceleratorError("CUDA error: an illegal memory access was encountered\nSearch")

    statuses = []
    monkeypatch.setattr(os, "_exit", statuses.append)
    monkeypatch.setattr(threading, "excepthook", server._end_process)
    async with running() as (caller, _):
        monkeypatch.setattr("lockstep_generator.execution.executor.download", failed)
        assert type(await failure(caller.start())) is UnavailableError
    assert statuses == [1]
    assert (
        "The GPU has failed (CUDA error: an illegal memory access was encountered)." in caplog.text
    )


async def test_a_deadline_frees_the_queue_by_itself(running):
    async with running(max_waiting=1) as (caller, inside):
        inside.steps.clear()
        assert (await failure(caller.start(timeout=0.2))).status.name == "DEADLINE_EXCEEDED"
        await eventually(lambda: caller.start().initial_metadata())  # A refusal has no headers.


async def test_a_caller_who_stops_reading_loses_its_place(running):
    narrow = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
    async with running(options=narrow, max_unread_seconds=1, max_waiting=1, max_logprobs=200) as (
        caller,
        inside,
    ):
        await (unread := caller.start(max_tokens=200, logprobs=200)).initial_metadata()
        # Reading any sooner would keep its place. An idle engine may not have begun it yet.
        await asyncio.to_thread(wait_until, lambda: not inside.worker._inboxes)
        assert "--max-unread-seconds" in (await failure(unread)).message
        await eventually(caller.is_idle)
        assert len(await ids(caller.start())) == GOOD["max_tokens"]


async def test_totals_count_guesses_and_hits_and_a_salt_hides_the_cache(running, target):
    async with running(draft=target, speculate=3) as (caller, _):
        for salt in ("one", "one", "another"):
            await ids(caller.start(cache_salt=salt))
        totals = (await caller.info()).totals
    # A draft that is the target is never wrong: 9 tokens are runs of 3 + 1, 3 + 1 and 1.
    assert totals == pb.Totals(
        prompt_tokens=120,
        cached_tokens=32,
        generated_tokens=27,
        drafts=6,
        guesses=18,
        kept_guesses=18,
    )


async def test_a_message_over_the_limit_is_refused_by_name(running):
    async with running(max_body_bytes=1000) as (caller, _):
        assert (
            "1000 (--max-body-bytes)"
            in (await failure(caller.start(cache_salt="x" * 1000))).message
        )
        assert (
            "maximum context length" in (await failure(caller.start(prompt_ids=[1] * 2000))).message
        )


async def test_a_queue_that_large_requests_have_filled_still_takes_small_ones(running):
    async def accepted(caller, request_id):
        calls.append(caller.start(request_id=request_id))
        return bool(await calls[-1].initial_metadata())

    calls = []
    async with running(max_waiting=40) as (caller, inside):
        inside.steps.clear()
        assert [await accepted(caller, "large") for _ in range(41)] == [True] * 40 + [False]
        # The large one counts as 16, and the small ones have a limit too.
        assert [await accepted(caller, str(at)) for at in range(25)] == [True] * 24 + [False]
        for call in calls:
            call.cancel()


async def test_128_copies_of_a_prompts_scores_leave_room_for_other_calls(running, monkeypatch):
    """The first release's client asks for them. A health check needs passes of the event loop."""
    passes, written_in, write = [0], [], service_module.write_update

    async def count_passes():
        while True:
            passes[0] += 1
            await asyncio.sleep(0)

    def recorded(update):
        for message in write(update):
            written_in.extend(passes * bool(message.prompt_tokens))
            yield message

    monkeypatch.setattr(service_module, "write_update", recorded)
    async with running() as (caller, _):
        counting = asyncio.create_task(count_passes())
        await asyncio.gather(
            *(ids(caller.start(prompt_logprobs=1, max_tokens=1)) for _ in range(128))
        )
        counting.cancel()
    assert len(set(written_in)) == len(written_in) >= 128


STUCK = """
import contextlib, sys, threading
from lockstep.settings import Settings
from lockstep_generator.server import process

def stuck_in_a_step(self):
    print("stuck", flush=True)
    threading.Event().wait()

process.Engine.step = stuck_in_a_step
process.self_test = lambda *_: None
settings = Settings(model=sys.argv[1], port=int(sys.argv[2]), drain_seconds=1, threads=1)
process.serve(*process.load(settings, contextlib.ExitStack()), settings)
"""


async def test_a_generator_that_is_stuck_in_a_step_exits_on_sigterm(target):
    command = [sys.executable, "-c", STUCK, str(target), str(port := free_port())]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            async with grpc.aio.insecure_channel(f"127.0.0.1:{port}", CHANNEL_OPTIONS) as channel:
                await asyncio.wait_for(channel.channel_ready(), 240)
                await (call := Caller(channel).start()).initial_metadata()
                assert process.stdout.readline() == "stuck\n"
                process.terminate()
                assert await asyncio.to_thread(process.wait, 120) == 0
                call.cancel()
        finally:
            process.kill()


def test_replicas_that_start_together_fit_the_memory_together():
    free, weights, token = 20 * 2**30, 4 * 2**30, 2**18
    for replicas in (1, 2, 3):
        settings, sizes = Settings(replicas=replicas), CacheSizes(token)
        capacity = plan_capacity(settings, 1024, free, weights, sizes, share=1)
        assert 0.85 * free < replicas * (weights + capacity.pages * 16 * token) <= free
