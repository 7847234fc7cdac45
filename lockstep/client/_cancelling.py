"""Cancels a gRPC call without leaking memory.

grpc.aio frees an operation's buffers, a whole request among them, when the task that awaits it
wakes, and never if that task is cancelled. So only the call is cancelled, which wakes the task.
"""

import asyncio
from collections.abc import Awaitable
from typing import Any, TypeVar

T = TypeVar("T")


def cancel_call(call: Any) -> None:
    # The public `cancel` is this, and then cancels the task that is sending the request.
    call._cancel("The caller has left.")


async def outcome(call: Any, operation: Awaitable[T] | None = None) -> T:
    """Of an operation on a call, or of a unary call itself. Being cancelled cancels the call."""
    task = asyncio.ensure_future(operation or call)
    try:
        await asyncio.wait([task])
    except asyncio.CancelledError:
        task.add_done_callback(lambda _: task.cancelled() or task.exception())  # Nobody needs it.
        cancel_call(call)
        raise
    return task.result()
