"""The generator as any gRPC client sees it."""

import asyncio
import math
import threading
from contextlib import asynccontextmanager

import grpc
import pytest

from lockstep.errors import InvalidRequestError, MismatchError, OverloadedError, from_rpc_error
from lockstep.settings import Settings
from lockstep.v1 import generator_pb2 as pb
from lockstep.v1.generator_pb2_grpc import GeneratorServiceStub
from tests.support.generators import generator_service
from tests.support.models import edit_weights, write_model

pytestmark = pytest.mark.anyio

GOOD = {"prompt_ids": [5, 6, 7], "sampling": {"seed": 1}, "max_tokens": 20, "ignore_eos": True}


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def service(workshop, target):
    """Yields a stub with gRPC's default limits, and the engine behind it."""

    @asynccontextmanager
    async def start(model=target, **options):
        settings = Settings(model=model, speculate="off", **options)
        async with (
            generator_service(workshop.models(model=model), settings) as (address, engine),
            grpc.aio.insecure_channel(address) as channel,
        ):
            yield GeneratorServiceStub(channel), engine

    return start


async def generate(stub, **fields):
    """The whole stream, merged into one message."""
    whole = pb.GenerateResponse()
    async for response in stub.Generate(pb.GenerateRequest(**GOOD | fields)):
        whole.MergeFrom(response)
    return whole


async def failure(stub, **fields):
    with pytest.raises(grpc.aio.AioRpcError) as caught:
        await generate(stub, **fields)
    return from_rpc_error(caught.value)


async def load(stub):
    return (await stub.GetInfo(pb.GeneratorServiceGetInfoRequest())).load


async def test_a_stream_opens_with_a_seed_that_replays_it_and_closes_with_its_counts(service):
    async with service() as (stub, _):
        first = await generate(stub, sampling={}, logprobs=2, prompt_logprobs=0)
        again = await generate(stub, sampling={"seed": first.start.seed}, logprobs=2)
    assert 0 <= first.start.seed < 2**53
    assert first.tokens == again.tokens
    assert [token.id for token in first.prompt_tokens] == [6, 7]
    assert first.finish == pb.Finish(
        reason="FINISH_REASON_LENGTH", prompt_tokens=3, output_tokens=20
    )


async def test_bad_requests_are_refused_by_name_and_harm_no_neighbour(service):
    """vLLM #51795, #16529, #7746, #45116"""
    bad = [
        ("prompt_ids", {"prompt_ids": []}),
        ("prompt_ids", {"prompt_ids": [211]}),
        ("prompt_ids", {"prompt_ids": [1] * 256}),
        ("max_tokens", {"max_tokens": 2**32 - 1}),
        ("min_tokens", {"min_tokens": 21}),
        ("stop_token_ids", {"stop_token_ids": [2**32 - 1]}),
        ("stop_token_ids", {"stop_token_ids": [1] * 1025}),
        ("stop_token_ids", {"stop_token_ids": range(211), "min_tokens": 1}),
        ("logprobs", {"logprobs": 21}),
        ("prompt_logprobs", {"prompt_logprobs": 21}),
        ("logprobs_mode", {"logprobs_mode": 9}),
        ("resume", {"resume": {"output_ids": [211]}}),
        ("resume", {"resume": {"output_ids": [1] * 21}}),
        ("resume", {"resume": {"prompt_rows": 3}}),
        *(("logit_bias", {"sampling": {"logit_bias": it}}) for it in ({211: 1}, {1: math.nan})),
        *(
            (name, {"sampling": {name: value}})
            for name in ("temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty")
            for value in (math.nan, math.inf, -3)
        ),
    ]
    async with service() as (stub, _):
        alone = await generate(stub)
        beside, *errors = await asyncio.gather(
            generate(stub), *(failure(stub, **fields) for _, fields in bad)
        )
    assert [(type(it), it.param) for it in errors] == [
        (InvalidRequestError, name) for name, _ in bad
    ]
    assert beside == alone


async def test_resuming_needs_the_same_fingerprint(service):
    async with service() as (stub, _):
        whole = await generate(stub)
        resume = {"output_ids": [token.id for token in whole.tokens[:8]]}
        rest = await generate(stub, resume=resume | {"fingerprint": whole.start.fingerprint})
        error = await failure(stub, resume=resume | {"fingerprint": "another"})
    assert (rest.tokens, rest.finish) == (whole.tokens[8:], whole.finish)
    assert isinstance(error, MismatchError)


async def test_a_full_queue_refuses_and_cancelling_frees_within_a_step(service):
    """SGLang #20623. The engine is held between steps, so that nothing can finish by itself."""
    async with service(max_num_seqs=1, max_waiting=1) as (stub, engine):
        step, go_on, steps = engine.step, threading.Event(), []

        def held_step():
            steps.append(step())
            go_on.wait()
            return steps[-1]

        engine.step = held_step
        try:
            running = stub.Generate(pb.GenerateRequest(**GOOD))
            while not steps:
                await asyncio.sleep(0.01)
            queued = stub.Generate(pb.GenerateRequest(**GOOD))
            await queued.initial_metadata()
            assert isinstance(await failure(stub), OverloadedError)
            assert (await load(stub)).used_pages == 1
            running.cancel()
            queued.cancel()
            await asyncio.sleep(0.3)
        finally:
            go_on.set()
        assert len((await generate(stub, max_tokens=1)).tokens) == 1
        assert len(steps) == 2
        assert await load(stub) == pb.Load(total_pages=engine.scheduler.pool.size)


async def test_scores_of_a_long_prompt_fit_the_default_message_size(service, tmp_path):
    """TGI #2075. The second time all of them come from the cache at once."""
    model = str(write_model(tmp_path, vocab_size=1024, max_position_embeddings=1024))
    fields = {"prompt_ids": range(1024), "max_tokens": 0, "prompt_logprobs": 1000}
    async with service(model, max_logprobs=1000) as (stub, _):
        cold, warm = await generate(stub, **fields), await generate(stub, **fields)
    assert warm.ByteSize() > 4 * 2**20
    assert (len(warm.prompt_tokens), warm.start.cached_tokens) == (1023, 1023)
    assert warm.prompt_tokens == cold.prompt_tokens


async def test_a_request_whose_logits_are_nan_fails_alone(service, tmp_path):
    edit_weights(
        write_model(tmp_path), lambda it: it["model.embed_tokens.weight"][0].fill_(math.nan)
    )
    async with service(str(tmp_path)) as (stub, _):
        alone = await generate(stub)
        error, beside = await asyncio.gather(failure(stub, prompt_ids=[5, 0]), generate(stub))
        assert "not finite" in error.message
        assert beside == alone == await generate(stub)


async def test_the_service_outlives_a_step_that_raises(service):
    async with service() as (stub, engine):
        before, commit = await generate(stub), engine.scheduler.commit
        engine.scheduler.commit = None
        assert (await failure(stub)).status == grpc.StatusCode.INTERNAL
        engine.scheduler.commit = commit
        assert await generate(stub) == before
        assert (await load(stub)).used_pages == 0
