"""Runs the engine in a thread of its own, and hands its updates to asyncio."""

import asyncio
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from queue import SimpleQueue

from lockstep.errors import LockstepError, OverloadedError
from lockstep_generator.engine.loop import Engine
from lockstep_generator.execution.failures import DeviceLostError, report
from lockstep_generator.scheduling.sequence import Sequence, State, Update
from lockstep_generator.server.counters import Counters
from lockstep_generator.server.delivery import Delivery, Inbox


class Worker:
    """Its methods belong to the event loop that it was made in."""

    def __init__(self, engine: Engine, max_waiting: int) -> None:
        self.engine = engine
        self.counters = Counters()
        self._max_waiting = max_waiting
        self._step_began: float | None = None
        self._loop = asyncio.get_running_loop()
        self._delivery = Delivery()
        self._inboxes = self._delivery.inboxes
        self._orders: SimpleQueue[tuple[Callable[[Sequence], None], Sequence] | None] = (
            SimpleQueue()
        )
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    @contextmanager
    def running(self, sequence: Sequence, uncounted: int = 0) -> Iterator[Inbox]:
        """Run a sequence for as long as the block lasts, and give its updates.

        So many `uncounted` sequences are left out of the length of the queue.
        """
        waiting = len(self._inboxes) - len(self.engine.scheduler.running)
        if waiting - uncounted >= self._max_waiting:
            raise OverloadedError(f"The queue is full: --max-waiting is {self._max_waiting}.")
        inbox = self._inboxes[sequence] = Inbox()
        self._orders.put((self.engine.add, sequence))
        try:
            yield inbox
        finally:
            del self._inboxes[sequence]
            self._orders.put((self._remove, sequence))

    def is_stuck(self, max_step_seconds: float) -> bool:
        began = self._step_began
        overdue = began is not None and time.monotonic() - began > max_step_seconds
        return overdue or not self._thread.is_alive()

    def fail_all(self, error: LockstepError) -> None:
        """End every sequence's updates, with no help from the engine's thread."""
        self._delivery.deliver([Update(sequence, error=error) for sequence in self._inboxes])

    def stop(self) -> None:
        """Wait for the step under way, whose kernels are using memory that exiting would free."""
        self._orders.put(None)
        self._thread.join()

    def _run(self) -> None:
        while True:
            while not (self._orders.empty() and self.engine.busy):
                if (order := self._orders.get()) is None:
                    return
                act, sequence = order
                act(sequence)
            self._step_began = time.monotonic()
            updates = self._step()
            self._step_began = None
            self.counters.count(updates)
            self._loop.call_soon_threadsafe(self._delivery.deliver, updates)

    def _remove(self, sequence: Sequence) -> None:
        self.engine.cancel(sequence)
        self.counters.forget(sequence)

    def _step(self) -> list[Update]:
        try:
            return self.engine.step()
        except DeviceLostError:
            raise  # No request is to blame, so none is failed: they resume on another replica.
        except Exception as cause:
            error = report(cause)
        # Any sequence that has run may be half committed, or gone without its last update.
        failed = [it for it in self._inboxes.copy() if it.state is not State.WAITING]
        for sequence in failed:
            self.engine.cancel(sequence)
        return [Update(sequence, error=error) for sequence in failed]
