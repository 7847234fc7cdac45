"""What both gRPC services share: listening, health, reflection and stopping."""

import asyncio
import logging
import signal
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from lockstep.startup import StartupError

logger = logging.getLogger(__name__)

# A prompt as large as the largest body still fits when its ids and offsets come with it.
MAX_MESSAGE_BYTES = 256 * 2**20
KEEPALIVE_MS = 20_000
CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.keepalive_time_ms", KEEPALIVE_MS),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.enable_http_proxy", 0),
)
SERVER_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    # A call may be silent for minutes while it waits, so no rate of pings counts as abuse.
    ("grpc.http2.max_ping_strikes", 0),
    # With it, a second server on the same port would silently take half of the calls.
    ("grpc.so_reuseport", 0),
    # One request may open a thousand calls at once; past these, gRPC cancels calls at random.
    ("grpc.server.max_pending_requests", 2**16),
    ("grpc.server.max_pending_requests_hard_limit", 2**16),
)
_GRACE_SECONDS = 1.0

Register = Callable[[grpc.aio.Server], None]


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


@asynccontextmanager
async def listening(service: str, register: Register, host: str, port: int) -> AsyncIterator[int]:
    """Serve the service of that full name, with health and reflection. Yields the port bound."""
    server = grpc.aio.server(options=SERVER_OPTIONS)
    register(server)
    status = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(status, server)
    reflection.enable_server_reflection(
        (service, health.SERVICE_NAME, reflection.SERVICE_NAME), server
    )
    try:
        port = server.add_insecure_port(join_address(host, port))
    except RuntimeError as error:
        raise StartupError(
            f"Cannot listen on {join_address(host, port)}: the port is taken, "
            "or the address is not this machine's."
        ) from error
    await server.start()
    await status.set(service, health_pb2.HealthCheckResponse.SERVING)
    try:
        yield port
    finally:
        await status.enter_graceful_shutdown()
        await server.stop(_GRACE_SECONDS)


async def serve_until_signalled(service: str, register: Register, host: str, port: int) -> None:
    """Serve until SIGINT or SIGTERM."""
    signalled = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, signalled.set)
    async with listening(service, register, host, port):
        logger.info("listening on %s", join_address(host, port))
        await signalled.wait()
