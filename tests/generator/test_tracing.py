"""trace.proto, as any gRPC client sees it."""

import asyncio
import threading
from contextlib import asynccontextmanager

import grpc
import numpy as np
import pytest

from lockstep.errors import (
    InvalidRequestError,
    LockstepError,
    MismatchError,
    OverloadedError,
    PermissionDeniedError,
    from_rpc_error,
)
from lockstep.settings import Settings
from lockstep.v1 import generator_pb2, trace_pb2
from lockstep.v1.generator_pb2_grpc import GeneratorServiceStub
from lockstep.v1.trace_pb2_grpc import TraceServiceStub
from lockstep_generator.execution import tracer
from lockstep_generator.server import tracing
from tests.support.generators import generator_service

pytestmark = pytest.mark.anyio

IDS = [37 * index % 211 for index in range(20)]
POSITION_BYTES = 2 * 78 * 4


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def service(workshop, target):
    @asynccontextmanager
    async def start(allow_updates=True, quantize=None, **options):
        settings = Settings(model=target, speculate="off", allow_updates=allow_updates, **options)
        async with (
            generator_service(workshop.models(quantize=quantize), settings) as (address, engine),
            grpc.aio.insecure_channel(address) as channel,
        ):
            yield channel, engine

    return start


async def trace(channel, **fields):
    request = trace_pb2.TraceRequest(**{"ids": IDS} | fields)
    try:
        return [it async for it in TraceServiceStub(channel).Trace(request)]
    except grpc.aio.AioRpcError as error:
        raise from_rpc_error(error) from None


def logprobs(messages):
    return [value for it in messages for value in it.logprobs]


def outputs(messages):
    parts = [np.frombuffer(it.layer_outputs, "<f4").reshape(2, -1, 78) for it in messages]
    return np.concatenate(parts, axis=1).tobytes()


@pytest.mark.parametrize(("temperature", "quantize"), [(None, None), (0.6, None), (None, "int8")])
async def test_its_logprobs_are_those_of_scoring(service, temperature, quantize):
    request = generator_pb2.GenerateRequest(
        prompt_ids=IDS, max_tokens=0, prompt_logprobs=0, prompt_logprobs_temperature=temperature
    )
    async with service(quantize=quantize) as (channel, _):
        scored = [it async for it in GeneratorServiceStub(channel).Generate(request)]
        whole = await trace(channel, temperature=temperature)
        bare = await trace(channel, temperature=temperature, logprobs_only=True)
    expected = [token.logprob for it in scored for token in it.prompt_tokens]
    assert logprobs(whole) == logprobs(bare) == expected
    assert len(outputs(whole)) == 19 * POSITION_BYTES
    assert not any(it.layer_outputs for it in bare)


async def test_chunks_and_messages_are_bounded_and_change_no_bit(service, monkeypatch):
    async with service() as (channel, _):
        whole = await trace(channel)
        monkeypatch.setattr(tracer, "_CHUNK_BYTES", 7 * POSITION_BYTES)
        monkeypatch.setattr(tracing, "_MESSAGE_BYTES", 4 * POSITION_BYTES)
        cut = await trace(channel)
    assert [len(it.logprobs) for it in cut] == [4, 3, 4, 3, 4, 1]
    assert (logprobs(cut), outputs(cut)) == (logprobs(whole), outputs(whole))


async def test_it_is_off_without_allow_updates(service):
    async with service(allow_updates=False) as (channel, _):
        with pytest.raises(PermissionDeniedError, match="--allow-updates"):
            await trace(channel)


async def test_bad_requests_are_refused_by_name(service):
    bad = [("ids", [1]), ("ids", [1] * 257), ("ids", [1, 211]), ("adapter", "missing")]
    bad += [("temperature", -1), ("temperature", float("nan"))]
    async with service() as (channel, _):
        for field, value in bad:
            with pytest.raises(InvalidRequestError) as raised:
                await trace(channel, **{field: value})
            assert raised.value.param == field
        with pytest.raises(MismatchError):
            await trace(channel, fingerprint="another")


async def test_new_weights_end_a_trace(service, monkeypatch):
    next_chunk = tracer.Tracer.next_chunk

    def then_updated(*args):
        monkeypatch.setattr(engine, "fingerprint_of", lambda _: "new")
        return next_chunk(*args)

    monkeypatch.setattr(tracer, "_CHUNK_BYTES", 7 * POSITION_BYTES)
    monkeypatch.setattr(tracer.Tracer, "next_chunk", then_updated)
    async with service() as (channel, engine):
        with pytest.raises(MismatchError, match="fingerprint is new"):
            await trace(channel)


async def test_a_full_queue_refuses_only_the_call_too_many(service, monkeypatch):
    released, next_chunk = threading.Event(), tracer.Tracer.next_chunk
    monkeypatch.setattr(
        tracer.Tracer, "next_chunk", lambda *it: released.wait() and next_chunk(*it)
    )
    async with service(max_waiting=1) as (channel, _):
        calls = [asyncio.create_task(trace(channel)) for _ in range(3)]
        try:
            (refused,), others = await asyncio.wait(calls, return_when=asyncio.FIRST_COMPLETED)
        finally:
            released.set()
        assert isinstance(refused.exception(), OverloadedError)
        assert [len(logprobs(await it)) for it in others] == [19, 19]


async def test_running_out_of_memory_fails_that_trace_alone(service, monkeypatch):
    def too_large(*_):
        raise MemoryError

    async with service() as (channel, _):
        with monkeypatch.context() as patch:
            patch.setattr(tracing, "Tracer", too_large)
            with pytest.raises(LockstepError, match="out of device memory"):
                await trace(channel)
        assert len(logprobs(await trace(channel))) == 19
