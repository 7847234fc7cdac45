"""A caller who leaves must not leave its request in gRPC's memory."""

import asyncio
import ctypes
import socket

import grpc
import pytest

from lockstep.client._cancelling import outcome

MALLINFO = getattr(ctypes.CDLL(None), "mallinfo2", None)
CALLS, REQUEST_BYTES = 16, 2**23


class Mallinfo(ctypes.Structure):
    _fields_ = (("words", ctypes.c_size_t * 10),)


def allocated_bytes():
    MALLINFO.restype = Mallinfo
    words = MALLINFO().words
    return words[4] + words[7]  # In mappings of their own, and in the heaps.


@pytest.mark.skipif(MALLINFO is None, reason="It counts bytes with glibc.")
def test_a_cancelled_call_frees_its_request():
    async def leave(port):
        async with grpc.aio.insecure_channel(f"127.0.0.1:{port}") as channel:
            before, others = allocated_bytes(), asyncio.all_tasks()
            for _ in range(CALLS):
                call = channel.unary_unary("/Silent/Ask")(bytes(REQUEST_BYTES), wait_for_ready=True)
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(outcome(call), 0.01)
                assert call.cancelled()
                await asyncio.gather(*asyncio.all_tasks() - others, return_exceptions=True)
            return allocated_bytes() - before

    with socket.create_server(("127.0.0.1", 0)) as silent:
        assert asyncio.run(leave(silent.getsockname()[1])) < CALLS * REQUEST_BYTES / 2
