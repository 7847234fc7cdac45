"""Shares the tokenizer's threads between requests, so that a large one holds up no small one."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import Any, TypeVar

from lockstep._service.fairness import Quotas
from lockstep.errors import LockstepError

# Sizes count bytes or ids. Below the first, plain work costs less than handing it to a thread.
SMALL = 1024
_HUGE = 2**18

T = TypeVar("T")


class Job:
    """Work in a thread. Long work calls `checkpoint` as it goes."""

    def __init__(self) -> None:
        self.progressed_at: float | None = None  # None unless it is running.
        self.abandoned = False

    def checkpoint(self) -> None:
        """Shows that the work is moving, and ends it if its caller has left."""
        if self.abandoned:
            raise CancelledError
        self.progressed_at = time.monotonic()


class _Lane:
    """One request may use all of its threads but one."""

    def __init__(self, name: str, threads: int) -> None:
        self.threads = ThreadPoolExecutor(threads, name)
        self.quotas = Quotas(threads - 1)


class Workers:
    """Jobs queue with others of their own order of size."""

    def __init__(self) -> None:
        self._small = _Lane("small-text", 2)
        self._ordinary = _Lane("text", 3)
        self._huge = _Lane("huge-text", 2)
        self._running: set[Job] = set()  # Written by the threads.
        self._awaited: set[asyncio.Future[Any]] = set()
        self._failure: LockstepError | None = None

    async def run(self, size: int, request: object, work: Callable[[Job], T]) -> T:
        """Cancelling this drops the work from the queue, or ends it at its next checkpoint."""
        lane = self._small if size < SMALL else self._ordinary if size < _HUGE else self._huge
        job, loop = Job(), asyncio.get_running_loop()
        async with lane.quotas.of(request):
            if self._failure:
                raise self._failure
            self._awaited.add(result := loop.run_in_executor(lane.threads, self._do, work, job))
            try:
                return await result
            except asyncio.CancelledError:
                if self._failure:
                    raise self._failure from None
                raise
            finally:
                job.abandoned = True
                self._awaited.discard(result)

    def is_stuck(self, seconds: float) -> bool:
        """Whether a job has gone that long without progress."""
        times = [job.progressed_at for job in self._running.copy()]
        return any(at is not None and time.monotonic() - at > seconds for at in times)

    def fail_with(self, failure: LockstepError | None) -> None:
        """Fail every call of `run`, those under way included, until this is given None."""
        self._failure = failure
        for result in self._awaited if failure else ():
            result.cancel()

    def _do(self, work: Callable[[Job], T], job: Job) -> T:
        self._running.add(job)
        try:
            job.checkpoint()
            return work(job)
        finally:
            self._running.discard(job)
