"""Runs the engine in a thread of its own, and hands its updates to asyncio."""

import asyncio
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from queue import SimpleQueue
from typing import TypeVar

from lockstep.errors import AbortedError, DrainingError, LockstepError, OverloadedError
from lockstep_generator.data.request import FinishReason
from lockstep_generator.engine.loop import Engine
from lockstep_generator.execution.failures import DeviceLostError, report
from lockstep_generator.scheduling.sequence import Sequence, State, Update
from lockstep_generator.server.counters import Counters
from lockstep_generator.server.delivery import Delivery, Inbox

_T = TypeVar("_T")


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
        self._orders: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._idle_orders: list[Callable[[], None]] = []  # It belongs to the engine's thread.
        self._is_stopped = False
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
        self._orders.put(partial(self.engine.add, sequence))
        try:
            yield inbox
        finally:
            del self._inboxes[sequence]
            self._orders.put(partial(self._remove, sequence))

    def call(self, function: Callable[[], _T]) -> asyncio.Future[_T]:
        """Run it on the engine's thread, between steps. Its time does not count as a step's."""
        order, result = self._as_order(function)
        self._orders.put(order)
        return result

    def call_when_idle(self, function: Callable[[], _T]) -> asyncio.Future[_T]:
        """The same, as soon as every sequence has ended or the engine is paused."""
        order, result = self._as_order(function)
        self._orders.put(partial(self._idle_orders.append, order))
        return result

    def pause(self) -> None:
        """Sequences stay where they are until `resume`."""
        self._orders.put(partial(self._advance, self._pause))

    def abort_all(self) -> None:
        """Pause, and end every sequence with the tokens that it has."""
        self.pause()
        self._orders.put(self._abort_all)

    def resume(self) -> None:
        self._orders.put(self.engine.resume)

    def is_stuck(self, max_step_seconds: float) -> bool:
        began = self._step_began
        overdue = began is not None and time.monotonic() - began > max_step_seconds
        return overdue or not self._thread.is_alive()

    def fail_all(self, error: LockstepError) -> None:
        """End every sequence's updates, with no help from the engine's thread."""
        self._delivery.deliver([Update(sequence, error=error) for sequence in self._inboxes])

    def stop(self) -> None:
        """Wait for the step under way, whose kernels are using memory that exiting would free."""
        self._is_stopped = True
        self._orders.put(None)
        self._thread.join()

    def _as_order(
        self, function: Callable[[], _T]
    ) -> tuple[Callable[[], None], asyncio.Future[_T]]:
        if self._is_stopped:
            raise DrainingError("The service is shutting down.")
        result = Future[_T]()

        def order() -> None:
            if result.set_running_or_notify_cancel():
                try:
                    result.set_result(function())
                except Exception as error:
                    result.set_exception(error)

        return order, asyncio.wrap_future(result)

    def _run(self) -> None:
        while True:
            while self._idle_orders and not self.engine.busy:
                self._idle_orders.pop(0)()
            if self.engine.busy and self._orders.empty():
                self._advance(self.engine.step)
            elif order := self._orders.get():
                order()
                del order  # Else it would keep its arguments alive until the next.
            else:
                return

    def _advance(self, step: Callable[[], list[Update]]) -> None:
        self._step_began = time.monotonic()
        updates = self._guarded(step)
        self._step_began = None
        self.counters.count(updates)
        self._loop.call_soon_threadsafe(self._delivery.deliver, updates)

    def _pause(self) -> list[Update]:
        self.engine.pause()
        return self.engine.step()  # Only the updates of the step that was in flight.

    def _abort_all(self) -> None:
        scheduler = self.engine.scheduler
        sequences = [*scheduler.running, *scheduler.waiting]
        updates = list(map(_aborted, sequences))
        for sequence in sequences:
            self.engine.cancel(sequence)
        self._loop.call_soon_threadsafe(self._delivery.deliver, updates)

    def _remove(self, sequence: Sequence) -> None:
        self.engine.cancel(sequence)
        self.counters.forget(sequence)

    def _guarded(self, step: Callable[[], list[Update]]) -> list[Update]:
        try:
            return step()
        except DeviceLostError:
            raise  # No request is to blame, so none is failed: they resume on another replica.
        except Exception as cause:
            error = report(cause)
        # Any sequence that has run may be half committed, or gone without its last update.
        failed = [it for it in self._inboxes.copy() if it.state is not State.WAITING]
        for sequence in failed:
            self.engine.cancel(sequence)
        return [Update(sequence, error=error) for sequence in failed]


def _aborted(sequence: Sequence) -> Update:
    """An error for a caller that knows no such finish reason, or still lacks prompt scores."""
    is_scoring = sequence.unsent_scores or sequence.next_to_score < sequence.prompt_length
    if sequence.request.follow_updates and not is_scoring:
        return Update(sequence, finish_reason=FinishReason.ABORT)
    return Update(sequence, error=AbortedError("A pause aborted the request."))
