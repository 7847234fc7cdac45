"""Waits for a condition. The limit only keeps a broken test from hanging."""

import asyncio
import time

_LIMIT_SECONDS = 240


def wait_until(condition):
    deadline = time.monotonic() + _LIMIT_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


async def eventually(condition):
    """The same, for a coroutine function."""
    async with asyncio.timeout(_LIMIT_SECONDS):
        while not (result := await condition()):
            await asyncio.sleep(0.02)
    return result
