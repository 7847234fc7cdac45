"""A health check for containers: `python -m lockstep.probe HOST:PORT` exits 0 if it is SERVING."""

import sys

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from lockstep._service.access import trusted_roots
from lockstep._service.serving import CHANNEL_OPTIONS

_TIMEOUT_SECONDS = 5


def is_serving(address: str, tls_ca: str | None = None, tls_name: str | None = None) -> bool:
    """With `tls_ca` it uses TLS, and expects a certificate for `tls_name` or else the host."""
    options = [*CHANNEL_OPTIONS, *([("grpc.default_authority", tls_name)] if tls_name else [])]
    if tls_ca:
        credentials = grpc.ssl_channel_credentials(trusted_roots(tls_ca))
        channel = grpc.secure_channel(address, credentials, options)
    else:
        channel = grpc.insecure_channel(address, options)
    with channel:
        check = health_pb2_grpc.HealthStub(channel).Check
        try:
            reply = check(health_pb2.HealthCheckRequest(), timeout=_TIMEOUT_SECONDS)
        except grpc.RpcError:
            return False
    return bool(reply.status == health_pb2.HealthCheckResponse.SERVING)


if __name__ == "__main__":
    if not 2 <= len(sys.argv) <= 4:
        sys.exit("usage: python -m lockstep.probe HOST:PORT [CA_FILE [NAME]]")
    sys.exit(0 if is_serving(*sys.argv[1:]) else f"{sys.argv[1]} is not serving.")
