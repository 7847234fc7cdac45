import asyncio
import mmap
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import grpc
import pytest
from grpc._cython import cygrpc
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from lockstep._service import serving
from lockstep._service.serving import CHANNEL_OPTIONS, SERVER_OPTIONS, join_address, listening
from lockstep._service.startup import StartupError

NAME = "test.Service"
QUICK_PINGS = {"grpc.keepalive_time_ms": 100}


def register(server):
    async def silent(request, context):
        # gRPC pings at most once a second, and a default server hangs up at the fourth.
        await asyncio.sleep(5)
        return b"done"

    async def echo(request, context):
        return request

    methods = {"Silent": silent, "Echo": echo}
    handlers = {name: grpc.unary_unary_rpc_method_handler(it) for name, it in methods.items()}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(NAME, handlers)])


@asynccontextmanager
async def connected(**changes):
    options = list((dict(CHANNEL_OPTIONS) | changes).items())
    async with (
        listening(NAME, register, "127.0.0.1", 0) as port,
        grpc.aio.insecure_channel(f"127.0.0.1:{port}", options) as channel,
    ):
        yield channel


async def call(method, request=b"", **changes):
    async with connected(**changes) as channel:
        return await channel.unary_unary(f"/{NAME}/{method}")(request)


def test_a_call_silent_for_many_keepalive_intervals_completes():
    assert asyncio.run(call("Silent", **QUICK_PINGS)) == b"done"


def test_the_same_call_fails_on_a_server_without_our_options(monkeypatch):
    """So the client does ping, and it is the server's option that lets it."""
    monkeypatch.setattr(serving, "SERVER_OPTIONS", ())
    with pytest.raises(grpc.aio.AioRpcError, match=r"(?i)too.many.pings"):
        asyncio.run(call("Silent", **QUICK_PINGS))


def test_grpc_knows_every_option_name():
    """It ignores a misspelled one in silence."""
    with (
        Path(cygrpc.__file__).open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as library,
    ):
        names = [name for name, _ in (*CHANNEL_OPTIONS, *SERVER_OPTIONS)]
        assert [name for name in names if library.find(name.encode() + b"\0") < 0] == []


def test_messages_may_pass_the_default_size_both_ways():
    assert len(asyncio.run(call("Echo", bytes(5 * 2**20)))) == 5 * 2**20


def test_health_and_reflection():
    async def ask():
        async with connected() as channel:
            health = health_pb2_grpc.HealthStub(channel)
            for service in ("", NAME):
                reply = await health.Check(health_pb2.HealthCheckRequest(service=service))
                assert reply.status == health_pb2.HealthCheckResponse.SERVING
            request = reflection_pb2.ServerReflectionRequest(list_services="")
            replies = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo(
                [request]
            )
            return [
                it.name async for reply in replies for it in reply.list_services_response.service
            ]

    assert {NAME, "grpc.health.v1.Health"} <= set(asyncio.run(ask()))


def test_a_second_server_cannot_share_the_port():
    async def listen_twice():
        async with (
            listening(NAME, register, "127.0.0.1", 0) as port,
            listening(NAME, register, "127.0.0.1", port),
        ):
            pass

    with pytest.raises(StartupError, match="the port is taken"):
        asyncio.run(listen_twice())


def test_an_ipv6_host_is_bracketed():
    assert [join_address(host, 1) for host in ("::1", "localhost")] == ["[::1]:1", "localhost:1"]


def test_the_probe_exits_with_the_servers_health():
    async def probe(port):
        command = ["-m", "lockstep.probe", f"127.0.0.1:{port}"]
        return await (await asyncio.create_subprocess_exec(sys.executable, *command)).wait()

    async def while_up_and_after():
        async with listening(NAME, register, "127.0.0.1", 0) as port:
            up = await probe(port)
        return up, await probe(port)

    assert asyncio.run(while_up_and_after()) == (0, 1)
