"""A health check for containers: `python -m lockstep.probe HOST:PORT` exits 0 if it is SERVING."""

import sys

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from lockstep.serving import CHANNEL_OPTIONS

_TIMEOUT_SECONDS = 5


def is_serving(address: str) -> bool:
    with grpc.insecure_channel(address, CHANNEL_OPTIONS) as channel:
        check = health_pb2_grpc.HealthStub(channel).Check
        try:
            reply = check(health_pb2.HealthCheckRequest(), timeout=_TIMEOUT_SECONDS)
        except grpc.RpcError:
            return False
    return bool(reply.status == health_pb2.HealthCheckResponse.SERVING)


if __name__ == "__main__":
    sys.exit(0 if is_serving(sys.argv[1]) else f"{sys.argv[1]} is not serving.")
