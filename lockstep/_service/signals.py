"""How every service stops: the first SIGINT or SIGTERM drains it, and a second cuts that short."""

import asyncio
import logging
import os
import signal
import threading
from collections.abc import Callable, Coroutine
from typing import Any

logger = logging.getLogger(__name__)

_EXIT_SECONDS = 1


def exit_soon() -> None:
    """For a process that has stopped serving: a thread that is stuck must not keep it alive."""
    timer = threading.Timer(_EXIT_SECONDS, os._exit, [0])
    timer.daemon = True
    timer.start()


class StopSignals:
    """Catches the signals from the moment it is made."""

    def __init__(self) -> None:
        self._received = asyncio.Semaphore(0)
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, self._received.release)

    async def then_drain(
        self, drain: Callable[[], Coroutine[Any, Any, None]], seconds: float
    ) -> None:
        """Wait for a signal, then for `drain`, a second signal or `seconds`: whichever is first."""
        await self._received.acquire()
        logger.debug("draining for up to %g s", seconds)
        ends = [asyncio.create_task(drain()), asyncio.create_task(self._received.acquire())]
        await asyncio.wait(ends, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        for end in ends:
            end.cancel()
