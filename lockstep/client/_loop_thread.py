"""An event loop in a thread of its own, for blocking callers."""

import asyncio
import atexit
import os
import threading
import weakref
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from lockstep.client._replicas.replica import CLOSED
from lockstep.errors import UnavailableError

T = TypeVar("T")

# gRPC reports the end of a cancelled call a moment later, and needs the loop for that.
_LINGER_SECONDS = 0.02


class LoopThread:
    """The thread holds no reference to this object, and ends when this is stopped or dropped."""

    def __init__(
        self,
        close: Callable[[], Awaitable[None]],
        *,
        after: Callable[[], None] = lambda: None,
        stop_at_exit: bool = False,
    ) -> None:
        """`close` runs on the loop at its end, and must make the loop's other tasks finish.

        `after` runs once they have. With `stop_at_exit`, the interpreter waits for both.
        """
        self._process = os.getpid()
        self._loop, stopping = asyncio.new_event_loop(), asyncio.Event()
        self._thread = threading.Thread(
            target=_run, args=(self._loop, stopping, close, after), name="lockstep", daemon=True
        )
        self._thread.start()
        # It must not block: the collector may call it from any thread, the loop's included.
        self._ask_to_stop = weakref.finalize(self, self._loop.call_soon_threadsafe, stopping.set)
        self._ask_to_stop.atexit = False
        if stop_at_exit:  # They run in reverse order, also for an object that was just dropped.
            atexit.register(self._thread.join)
            atexit.register(self._ask_to_stop)
        # Held while a coroutine is submitted, so that none is sent to a loop that has stopped.
        self._handing_over = threading.Lock()

    @property
    def stopped(self) -> bool:
        return not self._ask_to_stop.alive

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        if os.getpid() != self._process:  # The thread was not forked, so nothing would answer.
            coroutine.close()
            raise RuntimeError("A client cannot be used after a fork: make one in each process.")
        with self._handing_over:
            if self.stopped:
                coroutine.close()
                raise UnavailableError(CLOSED)
            future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # After Ctrl-C, this frees the sequences.

    def stop(self) -> None:
        with self._handing_over:
            self._ask_to_stop()
        self._thread.join()


def _run(
    loop: asyncio.AbstractEventLoop,
    stopping: asyncio.Event,
    close: Callable[[], Awaitable[None]],
    after: Callable[[], None],
) -> None:
    async def until_stopped() -> None:
        await stopping.wait()
        await close()
        others = asyncio.all_tasks() - {asyncio.current_task()}
        await asyncio.gather(*others, return_exceptions=True)
        await asyncio.sleep(_LINGER_SECONDS)

    try:
        loop.run_until_complete(until_stopped())
    finally:
        loop.close()
        after()
