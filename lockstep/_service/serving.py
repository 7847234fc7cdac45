"""What both gRPC services share: listening, health, reflection and stopping."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from dataclasses import replace
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from lockstep._service.access import server_identity
from lockstep._service.gate import Gate
from lockstep._service.signals import StopSignals
from lockstep._service.startup import StartupError
from lockstep.settings import Settings

logger = logging.getLogger(__name__)

# A prompt as large as the largest body still fits when its ids and offsets come with it.
MAX_MESSAGE_BYTES = 256 * 2**20
KEEPALIVE_MS = 20_000
CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.keepalive_time_ms", KEEPALIVE_MS),
    ("grpc.http2.max_pings_without_data", 0),
    # Else a new channel would inherit the back-off of the one that it replaces.
    ("grpc.use_local_subchannel_pool", 1),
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
async def listening(
    service: str,
    register: Register,
    host: str,
    port: int,
    settings: Settings | None = None,
    gate: Gate | None = None,
    others: Sequence[str] = (),
) -> AsyncIterator[int]:
    """Serve the service of that full name, with health and reflection. Yields the port bound.

    `others` names any further services that `register` adds, for reflection to list.
    """
    settings = replace(settings or Settings(), host=host, port=port)
    gate = gate or Gate(service, settings.api_key)
    server = grpc.aio.server(interceptors=[gate], options=SERVER_OPTIONS)
    register(server)
    health_pb2_grpc.add_HealthServicer_to_server(gate.health, server)
    reflection.enable_server_reflection(
        (service, *others, health.SERVICE_NAME, reflection.SERVICE_NAME), server
    )
    port = _bind(server, settings)
    await gate.refuse_with(None)
    await server.start()
    try:
        yield port
    finally:
        await gate.health.enter_graceful_shutdown()
        await server.stop(_GRACE_SECONDS)


async def serve_until_signalled(
    service: str,
    register: Register,
    settings: Settings,
    watch: Callable[[Gate], Coroutine[Any, Any, None]] | None = None,
    others: Sequence[str] = (),
) -> None:
    """Serve until SIGINT or SIGTERM, then drain. `watch` runs meanwhile, and may shut the gate."""
    signals, gate = StopSignals(), Gate(service, settings.api_key)
    async with listening(service, register, settings.host, settings.port, settings, gate, others):
        logger.info("listening on %s", join_address(settings.host, settings.port))
        watching = asyncio.create_task(watch(gate)) if watch else None
        await signals.then_drain(gate.drain, settings.drain_seconds)
        if watching:
            watching.cancel()


@contextmanager
def loading(service: str, settings: Settings) -> Iterator[None]:
    """Hold the port while the block runs, with health NOT_SERVING and all else UNAVAILABLE."""
    status = health.HealthServicer()
    for name in ("", service):
        status.set(name, health_pb2.HealthCheckResponse.NOT_SERVING)
    server = grpc.server(ThreadPoolExecutor(4), options=SERVER_OPTIONS)
    health_pb2_grpc.add_HealthServicer_to_server(status, server)
    server.add_generic_rpc_handlers([_StillLoading()])
    _bind(server, settings)
    server.start()
    try:
        yield
    finally:
        server.stop(None).wait()


class _StillLoading(grpc.GenericRpcHandler):
    def service(self, handler_call_details: grpc.HandlerCallDetails) -> Any:
        def refuse(requests: Any, context: grpc.ServicerContext) -> Any:
            context.abort(grpc.StatusCode.UNAVAILABLE, "The service is still loading.")

        return grpc.stream_stream_rpc_method_handler(refuse)


def _bind(server: grpc.Server | grpc.aio.Server, settings: Settings) -> int:
    address = join_address(settings.host, settings.port)
    try:
        if identity := server_identity(settings):
            return server.add_secure_port(address, grpc.ssl_server_credentials([identity]))
        return server.add_insecure_port(address)
    except RuntimeError as error:
        raise StartupError(
            f"Cannot listen on {address}: the port is taken, or the address is not this machine's."
        ) from error
