"""The tokenizer's threads are shared between requests, and what cannot fit is not encoded."""

import asyncio
import random
import threading
from contextlib import asynccontextmanager

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from tokenizers import AddedToken, Regex, Tokenizer, normalizers, pre_tokenizers

from lockstep._service.gate import Gate
from lockstep._service.serving import listening
from lockstep.errors import InvalidRequestError, UnavailableError, from_rpc_error
from lockstep.settings import Settings
from lockstep.v1 import tokenizer_pb2 as pb
from lockstep.v1.tokenizer_pb2_grpc import TokenizerServiceStub
from lockstep_tokenizer import encoder, token_floor
from lockstep_tokenizer.service import SERVICE_NAME, TokenizerService
from lockstep_tokenizer.token_floor import TokenFloor
from lockstep_tokenizer.vocabulary import Vocabulary
from lockstep_tokenizer.workers import Workers
from tests.support.tokenizers import write_byte_level_tokenizer, write_sentencepiece_tokenizer
from tests.support.waiting import eventually

pytestmark = pytest.mark.anyio

HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def anyio_backend():
    return "asyncio"


@asynccontextmanager
async def watched(folder, **given):
    """Yields a stub, and a function that says whether health is SERVING."""
    write_byte_level_tokenizer(folder)
    service, gate = TokenizerService.load(Settings(model=str(folder), **given)), Gate(SERVICE_NAME)
    watching = asyncio.create_task(service.watch(gate))
    async with (
        listening(SERVICE_NAME, service.register, "127.0.0.1", 0, gate=gate) as port,
        grpc.aio.insecure_channel(f"127.0.0.1:{port}") as channel,
    ):

        async def is_serving():
            answer = await health_pb2_grpc.HealthStub(channel).Check(
                health_pb2.HealthCheckRequest()
            )
            return answer.status == health_pb2.HealthCheckResponse.SERVING

        yield TokenizerServiceStub(channel), is_serving
    watching.cancel()


async def failure(call):
    with pytest.raises(grpc.aio.AioRpcError) as caught:
        await call
    return from_rpc_error(caught.value)


@pytest.mark.parametrize("size", [10, 10**4, 10**6])
async def test_256_jobs_of_one_request_leave_a_thread_for_another(size):
    workers, others_done = Workers(), threading.Event()
    many = [workers.run(size, "many", lambda job: others_done.wait(60)) for _ in range(256)]
    many = asyncio.gather(*many)
    await asyncio.sleep(0)
    assert await workers.run(size, "one", lambda job: not many.done())
    others_done.set()
    assert all(await many)


async def test_requests_take_turns_and_a_job_whose_caller_has_left_never_runs():
    workers, go, order = Workers(), threading.Event(), []

    def start(request):
        work = workers.run(10**4, request, lambda job: go.wait(60) and order.append(request))
        return asyncio.create_task(work)

    tasks = [start(request) for request in ("a", "b", "c") for _ in range(50)]
    late, gone = start("late"), start("gone")
    await asyncio.sleep(0)
    gone.cancel()
    await asyncio.wait([gone])
    go.set()
    await asyncio.gather(*tasks, late)
    assert order.index("late") < 75  # First come, first served would put it at 150.
    assert "gone" not in order


async def test_a_stuck_thread_makes_it_not_serving_until_it_moves(tmp_path, monkeypatch):
    moving, run = threading.Event(), encoder._run
    monkeypatch.setattr(encoder, "_run", lambda *args: moving.wait(60) and run(*args))
    async with watched(tmp_path, max_step_seconds=1) as (stub, is_serving):
        request = pb.EncodeRequest(chat={"messages": HI})
        error = await failure(stub.Encode(request))
        assert (type(error), "--max-step-seconds" in error.message) == (UnavailableError, True)
        assert not await is_serving()
        moving.set()
        await eventually(is_serving)
        assert (await stub.Encode(request)).ids


async def test_the_limits_on_messages_and_tools_hold_without_a_gateway(tmp_path):
    async with watched(tmp_path, max_messages=2, max_tools=1) as (stub, _):
        assert (await stub.Encode(pb.EncodeRequest(chat={"messages": HI * 2}))).ids
        for name, items in (("messages", HI * 3), ("tools", [{}, {}])):
            error = await failure(stub.Encode(pb.EncodeRequest(chat={name: items})))
            assert (type(error), error.param) == (InvalidRequestError, name)
            assert f"(--max-{name})" in error.message


CHANGES = {
    "none": lambda it: None,
    "NFKC": lambda it: setattr(it, "normalizer", normalizers.NFKC()),
    "deletes": lambda it: setattr(it, "normalizer", normalizers.Replace(Regex("[a ]+"), "")),
    "lowercase": lambda it: setattr(it, "normalizer", normalizers.Lowercase()),
    "drops spaces": lambda it: setattr(it, "pre_tokenizer", pre_tokenizers.WhitespaceSplit()),
    "drops words": lambda it: setattr(it, "pre_tokenizer", pre_tokenizers.Split("a", "removed")),
    "strips": lambda it: it.add_tokens([AddedToken("<s>", lstrip=True, rstrip=True)]),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("write", [write_byte_level_tokenizer, write_sentencepiece_tokenizer])
def test_the_floor_is_never_above_the_count(tmp_path, monkeypatch, write, change):
    monkeypatch.setattr(token_floor, "_SLICE_LENGTH", 1000)
    write(tmp_path)
    tokenizer, rng = Tokenizer.from_file(str(tmp_path / "tokenizer.json")), random.Random(0)
    long_token = "<" + "Q" * 40 + ">"
    tokenizer.add_special_tokens([long_token])
    CHANGES[change](tokenizer)
    floor = TokenFloor(tokenizer, Vocabulary(tokenizer))
    units = [
        "a",
        " ",
        "\u3000",
        "▁",
        "e\u0301",
        "日本",
        "assistant",
        " world",
        "<s>",
        long_token,
        "\0",
    ]
    for _ in range(60):
        text = "".join(
            unit * rng.randrange(1, 600) for unit in rng.sample(units, rng.randrange(1, 4))
        )
        assert max(floor.counts(text)) <= len(tokenizer.encode(text, add_special_tokens=False))
    if change == "none":
        assert max(floor.counts("z" * 1000)) > 900
